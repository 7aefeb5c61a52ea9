"""What a profile holds, and its text. Sizes are bytes; what does not apply is left out."""

from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, Self

from msgspec import Struct

from aefs_rec.config.training import TableOptimizer, TrainConfig
from aefs_rec.distributed.planner import all_bytes, table_bytes
from aefs_rec.embedding.layout import SET_PLACES, RowLayout, table_rows
from aefs_rec.features.schema import Schema
from aefs_rec.selection.base import Method
from aefs_rec.text import columns, size_text, titled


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
    with_none: int
    """The weights and state that the method `none` holds for it."""
    main_rows: int | None = None
    """If ids must earn them."""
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


class TradePoint(Struct):
    """The trained model on validation rows, if only its most used ids kept their main rows."""

    main_rows: int
    memory: float
    """As a share of `none`'s."""
    auc: float


class Profile(Struct, omit_defaults=True):
    measured: bool
    device: str
    total_bytes: int
    """Weights and optimizer state of all tables over all ranks."""
    bytes_with_none: int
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
    trade: list[TradePoint] | None = None

    @classmethod
    def of(cls, schema: Schema, method: Method, train: TrainConfig, device: str) -> Self:
        """What follows from the tables' sizes alone, and is the same before and after training."""
        places, optimizer = RowLayout.of(schema.total_rows).places, train.table_optimizer
        widths, tables = method.table_widths, {}
        for name, width in widths.items():
            rows = table_rows(name, places, method.ways)
            tables[name] = TableFigures(rows, width, *row_bytes(rows, [width], optimizer))
        if method.ways:  # a byte for each place and for each row says who holds it
            tables["main"].weights += table_rows("main", places, SET_PLACES)
            tables["main"].optimizer += tables["main"].rows
        fields = {
            name: FieldFigures([], rows, 0, 0, table_bytes(rows, widths["main"], optimizer))
            for name, rows in schema.tables.items()
        }
        for field in schema.fields:
            fields[field.table].fields.append(field.name)
        total, batch = all_bytes(places, widths, optimizer, method.ways), train.batch_size
        assert batch is not None
        plain = table_bytes(places, widths["main"], optimizer)
        profile = cls(False, device, total, plain, optimizer, batch, tables, fields, [], Traffic(0))
        profile.share_out(None)
        return profile

    def share_out(self, main_rows: Sequence[float] | None) -> None:
        """Give each field its part of the tables: with so many main rows, or one for each id."""
        for at, field in enumerate(self.fields.values()):
            field.main_rows = None if main_rows is None else round(main_rows[at])
            rows = {"main": field.rows if main_rows is None else field.main_rows, "aux": field.rows}
            parts = (
                row_bytes(rows[name] or 0, [table.width], self.table_optimizer)
                for name, table in self.tables.items()
            )
            field.weights, field.optimizer = map(sum, zip(*parts, strict=True))


def row_bytes(rows: int, widths: Collection[int], optimizer: TableOptimizer) -> tuple[int, int]:
    """Of the weights and of the optimizer's state."""
    weights = sum(table_bytes(rows, width, "sgd") for width in widths)
    return weights, sum(table_bytes(rows, width, optimizer) for width in widths) - weights


MOST_LINES = 40
FORMATS: dict[str, Callable[[Any], str]] = {
    **dict.fromkeys(["rows", "main_rows", "width"], "{:,}".format),
    **dict.fromkeys(
        ["weights", "optimizer", "with_none", "dense", "buffers", "runtime"], size_text
    ),
    **dict.fromkeys(["peak", "host_peak"], size_text),
    "selected": "{:.0%}".format,
    **dict.fromkeys(["rows_per_step", "touched_rows", "untouched_rows"], "{:,.0f}".format),
    **dict.fromkeys(["sharding", "kernel"], str),
}


def profile_text(profile: Profile) -> str:
    fields = sorted(profile.fields.items(), key=lambda item: -item[1].rows)
    parts = [
        _text_table("field", dict(fields)),
        _text_table("table", profile.tables),
        _text_table("rank", dict(enumerate(profile.ranks))),
        titled(_findings(profile)),
    ]
    return "\n\n".join(parts)


def _text_table(title: str, entries: Mapping[Any, object]) -> str:
    first = next(iter(entries.values()))
    shown = [name for name in FORMATS if getattr(first, name, None) is not None]
    rows = [
        [str(key), *(FORMATS[name](getattr(entry, name)) for name in shown)]
        for key, entry in list(entries.items())[:MOST_LINES]
    ]
    table = columns([title, *(name.replace("_", " ") for name in shown)], rows)
    more = len(entries) - len(rows)
    return f"{table}\nand {more:,} more, in --json" if more else table


def _findings(profile: Profile) -> dict[str, str]:
    total = (
        f"{size_text(profile.total_bytes)} of weights and {profile.table_optimizer} state, on "
        f"{len(profile.ranks)} {profile.device} rank(s)"
    )
    if "aux" in profile.tables:
        share = profile.total_bytes / profile.bytes_with_none
        total += f": {share:.1%} of the {size_text(profile.bytes_with_none)} of the method none"
    lines = {"Measured" if profile.measured else "Estimated": f"{total}."}
    if profile.verdict:
        lines["Fits"] = f"{'Yes' if profile.fits else 'No'}. {profile.verdict}"
    if len(profile.ranks) > 1:
        lines["Traffic"] = _traffic_text(profile)
    if used := profile.activated:
        lines["Activated"] = (
            f"{used.main:,.0f} main and {used.aux:,.0f} auxiliary parameters in the rows that a "
            f"step reads, against {used.without_selection:,.0f} without selection."
        )
    if spread := profile.concentration:
        lines["Lookups"] = (
            f"The most used 1% of the main rows take {spread.top_1_percent:.1%} of the lookups, "
            f"and {spread.rows_for_90_percent:,} rows take 90%, in {spread.sampled_rows:,} "
            "training rows."
        )
    if profile.trade:
        points = ", ".join(f"{one.auc:.4f} in {one.memory:.0%}" for one in profile.trade)
        lines["Trade"] = (
            f"If only the most used ids kept their main rows, the validation AUC would be {points} "
            "of none's memory. A run with --model.memory adapts to its rows, and loses less."
        )
    return lines


def _traffic_text(profile: Profile) -> str:
    traffic = profile.traffic
    text = f"{size_text(traffic.lookups)} for the lookups of a step of {profile.batch_size:,} rows"
    if traffic.lookups_between_hosts:
        text += f", {size_text(traffic.lookups_between_hosts)} of it between hosts"
    most, plain = traffic.lookups_if_all_selected, traffic.lookups_without_selection
    if most and plain and most > traffic.lookups:
        text += (
            f". That is with fields chosen at random: at most {size_text(most)}, and "
            f"{size_text(plain)} with the method none"
        )
    if traffic.dense_gradients:
        text += f". The dense gradients add {size_text(traffic.dense_gradients)}"
    return f"{text}."
