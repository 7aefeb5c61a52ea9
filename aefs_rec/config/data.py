"""The `[data]` section: where the rows are, and how columns become fields."""

from typing import Annotated, Literal

from msgspec import Meta

from aefs_rec.config.section import Count, Positive, Section, Share

Format = Literal["criteo", "avazu", "kdd12", "movielens", "csv", "parquet"]
Kind = Literal["sparse", "dense", "multi"]
Side = Literal["user", "item", "context"]
Transform = Literal["rank", "standard", "log", "none", "quantiles", "log_squared"]
Combiner = Literal["sqrtn", "mean", "sum", "normal"]
HashRows = Annotated[int, Meta(ge=2, lt=2**31)]
Text = Annotated[str, Meta(min_length=1)]


class FieldConfig(Section, frozen=True, omit_defaults=True):
    """One `[[data.fields]]` entry."""

    name: Text
    kind: Kind = "sparse"
    side: Side = "context"
    columns: tuple[str, ...] = ()
    """The column to read, if not `name`; or the slot columns of a multi-valued field."""
    table: Text | None = None
    """Fields that name the same table share its rows. Without it, `name`."""
    min_count: Positive | None = None
    """Overrides `data.min_count`."""
    hash_rows: HashRows | None = None
    """Hash the values into a table of this many rows, in place of a vocabulary."""
    transform: Transform | None = None
    """Of a dense field. Without it, `rank`."""
    buckets: Annotated[int, Meta(ge=2, le=10_000)] | None = None
    """Of the `quantiles` transform. Without it, 32."""
    combiner: Combiner | None = None
    """Of a multi-valued field. Without it, `sqrtn`."""
    separator: Text | None = None
    """Between the values of a list held as text. Without it, `|`."""
    max_length: Positive | None = None
    """Keep a list's first values only."""
    padding: str | int | float | None = None
    """A value that stands for an empty slot of a list."""

    @property
    def sources(self) -> tuple[str, ...]:
        return self.columns or (self.name,)

    @property
    def table_name(self) -> str:
        return self.table or self.name

    @property
    def has_tokens(self) -> bool:
        """Whether the field's rows come from a vocabulary or a hash."""
        return self.kind != "dense" or self.transform == "log_squared"


class DataConfig(Section, frozen=True):
    """Input files and their encoding."""

    path: str | None = None
    """File, folder or glob. Without it, the built-in synthetic click log."""
    format: Format | None = None
    """CSV and Parquet follow from the extension."""
    label: str | None = None
    """Label column of a CSV or Parquet file."""
    label_threshold: float | None = None
    """Labels above it are positive. Without it, labels are 0/1, -1/1 or booleans."""
    weight: str | None = None
    """Column of sample weights."""
    user: str | None = None
    """Column of user ids, for per-user AUC."""
    time: str | None = None
    """Split by this column, not at random: the latest rows are the test rows."""
    ignore: tuple[str, ...] = ()
    """Columns that are not fields."""
    valid_path: str | None = None
    """Validation rows. Without it, a share of the rows at `path`."""
    test_path: str | None = None
    """Test rows. Without it, a share of the rows at `path`."""
    valid_share: Share = 0.1
    """Share of the rows held out for validation."""
    test_share: Share = 0.1
    """Share of the rows held out for the test."""
    split_seed: Count = 0
    """Seed of the random split."""
    min_count: Positive | None = None
    """Rarer training values share the field's unknown row. Without it, the format's default."""
    count_held_out: bool = False
    """Count values in validation and test rows too, as the AEFS paper does. It leaks."""
    hash_rows: HashRows | None = None
    """Hash each field's values into this many rows, in place of vocabularies."""
    separator: Text | None = None
    """Between the cells of a text file. Without it: comma, tab, semicolon or bar."""
    encoding: str = "utf-8"
    """Of text files."""
    decimal: Literal[".", ","] = "."
    """Decimal mark of numbers in text."""
    cache: str | None = None
    """Folder for prepared data. Without it, aefs-rec in the user's cache folder."""
    fields: tuple[FieldConfig, ...] = ()
    """Without any, every column but the label is a field."""

    @property
    def locations(self) -> list[str]:
        return [one for one in (self.path, self.valid_path, self.test_path) if one]
