"""The settings that follow from the data and the device."""

import logging
import math

import torch

from aefs_rec.config.run import Config
from aefs_rec.config.training import TrainConfig

logger = logging.getLogger(__name__)

STEPS_PER_EPOCH = 300
BATCH_SIZES = (64, 4096)


def resolve(config: Config, train_rows: int, device: torch.device) -> Config:
    """The config as it will run, which repeats the run on any number of ranks."""
    changes: dict[str, object] = {}
    if config.train.batch_size is None:
        size = 2 ** round(math.log2(train_rows / STEPS_PER_EPOCH))
        changes["batch_size"] = min(max(size, BATCH_SIZES[0]), BATCH_SIZES[1])
    if config.train.table_optimizer == "adam" and device.type == "cpu":
        default = TrainConfig()
        for key in ("table_optimizer", "table_learning_rate", "table_eps"):
            changes[key] = getattr(default, key)
        logger.info(
            "FBGEMM has no Adam on CPU, so the tables use %s at rate %g with eps %g instead.",
            default.table_optimizer,
            default.table_learning_rate,
            default.table_eps,
        )
    return config.updated({"train": changes})
