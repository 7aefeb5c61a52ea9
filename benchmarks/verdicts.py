"""The table of docs/compare.md: the verdict on each real set, and again with three other seeds.

python -m benchmarks.verdicts --out runs/verdicts
"""

from pathlib import Path
from typing import Literal

import tyro

from aefs_rec.compare.comparison import compare
from aefs_rec.compare.report import render_text
from aefs_rec.config.commands import CompareConfig, ComparedMethod
from aefs_rec.config.run import Config
from benchmarks.datasets import NAMES, REAL, data_config

SEEDS = ((0, 1, 2), (3, 4, 5))


def main(
    out: Path,
    source: Path | None = None,
    data: tuple[Literal[*NAMES], ...] = REAL,
    methods: tuple[ComparedMethod, ...] = CompareConfig().methods,
    memory: float | None = None,
    repeats: int = 2,
) -> None:
    for name in data:
        config = Config(data_config(name, source)).updated({"model": {"memory": memory}})
        for seeds in SEEDS[:repeats]:
            plan = CompareConfig(methods=methods, seeds=seeds)
            results = compare(config, plan, out / name)
            print(f"\n{name}, seeds {seeds}\n{render_text(results)}", flush=True)


if __name__ == "__main__":
    tyro.cli(main, description=__doc__)
