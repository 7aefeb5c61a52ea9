"""One model on one seed: its run, and the figures that a comparison takes from it."""

import statistics
import time
from contextlib import closing, suppress
from itertools import islice
from pathlib import Path
from typing import Any

import msgspec

from aefs_rec.config.run import Config
from aefs_rec.data.prepared import Prepared
from aefs_rec.data.subset import FieldSubset
from aefs_rec.errors import UserError
from aefs_rec.parallel.world import World
from aefs_rec.reports.results import Trial
from aefs_rec.serving.scorer import SCORING_ROWS
from aefs_rec.training.durable import write_whole
from aefs_rec.training.inference import TrainedRun
from aefs_rec.training.job import train_on
from aefs_rec.training.recipe import resolve
from aefs_rec.training.run_folder import RunFolder

TIMED_BATCHES, TIMED_PASSES = 8, 3


class _Record(msgspec.Struct):
    """Written last into a run folder, so that a finished trial is not even opened again."""

    config: Config
    data_fingerprint: str
    trial: Trial


def run_trial(world: World, config: Config, data: Prepared, root: Path, name: str) -> Trial:
    out = root / name
    config, file = resolve(config, data.rows["train"], world.device), out / "trial.json"

    def finished() -> Trial | None:
        with suppress(OSError, msgspec.DecodeError, UserError):
            record = msgspec.json.decode(file.read_bytes(), type=_Record)
            same = record.config == config == RunFolder(out).config()
            if same and record.data_fingerprint == data.fingerprint:
                return record.trial
        return None

    if trial := world.on_first(finished):
        return trial
    metrics = train_on(world, config, data, out)
    with closing(TrainedRun(RunFolder(out), world)) as run:
        trial = _figures(run, config, data, metrics | {"run": name})
    record = msgspec.json.encode(_Record(config, data.fingerprint, trial))
    world.on_first(lambda: write_whole(file, record))
    return trial


def _figures(run: TrainedRun, config: Config, data: Prepared, metrics: dict[str, Any]) -> Trial:
    widths, schema = run.pipeline.tables.widths, run.pipeline.schema
    cost, rates, search = metrics["cost"], metrics["selection"]["rates"], metrics.get("search", {})
    main, aux = widths["main"], widths.get("aux", 0)
    activated = sum(field.rows * (rates[field.name] * main + aux) for field in data.schema.fields)
    return Trial(
        seed=config.train.seed,
        run=metrics["run"],
        ranks=metrics["world_size"],
        device=metrics["device"],
        valid_auc=metrics["valid"]["auc"] or 0.5,  # a selector's half may hold one class only
        auc=metrics["test"]["auc"],
        logloss=metrics["test"]["logloss"],
        selection=rates,
        cost={
            "delta_el": cost["delta_el"],
            "values_per_sample": cost["main_lookups_per_sample"] * main + len(rates) * aux,
            "activated_parameters": activated * search.get("kept_values", 1),
            "rows_per_step": cost["main_rows_per_step"] + cost["all_rows_per_step"] * bool(aux),
            "bytes_read_per_step": 4
            * (cost["main_rows_per_step"] * main + cost["all_rows_per_step"] * aux),
            "bytes_sent_per_step": cost["bytes_per_step"],
            "table_bytes": sum(rank["weights"] + rank["optimizer"] for rank in metrics["memory"]),
            "training_seconds_per_sample": 1 / metrics["samples_per_second"],
            "scoring_seconds_per_sample": _scoring_time(run, FieldSubset(data, schema.names)),
            "training_seconds": metrics["samples"] / metrics["samples_per_second"]
            + search.get("seconds", 0),
        },
    )


def _scoring_time(run: TrainedRun, data: Prepared) -> float:
    """From encoded rows in memory to logits, for each row."""
    world = run.pipeline.world
    share = {"rank": world.rank, "world_size": world.size}
    blocks = list(islice(data.batches("valid", SCORING_ROWS * world.size, **share), TIMED_BATCHES))
    rows, passes = sum(world.gather(sum(map(len, blocks)))), []
    for _ in range(TIMED_PASSES):
        started = time.perf_counter()
        for scored in run.pipeline.score(iter(blocks)):
            scored.logits.cpu()  # waits for a GPU
        passes.append(time.perf_counter() - started)
    return max(world.gather(statistics.median(passes))) / rows
