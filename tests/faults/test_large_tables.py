"""Tables of 8 GB on two ranks. This needs 11 GB of memory and 35 GB of disk."""

import resource
import shutil

import psutil
import pytest
import torch

from aefs_rec.config.run import Config
from aefs_rec.distributed.process import keep_freed_memory
from aefs_rec.training.job import load_data, train_on
from aefs_rec.training.trainer import Trainer
from tests.harness import on_ranks

pytestmark = pytest.mark.faults

GB = 10**9
HASH_ROWS = 19_000_000  # for each of three fields


def attempt(world, log, out, steps):
    """Returns the tables' bytes, their checksums before and after, and the peak memory."""
    data = {"path": str(log / "train.parquet"), "label": "click", "hash_rows": HASH_ROWS}
    config = Config().updated({"data": data, "train": {"max_steps": steps, "batch_size": 200}})
    run, seen = Trainer.run, {}

    def checksums(tables):
        bits = (tables._shard(name).view(torch.int32) for name in tables.widths)
        return [sum(int(piece.sum()) for piece in table.split(2**16)) for table in bits]

    def run_and_look(trainer):
        tables = trainer.pipeline.tables
        seen["bytes"] = sum(tables._shard(name).nbytes for name in tables.widths)
        seen["before"] = checksums(tables)
        metrics = run(trainer)
        seen["after"] = checksums(tables)
        return metrics

    Trainer.run = run_and_look
    keep_freed_memory()
    seen["steps"] = train_on(world, config, load_data(config.data), out)["steps"]
    return seen | {"peak": resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024}


def test_large_tables_train_save_and_resume_in_little_more_than_their_share(log, tmp_path):
    if psutil.virtual_memory().available < 11 * GB or shutil.disk_usage(tmp_path).free < 35 * GB:
        pytest.skip("needs 11 GB of memory and 35 GB of disk")
    try:
        first, second = (on_ranks(2, attempt, log, tmp_path, n, timeout=900) for n in (2, 4))
    finally:
        shutil.rmtree(tmp_path)
    print(*first, *second, sep="\n")
    assert sum(rank["bytes"] for rank in first) >= 8 * GB
    for trained, resumed in zip(first, second, strict=True):
        assert trained["before"] != trained["after"] == resumed["before"]
        assert resumed["steps"] == 4
        assert max(trained["peak"], resumed["peak"]) < 1.3 * trained["bytes"] + GB
