"""Click-through-rate training with adaptive early feature selection, on TorchRec."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from aefs_rec.config.run import Config as Config
    from aefs_rec.config.run import load_config as load_config
    from aefs_rec.distributed.planner import SelectiveSharder as SelectiveSharder
    from aefs_rec.errors import UserError as UserError
    from aefs_rec.features.multi_value import split_multi_value as split_multi_value
    from aefs_rec.module import (
        SelectiveEmbeddingBagCollection as SelectiveEmbeddingBagCollection,
    )
    from aefs_rec.serving.predictor import Predictor as Predictor
    from aefs_rec.training.job import train as train

# Imported on first use, so that serving never loads TorchRec and `aefs --help` loads nothing.
_HOMES = {
    "Config": "config.run",
    "load_config": "config.run",
    "UserError": "errors",
    "split_multi_value": "features.multi_value",
    "SelectiveEmbeddingBagCollection": "module",
    "SelectiveSharder": "distributed.planner",
    "Predictor": "serving.predictor",
    "train": "training.job",
}
__all__ = [*_HOMES]


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'aefs_rec' has no attribute {name!r}")
    return getattr(import_module(f"aefs_rec.{_HOMES[name]}"), name)
