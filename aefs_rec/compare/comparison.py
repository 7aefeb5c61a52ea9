"""Trains every model on every seed, on one prepared data set, and writes the report."""

import logging
import statistics
import time
from contextlib import closing, suppress
from itertools import islice, product
from pathlib import Path, PurePath
from statistics import fmean
from typing import Any

import msgspec

from aefs_rec.compare.contenders import Contender, list_contenders
from aefs_rec.compare.report import render_page
from aefs_rec.compare.verdict import Model, Results, Trial, decide, difference, estimate
from aefs_rec.config.commands import CompareConfig
from aefs_rec.config.data import DataConfig
from aefs_rec.config.run import Config
from aefs_rec.data.files import check_not_input
from aefs_rec.data.prepared import FieldSubset, Prepared
from aefs_rec.distributed.process import own_cores
from aefs_rec.distributed.world import World, join_world
from aefs_rec.errors import UserError
from aefs_rec.serving.scorer import SCORING_ROWS
from aefs_rec.storage import write_json, write_whole
from aefs_rec.training.evaluate import TrainedRun
from aefs_rec.training.job import data_of_run, resolve_in, train_on
from aefs_rec.training.run_folder import RunFolder

logger = logging.getLogger(__name__)

MARKER = ".comparison"
TIMED_BATCHES, TIMED_PASSES = 8, 3


class _Record(msgspec.Struct):
    """Written last into a run folder, so that a finished trial is not even opened again."""

    config: Config
    data_fingerprint: str
    trial: Trial


def run_trial(world: World, config: Config, data: Prepared, root: Path, name: str) -> Trial:
    out = root / name
    config, file = resolve_in(out, config, data, world), out / "trial.json"

    folder = RunFolder(out, config.model.backbones)

    def finished() -> Trial | None:
        with suppress(OSError, msgspec.DecodeError, UserError):
            record = msgspec.json.decode(file.read_bytes(), type=_Record)
            same = record.config == config == folder.config()
            if same and record.data_fingerprint == data.fingerprint:
                return record.trial
        return None

    if trial := world.on_first(finished):
        return trial
    metrics = train_on(world, config, data, out)
    config = resolve_in(out, config, data, world)  # now with the recipe that the run chose
    with closing(TrainedRun(folder, world)) as run:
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
        warnings=metrics["warnings"],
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


def compare(config: Config, plan: CompareConfig, out: Path) -> Results:
    """Run, or resume, the comparison in `out`, on whatever ranks were started."""
    with join_world(config.train.device, config.train.timeout) as world:
        earlier_run = min(out.glob("runs/*/seed-*"), default=None)
        data = world.patiently(lambda: data_of_run(config, earlier_run))
        with own_cores(world):
            return _compare_on(world, config, plan, data, out)


def _compare_on(
    world: World, config: Config, plan: CompareConfig, data: Prepared, out: Path
) -> Results:
    contenders, seeds = list_contenders(config, plan, data.schema), list(dict.fromkeys(plan.seeds))
    world.on_first(lambda: _claim(out, config.data))
    trials: dict[str, list[Trial]] = {one.label: [] for one in contenders}
    # Seed by seed, so that a slow spell of the machine does not fall on one model's timings.
    for number, (seed, one) in enumerate(product(seeds, contenders), 1):
        logger.info("Run %d of %d: %r, seed %d", number, len(seeds) * len(trials), one.label, seed)
        seeded = one.config.updated({"train": {"seed": seed}})
        folder = f"runs/{one.folder}/seed-{seed}"
        trials[one.label].append(run_trial(world, seeded, data, out, folder))
    table_rows = {field.name: field.rows for field in data.schema.fields}
    models = [
        _summarise(one, _reference(one, contenders, plan), trials, config, plan, table_rows)
        for one in contenders
    ]
    results = Results(
        title=plan.title,
        verdict=decide(models, plan.tolerance, plan.cost),
        tolerance=plan.tolerance,
        cost=plan.cost,
        seeds=seeds,
        data=config.data.path and PurePath(config.data.path).name,
        rows=data.rows,
        table_rows=table_rows,
        models=models,
    )
    world.on_first(lambda: write_whole(out / "report.html", render_page(results).encode()))
    world.on_first(lambda: write_json(out / "results.json", results))
    return results


def _claim(out: Path, data: DataConfig) -> None:
    if any(out.glob("*")) and not (out / MARKER).exists():
        raise UserError(f"{out} holds files, but no comparison. Choose another --out.")
    check_not_input(out, *data.locations)
    try:
        out.mkdir(parents=True, exist_ok=True)
        (out / MARKER).touch()
    except OSError as error:
        raise UserError(f"Cannot use {out} as the comparison's folder: {error}") from None


def _reference(contender: Contender, everyone: list[Contender], plan: CompareConfig) -> Contender:
    """On the same backbone, where there is one."""
    wanted, backbone = plan.reference or "none", contender.config.model.backbone
    return min(
        everyone, key=lambda one: (one.name != wanted, one.config.model.backbone != backbone)
    )


def _summarise(
    contender: Contender,
    reference: Contender,
    trials: dict[str, list[Trial]],
    base: Config,
    plan: CompareConfig,
    table_rows: dict[str, int],
) -> Model:
    own, other = trials[contender.label], trials[reference.label]
    aucs, losses = [one.auc for one in own], [one.logloss for one in own]
    compared = reference is not contender
    cost, dim = _means([trial.cost for trial in own]), base.model.dim
    cost["delta_pae"] = 1 - cost["values_per_sample"] / (len(table_rows) * dim)
    cost["delta_pae_by_size"] = 1 - cost["activated_parameters"] / (sum(table_rows.values()) * dim)
    published = plan.published.get(base.data.format, {}) if base.data.format else {}
    return Model(
        name=contender.name,
        label=contender.label,
        settings=contender.config.model,
        auc=estimate(aucs),
        logloss=estimate(losses),
        valid_auc=estimate([one.valid_auc for one in own]),
        reference=reference.label,
        auc_difference=difference(aucs, [one.auc for one in other]) if compared else None,
        logloss_difference=difference(losses, [one.logloss for one in other]) if compared else None,
        cost=cost,
        selection=_means([trial.selection for trial in own]),
        published=published.get(contender.label),
        trials=own,
    )


def _means(by_seed: list[dict[str, float]]) -> dict[str, float]:
    return {key: fmean(figures[key] for figures in by_seed) for key in by_seed[0]}
