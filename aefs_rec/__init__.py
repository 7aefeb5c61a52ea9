"""Click-through-rate training with adaptive early feature selection, on TorchRec."""

import os
import sys
from importlib import import_module
from types import ModuleType
from typing import TYPE_CHECKING, Any

from aefs_rec.distributed.process import keep_root_logger

if TYPE_CHECKING:
    from aefs_rec.config.run import Config as Config
    from aefs_rec.config.run import load_config as load_config
    from aefs_rec.distributed.planner import SelectiveSharder as SelectiveSharder
    from aefs_rec.errors import UserError as UserError
    from aefs_rec.features.multi_value import split_multi_value as split_multi_value
    from aefs_rec.module.collection import (
        SelectiveEmbeddingBagCollection as SelectiveEmbeddingBagCollection,
    )
    from aefs_rec.module.collection import convert as convert
    from aefs_rec.module.unsharded import unshard as unshard
    from aefs_rec.serving.predictor import Predictor as Predictor
    from aefs_rec.training.job import train as train

# Imported on first use, so that serving never loads TorchRec and `aefs --help` loads nothing.
_HOMES = {
    "Config": "config.run",
    "load_config": "config.run",
    "UserError": "errors",
    "split_multi_value": "features.multi_value",
    "SelectiveEmbeddingBagCollection": "module.collection",
    "convert": "module.collection",
    "unshard": "module.unsharded",
    "SelectiveSharder": "distributed.planner",
    "Predictor": "serving.predictor",
    "train": "training.job",
}
__all__ = [*_HOMES]
_INDUCTOR_CACHE = "TORCHINDUCTOR_CACHE_DIR"
"""Importing TorchRec exports its default. torch does so again whenever it needs it."""


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'aefs_rec' has no attribute {name!r}")
    was_set = _INDUCTOR_CACHE in os.environ
    with keep_root_logger():
        module = import_module(f"aefs_rec.{_HOMES[name]}")
    if not was_set:
        os.environ.pop(_INDUCTOR_CACHE, None)
    globals()[name] = getattr(module, name)
    return globals()[name]


class _Package(ModuleType):
    def __setattr__(self, name: str, value: object) -> None:
        # Importing the script `aefs_rec.train` would bind it here, in place of the function.
        if not (name in _HOMES and isinstance(value, ModuleType)):
            super().__setattr__(name, value)


sys.modules[__name__].__class__ = _Package
