"""The settings of `aefs compare`, which has a `[compare]` section, and of `aefs export`."""

from pathlib import Path
from typing import Annotated, Literal

import msgspec
from msgspec import Meta, Struct

from aefs_rec.config.data import Format, Text
from aefs_rec.config.model import ComparedMethod, Width
from aefs_rec.config.run import Settings, read_settings
from aefs_rec.config.section import Section, Share
from aefs_rec.config.training import Seed
from aefs_rec.errors import UserError

CostName = Literal["bytes", "time", "memory"]


class Variant(Section, frozen=True):
    """One `[[compare.variants]]` entry: a model that the methods alone cannot name."""

    name: Text
    model: Settings = msgspec.field(default_factory=dict)
    train: Settings = msgspec.field(default_factory=dict)


class Published(Section, frozen=True, omit_defaults=True):
    """Someone else's figures, to show beside ours."""

    auc: float | None = None
    logloss: float | None = None
    delta_pae: float | None = None
    activated_parameters: float | None = None


class CompareConfig(Section, frozen=True):
    title: str = "Does selection pay?"
    methods: tuple[ComparedMethod, ...] = ("aefs", "none", "static", "random", "narrow")
    variants: tuple[Variant, ...] = ()
    seeds: Annotated[tuple[Seed, ...], Meta(min_length=1)] = (0, 1, 2)
    keeps: tuple[Share, ...] = ()
    aux_dims: tuple[Width, ...] = ()
    backbones: tuple[str, ...] = ()
    tolerance: Annotated[float, Meta(ge=0, le=0.5)] = 0.002
    cost: CostName = "bytes"
    reference: str | None = None
    """The method or variant that the t-tests are against. Without it, `none` or else the first."""
    published: dict[Format, dict[str, Published]] = msgspec.field(default_factory=dict)
    """By `data.format`, and then by a model's label in the report."""


def load_comparison(file: Path | None, flags: Settings) -> CompareConfig:
    """The defaults, under the file's `[compare]` section, under the flags that were given."""
    given = {key: value for key, value in flags.items() if value is not None}
    stored = read_settings(file).get("compare", {}) if file else {}
    if "methods" in given:
        given["variants"] = ()
    try:
        settings = msgspec.convert(stored, Settings) | given
        return msgspec.convert(settings, CompareConfig)
    except msgspec.ValidationError as error:
        raise UserError(f"compare: {str(error).replace('`$.', '`')}") from None


Dtype = Literal["float32", "float16", "int8"]


class ExportOptions(Struct, kw_only=True):
    dtype: Dtype = "float32"
    """Precision of the tables. int8 has one scale for each row."""
    data: str | None = None
    """Labelled rows on which to measure the change. Without it, the run's validation rows."""
    catalogue: bool = False
    """Add what `aefs recommend` needs: users' and items' ids and features, and who saw what."""
    user_column: str | None = None
    """Of the catalogue. Without it, data.user or a field named like user_id."""
    item_column: str | None = None
    """Of the catalogue. Without it, a field named like item_id."""
    onnx: bool = False
    """Add model.onnx. Needs the `onnx` extra."""
