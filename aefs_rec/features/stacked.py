"""Encoding the rows of a request, where the cost of each column outweighs that of its cells.

Columns that need no rule of their own are laid end to end, and cleaned and hashed as one. The
others go to the encoder.
"""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from functools import lru_cache
from itertools import compress
from types import NoneType
from typing import Any, TypeAlias

import numpy as np
import pyarrow as pa

from aefs_rec.config.data import FieldConfig
from aefs_rec.errors import UserError
from aefs_rec.features.block import Block, assemble
from aefs_rec.features.cells import Cells, Spelling, whole
from aefs_rec.features.encoder import Encoder, log_squared_tokens
from aefs_rec.features.vocabulary import hash_tokens

Rows = Any
"""An Arrow table, a pandas or Polars DataFrame, a list of dicts, or a dict of columns."""
Column: TypeAlias = list | pa.ChunkedArray

_FEW_ROWS = 24
"""Up to this size, removing duplicates does not pay, and Python finds hashes sooner than arrays."""
_TYPES = {pa.string(): str, pa.large_string(): str, pa.float32(): float, pa.float64(): float}
NOT_CONVERTIBLE = (pa.ArrowException, OverflowError, TypeError, ValueError)


class StackedEncoder:
    """Gives the blocks that `Encoder.encode` gives."""

    def __init__(self, encoder: Encoder) -> None:
        self._encoder, recipe = encoder, encoder.recipe
        self._fields = [(one, recipe.spellings.get(one.sources[0])) for one in recipe.fields]
        self._find = lru_cache(64)(lambda names: recipe.find(names, "predict"))
        self._part = lru_cache(64)(lambda mask: encoder.of_fields(compress(recipe.fields, mask)))

    def __call__(self, rows: Rows) -> Block:
        columns, schema = self._columns(rows), self._encoder.schema
        if not (count := len(next(iter(columns.values()), []))):
            return assemble(schema, 0, [])
        plain = tuple(_is_plain(one, columns[one.sources[0]], how) for one, how in self._fields)
        parts = []
        if any(plain):
            with suppress(UserError, OverflowError):  # The encoder names the column and the row.
                stacked = self._part(plain)
                parts.append((stacked.schema, _encode_stacked(stacked, columns, count)))
        if not (parts and all(plain)):
            rest = self._part(tuple(not one for one in plain)) if parts else self._encoder
            arrays = {name: _as_arrow(name, columns[name]) for name in rest.recipe.columns[1:]}
            parts.append((rest.schema, rest.encode(pa.table(arrays))))
        return assemble(schema, count, parts) if len(parts) > 1 else parts[0][1]

    def sequences(self, rows: Rows) -> dict[str, pa.Array]:
        """Each one's tokens, as the model gets them."""
        recipe = self._encoder.recipe
        if not (recipe.sequence_columns and (columns := self._columns(rows))):
            return {}
        return recipe.sequences(
            pa.table({n: _as_arrow(n, columns[n]) for n in recipe.sequence_columns})
        )

    def _columns(self, rows: Rows) -> dict[str, Column]:
        if isinstance(rows, list | tuple):
            return self._columns_of_dicts(rows) if rows else {}
        if hasattr(rows, "iloc"):  # pandas, whose other columns may hold anything
            found = self._find(tuple(map(str, rows.columns)))
            return {name: _from_pandas(rows.iloc[:, at]) for name, at in found.items()}
        try:
            table = rows if isinstance(rows, pa.Table) else pa.table(rows)
        except NOT_CONVERTIBLE as error:
            raise UserError(f"Give a table, a DataFrame or a list of dicts: {error}") from None
        return {name: table[at] for name, at in self._find(tuple(table.column_names)).items()}

    def _columns_of_dicts(self, rows: Sequence[Mapping[str, Any]]) -> dict[str, Column]:
        try:
            keys = tuple(rows[0].keys())
            return {name: [row[keys[at]] for row in rows] for name, at in self._find(keys).items()}
        except KeyError as key:
            raise UserError(f"A row has no {key}. Give None for a missing value.") from None
        except (AttributeError, TypeError):
            raise UserError("Each row must be a dict from column names to values.") from None


