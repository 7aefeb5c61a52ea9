"""A rank's peak memory with ten times the validation rows, and with ten times the ids.

python -m benchmarks.rank_memory
"""

import multiprocessing
import tempfile
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import torch
import tyro

from aefs_rec.config.run import Config, Settings
from aefs_rec.distributed.process import keep_freed_memory
from aefs_rec.distributed.world import join_world
from aefs_rec.training.job import load_data, train_on

RANKS = 2


def settings_for(folder: Path, ids: int, valid: int) -> Settings:
    """Each training row has an id of its own."""
    random, data = np.random.default_rng(0), {"cache": str(folder / "cache"), "min_count": 1}
    for key, rows in (("path", ids), ("valid_path", valid), ("test_path", 10_000)):
        user = np.arange(rows) if key == "path" else random.integers(ids, size=rows)
        columns = {"click": random.random(rows) < 0.3, "id": user}
        pq.write_table(pa.table(columns), path := folder / f"{key}.parquet")
        data[key] = str(path)
    data |= {"label": "click", "fields": [{"name": "id"}]}
    model = {"method": "none", "dim": 4, "hidden": [8]}
    train = {"max_steps": 5, "table_learning_rate": 0.05}
    return {"data": data, "model": model, "train": train}


def on_rank(settings: Settings, folder: Path, rank: int) -> list[dict]:
    config = Config().updated(settings)
    keep_freed_memory()
    torch.set_num_threads(1)
    with join_world("cpu", 600, f"file://{folder}/store?rank={rank}&world_size={RANKS}") as world:
        return train_on(world, config, load_data(config.data), folder / "run")["memory"]


def main(ids: int = 1_000_000, valid: int = 500_000) -> None:
    """On two ranks, with the data prepared beforehand."""
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["aefs_rec.training.job"])
    print("| Ids | Validation rows | A rank's tables | Its peak |\n" + "|---" * 4 + "|")
    for sizes in ((ids, valid), (ids, 10 * valid), (10 * ids, valid)):
        with tempfile.TemporaryDirectory() as name, ProcessPoolExecutor(RANKS, context) as pool:
            load_data(Config().updated(settings := settings_for(Path(name), *sizes)).data)
            ranks, _ = pool.map(partial(on_rank, settings, Path(name)), range(RANKS))
        tables = max(one["weights"] + one["optimizer"] for one in ranks) / 1e6
        peak = max(one["peak"] for one in ranks) / 1e6
        print(f"| {sizes[0]:,} | {sizes[1]:,} | {tables:.0f} MB | {peak:.0f} MB |", flush=True)


if __name__ == "__main__":
    tyro.cli(main)
