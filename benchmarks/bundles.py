"""The size and the test AUC of the default model's bundles, in each precision.

python -m benchmarks.bundles --source FOLDER
"""

import tempfile
from pathlib import Path
from typing import get_args

import tyro

from aefs_rec.config.commands import ExportOptions
from aefs_rec.config.run import Config
from aefs_rec.config.section import Dtype
from aefs_rec.distributed.process import keep_freed_memory
from aefs_rec.export.bundling import export
from aefs_rec.text import size_text
from aefs_rec.training.job import train
from benchmarks.datasets import data_config


def main(datasets: tuple[str, ...] = ("criteo", "movielens"), source: Path | None = None) -> None:
    keep_freed_memory()
    print("| Data | `--dtype` | Tables | Of `none`'s | Test AUC | Change | Flipped |")
    print("|---" * 7 + "|")
    for name in datasets:
        data = data_config(name, source)
        with tempfile.TemporaryDirectory() as folder:
            train(Config(data), run := Path(folder, "run"))
            for dtype in get_args(Dtype):
                options = ExportOptions(dtype=dtype, data=data.test_path)
                report = export(run, Path(folder, dtype), options)
                size, change = sum(table.bytes for table in report.tables.values()), report.change
                sizes = f"{size_text(size)} | {size / report.plain_table_bytes:.1%}"
                aucs = (
                    f"{change.exported_auc:.5f} | {change.exported_auc - change.trained_auc:+.6f}"
                )
                print(f"| {name} | {dtype} | {sizes} | {aucs} | {change.flipped:.4%} |", flush=True)


if __name__ == "__main__":
    tyro.cli(main)
