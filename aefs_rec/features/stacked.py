"""Encoding the rows of a request, where the cost of each column outweighs that of its cells.

The single-valued columns are laid end to end and cleaned as one, by the encoder's own rules.
"""

from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from functools import lru_cache
from types import NoneType
from typing import Any, TypeAlias

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from aefs_rec.errors import UserError
from aefs_rec.features.block import Block, assemble
from aefs_rec.features.cells import AS_WRITTEN, Cells, Spelling, plain_token, shown_decimal_mark
from aefs_rec.features.encoder import Encoder
from aefs_rec.features.transforms import log_squared_tokens
from aefs_rec.features.vocabulary import hash_token, hash_tokens

Rows = Any
"""An Arrow table, a pandas or Polars DataFrame, a list of dicts, or a dict of columns."""
Column: TypeAlias = list | pa.ChunkedArray
Convert = Callable[[Cells], NDArray]

# Up to these sizes, Python handles the cells one by one sooner than arrays do.
FEW_ROWS = 2
"""For cleaning and hashing."""
FEW_KEYS = 24
"""For finding a column's hashes in its vocabulary."""
FEW_CELLS = 500
"""For removing duplicates."""
_NOT_CONVERTIBLE = (pa.ArrowException, OverflowError, TypeError, ValueError)