def _is_plain(field: FieldConfig, column: Column, spelling: Spelling | None) -> bool:
    """Whether the values are numbers for a dense field, or tokens that no spelling changes."""
    if isinstance(column, list):
        types = set(map(type, column))
    else:
        types = {int if pa.types.is_integer(column.type) else _TYPES.get(column.type, object)}
    if field.kind != "sparse":
        return field.kind == "dense" and not spelling and types <= {int, float, NoneType}
    if spelling and (spelling.padded or spelling.kind not in ("integer", "boolean")):
        return False
    return types <= ({int, NoneType} if spelling else {int, str, NoneType})


def _from_pandas(series: Any) -> Column:
    return series.tolist() if series.dtype == object else pa.table([series], [""])[0]


def _encode_stacked(encoder: Encoder, columns: dict[str, Column], rows: int) -> Block:
    fields = encoder.recipe.fields
    dense = [field for field in fields if field.kind == "dense"]
    numbers = {field.name: np.array(columns[field.sources[0]], np.float64) for field in dense}
    sparse = [field for field in fields if field.kind == "sparse"]
    counts = [field for field in fields if field.transform == "log_squared"]
    text = _stack([columns[field.sources[0]] for field in sparse])
    few = rows <= _FEW_ROWS
    cells = Cells("", text, np.arange(len(text), dtype=np.int32)) if few else Cells.of("", text)
    hashes = hash_tokens(cells.tokens())[cells.indices]
    if counts:
        buckets = log_squared_tokens(np.concatenate([numbers.pop(one.name) for one in counts]))
        hashes = np.append(hashes, hash_tokens(buckets))
    ids: dict[str, Any] = {}
    values = []
    for field, keys in zip(sparse + counts, hashes.reshape(-1, rows), strict=True):
        table = encoder.table(field)
        ids[field.name] = [*map(table.find_one, keys.tolist())] if few else table.find(keys)
    for name, own in numbers.items():
        ids[name] = (transform := encoder.transforms[name]).ids(own)
        values += [] if transform.bucketed else [transform.factors(own)]
    return Block(
        np.array([ids[name] for name in encoder.schema.names], np.int32).T.copy(),
        np.array(values, np.float32).reshape(-1, rows).T,
        np.empty((rows, 0), np.int32),
        np.empty(0, np.int32),
        np.empty((rows, 0), np.float32),
    )


def _stack(columns: list[Column]) -> pa.Array:
    """Integers and text, as one array of text."""
    if all(isinstance(column, list) for column in columns):
        text = ["" if value is None else str(value) for column in columns for value in column]
        return pa.array(text, pa.string())
    arrays = (_stack([one]) if isinstance(one, list) else one for one in columns)
    return pa.concat_arrays([whole(one.cast(pa.string())) for one in arrays])


def _as_arrow(name: str, column: Column) -> pa.Array | pa.ChunkedArray:
    """Values of mixed types become text: Arrow would refuse them, or turn True into 1.0."""
    if not isinstance(column, list):
        return column
    types = set(map(type, column)) - {NoneType}
    with suppress(*NOT_CONVERTIBLE):
        if len(types) < 2 or types & {list, tuple, np.ndarray}:
            return pa.array(column, from_pandas=True)
    # Tensors, and arrays of several types: an empty one is of floats, unless it is told otherwise.
    with suppress(*NOT_CONVERTIBLE):
        if any(hasattr(one, "tolist") and hasattr(one, "__len__") for one in types):
            lists = [one.tolist() if hasattr(one, "tolist") else one for one in column]
            return pa.array(lists, from_pandas=True)
    try:
        values = (str(one) if type(one) is int else one for one in column)  # Beyond 64 bits too.
        cells = [pa.array([one], from_pandas=True) for one in values]
    except NOT_CONVERTIBLE as error:
        raise UserError(f"Column {name!r} cannot be read: {error}") from None
    return pa.concat_arrays([Cells.of(name, cell).text() for cell in cells])
