"""The settings of `aefs compare`, which has a `[compare]` section, and of `aefs export`."""

from pathlib import Path
from typing import Annotated, Literal

import msgspec
from msgspec import Meta, Struct
from tyro.conf import DisallowNone, Suppress

from aefs_rec.config.data import Format, Text
from aefs_rec.config.model import EQUAL_MEMORY, ComparedMethod, Width
from aefs_rec.config.run import Settings, read_settings
from aefs_rec.config.section import Dtype, Section, Share, checked
from aefs_rec.config.training import Seed

CostName = Literal["all", "bytes", "time", "memory"]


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
    methods: tuple[ComparedMethod, ...] = (
        "aefs",
        "none",
        "static",
        "random",
        "narrow",
        *EQUAL_MEMORY,
    )
    """narrow has AEFS's bytes and equal-* its memory. The flag replaces the file's variants too."""
    seeds: Annotated[tuple[Seed, ...], Meta(min_length=1)] = (0, 1, 2)
    """Values of train.seed to try."""
    keeps: tuple[Share, ...] = ()
    """Values of model.keep to try."""
    aux_dims: tuple[Width, ...] = ()
    """Values of model.aux-dim to try."""
    backbones: tuple[str, ...] = ()
    """Values of model.backbone to try."""
    tolerance: Annotated[float, Meta(ge=0, le=0.5)] = 0.002
    """What a cheaper model may lose in train.metric: AUC, or log loss."""
    cost: CostName = "all"
    """What the verdict saves: table bytes read a step, training time, memory, or their mean."""
    reference: DisallowNone[str | None] = None
    """The method or variant that the tables compare with. Without it, `none` or else the first."""
    title: Suppress[str] = "Does selection pay?"
    variants: Suppress[tuple[Variant, ...]] = ()
    published: Suppress[dict[Format, dict[str, Published]]] = msgspec.field(default_factory=dict)
    """By `data.format`, and then by a model's label in the report."""


def load_comparison(file: Path | None) -> CompareConfig:
    return checked(read_settings(file).get("compare", {}) if file else {}, CompareConfig, "compare")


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
