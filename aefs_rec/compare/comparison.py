"""Trains every model on every seed, on one prepared data set, and writes the report."""

import logging
import statistics
import time
from collections.abc import Iterator
from contextlib import closing, suppress
from itertools import islice, product
from pathlib import Path, PurePath
from statistics import fmean
from typing import Any

import msgspec
from msgspec.structs import replace

from aefs_rec.compare.contenders import Contender, list_contenders
from aefs_rec.compare.equal_memory import equal_memory_controls
from aefs_rec.compare.paired import Difference, difference, estimate, measure
from aefs_rec.compare.report import render_page
from aefs_rec.compare.verdict import Model, Results, Trial, decide, measured
from aefs_rec.config.commands import CompareConfig
from aefs_rec.config.data import DataConfig
from aefs_rec.config.run import Config
from aefs_rec.config.training import Metric
from aefs_rec.data.files import check_not_input
from aefs_rec.data.prepared import FieldSubset, Prepared
from aefs_rec.distributed.process import own_cores
from aefs_rec.distributed.world import World, join_world
from aefs_rec.errors import UserError
from aefs_rec.features.block import Block
from aefs_rec.serving.scorer import SCORING_ROWS
from aefs_rec.storage import write_json, write_whole
from aefs_rec.training.evaluate import TrainedRun, measure_rows
from aefs_rec.training.job import data_of_run, load_data, resolve_in, train_on
from aefs_rec.training.recipe import CHOSEN, share_to_keep
from aefs_rec.training.run_folder import RunFolder

logger = logging.getLogger(__name__)

MARKER = ".comparison"
TIMED_BATCHES, TIMED_PASSES = 8, 3


class _Record(msgspec.Struct):
    """Written last into a run folder, so that a finished trial is not even opened again."""

    config: Config
    data_fingerprint: str
    trial: dict[str, Any]


def run_trial(world: World, config: Config, data: Prepared, root: Path, name: str) -> Trial:
    out = root / name
    folder, file = RunFolder(out, config.model.backbones), out / "trial.json"
    wanted = resolve_in(out, config, data, world)

    def finished() -> Trial | dict[str, Any] | None:
        """The trial or, if its record lacks a figure, the metrics from which to measure it anew."""
        with suppress(OSError, msgspec.DecodeError, UserError):
            record = msgspec.json.decode(file.read_bytes(), type=_Record)
            same = record.config == wanted == folder.config()
            if same and record.data_fingerprint == data.fingerprint:
                with suppress(msgspec.ValidationError):
                    return msgspec.convert(record.trial, Trial)
                return folder.metrics()
        return None

    if isinstance(found := world.on_first(finished), Trial):
        return found
    metrics = found or train_on(world, config, data, out)
    config = world.on_first(folder.config)  # with the recipe that the run chose
    with closing(TrainedRun(folder, world)) as run:
        trial = _figures(run, config, data, metrics | {"run": name})
    record = msgspec.json.encode(_Record(config, data.fingerprint, msgspec.to_builtins(trial)))
    world.on_first(lambda: write_whole(file, record))
    return trial


def _figures(run: TrainedRun, config: Config, data: Prepared, metrics: dict[str, Any]) -> Trial:
    widths, schema = run.pipeline.tables.widths, run.pipeline.schema
    cost, rates, search = metrics["cost"], metrics["selection"]["rates"], metrics.get("search", {})
    main, aux = widths["main"], widths.get("aux", 0)
    held = main * (config.model.wide_share or 1)
    activated = sum(field.rows * (rates[field.name] * held + aux) for field in data.schema.fields)
    read = FieldSubset(data, schema.names)
    return Trial(
        seed=config.train.seed,
        run=metrics["run"],
        ranks=metrics["world_size"],
        device=metrics["device"],
        recipe={key: getattr(config.train, key) for key in (*CHOSEN, "table_optimizer")},
        valid_logloss=metrics["valid"]["logloss"],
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
            "scoring_seconds_per_sample": _scoring_time(run, read),
            "training_seconds": metrics["samples"] / metrics["samples_per_second"]
            + search.get("seconds", 0),
        },
        warnings=metrics["warnings"],
        measured={
            split: measure_rows(run.pipeline, _blocks(run, read, split), lambda: None, measure)
            for split in ("valid", "test")
        },
    )


