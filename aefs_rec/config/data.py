"""The `[data]` section: where the rows are, and how columns become fields."""

from typing import Literal

from aefs_rec.config.section import Count, Positive, Section

Format = Literal["criteo", "avazu", "kdd12", "movielens", "csv", "parquet"]
Kind = Literal["sparse", "dense", "multi"]
Side = Literal["user", "item", "context"]


class FieldConfig(Section, frozen=True):
    """One `[[data.fields]]` entry."""

    name: str
    kind: Kind = "sparse"
    side: Side = "context"


class DataConfig(Section, frozen=True):
    """Input files and their encoding."""

    path: str | None = None
    """File, folder or glob. Without it, the built-in synthetic click log."""
    format: Format | None = None
    """CSV and Parquet follow from the extension."""
    label: str | None = None
    """Label column of a CSV or Parquet file."""
    valid_path: str | None = None
    """Validation rows. Without it, a tenth of the rows at random."""
    test_path: str | None = None
    """Test rows. Without it, a tenth of the rows at random."""
    split_seed: Count = 0
    """Seed of the random split."""
    min_count: Positive | None = None
    """Rarer training values share the field's unknown row."""
    cache: str | None = None
    """Folder for prepared data. Without it, aefs-rec in the user's cache folder."""
    fields: tuple[FieldConfig, ...] = ()
    """Without any, every column but the label is a field."""
