"""Ways to choose the fields of a sample. None of them knows where the tables are."""

from pkgutil import resolve_name

import torch

from aefs_rec.config.model import METHODS, ModelConfig
from aefs_rec.features.schema import Schema
from aefs_rec.selection.base import Clock, Method, Search


def method_class(config: ModelConfig) -> type[Method]:
    """Of a method that searches and then retrains, its `Search`."""
    published = config.method == "aefs" and config.controller != "gain"
    return resolve_name(f"{__name__}.{'aefs:Published' if published else METHODS[config.method]}")


def build_method(schema: Schema, config: ModelConfig, seed: int) -> Method:
    """The stage that `config` names, in evaluation mode. Its weights follow from the seed."""
    kind = method_class(config)
    if issubclass(kind, Search) and config.stage != "search":
        kind = kind.retrained
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(seed)
        method = kind(schema, config)
    method.clock = Clock(seed=seed)
    return method.eval()
