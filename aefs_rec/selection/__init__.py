"""Ways to choose the fields of a sample. None of them knows where the tables are."""

from collections.abc import Callable

from aefs_rec.config.model import ModelConfig
from aefs_rec.features.schema import Schema
from aefs_rec.selection.adaptive import Adaptive
from aefs_rec.selection.at_random import AtRandom
from aefs_rec.selection.method import Method
from aefs_rec.selection.published import Published
from aefs_rec.selection.static import Static


def _aefs(schema: Schema, config: ModelConfig) -> Method:
    return (Adaptive if config.controller == "gain" else Published)(schema, config)


METHODS: dict[str, Callable[[Schema, ModelConfig], Method]] = {
    "aefs": _aefs,
    "none": Method,
    "static": Static,
    "random": AtRandom,
}