class StackedEncoder:
    """Gives the blocks that `Encoder.encode` gives."""

    def __init__(self, encoder: Encoder) -> None:
        fields, self._schema = encoder.recipe.fields, encoder.schema
        singles = [field for field in fields if field.kind != "multi"]
        lists = [field for field in fields if field.kind == "multi"]
        self._lists = encoder.of_fields(lists) if lists else None
        self._singles = encoder.of_fields(singles).schema if singles else None
        self._decimal, self._spellings = encoder.recipe.dialect.decimal, encoder.recipe.spellings
        self._find = lru_cache(64)(lambda names: encoder.recipe.find(names, "predict"))

        sparse = [field for field in singles if field.kind == "sparse"]
        counts = [field for field in singles if field.transform == "log_squared"]
        dense = [field for field in singles if not field.has_tokens]
        self._token_columns = [field.sources[0] for field in sparse]
        self._number_columns = [field.sources[0] for field in counts + dense]
        self._counts = len(counts)
        self._tables = [encoder.table(field) for field in sparse + counts]
        self._transforms = [encoder.transforms[field.name] for field in dense]
        stacked = {field.name: at for at, field in enumerate(sparse + counts + dense)}
        self._order = np.array([stacked[n] for n in self._singles.names] if self._singles else [])

    def __call__(self, rows: Rows) -> Block:
        columns = self._columns(rows)
        count = len(next(iter(columns.values()), []))
        parts = []
        if count and self._singles:
            block = self._encode_singles(columns, count)
            if not self._lists:
                return block
            parts.append((self._singles, block))
        if count and self._lists:
            names = {name for field in self._lists.recipe.fields for name in field.sources}
            table = pa.table({name: _as_arrow(name, columns[name]) for name in names})
            parts.append((self._lists.schema, self._lists.encode(table)))
        return assemble(self._schema, count, parts)

    def _columns(self, rows: Rows) -> dict[str, Column]:
        if isinstance(rows, list | tuple):
            return self._columns_of_dicts(rows) if rows else {}
        if hasattr(rows, "iloc"):  # pandas, whose other columns may hold anything
            found = self._find(tuple(map(str, rows.columns)))
            return {name: _from_pandas(rows.iloc[:, at]) for name, at in found.items()}
        try:
            table = rows if isinstance(rows, pa.Table) else pa.table(rows)
        except _NOT_CONVERTIBLE as error:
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

    def _encode_singles(self, columns: dict[str, Column], rows: int) -> Block:
        numbers = self._numbers(columns, rows)
        buckets = log_squared_tokens(numbers[: self._counts].ravel()) if self._counts else None
        spelt = {
            name: spelling
            for name in self._token_columns
            if (spelling := self._spellings.get(name)) and not _keeps(spelling, columns[name])
        }
        ids = (
            self._ids_one_by_one(columns, rows, buckets) if rows <= FEW_ROWS and not spelt else None
        )
        if ids is None:
            keys = _read(columns, self._token_columns, rows, _hashes, np.uint64, spelt)
            if buckets is not None:
                keys = np.vstack([keys, hash_tokens(buckets).reshape(-1, rows)])
            pairs = zip(self._tables, keys, strict=True)
            if rows <= FEW_KEYS:
                ids = [[table.find_one(key) for key in own.tolist()] for table, own in pairs]
            else:
                ids = [table.find(own) for table, own in pairs]
        values = []
        for transform, own in zip(self._transforms, numbers[self._counts :], strict=True):
            ids.append(transform.ids(own))
            if not transform.bucketed:
                values.append(transform.factors(own))
        return Block(
            np.array(ids, np.int32).T.take(self._order, axis=1),
            np.array(values, np.float32).reshape(-1, rows).T,
            np.empty((rows, 0), np.int32),
            np.empty(0, np.int32),
            np.empty((rows, 0), np.float32),
        )

    def _ids_one_by_one(
        self, columns: dict[str, Column], rows: int, buckets: pa.Array | None
    ) -> list | None:
        """None if a value needs cleaning."""
        lists = [_as_list(columns[name]) for name in self._token_columns]
        tokens = [plain_token(value) for column in lists for value in column]
        if None in tokens:
            return None
        tokens += [] if buckets is None else buckets.to_pylist()
        tables = self._tables
        ids = [tables[at // rows].find_one(hash_token(token)) for at, token in enumerate(tokens)]  # type: ignore[arg-type]
        return [ids[start : start + rows] for start in range(0, len(ids), rows)]

    def _numbers(self, columns: dict[str, Column], rows: int) -> NDArray[np.float64]:
        names = self._number_columns
        spelt = {name: self._spellings[name] for name in names if name in self._spellings}
        if rows <= FEW_KEYS and not spelt:
            values = [value for name in names for value in _as_list(columns[name])]
            if all(value is None or type(value) in (int, float) for value in values):
                with suppress(OverflowError):
                    return np.array(values, np.float64).reshape(-1, rows)

        def convert(cells: Cells) -> NDArray:
            if not cells.name and shown_decimal_mark([cells]):
                raise UserError("Each column has its own decimal mark.")
            return cells.numbers(self._decimal)

        return _read(columns, names, rows, convert, np.float64, spelt)


def _keeps(spelling: Spelling, column: Column) -> bool:
    if not isinstance(column, list) and pa.types.is_integer(column.type):
        return spelling.kind in ("number", "boolean") and not spelling.width
    return (isinstance(column, list) or len(column) <= FEW_KEYS) and all(
        map(spelling.keeps, _as_list(column))
    )


def _hashes(cells: Cells) -> NDArray[np.uint64]:
    return hash_tokens(cells.tokens())


def _read(
    columns: dict[str, Column],
    names: list[str],
    rows: int,
    convert: Convert,
    dtype: type,
    spelt: dict[str, Spelling],
) -> NDArray:
    """[columns, rows]. The columns in `spelt` have rules of their own, and are not stacked."""
    result: NDArray = np.empty((len(names), rows), dtype)
    groups: dict[str | None, list[int]] = defaultdict(list)
    alone = [at for at, name in enumerate(names) if name in spelt]
    for at, name in enumerate(names):
        if name not in spelt:
            column = columns[name]
            groups[None if isinstance(column, list) else str(column.type)].append(at)
    for group in groups.values():
        try:
            stacked = _stack([columns[names[at]] for at in group])
            result[group] = _convert("", stacked, convert, AS_WRITTEN).reshape(-1, rows)
        except UserError:  # Once more by column, for a message that names the column and the row.
            alone += group
    for at in alone:
        name = names[at]
        result[at] = _convert(name, columns[name], convert, spelt.get(name, AS_WRITTEN))
    return result


def _stack(columns: list[Column]) -> Column:
    if isinstance(columns[0], list):
        return [value for column in columns for value in column]
    chunks = [chunk for column in columns for chunk in column.chunks if len(chunk)]  # type: ignore[union-attr]
    if pa.types.is_dictionary(chunks[0].type):
        chunks = [chunk.dictionary_decode() for chunk in chunks]
    return pa.chunked_array(chunks)


def _convert(name: str, column: Column, convert: Convert, spelling: Spelling) -> NDArray:
    result = None
    for places, array in _by_type(name, column):
        if len(array) > FEW_CELLS or array.type != pa.string():
            cells = Cells.of(name, array, spelling)
        else:  # Removing duplicates would cost more than it saves.
            cells = Cells(name, array, np.arange(len(array), dtype=np.int32), spelling)
        converted = convert(cells).take(cells.indices)
        result = converted if result is None else np.where(places, converted, result)
    assert result is not None
    return result


def _by_type(name: str, column: Column) -> Iterator[tuple[list[bool], pa.Array]]:
    """The values of each Python type, with null in the place of the others.

    Left to itself, Arrow would refuse a mix, or turn True into 1.0.
    """
    if not isinstance(column, list):
        yield [], column.combine_chunks()
        return
    kinds = set(map(type, column)) - {NoneType}
    if kinds <= {int, str} and (len(kinds) != 1 or len(column) <= FEW_CELLS):
        yield [], _as_text(column)
    elif len(kinds) == 1:
        yield [], _as_arrow(name, column)
    else:
        for kind in kinds:
            own = [value if type(value) is kind else None for value in column]
            yield [value is not None for value in own], _as_arrow(name, own)


def _as_list(column: Column) -> list:
    return column if isinstance(column, list) else column.to_pylist()


def _as_text(values: list) -> pa.Array:
    return pa.array(["" if value is None else str(value) for value in values], pa.string())


def _as_arrow(name: str, column: Column) -> pa.Array | pa.ChunkedArray:
    try:
        return pa.array(column, from_pandas=True) if isinstance(column, list) else column
    except _NOT_CONVERTIBLE as error:
        if all(isinstance(value, int | None) for value in column):  # beyond 64 bits
            return _as_text(column)
        raise UserError(f"Column {name!r} cannot be read: {error}") from None


def _from_pandas(series: Any) -> Column:
    if series.dtype == object:
        return series.tolist()
    array = pa.array(series)
    return array if isinstance(array, pa.ChunkedArray) else pa.chunked_array([array])
