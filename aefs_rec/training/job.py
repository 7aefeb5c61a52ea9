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

from aefs_rec.config.data import DataConfig
from aefs_rec.config.run import Config
from aefs_rec.config.training import TrainConfig
from aefs_rec.data.prepare import cache_folder, prepare
from aefs_rec.data.prepared import Prepared
from aefs_rec.data.synthetic import SyntheticLog
from aefs_rec.distributed.world import World, join_world
from aefs_rec.errors import UserError
from aefs_rec.features.encoder import Encoder, Recipe
from aefs_rec.metrics import auc
from aefs_rec.training.pipeline import Pipeline
from aefs_rec.training.recipe import CHOSEN, adapt, filled, resolve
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
) -> dict[str, Any]:
    """`train`, for a program that owns its process. `tuning` is entered once the data is ready."""
    with join_world(config.train.device, config.train.timeout) as world:
        data = world.patiently(lambda: data_of_run(config, out))
        with tuning(world):
            return train_on(world, config, data, Path(out or world.on_first(_new_folder)))


def data_of_run(config: Config, out: Path | str | None) -> Prepared:
    """A run of format version 1 goes on with the fields and the split that it began with."""
    # After a search, only the search's own run has all the fields.
    folders = [RunFolder(path) for path in ((Path(out) / "search", Path(out)) if out else ())]
    stored = next(filter(None, (one.version_1_recipe(config.data) for one in folders)), None)
    return load_data(config.data, earlier_encoder(config, out), stored)


def load_data(
    config: DataConfig, earlier: Encoder | None = None, stored: Recipe | None = None
) -> Prepared:
    """The user's data or, without a path, the built-in synthetic log."""
    if config.path is None:
        if config.format or config.label or config.valid_path or config.test_path:
            raise UserError("The data settings describe a file, but --data.path names none.")
        logger.info("No --data.path: using the built-in SYNTHETIC click log.")
        config = SyntheticLog().write(cache_folder(config), config)
    return prepare(config, earlier, stored)


def train_on(
    world: World, config: Config, data: Prepared, out: Path, watch: Watch | None = None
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
    if config.train.warm_start and not world.on_first(folder.is_run):
        earlier = RunFolder(Path(config.train.warm_start), folder.backbones)
        check_warm_start(config, data.schema, earlier, world)
    with (
        closing(Pipeline(data.schema, config, world)) as pipeline,
        folder.held_by(world, config, data),
    ):
        if search:
            pipeline.method.take_over(search, pipeline.tables)
        trainer = Trainer(pipeline, data, folder, watch)
        world.on_first(lambda: folder.record(config))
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
        metrics["run"] = str(out)
        metrics["data"]["synthetic"] = config.data.path is None
        if config.data.path is None:
            metrics["data"]["best_possible_auc"] = world.on_first(_best_synthetic_auc)
        world.on_first(lambda: folder.write_metrics(metrics))
    return metrics


def earlier_encoder(config: Config, out: Path | str | None) -> Encoder | None:
    """What a warm start extends. Once that run is gone, this run's own gives the same result."""
    if not config.train.warm_start:
        return None
    folders = [RunFolder(Path(path)) for path in (config.train.warm_start, out) if path]
    folder = next((one for one in folders if one.is_run()), folders[0])
    folder.identity()
    return folder.encoder()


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
        config = filled(config, {key: getattr(stored, key) for key in CHOSEN})
        if stored.metric is None and config.train.metric == "logloss":  # as runs of 0.1.0 stop
            config = config.updated({"train": {"metric": None}})
    return resolve(config, data.rows["train"], world.device, world.size)


def _stored_settings(out: Path, config: Config) -> TrainConfig | None:
    run = RunFolder(out, config.model.backbones)
    for folder in (run, RunFolder(run.search, run.backbones)):
        with suppress(UserError):  # it is no run, or the folder will say what is wrong with it
            return folder.config().train
    return None
