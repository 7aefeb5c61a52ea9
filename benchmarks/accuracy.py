"""Trains each method with default settings, and prints the accuracy tables of docs/accuracy.md.

    python -m benchmarks.accuracy --source DIR [--table ablations]

DIR holds the real data sets, as that page lists them.
"""

import json
import tempfile
import time
from contextlib import ExitStack, closing
from dataclasses import dataclass
from pathlib import Path
from statistics import mean, stdev
from typing import Literal
from unittest.mock import patch

import numpy as np
import tyro
from tabulate import tabulate

from aefs_rec.config.data import DataConfig
from aefs_rec.config.run import Config
from aefs_rec.data.prepare import prepare
from aefs_rec.data.prepared import Prepared
from aefs_rec.data.synthetic import CONTEXT, SyntheticLog
from aefs_rec.distributed.process import keep_freed_memory, own_cores
from aefs_rec.distributed.world import World, join_world
from aefs_rec.training import recipe
from aefs_rec.training.evaluate import TrainedRun
from aefs_rec.training.job import resolve_in, train_on
from aefs_rec.training.pipeline import Pipeline
from aefs_rec.training.run_folder import RunFolder
from benchmarks.datasets import NAMES, REAL, SYNTHETIC, data_config

# A variant is [model] settings, or else one of the constants that have no setting.
CONTROLS = {"none": {"method": "none"}, "aefs": {}, "static": {"method": "static"}}
CONTROLS["random"] = {"method": "random"}
PEERS = ("logistic regression", "LightGBM")
METHODS = dict.fromkeys(REAL, CONTROLS | dict.fromkeys(PEERS)) | {
    **dict.fromkeys(("criteo-2", "synthetic", "shop"), CONTROLS),
    "synthetic-lists": {"none": {"method": "none"}, "aefs, budget 0.5": {"budget": 0.5}},
}
ABLATIONS = {
    "aefs": {},
    "no fill": {"fill": False},
    "direct term": {"direct": True},
    "no warm-up": {"warmup_steps": 0},
    "one rate for both tables": {"aefs_rec.training.pipeline.MOST_AUX_PACE": 1.0},
    "main rows for repeats": {"narrow_only": []},
    "main rows for all ids": {"wide_share": 1.0},
    "no departures": {"aefs_rec.selection.aefs.OUTPUT_SCALE": 0.0},
    "published controller": {"controller": "adafs"},
}


@dataclass
class Flags:
    source: Path | None = None
    """Without it, AEFS_DATA."""
    table: Literal["methods", "ablations"] = "methods"
    """Methods are measured on test rows, and ablations on validation rows."""
    data: tuple[str, ...] = NAMES
    only: tuple[str, ...] = ()
    """Rows of the table, such as none or LightGBM. Without it, all."""
    seeds: tuple[int, ...] = (0, 1, 2)
    model: str = "{}"
    """More settings under [model] for every row, as JSON."""
    out: Path | None = None
    """A file for every run's figures, as JSON lines."""


def planted_share(pipeline: Pipeline, data: Prepared, log: SyntheticLog) -> float:
    """The share of the test rows' planted fields that were selected, over all ranks."""
    tables = [table for table, _ in log.blocks("test")]
    contexts = np.concatenate(
        [t[CONTEXT] if log.contexts > 1 else np.zeros(len(t), int) for t in tables]
    )
    columns = [data.schema.names.index(name) for name in log.names]
    masks = [scored.choice.mask for scored in pipeline.score(data.batches("test", 8192))]
    if masks[0] is None:
        return 1.0
    selected = np.concatenate([mask.cpu().numpy() for mask in masks])[:, columns]
    return float(selected[log.planted_fields[contexts]].mean())


def run(world: World, name: str, files: DataConfig, variant: dict, seed: int) -> dict:
    constants = {key: value for key, value in variant.items() if "." in key}
    model = {key: value for key, value in variant.items() if key not in constants}
    config, data = Config(files).updated({"model": model, "train": {"seed": seed}}), prepare(files)
    with tempfile.TemporaryDirectory() as folder, ExitStack() as stack:
        for constant, value in constants.items():
            stack.enter_context(patch(constant, value))
        started = time.process_time()
        config = recipe.adapt(resolve_in(Path(folder), config, data, world), data, world)
        adapted = time.process_time()
        metrics = train_on(world, config, data, Path(folder))
        metrics["cpu_seconds"] = time.process_time() - started
        metrics["adapting_adds"] = (adapted - started) / (time.process_time() - adapted)
        metrics["model"] = config.settings()["model"]
        metrics["table_rate"] = config.train.table_rate
        if name in SYNTHETIC:
            with closing(TrainedRun(RunFolder(Path(folder)), world)) as trained:
                metrics["planted"] = planted_share(trained.pipeline, data, SYNTHETIC[name])
    return metrics


def row(runs: list[dict], split: str) -> dict[str, str]:
    aucs = [run[split]["auc"] for run in runs]
    figures = {
        "AUC": f"{mean(aucs):.4f}" + (f" ± {stdev(aucs):.4f}" if len(runs) > 1 else ""),
        "Log loss": f"{mean(run[split]['logloss'] for run in runs):.4f}",
        "Predicted / true": f"{mean(run[split]['calibration'] for run in runs):.3f}",
        "CPU seconds": f"{mean(run['cpu_seconds'] for run in runs):.0f}",
    }
    if "cost" not in runs[0]:
        return figures
    costs = [run["cost"] for run in runs]
    return figures | {
        "Table rate": f"{runs[0]['table_rate']:g}",
        "Adapting adds": f"{mean(run['adapting_adds'] for run in runs):.0%}",
        "Memory": f"{mean(cost['table_memory'] for cost in costs):.1%}",
        "Main rows": f"{mean(c['main_rows_per_step'] / c['all_rows_per_step'] for c in costs):.1%}",
        "Variation": f"{mean(run['selection']['variation'] for run in runs):.0%}",
        "Planted": f"{mean(run['planted'] for run in runs):.0%}" if "planted" in runs[0] else "",
    }


def main() -> None:
    flags = tyro.cli(Flags, description=__doc__)
    split = "test" if flags.table == "methods" else "valid"
    keep_freed_memory()
    with join_world() as world, own_cores(world):
        for name in flags.data:
            files, rows = data_config(name, flags.source), []
            for title, variant in (METHODS[name] if split == "test" else ABLATIONS).items():
                if flags.only and title not in flags.only:
                    continue
                if title in PEERS:
                    from benchmarks.peers import run_peer  # a GPU host may lack their libraries

                    runs = [run_peer(title, files)]
                else:
                    variant = variant | json.loads(flags.model)
                    runs = [run(world, name, files, variant, seed) for seed in flags.seeds]
                rows.append({name: title} | row(runs, split))
                if flags.out:
                    with flags.out.open("a") as file:
                        print(json.dumps({"data": name, "variant": title, "runs": runs}), file=file)
            print(tabulate(rows, "keys", "github", disable_numparse=True), end="\n\n", flush=True)


if __name__ == "__main__":
    main()
