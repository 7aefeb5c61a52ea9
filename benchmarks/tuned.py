"""Searches one real set for settings, and then trains the best on three seeds.

python -m benchmarks.tuned frappe --trials 30 --out runs/tuned
"""

import logging
from pathlib import Path
from statistics import mean
from typing import Literal

import tyro

from aefs_rec.config.run import Config, load_config
from aefs_rec.distributed.process import keep_freed_memory
from aefs_rec.training.job import train
from aefs_rec.tuning import flags_of, tune
from benchmarks.datasets import NAMES, data_config


def main(
    data: Literal[*NAMES],
    /,
    out: Path,
    source: Path | None = None,
    trials: int = 30,
    seeds: tuple[int, ...] = (0, 1, 2),
) -> None:
    logging.basicConfig(format="%(message)s")
    logging.getLogger("aefs_rec.tuning").setLevel(logging.INFO)
    keep_freed_memory()
    search = tune(Config(data_config(data, source)), out / "search", trials)
    print(f"Trial {search.best + 1}: {flags_of(search.trials[search.best].values) or 'as given'}")
    best, tests = load_config(out / "search/best.toml"), []
    for seed in seeds:
        run = out / f"trial-{search.best + 1}-seed-{seed}"
        tests.append(train(best.updated({"train": {"seed": seed}}), run)["test"])
    for metric in ("auc", "logloss") if seeds else ():
        values = [test[metric] for test in tests]
        print(f"Test {metric}: {mean(values):.4f} (from {min(values):.4f} to {max(values):.4f})")


if __name__ == "__main__":
    tyro.cli(main, description=__doc__)