def _blocks(run: TrainedRun, data: Prepared, split: str) -> Iterator[Block]:
    rank, size = run.pipeline.world.rank, run.pipeline.world.size
    return data.batches(split, SCORING_ROWS * size, rank=rank, world_size=size)


def _scoring_time(run: TrainedRun, data: Prepared) -> float:
    """From encoded rows in memory to logits, for each row."""
    world = run.pipeline.world
    blocks = list(islice(_blocks(run, data, "valid"), TIMED_BATCHES))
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
        data.require_held_out()
        with own_cores(world):
            return _compare_on(world, config, plan, data, out)


def _compare_on(
    world: World, config: Config, plan: CompareConfig, data: Prepared, out: Path
) -> Results:
    contenders = list_contenders(config, plan, data.schema, share_to_keep(data, world))
    seeds = list(dict.fromkeys(plan.seeds))
    world.on_first(lambda: _claim(out, config.data))
    trials: dict[str, list[Trial]] = {}

    def run(one: Contender, seed: int) -> None:
        done = sum(map(len, trials.values()))
        logger.info(
            "Run %d of %d: %r, seed %d", done + 1, len(seeds) * len(contenders), one.label, seed
        )
        seeded = one.config.updated({"train": {"seed": seed}})
        own = world.patiently(lambda: load_data(seeded.data)) if one.min_count else data
        trial = run_trial(world, seeded, own, out, f"runs/{one.folder}/seed-{seed}")
        trials.setdefault(one.label, []).append(trial)

    # Seed by seed, so that a slow spell of the machine does not fall on one model's timings.
    for one in contenders:
        run(one, seeds[0])
    # The first seed sizes the controls, so that they stay the same when seeds are added.
    first = [(one.config, trials[one.label][0]) for one in contenders]
    sized = world.patiently(
        lambda: None if world.rank else equal_memory_controls(plan, data, first)
    )
    controls, left_out = world.gather(sized)[0] or ([], {})
    contenders += controls
    for one in controls:
        run(one, seeds[0])
    for seed, one in product(seeds[1:], contenders):
        run(one, seed)
    table_rows = {field.name: field.rows for field in data.schema.fields}
    models = [
        _summarise(one, _reference(one, contenders, plan), trials, config, plan, table_rows)
        for one in contenders
    ]
    results = Results(
        title=plan.title,
        verdict=decide(models, plan),
        metric=models[0].trials[0].metric,
        tolerance=plan.tolerance,
        cost=plan.cost,
        seeds=seeds,
        data=config.data.path and PurePath(config.data.path).name,
        rows=data.rows,
        table_rows=table_rows,
        models=[
            replace(one, trials=[replace(trial, measured={}) for trial in one.trials])
            for one in models
        ],
        left_out=left_out,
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

    def change(metric: Metric) -> Difference | None:
        sides = (measured(side, "test", metric) for side in (own, other))
        return None if reference is contender else difference(*sides)

    cost, dim = _means([trial.cost for trial in own]), base.model.dim
    cost["delta_pae"] = 1 - cost["values_per_sample"] / (len(table_rows) * dim)
    cost["delta_pae_by_size"] = 1 - cost["activated_parameters"] / (sum(table_rows.values()) * dim)
    published = plan.published.get(base.data.format, {}) if base.data.format else {}
    return Model(
        name=contender.name,
        label=contender.label,
        settings=contender.config.model,
        min_count=contender.min_count,
        auc=estimate([one.auc for one in own]),
        logloss=estimate([one.logloss for one in own]),
        valid_logloss=estimate([one.valid_logloss for one in own]),
        valid_auc=estimate([one.valid_auc for one in own]),
        reference=reference.label,
        auc_difference=change("auc"),
        logloss_difference=change("logloss"),
        cost=cost,
        selection=_means([trial.selection for trial in own]),
        published=published.get(contender.label),
        trials=own,
    )


def _means(by_seed: list[dict[str, float]]) -> dict[str, float]:
    return {key: fmean(figures[key] for figures in by_seed) for key in by_seed[0]}
