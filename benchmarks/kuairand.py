"""On KuaiRand: sequences against pooled lists, and one run of three tasks against a run for each.

python -m benchmarks.kuairand [--source FOLDER] [--sequences] [--seeds 0 1 2]
"""

import logging
import statistics
import time
import tomllib
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory

import tyro
from msgspec.structs import replace
from tabulate import tabulate

from aefs_rec.config.data import DataConfig
from aefs_rec.config.run import Config
from aefs_rec.data.infer_config import draft_config
from aefs_rec.data.prepare import prepare
from aefs_rec.distributed.process import keep_freed_memory
from aefs_rec.distributed.world import join_world
from aefs_rec.training.job import train_on
from benchmarks.datasets import data_config

LABELS = ("is_click", "long_view", "is_like")
RUNS = (*LABELS, "shared-bottom", "mmoe", "drafted")


@dataclass
class Flags:
    source: Path | None = None
    """Holds kuairand/. Without it, AEFS_DATA."""
    runs: tuple[str, ...] = RUNS
    sequences: bool = False
    """Attend to the three histories, in place of pooling them."""
    seeds: tuple[int, ...] = (0, 1, 2)


def config_of(run: str, data: DataConfig, sequences: bool) -> Config:
    if run == "drafted":  # as by `aefs init`, from the folder
        text = draft_config(DataConfig(str(Path(data.path).parent), label=LABELS))
        return Config().updated(tomllib.loads(text))
    if sequences:
        fields = (
            replace(f, kind="sequence", target=f.table) if f.table else f for f in data.fields
        )
        data = replace(data, fields=tuple(fields))
    if run in LABELS:
        return Config(replace(data, label=run))
    return Config(replace(data, label=LABELS)).updated({"model": {"multi_task": run}})


def main() -> None:
    flags = tyro.cli(Flags, description=__doc__)
    logging.disable(logging.WARNING)
    keep_freed_memory()
    rows = []
    with join_world("cpu") as world:
        for run in flags.runs:
            config = config_of(run, data_config("kuairand", flags.source), flags.sequences)
            data, figures = prepare(config.data), []
            for seed in flags.seeds:
                with TemporaryDirectory() as folder:
                    start, seeded = time.process_time(), config.updated({"train": {"seed": seed}})
                    metrics = train_on(world, seeded, data, Path(folder, "run"))
                tasks = metrics["test"].get("tasks") or {config.data.first_label: metrics["test"]}
                cost = {"Steps": metrics["steps"], "CPU seconds": time.process_time() - start}
                figures.append({name: one["auc"] for name, one in tasks.items()} | cost)
                print(run, seed, figures[-1], flush=True)
            means = {key: statistics.mean(one[key] for one in figures) for key in figures[0]}
            rows.append({"Run": run} | dict.fromkeys(LABELS) | means)
    print(tabulate(rows, "keys", "github", floatfmt=".4g"))


if __name__ == "__main__":
    main()
