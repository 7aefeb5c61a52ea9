"""What a profile holds. Sizes are bytes, and a figure that does not apply is left out."""

from collections import defaultdict

from msgspec import Struct

from aefs_rec.config.training import TableOptimizer
from aefs_rec.features.schema import Schema
from aefs_rec.parallel.plan import table_bytes
from aefs_rec.parallel.tables import FEWEST_ROWS


class TableFigures(Struct, omit_defaults=True):
    """The main or the auxiliary table, over all ranks."""

    rows: int
    width: int
    weights: int
    optimizer: int
    buffers: int | None = None
    """The rows that a step fetches, with their gradients and the copies in transit."""
    sharding: str | None = None
    kernel: str | None = None
    touched_rows: int | None = None
    untouched_rows: int | None = None


class FieldFigures(Struct, omit_defaults=True):
    """A field's part of the tables. Fields that share their rows have one entry."""

    fields: list[str]
    rows: int
    weights: int
    optimizer: int
    buffers: int | None = None
    rows_per_step: float | None = None
    """Rows read before selection, summed over the ranks."""
    selected: float | None = None
    touched_rows: int | None = None
    """In the main table."""
    untouched_rows: int | None = None


class RankFigures(Struct, omit_defaults=True):
    weights: int
    optimizer: int
    peak: int
    """On the rank's GPU if it has one, or else in host memory."""
    rows: int | None = None
    dense: int | None = None
    """The replicated model, with its gradients and its optimizer's state."""
    buffers: int | None = None
    runtime: int | None = None
    """The process before it holds a model: libraries and vocabularies."""
    host_peak: int | None = None
    """Of a rank that has a GPU."""


class Traffic(Struct, omit_defaults=True):
    """Bytes that a step sends to other ranks, summed over the ranks."""

    lookups: float
    lookups_if_all_selected: float | None = None
    lookups_without_selection: float | None = None
    """With the method `none`, which has no auxiliary table."""
    lookups_between_hosts: float | None = None
    dense_gradients: float | None = None


class Activated(Struct):
    """Table parameters that a batch reads, counting a row once on each rank that asks for it."""

    main: float
    aux: float
    without_selection: float
    by_lookup: float
    """Both tables, counting a row each time that it occurs, as the AEFS paper does."""


class Concentration(Struct):
    """How the main table's lookups fall on its rows, in a sample of training rows."""

    sampled_rows: int
    curve: list[tuple[float, float]]
    """A share of the table's rows, the most used first, and the share of the lookups they take."""
    top_1_percent: float
    rows_for_90_percent: int


class Profile(Struct, omit_defaults=True):
    measured: bool
    device: str
    total_bytes: int
    """Weights and optimizer state of all tables over all ranks."""
    table_optimizer: TableOptimizer
    batch_size: int
    tables: dict[str, TableFigures]
    fields: dict[str, FieldFigures]
    ranks: list[RankFigures]
    traffic: Traffic
    fits: bool | None = None
    verdict: str | None = None
    limit: int | None = None
    """The memory that a rank's peak must stay within."""
    activated: Activated | None = None
    concentration: Concentration | None = None


def table_figures(
    schema: Schema, widths: dict[str, int], optimizer: TableOptimizer
) -> dict[str, TableFigures]:
    rows = max(schema.total_rows, FEWEST_ROWS)
    return {
        name: TableFigures(rows, width, *row_bytes(rows, [width], optimizer))
        for name, width in widths.items()
    }


def field_figures(
    schema: Schema, widths: dict[str, int], optimizer: TableOptimizer
) -> dict[str, FieldFigures]:
    sharing = defaultdict(list)
    for field in schema.fields:
        sharing[field.table].append(field.name)
    return {
        name: FieldFigures(sharing[name], rows, *row_bytes(rows, [*widths.values()], optimizer))
        for name, rows in schema.tables.items()
    }


def row_bytes(rows: int, widths: list[int], optimizer: TableOptimizer) -> tuple[int, int]:
    """Of the weights and of the optimizer's state."""
    weights = sum(table_bytes(rows, width, "sgd") for width in widths)
    return weights, sum(table_bytes(rows, width, optimizer) for width in widths) - weights
