"""From a config to a finished run folder, on whatever ranks were started."""

import gc
import logging
import os
import time
from collections.abc import Callable
from contextlib import AbstractContextManager, closing, nullcontext, suppress
from pathlib import Path
from typing import Any

import msgspec
import torch
from msgspec.structs import replace

from aefs_rec.config.data import DataConfig
from aefs_rec.config.run import Config
from aefs_rec.data.history import History
from aefs_rec.data.prepare import cache_folder, prepare
from aefs_rec.data.prepared import Prepared
from aefs_rec.data.synthetic import SyntheticLog
from aefs_rec.distributed.world import World, join_world
from aefs_rec.embedding.layout import RowLayout
from aefs_rec.errors import UserError
from aefs_rec.features.encoder import Recipe
from aefs_rec.metrics import auc
from aefs_rec.storage import local_path
from aefs_rec.training.checkpoint import saved_steps
from aefs_rec.training.evaluate import ShardedScorer
from aefs_rec.training.lineage import Start, add_lineage
from aefs_rec.training.main_rows import can_earn, grown, with_share
from aefs_rec.training.pipeline import Pipeline
from aefs_rec.training.recipe import CHOSEN, OCCURRENCES, adapt, filled, resolve
from aefs_rec.training.run_folder import RunFolder
from aefs_rec.training.stages import run_any_search
from aefs_rec.training.trainer import Trainer, Watch
from aefs_rec.training.warm_start import check_warm_start

logger = logging.getLogger(__name__)


def train(config: Config, out: Path | str | None = None) -> dict[str, Any]:
    """Train, or resume the run in `out`. Returns what it writes to `metrics.json`.

    Uses the default process group if there is one, and leaves the process as it found it.
    """
    gpus = range(torch.cuda.device_count() if torch.cuda.is_available() else 0)
    with torch.random.fork_rng(gpus, device_type="cuda"), torch.enable_grad():
        metrics = run_job(config, out)
    gc.collect()  # TorchRec's reference cycles hold the tables, and our groups' threads
    return metrics


def run_job(
    config: Config,
    out: Path | str | None,
    tuning: Callable[[World], AbstractContextManager[object]] = nullcontext,
    source: Path | None = None,
) -> dict[str, Any]:
    """`train`, for a program that owns its process. `tuning` is entered once the data is ready.

    `source` is the file from which the config was read, and which is never written.
    """
    out = out and local_path(out)
    with join_world(config.train.device, config.train.timeout) as world:
        data = world.patiently(lambda: data_of_run(config, out))
        with tuning(world):
            return train_on(
                world, config, data, Path(out or world.on_first(_new_folder)), source=source
            )


def data_of_run(config: Config, out: Path | str | None, cluster: str | None = None) -> Prepared:
    """A run that kept no history goes on with the fields and the split that it began with."""
    # After a search, only the search's own run has all the fields.
    folders = [RunFolder(path) for path in ((Path(out) / "search", Path(out)) if out else ())]
    run = next(filter(RunFolder.has_begun, folders), None)
    if run and run.repeats_its_preparation(config.data):
        return _prepare_again(run, config.data, 2**62, cluster)
    data = load_data(config.data, earlier := earlier_history(config, out), None, None, cluster)
    if run is None or config.data.fields:
        return data
    with suppress(UserError):  # The run's folder will say what differs.
        if data.fingerprint != (began_with := run.identity().data_fingerprint):
            # Another release may have inferred other fields.
            fields = (
                replace(f, min_count=None, hash_rows=None) for f in run.encoder().recipe.fields
            )
            own = replace(config.data, fields=tuple(fields))
            again = load_data(own, earlier, None, None, cluster)
            return again if again.fingerprint == began_with else data
    return data


def _prepare_again(
    run: RunFolder, config: DataConfig, rows: int, cluster: str | None = None
) -> Prepared:
    own = History(run.encoder())
    stored = own.encoder.recipe if run.identity().format_version == 1 else None
    return load_data(config, own, stored, rows, cluster)


def load_data(
    config: DataConfig,
    earlier: History | None = None,
    stored: Recipe | None = None,
    first_rows: int | None = None,
    cluster: str | None = None,
) -> Prepared:
    """The user's data or, without a path, the built-in synthetic log."""
    if config.path is None:
        if config.format or config.label or config.valid_path or config.test_path:
            raise UserError("The data settings describe a file, but --data.path names none.")
        logger.info("No --data.path: using the built-in SYNTHETIC click log.")
        config = SyntheticLog().write(cache_folder(config), config)
    return prepare(config, earlier, stored, first_rows, cluster)


