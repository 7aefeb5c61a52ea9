"""The rows at one location, table by table, with every fault traced to its file and row."""

import logging
import os
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from itertools import chain, groupby, islice
from typing import Self, TypeVar

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from msgspec.structs import replace

from aefs_rec.config.data import Format
from aefs_rec.data.readers import (
    RAW_FORMATS,
    SIDE_FILES,
    File,
    Piece,
    find_files,
    find_ratings,
    read_delimited,
    read_movielens,
)
from aefs_rec.errors import UserError
from aefs_rec.features.block import Block
from aefs_rec.features.cells import RowError, find_columns, without_dictionaries
from aefs_rec.features.encoder import Dialect, Encoder, Purpose, Recipe

T = TypeVar("T")
R = TypeVar("R")

_MAX_THREADS = 6  # Each holds a piece of input and its parsed form.


def map_in_order(function: Callable[[T], R], items: Iterable[T]) -> Iterator[R]:
    """Like `map`, a few items ahead of the consumer."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    threads = min(cores or 1, _MAX_THREADS)
    pending: deque[Future[R]] = deque()
    with ThreadPoolExecutor(threads) as pool:
        for item in items:
            pending.append(pool.submit(function, item))
            if len(pending) > threads:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()


Select = Callable[[Sequence[str]], dict[str, int]]
_Part = tuple[File, Piece]

_log = logging.getLogger(__name__)
_PARQUET_VALUES = 2**21
"""About how many values of a Parquet file are read at a time. A long one counts as several."""
_JOINED_BYTES = 2**22
"""Small files are joined up to this size, because each table has a cost for each column."""
_READ_ERRORS = (UserError, OSError, UnicodeError, pa.ArrowException)


@dataclass(frozen=True)
class Source:
    location: str
    files: list[File]
    dialect: Dialect

    @classmethod
    def at(cls, location: str, dialect: Dialect) -> Self:
        files = find_files(location)
        if dialect.format == "movielens":
            files = find_ratings(files)
            if not files:
                raise UserError(f"{location}: no ratings there. Name ratings.dat or its folder.")
        source = cls(location, files, dialect)
        for file in files:
            source.format_of(file)
        return source

    def format_of(self, file: File) -> Format:
        """The extension wins over the format where the two cannot both be right."""
        given = self.dialect.format
        if file.extension in (".parquet", ".parq", ".pq"):
            return "parquet"
        if file.extension in (".csv", ".tsv") and given in (None, "parquet", "movielens"):
            return "csv"
        if file.extension in (".zip", ".tar", ".tgz", ".xz", ".7z"):
            raise UserError(f"{file.path}: unpack the archive first.")
        if given is None:
            raise UserError(
                f"{file.path}: the extension does not tell the format. Set data.format to csv, "
                f"parquet, {', '.join(map(str, RAW_FORMATS))}; or name the data files with a glob."
            )
        return given

    def identity(self) -> list[tuple]:
        joined = [file for file in self.files if self.format_of(file) == "movielens"]
        sides = [file.sibling(name) for file in joined for name in SIDE_FILES]
        return [file.identity() for file in self.files + sides if file.exists()]

    def map(
        self, work: Callable[[pa.Table, File], R], *, labelled: bool, select: Select | None = None
    ) -> Iterator[R]:
        """Apply `work`, in threads, to each table and the file in which it starts.

        `select` spares reading unwanted columns.
        """

        def apply(parts: list[_Part]) -> list[tuple[File, Piece, int, R | Exception | None]]:
            file, piece = parts[0]
            try:
                table = _load(parts)
                return [(file, piece, len(table), work(table, file) if len(table) else None)]
            except _READ_ERRORS as error:
                if len(parts) == 1:
                    return [(file, piece, 0, error)]
            # One of the files has a fault, or other columns than the rest.
            return [outcome for part in parts for outcome in apply([part])]

        outcomes = map_in_order(apply, _small_files_together(self._pieces(labelled, select)))
        current, before, total, logged = None, 0, 0, time.monotonic()
        for file, piece, rows, result in chain.from_iterable(outcomes):
            if file is not current:
                current, before = file, 0
            if isinstance(result, RowError):
                line = f" (line {piece.line_of(result.row)})" if piece.line_of else ""
                row = before + result.row + 1
                raise UserError(f"{file.path}, row {row}{line}: {result.problem}") from result
            if isinstance(result, Exception):
                raise _in_file(file, result) from result
            before, total = before + rows, total + rows
            if time.monotonic() - logged > 10:
                _log.info("Read %s rows of %s", f"{total:,}", self.location)
                logged = time.monotonic()
            if result is not None:
                yield result
        if not total:
            raise UserError(f"{self.location} has no rows.")

    def clean(
        self, recipe: Recipe, purpose: Purpose, then: Callable[[pa.RecordBatch], R]
    ) -> Iterator[R]:
        """Apply `then` to each clean batch."""

        def work(table: pa.Table, _: File) -> tuple[set[int], R]:
            batch = recipe.clean(table, purpose)
            labels = [] if purpose == "predict" else batch["label"].unique().to_pylist()
            return set(labels), then(batch)

        seen: set[int] = set()
        select = partial(recipe.find, purpose=purpose)
        for labels, result in self.map(work, labelled=purpose != "predict", select=select):
            seen |= labels
            if {-1, 0} <= seen:
                raise UserError(
                    f"{self.location}: column {recipe.label!r} holds both -1 and 0. If both are "
                    "negative, set data.label_threshold = 0."
                )
            yield result

    def _pieces(self, labelled: bool, select: Select | None) -> Iterator[_Part]:
        for file in self.files:
            format = self.format_of(file)
            if format == "parquet":
                pieces = _read_parquet(file, select)
            elif format == "movielens":
                pieces = read_movielens(file, labelled)
            else:
                pieces = read_delimited(file, self.dialect, RAW_FORMATS.get(format), labelled)
            try:
                for piece in pieces:
                    yield file, piece
            except _READ_ERRORS as error:
                raise _in_file(file, error) from error


def _small_files_together(parts: Iterator[_Part]) -> Iterator[list[_Part]]:
    """Runs of whole files of one extension. Each piece of a file that has several is alone."""
    run: list[_Part] = []
    size = 0
    for _, of_one_file in groupby(parts, lambda part: part[0].path):
        first, *second = islice(of_one_file, 2)
        file, piece = first
        size += piece.size
        if run and (second or size > _JOINED_BYTES or file.extension != run[0][0].extension):
            yield run
            run, size = [], piece.size
        if second:
            yield from ([part] for part in chain([first], second, of_one_file))
            size = 0
        else:
            run.append(first)
    if run:
        yield run


def _in_file(file: File, error: Exception) -> UserError:
    if isinstance(error, UserError):
        return UserError(f"{file.path}: {error}")
    if isinstance(error, UnicodeError):
        return UserError(f"{file.path} is not in the encoding that data.encoding names: {error}")
    return UserError(f"{file.path} cannot be read: {str(error).strip()}")


def _read_parquet(file: File, select: Select | None) -> Iterator[Piece]:
    with file.system.open_input_file(file.path) as stream:
        # Without these two settings, Arrow holds whole row groups in memory.
        parquet = pq.ParquetFile(
            stream, buffer_size=2**16, pre_buffer=False, page_checksum_verification=True
        )
        names = stored = parquet.schema_arrow.names
        if select:
            wanted = select([*stored, *(key for key in file.partitions if key not in stored)])
            names = [stored[at] for at in sorted(set(wanted.values())) if at < len(stored)]
        if not parquet.metadata.num_rows:
            return
        groups = map(parquet.metadata.row_group, range(parquet.num_row_groups))
        group = next(group for group in groups if group.num_rows)
        values = sum(group.column(at).num_values for at in range(group.num_columns))
        rows = max(_PARQUET_VALUES * group.num_rows // max(values, group.total_byte_size // 16), 1)
        for batch in parquet.iter_batches(min(rows, 2**18), columns=names, use_threads=False):
            yield Piece(partial(pa.Table.from_batches, [batch]), batch.get_total_buffer_size())


def _load(parts: list[_Part]) -> pa.Table:
    tables = [_with_partitions(piece.load(), file) for file, piece in parts]
    return pa.concat_tables(map(without_dictionaries, tables)) if len(tables) > 1 else tables[0]


def _with_partitions(table: pa.Table, file: File) -> pa.Table:
    for key, value in file.partitions.items():
        if key not in table.column_names:
            column = pa.DictionaryArray.from_arrays(np.zeros(len(table), np.int32), [value])
            table = table.append_column(key, column)
    return table


def encode_files(
    path: str, encoder: Encoder, *, labelled: bool, format: Format | None = None
) -> Iterator[Block]:
    """Every row at `path`, in order. Unless `labelled`, any label column is left unread."""
    purpose: Purpose = "evaluate" if labelled else "predict"
    return _source(path, encoder, format).clean(encoder.recipe, purpose, encoder.encode_clean)


def encode_and_keep(
    path: str, encoder: Encoder, keep: Sequence[str], format: Format | None = None
) -> Iterator[tuple[Block, pa.Table]]:
    """Unlabelled blocks, each with the columns in `keep` as the file has them."""

    def select(names: Sequence[str]) -> dict[str, int]:
        return find_columns(names, keep) | encoder.recipe.find(names, "predict")

    def work(table: pa.Table, file: File) -> tuple[Block, pa.Table]:
        kept = {name: table[at] for name, at in find_columns(table.column_names, keep).items()}
        return encoder.encode(table), pa.table(kept)

    return _source(path, encoder, format).map(work, labelled=False, select=select)


def _source(path: str, encoder: Encoder, format: Format | None) -> Source:
    dialect = encoder.recipe.dialect
    return Source.at(path, replace(dialect, format=format or dialect.format))
