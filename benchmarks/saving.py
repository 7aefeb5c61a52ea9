"""How long saving holds training up, with large tables on two ranks, and how long a resume takes.

python -m benchmarks.saving
"""

import multiprocessing
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import torch
import tyro

from aefs_rec.config.run import Config
from aefs_rec.distributed.process import keep_freed_memory
from aefs_rec.distributed.world import join_world
from aefs_rec.embedding.layout import CHANGED
from aefs_rec.training.job import load_data, resolve_in
from aefs_rec.training.pipeline import Pipeline
from aefs_rec.training.progress import peak_resident_bytes
from aefs_rec.training.run_folder import RunFolder
from aefs_rec.training.saving import Saver

RANKS, ID_BYTES = 2, 152


def measure(rank: int, folder: Path, gigabytes: float, shares: tuple[float, ...]) -> list[str]:
    """Rows are marked as changed at random, as training would mark those that it updates."""
    keep_freed_memory()
    torch.set_num_threads(1)
    data = {"path": str(folder / "log.parquet"), "label": "click", "cache": str(folder / "cache")}
    data |= {"fields": [{"name": "id", "hash_rows": int(gigabytes * 1e9 / ID_BYTES)}]}
    config, run, lines = Config().updated({"data": data}), RunFolder(folder / "run"), []
    with join_world("cpu", 600, f"file://{folder}/store?rank={rank}&world_size={RANKS}") as world:

        def seconds(since: float) -> str:
            return f"{max(world.gather(time.perf_counter() - since)):.2f} s"

        def state(pipeline: Pipeline) -> dict:
            return pipeline.model_state() | {"table_optimizer": pipeline.tables.optimizer_state()}

        prepared = load_data(config.data)
        config = resolve_in(run.path, config, prepared, world)
        with run.held_by(world, config, prepared):
            start = time.perf_counter()
            pipeline = Pipeline(prepared.schema, config, world)
            starting, saver = seconds(start), Saver(pipeline, run)
            series, before = saver.checkpoints, peak_resident_bytes()
            cases = [(1.0, True), *((share, False) for share in sorted(shares))]
            for step, (share, wait) in enumerate(cases, 1):
                for marks in pipeline.tables.changed.values():
                    for block in marks.split(2**20):
                        block.copy_((torch.rand(len(block)) < share) * CHANGED)
                world.gather(None)
                start = time.perf_counter()
                prune = partial(series.saves.keep_only, [step])
                saver.save(series, step, state(pipeline), b"{}", prune, wait)
                held = seconds(start)
                saver.wait()
                extra = max(world.gather(peak_resident_bytes() - before)) / 1e9
                how = "while training waits" if wait else "in the background"
                lines.append(f"| {share:.0%}, {how} | {held} | {seconds(start)} | {extra:.2f} GB |")
            pipeline.close()
            del pipeline, saver
            start = time.perf_counter()
            pipeline = Pipeline(prepared.schema, config, world, blank=True)
            allocating = seconds(start)
            Saver(pipeline, run).resume(step, state(pipeline))
            resuming = seconds(start)
            pipeline.close()
    times = (
        f"New tables take {starting}. A resume takes {resuming}, {allocating} of it to allocate."
    )
    return [*lines, "", times]


def main(
    gigabytes: float = 8.0,
    shares: tuple[float, ...] = (0.01, 0.1, 0.2, 1.0),
    scratch: Path | None = None,
) -> None:
    """`gigabytes` of tables and optimizer state, of whose rows these `shares` have changed."""
    with tempfile.TemporaryDirectory(dir=scratch) as name:
        rows = {"click": np.arange(1000) % 2, "id": np.arange(1000) // 3}
        pq.write_table(pa.table(rows), Path(name, "log.parquet"))
        with ProcessPoolExecutor(RANKS, multiprocessing.get_context("spawn")) as pool:
            work = partial(measure, folder=Path(name), gigabytes=gigabytes, shares=shares)
            lines, _ = pool.map(work, range(RANKS))
    print("| Rows changed | Training waits | Whole on disk after | Extra memory a rank |")
    print("|---" * 4 + "|", *lines, sep="\n")


if __name__ == "__main__":
    tyro.cli(main)
