"""The table of docs/compare.md: the verdict on each real set, and again with three other seeds.

python -m benchmarks.verdicts --out runs/verdicts
"""

from pathlib import Path
from typing import Literal

import tyro

from aefs_rec.compare.comparison import compare
from aefs_rec.compare.report import candidates_table
from aefs_rec.config.commands import CompareConfig, ComparedMethod
from aefs_rec.config.run import Config
from aefs_rec.text import columns
from benchmarks.datasets import NAMES, REAL, data_config

SEEDS = ((0, 1, 2), (3, 4, 5))


def main(
    out: Path,
    source: Path | None = None,
    data: tuple[Literal[*NAMES], ...] = REAL,
    methods: tuple[ComparedMethod, ...] = CompareConfig().methods,
) -> None:
    for name in data:
        for seeds in SEEDS:
            plan = CompareConfig(methods=methods, seeds=seeds)
            results = compare(Config(data_config(name, source)), plan, out / name)
            table = candidates_table(results)
            print(f"\n{name}, seeds {seeds}: {results.verdict.headline}")
            print(columns(table.header, table.rows), flush=True)


if __name__ == "__main__":
    tyro.cli(main, description=__doc__)
