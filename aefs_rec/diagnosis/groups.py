"""Metrics for groups of rows: by the values of a column, and by the model's own scores."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace

import numpy as np
import pyarrow as pa
from msgspec import structs
from numpy.typing import NDArray

from aefs_rec.config.data import DataConfig, FieldConfig
from aefs_rec.data.columns import ID, Column, as_text
from aefs_rec.errors import UserError
from aefs_rec.features.cells import Cells, Numbers, RowError, Spelling
from aefs_rec.features.encoder import Recipe
from aefs_rec.features.multi_value import list_lengths, list_places, read_lists
from aefs_rec.features.schema import among
from aefs_rec.metrics import Z95, Quality, ScoredRows, measure_quality, sigmoid

VALUES, RANGES = 50, 10
"""The most groups of each kind, unless the caller says."""
MISSING = "(missing)"
_JUDGED_ROWS = 2**15
Groups = list[tuple[str, NDArray[np.int64]]]
"""Names, each with its rows."""


class Group(Quality, frozen=True, kw_only=True):
    value: str
    predicted: float
    """The mean score."""
    rate: float
    """The true click rate."""
    rate_interval: tuple[float, float]
    """Wilson's, of 95%."""


def calibration_curve(scored: ScoredRows) -> list[Group]:
    """The rows in ranges of their scores, of about equal size."""
    return _measure(scored, _ranges(sigmoid(scored.logits), RANGES, _number))


def by_column(
    scored: ScoredRows, name: str, pieces: Sequence[pa.Array], recipe: Recipe, most: int | None
) -> list[Group]:
    """`pieces` are the column as the files have it. A list's row counts for each of its values.

    With more than `most` values, amounts and times are cut into ranges. Of other values, the most
    frequent stand alone and the rest share a group.
    """
    if any(pa.types.is_nested(getattr(one.type, "value_field", one).type) for one in pieces):
        raise UserError(f"--by: column {name!r} holds neither single values nor lists of them.")
    try:
        return _measure(scored, _groups(name, pieces, recipe, most))
    except RowError as error:
        raise UserError(f"--by: {error.problem}") from None


def _groups(name: str, pieces: Sequence[pa.Array], recipe: Recipe, most: int | None) -> Groups:
    stride, decimal = max(sum(map(len, pieces)) // _JUDGED_ROWS, 1), recipe.dialect.decimal
    text = [as_text(name, one.take(np.arange(0, len(one), stride))) for one in pieces]
    column = Column(name, pa.concat_arrays(text), None, DataConfig())
    field = next((one for one in recipe.fields if among(name, one.sources)), None)
    if field is None and column.list_separator is not None:
        field = FieldConfig(name, "multi", separator=column.list_separator or None)
    if field and field.is_list:
        field = structs.replace(field, columns=(name,), combiner=None)
        if field.kind == "sequence":  # whose max_length counts from the other end
            field = structs.replace(field, max_length=None)
        lists = [read_lists(field, [one], "{ " * (column.list_separator == "")) for one in pieces]
        lengths = np.concatenate([*map(list_lengths, lists)])
        tokens = [one.flatten().dictionary_decode() for one in lists]
        found = _values(tokens, most or VALUES, list_places(lengths)[0])
        return [*found, (MISSING, np.flatnonzero(lengths == 0))]

    spelling = recipe.spellings.get(field.sources[0] if field else name, column.spelling)
    cells = [Cells.of(name, one, spelling) for one in pieces]
    is_id = column.is_named(ID) or column.share(r"[+-]?(0\d+|\d{16,})")
    timed, dense = spelling.kind in ("time", "duration"), field and field.kind == "dense"
    if timed or dense or (column.numbers is not None and not is_id):
        if not timed:
            cells = [replace(one, spelling=Spelling("number", unit=column.unit)) for one in cells]
        numbers = np.concatenate([one.numbers(decimal)[one.indices] for one in cells])
        spell = _date if spelling.kind == "time" else _number
        if len(np.unique(numbers)) <= (most or VALUES):
            return _ranges(numbers, None, spell)
        if timed or dense or not field:
            return _ranges(numbers, most or RANGES, spell)
    return _values([one.tokens().take(one.indices) for one in cells], most or VALUES)


def _number(number: float, digits: int) -> str:
    digits = max(digits, len(f"{abs(number):.0f}"))
    return f"{number:.{min(digits, 15)}g}"


def _date(seconds: float, digits: int) -> str:
    date = np.datetime64(round(seconds * 1000), "ms")
    return str(date).replace("T", " ").removesuffix(".000").removesuffix(" 00:00:00")


def _ranges(numbers: Numbers, count: int | None, spell: Callable[[float, int], str]) -> Groups:
    """Of about equal size, with equal numbers together. Without a `count`, one for each number."""
    order = numbers.argsort(kind="stable")
    order, missing = np.split(order, [np.count_nonzero(~np.isnan(numbers))])
    ordered = numbers[order]
    starts = np.flatnonzero(ordered[1:] != ordered[:-1]) + 1
    if count and len(starts):
        due = np.arange(1, count) * len(order) // count
        starts = np.unique(starts[starts.searchsorted(due).clip(max=len(starts) - 1)])
    parts = [rows for rows in np.split(order, starts) if len(rows)]
    ends = [numbers[rows[[0, -1]]] for rows in parts]
    distinct = np.unique(ends)
    enough = (n for n in range(3, 15) if len({spell(one, n) for one in distinct}) == len(distinct))
    digits = next(enough, 15) if count else 15
    names = (" to ".join(dict.fromkeys(spell(one, digits) for one in both)) for both in ends)
    return [*zip(names, parts, strict=True), (MISSING, missing)]


def _values(tokens: list[pa.Array], most: int, rows: NDArray[np.int64] | None = None) -> Groups:
    """The most frequent first. `rows` has each token's row, where a row can have several."""
    cells = Cells.of("", pa.chunked_array(tokens, pa.string()))
    counts = np.bincount(cells.indices, minlength=len(cells.values))
    shown = np.argsort(-counts, kind="stable")[:most]
    group = np.full(len(counts), len(shown))
    group[shown] = np.arange(len(shown))
    rows = np.arange(len(cells.indices)) if rows is None else rows
    size = rows.max(initial=0) + 1
    groups, rows = np.divmod(np.unique(group[cells.indices] * size + rows), size)
    names = [one or MISSING for one in cells.values.take(shown).to_pylist()]
    names.append(f"({len(counts) - len(shown):,} other values)")
    return [*zip(names, np.split(rows, groups.searchsorted(range(1, len(names)))), strict=True)]


def _measure(scored: ScoredRows, groups: Iterable[tuple[str, NDArray[np.int64]]]) -> list[Group]:
    """Groups without rows, or without weight, are left out."""
    found = []
    for value, rows in groups:
        logits, labels = scored.logits[rows], scored.labels[rows]
        weights = np.ones(len(rows)) if scored.weights is None else scored.weights[rows]
        if not weights.any():
            continue
        shares = weights.astype(np.float64) / weights.sum(dtype=np.float64)
        users = None if scored.users is None else scored.users[rows]
        rate, spread = min(float(shares @ labels), 1.0), Z95**2 * float(shares @ shares)
        centre, reach = rate + spread / 2, (spread * (rate * (1 - rate) + spread / 4)) ** 0.5
        group = Group(
            **structs.asdict(measure_quality(logits, labels, weights, users)),
            value=value,
            predicted=float(shares @ sigmoid(logits)),
            rate=rate,
            rate_interval=((centre - reach) / (1 + spread), (centre + reach) / (1 + spread)),
        )
        found.append(group)
    return found
