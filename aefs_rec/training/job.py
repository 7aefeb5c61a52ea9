"""From a config to a finished run folder, on whatever ranks were started."""

import logging
import os
import time
from contextlib import closing
from pathlib import Path
from typing import Any

import msgspec

from aefs_rec.config.data import DataConfig
from aefs_rec.config.run import Config
from aefs_rec.data.prepare import cache_folder, prepare
from aefs_rec.data.prepared import Prepared
from aefs_rec.data.synthetic import SyntheticLog
from aefs_rec.errors import UserError
from aefs_rec.measure.quality import auc
from aefs_rec.parallel.allocator import keep_freed_memory
from aefs_rec.parallel.world import World, join_world
from aefs_rec.training.loop import Trainer
from aefs_rec.training.pipeline import Pipeline
from aefs_rec.training.recipe import resolve
from aefs_rec.training.run_folder import RunFolder

logger = logging.getLogger(__name__)


def train(config: Config, out: Path | str | None = None) -> dict[str, Any]:
    """Train, or resume the run in `out`. Returns what it writes to `metrics.json`."""
    keep_freed_memory()
    # Before the ranks meet, so that no collective can time out while the data is prepared.
    data = load_data(config.data)
    with join_world(config.train.device, config.train.timeout) as world:
        return train_on(world, config, data, Path(out or world.on_first(_new_folder)))


def load_data(config: DataConfig) -> Prepared:
    """The user's data or, without a path, the built-in synthetic log."""
    if config.path is None:
        if config.format or config.label or config.valid_path or config.test_path:
            raise UserError("The data settings describe a file, but --data.path names none.")
        logger.info("No --data.path: using the built-in SYNTHETIC click log.")
        config = SyntheticLog().write(cache_folder(config), config)
    return prepare(config)


def train_on(world: World, config: Config, data: Prepared, out: Path) -> dict[str, Any]:
    """`train`, for ranks that have met and data that is prepared."""
    config, folder = resolve(config, data.rows["train"], world.device), RunFolder(out)
    with closing(Pipeline(data.schema, config, world)) as pipeline:
        world.on_first(lambda: folder.claim(config, data))
        for line in data.assumptions:
            logger.info("%s", line)
        logger.info(
            f"Training {config.model.method} on {data.rows['train']:,} rows of {len(data.schema)} "
            f"fields ({data.schema.total_rows:,} table rows), {config.train.batch_size:,} a step, "
            f"on {world.size} {world.device.type} rank(s), into {out}."
        )
        metrics = msgspec.to_builtins(Trainer(pipeline, data, folder).run())
    metrics["run"] = str(out)
    metrics["data"]["synthetic"] = config.data.path is None
    if config.data.path is None:
        metrics["data"]["best_possible_auc"] = world.on_first(_best_synthetic_auc)
    world.on_first(lambda: folder.write_metrics(metrics))
    return metrics


def _best_synthetic_auc() -> float | None:
    labels, rates = SyntheticLog().truth("test")
    return auc(rates, labels)


def _new_folder() -> str:
    """TorchX's job name is the same after a restart, which then resumes the run."""
    job = os.environ.get("TORCHX_JOB_ID", "").rpartition("/")[2]
    return f"runs/{job or time.strftime('%Y%m%d-%H%M%S-') + str(os.getpid())}"
