"""Recall and NDCG from MovieLens's positives alone, beside the most popular items'.

python -m benchmarks.positives
"""

import tempfile
from pathlib import Path

import pyarrow.compute as pc
import pyarrow.parquet as pq
import tyro
from msgspec.structs import replace

from aefs_rec.config.run import Config
from aefs_rec.distributed.process import keep_freed_memory
from aefs_rec.training.job import train
from benchmarks.datasets import data_config


def main(
    methods: tuple[str, ...] = ("aefs", "none"), negatives: int = 4, source: Path | None = None
) -> None:
    """The splits are those of docs/accuracy.md, without their negative rows."""
    keep_freed_memory()
    data = replace(data_config("movielens", source), label=None, negatives=negatives)
    print("| Method | Recall at 10 | NDCG at 10 | Popular: recall | NDCG | Ratio of recalls |")
    print("|---" * 6 + "|")
    with tempfile.TemporaryDirectory() as name:
        for key in ("path", "valid_path", "test_path"):
            rows = pq.read_table(getattr(data, key), filters=pc.field("label") == 1)
            pq.write_table(rows.drop_columns("label"), path := Path(name, key))
            data = replace(data, **{key: str(path)})
        for method in methods:
            config = Config(data).updated({"model": {"method": method}})
            found = train(config, Path(name, method))["ranking"]
            keys = "recall", "ndcg", "popular_recall", "popular_ndcg"
            figures = " | ".join(f"{found[key]:.4f}" for key in keys)
            ratio = found["recall"] / found["popular_recall"]
            print(f"| {method} | {figures} | {ratio:.2f} |", flush=True)


if __name__ == "__main__":
    tyro.cli(main)
