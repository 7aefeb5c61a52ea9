"""Whole runs by the clock on the wall: start-up, warm-up, validation, saving and the test.

    python -m benchmarks.whole_run --workloads paper --ranks 2

Ours is `aefs train`. Stock reads the same prepared rows, and validates and saves as often.
"""

import json
import logging
import math
import os
import subprocess
import sys
import tempfile
import time
from itertools import islice
from pathlib import Path

import tyro
from msgspec.structs import replace
from tabulate import tabulate

from aefs_rec.config.run import load_config


def train_stock(config_file: Path, out: Path, form: str) -> None:
    import torch.distributed.checkpoint as dcp

    from aefs_rec.data.prepare import prepare
    from aefs_rec.distributed.process import keep_freed_memory, own_cores
    from aefs_rec.distributed.world import join_world
    from aefs_rec.training.pipeline import tensor_cores
    from aefs_rec.training.trainer import training_blocks
    from benchmarks.contenders import CONTENDERS, stock_auc

    logging.disable(logging.WARNING)
    keep_freed_memory()
    config = load_config(config_file)
    data, train = prepare(config.data), config.train
    with join_world(timeout=3600) as world, own_cores(world), tensor_cores(train.precision):
        lengths = json.loads((config_file.parent / "lengths.json").read_text())
        stock = CONTENDERS[form][0](data.schema, config, world, lengths)
        stock.config, best = config, 0.0
        stock.method.start_from(data.positive_rate)
        blocks = islice(training_blocks(data, stock, 0), train.max_steps)
        between = math.ceil(data.rows["train"] / train.batch_size / train.validations_per_epoch)
        for _ in range(0, train.max_steps, between):
            for _ in stock.train(islice(blocks, between)):
                pass
            with stock.averaged():
                if (auc := stock_auc(stock, data, "valid")) > best:
                    dcp.save(stock.model.state_dict(), checkpoint_id=out / "best")
                    best = auc
        optimizer = stock.model.fused_optimizer.state_dict()["state"]
        dcp.save(
            {"model": stock.model.state_dict(), "tables": optimizer}, checkpoint_id=out / "last"
        )
        dcp.load(stock.model.state_dict(), checkpoint_id=out / "best")
        auc = stock_auc(stock, data, "test")
        if world.rank == 0:
            (out / "metrics.json").write_text(json.dumps({"test": {"auc": auc}}))


def timed(ranks: int, out: Path, *command: object) -> tuple[float, float]:
    """Seconds, and the test AUC."""
    launcher = ["aefs_rec.launcher", "--nnodes=1", f"--nproc-per-node={ranks}", "-m", "--"]
    threads = {"OMP_NUM_THREADS": str(max(1, len(os.sched_getaffinity(0)) // ranks))}
    start = time.perf_counter()
    subprocess.run(
        [sys.executable, "-m", *launcher, *map(str, command), "--out", out],
        env={"OMP_WAIT_POLICY": "PASSIVE"} | os.environ | threads,
        stdout=sys.stderr,
        check=True,
    )
    return time.perf_counter() - start, json.loads((out / "metrics.json").read_text())["test"][
        "auc"
    ]


def main(
    workloads: tuple[str, ...] = ("paper", "standard", "wide", "multi-hot"),
    ranks: int = 2,
    steps: int = 2000,
    rows: int = 2**21,
    stock: str = "stock-replicated",
) -> None:
    """`stock` is the form of it that `benchmarks.speed` finds the fastest."""
    from aefs_rec.config.data import DataConfig
    from aefs_rec.data.prepare import cache_folder, prepare
    from benchmarks.workloads import WORKLOADS

    lines = []
    for name in workloads:
        workload, data = WORKLOADS[name], DataConfig(min_count=1)
        data = workload.log(rows).write(cache_folder(data), data)
        prepare(data)
        # One rate for both, or only ours would have a recipe.
        train = {"max_steps": steps, "epochs": steps, "patience": 0, "table_learning_rate": 0.05}
        settings = replace(workload.config("aefs", ranks, train), data=data)
        with tempfile.TemporaryDirectory() as scratch:
            folder = Path(scratch)
            (file := folder / "config.toml").write_text(settings.to_toml())
            (folder / "lengths.json").write_text(json.dumps(workload.list_lengths))
            ours = timed(ranks, folder / "ours", "aefs_rec", "train", "--config", file)
            theirs = timed(ranks, folder / "stock", __spec__.name, "rank", file, stock)
        lines.append([name, theirs[0], ours[0], theirs[0] / ours[0], theirs[1], ours[1]])
    titles = ["", "Stock, s", "aefs, s", "Times as fast", "Stock's AUC", "Ours"]
    print(tabulate(lines, titles, floatfmt=("", ".0f", ".0f", ".2f", ".4f", ".4f")))


if __name__ == "__main__":
    if sys.argv[1:2] == ["rank"]:
        train_stock(Path(sys.argv[2]), Path(sys.argv[-1]), sys.argv[3])
    else:
        tyro.cli(main, description=__doc__)