def train_on(
    world: World,
    config: Config,
    data: Prepared,
    out: Path,
    watch: Watch | None = None,
    source: Path | None = None,
) -> dict[str, Any]:
    """`train`, for ranks that have joined and data that is prepared."""
    config = resolve_in(out, config, data, world)
    folder = RunFolder(out, config.model.backbones)
    _check_ranks_agree(world, config, data)
    world.on_first(lambda: folder.check_place(config.data))
    if not world.on_first(lambda: _stored_settings(out, config)):
        config = adapt(config, data, world)
    if search := run_any_search(world, config, data, folder, train_on):
        data = search.kept_data()
    start = None
    if config.train.warm_start and not world.on_first(folder.has_begun):
        earlier = RunFolder(local_path(config.train.warm_start), folder.backbones)
        check_warm_start(config, data, earlier, world)
        start = Start.measure(earlier, data, world).save
    resumes = world.on_first(lambda: bool(saved_steps(folder.checkpoints)))
    with (
        closing(Pipeline(data.schema, config, world, blank=resumes)) as pipeline,
        folder.held_by(world, config, data, start),
    ):
        if search:
            pipeline.method.take_over(search, pipeline.tables)
        trainer = Trainer(pipeline, data, folder, watch)
        world.on_first(lambda: folder.record(config, source))
        for line in data.assumptions:
            logger.info("%s", line)
        logger.info(
            f"Training {config.model.method} on {data.rows['train']:,} rows of {len(data.schema)} "
            f"fields ({data.schema.total_rows:,} table rows), {config.train.batch_size:,} a step, "
            f"on {world.size} {world.device.type} rank(s), into {out}."
        )
        metrics = msgspec.to_builtins(trainer.run())
        if search:
            search.add_figures(metrics, pipeline.tables.widths)
        metrics["warnings"] += data.warnings
        add_lineage(metrics, folder, ShardedScorer(pipeline), data)
        metrics["run"] = str(out)
        metrics["data"]["synthetic"] = config.data.path is None
        if config.data.path is None:
            metrics["data"]["best_possible_auc"] = world.on_first(_best_synthetic_auc)
        world.on_first(lambda: folder.write_metrics(metrics))
    return metrics


def earlier_history(config: Config, out: Path | str | None) -> History | None:
    """What a warm start goes on from. A run that has begun has its own copy."""
    if not config.train.warm_start:
        return None
    if out and (own := RunFolder(Path(out))).has_begun():
        return own.started_from()
    earlier = RunFolder(local_path(config.train.warm_start), config.model.backbones)
    history = earlier.history()
    return history if history.folder else _recovered(earlier, history, config.data)


def _recovered(run: RunFolder, history: History, today: DataConfig) -> History:
    """A run of 0.1.0 kept no history. Its rows give it again, if they still start a data path."""
    data, identity = run.config().data, run.identity()
    rows = run.last_metrics().get("data", {}).get("rows", {"train": 2**62})
    dealt = sum(n for split, n in rows.items() if not getattr(data, f"{split}_path", None))
    for path in dict.fromkeys([data.path, today.path]):
        with suppress(UserError):
            again = replace(data, path=path, cache=today.cache)
            found = _prepare_again(run, again, dealt)
            if found.fingerprint == identity.data_fingerprint:
                return History(history.encoder, found.folder)
    logger.warning(
        f"{run.path} has no record of its rows, and {data.path} no longer holds them. All rows "
        "count as new: leave out any that it trained on. Its counts and its catalogue are lost."
    )
    return history


def _check_ranks_agree(world: World, config: Config, data: Prepared) -> None:
    """Hosts without a shared cache each prepare their own copy of the data."""
    views = world.gather((data.fingerprint, config.model, config.train))
    for rank, view in enumerate(views):
        if view != views[0]:
            what = "data" if view[0] != views[0][0] else "settings"
            raise UserError(
                f"Rank {rank} has other {what} than rank 0. "
                "Every host needs the same input files and the same config."
            )


def _best_synthetic_auc() -> float | None:
    labels, rates = SyntheticLog().truth("test")
    return auc(rates, labels)


def _new_folder() -> str:
    """TorchX's job name is the same after a restart, which then resumes the run."""
    job = os.environ.get("TORCHX_JOB_ID", "").rpartition("/")[2]
    return f"runs/{job or time.strftime('%Y%m%d-%H%M%S-') + str(os.getpid())}"


def resolve_in(out: Path, config: Config, data: Prepared, world: World) -> Config:
    """`resolve`, but a run that is in `out` keeps what it chose, on whatever ranks it resumes."""
    if stored := world.on_first(lambda: _stored_settings(out, config)):
        config = filled(config, {key: getattr(stored.train, key) for key in CHOSEN})
        as_in_version_1 = stored.train.metric is None and config.train.metric == "logloss"
        if as_in_version_1:
            config = config.updated({"train": {"metric": None}})
    if "valid" in data.reused:  # Nothing would tell when a later pass begins to overfit.
        config = config.updated({"train": {"epochs": 1, "validations_per_epoch": 1}})
    if inherits := bool(config.train.warm_start and not stored):
        earlier = local_path(config.train.warm_start or "")
        stored = world.on_first(lambda: _stored_settings(earlier, config))
    if stored:
        unset = [key for key in ("keep", "direct") if getattr(config.model, key) is None]
        config = config.updated({"model": {key: getattr(stored.model, key) for key in unset}})
    if not can_earn(config):
        stored = None
    if stored and stored.model.narrow_only is not None and config.model.narrow_only is None:
        free = set(data.schema.names) - set(config.model.pinned)  # a warm start may change both
        names = [name for name in stored.model.narrow_only if name in free]
        config = config.updated({"model": {"narrow_only": names}})
    if stored and config.model.wide_share is None:
        config = config.updated({"model": {"wide_share": stored.model.wide_share}})
        if inherits and config.model.wide_share:
            config = world.on_first(lambda: grown(config, data, OCCURRENCES))
    if config.model.wide_share is not None:
        config = with_share(config, RowLayout.of(data.schema.total_rows).places)
    return resolve(config, data.rows["train"], world.device, world.size)


def _stored_settings(out: Path, config: Config) -> Config | None:
    run = RunFolder(out, config.model.backbones)
    for folder in (run, RunFolder(run.search, run.backbones)):
        with suppress(UserError):  # it is no run, or the folder will say what is wrong with it
            return folder.config()
    return None
