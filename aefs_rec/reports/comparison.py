"""Trains every model on every seed, on one prepared data set, and writes the report."""

import logging
from itertools import product
from pathlib import Path, PurePath
from statistics import fmean

import msgspec

from aefs_rec.config.compare import CompareConfig
from aefs_rec.config.run import Config
from aefs_rec.data.prepared import Prepared
from aefs_rec.errors import UserError
from aefs_rec.parallel.allocator import keep_freed_memory
from aefs_rec.parallel.world import World, join_world
from aefs_rec.reports.contenders import Contender, list_contenders
from aefs_rec.reports.page import render_page
from aefs_rec.reports.results import Difference, Model, Results, Trial
from aefs_rec.reports.statistics import difference, estimate
from aefs_rec.reports.trial import run_trial
from aefs_rec.reports.verdict import decide
from aefs_rec.training.durable import write_whole
from aefs_rec.training.job import load_data

logger = logging.getLogger(__name__)

MARKER = ".comparison"


def compare(config: Config, plan: CompareConfig, out: Path) -> Results:
    """Run, or resume, the comparison in `out`, on whatever ranks were started."""
    keep_freed_memory()
    with join_world(config.train.device, config.train.timeout) as world:
        return compare_on(world, config, plan, world.patiently(lambda: load_data(config.data)), out)


def compare_on(
    world: World, config: Config, plan: CompareConfig, data: Prepared, out: Path
) -> Results:
    contenders, seeds = list_contenders(config, plan, data.schema), list(dict.fromkeys(plan.seeds))
    world.on_first(lambda: _claim(out))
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
    world.on_first(lambda: _write(results, out))
    return results


def _claim(out: Path) -> None:
    if any(out.glob("*")) and not (out / MARKER).exists():
        raise UserError(f"{out} holds files, but no comparison. Choose another --out.")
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
    own = trials[contender.label]

    def values(figure: str, label: str = contender.label) -> list[float]:
        return [getattr(trial, figure) for trial in trials[label]]

    def against_reference(figure: str) -> Difference | None:
        if reference is contender:
            return None
        return difference(values(figure), values(figure, reference.label))

    cost, dim = _means([trial.cost for trial in own]), base.model.dim
    cost["delta_pae"] = 1 - cost["values_per_sample"] / (len(table_rows) * dim)
    cost["delta_pae_by_size"] = 1 - cost["activated_parameters"] / (sum(table_rows.values()) * dim)
    published = plan.published.get(base.data.format, {}) if base.data.format else {}
    return Model(
        name=contender.name,
        label=contender.label,
        settings=contender.config.model,
        auc=estimate(values("auc")),
        logloss=estimate(values("logloss")),
        valid_auc=estimate(values("valid_auc")),
        reference=reference.label,
        auc_difference=against_reference("auc"),
        logloss_difference=against_reference("logloss"),
        cost=cost,
        selection=_means([trial.selection for trial in own]),
        published=published.get(contender.label),
        trials=own,
    )


def _means(by_seed: list[dict[str, float]]) -> dict[str, float]:
    return {key: fmean(figures[key] for figures in by_seed) for key in by_seed[0]}


def _write(results: Results, out: Path) -> None:
    write_whole(out / "report.html", render_page(results).encode())
    write_whole(out / "results.json", msgspec.json.format(msgspec.json.encode(results)) + b"\n")
