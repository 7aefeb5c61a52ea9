"""Ways to choose the fields of a sample. None of them knows where the tables are."""

from collections.abc import Callable
from pkgutil import resolve_name

from aefs_rec.config.model import SEARCH_STAGES, SINGLE_STAGE, ModelConfig
from aefs_rec.features.schema import Schema
from aefs_rec.selection.base import Method
from aefs_rec.selection.optfs import OptFSRetraining

Builder = Callable[[Schema, ModelConfig], Method]


def _imported(paths: dict[str, str]) -> dict[str, Builder]:
    return {name: resolve_name(f"{__name__}.{path}") for name, path in paths.items()}


def _staged(schema: Schema, config: ModelConfig) -> Method:
    if config.stage == "search":
        return SEARCHES[config.method](schema, config)
    return (OptFSRetraining if config.method == "optfs" else Method)(schema, config)


SEARCHES = _imported(SEARCH_STAGES)
METHODS = _imported(SINGLE_STAGE) | dict.fromkeys(SEARCHES, _staged)
