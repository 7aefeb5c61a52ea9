"""The rows at one location, table by table, with every fault traced to its file and row."""

import logging
import os
import re
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field
from functools import partial
from itertools import chain, groupby, islice, zip_longest
from typing import Self, TypeVar, get_args

import numpy as np
import pyarrow as pa
from msgspec.structs import replace

from aefs_rec.config.data import DataConfig, Format
from aefs_rec.data.readers import (
    SIDE_FILES,
    File,
    Piece,
    Select,
    current_files,
    find_files,
    find_ratings,
    read_csv,
    read_json_lines,
    read_movielens,
    read_parquet,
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


_Part = tuple[File, Piece]

_log = logging.getLogger(__name__)
_FORMATS: dict[str, Format] = {
    **dict.fromkeys((".parquet", ".parq", ".pq"), "parquet"),
    **dict.fromkeys((".jsonl", ".ndjson", ".json"), "jsonl"),
}
_SPLIT_NAMES = {
    "train": r"train(ing)?",
    "valid": r"val|valid|validation|dev|eval",
    "test": r"test(ing)?|holdout",
}
_FEW_FILES = 8
_JOINED_BYTES = 2**22
"""Many small files are joined up to this size, because each table has a cost for each column."""
_READ_ERRORS = (UserError, OSError, UnicodeError, pa.ArrowException)


@dataclass(frozen=True)
class Source:
    location: str
    files: list[File]
    dialect: Dialect
    known: Sequence[str]
    """Names of columns, which show where a header is. The label's is first."""
    rows: dict[str, int] = field(default_factory=dict)
    """Of each file, once it has been read."""

    @classmethod
    def at(cls, location: str, dialect: Dialect, known: Sequence[str], whole: bool = False) -> Self:
        """`whole` keeps the files that a table's log has superseded."""
        try:
            "".encode(dialect.encoding)
        except LookupError:
            raise UserError(f"{dialect.encoding!r} is not a text encoding.") from None
        files = find_files(location) if whole else current_files(find_files(location))
        if dialect.format == "movielens":
            files = find_ratings(files)
        if not files:
            raise UserError(f"{location}: no current data files there.")
        source = cls(location, files, dialect, known)
        for file in files:
            source.format_of(file)
        return source

    def format_of(self, file: File) -> Format:
        """The extension wins over the format where the two cannot both be right."""
        given = self.dialect.format
        if file.extension in _FORMATS:
            return _FORMATS[file.extension]
        if file.extension in (".csv", ".tsv") and given in (None, "parquet", "jsonl", "movielens"):
            return "csv"
        if file.extension in (".zip", ".tar", ".tgz", ".xz", ".7z"):
            raise UserError(f"{file.path}: unpack the archive first.")
        if given is None:
            raise UserError(
                f"{file.path}: the extension does not tell the format. Set data.format to one of "
                f"{', '.join(get_args(Format))}; or name the data files with a glob."
            )
        return given

    def identity(self) -> list[tuple]:
        joined = [file for file in self.files if self.format_of(file) == "movielens"]
        sides = [file.sibling(name) for file in joined for name in SIDE_FILES]
        return [file.identity() for file in self.files + sides if file.exists()]

    def map(
        self, work: Callable[[pa.Table], R], *, labelled: bool, select: Select | None = None
    ) -> Iterator[R]:
        """Apply `work`, in threads, to each table. `select` spares reading unwanted columns."""

        def apply(parts: list[_Part]) -> list[tuple[_Part, int, R | Exception | None]]:
            """Each part with its rows. The first has the result for all."""
            try:
                tables = [_with_partitions(piece.load(), file) for file, piece in parts]
                table = (
                    pa.concat_tables(map(without_dictionaries, tables)) if parts[1:] else tables[0]
                )
                result = work(table) if len(table) else None
                return list(zip_longest(parts, map(len, tables), [result]))
            except _READ_ERRORS as error:
                if len(parts) == 1:
                    return [(parts[0], 0, error)]
            # One of the files has a fault, or other columns than the rest.
            return [outcome for part in parts for outcome in apply([part])]

        pieces = self._pieces(labelled, select)
        many = len(self.files) > _FEW_FILES
        runs = _small_files_together(pieces) if many else ([part] for part in pieces)
        self.rows.update(dict.fromkeys((file.path for file in self.files), 0))
        total, logged = 0, time.monotonic()
        for (file, piece), rows, result in chain.from_iterable(map_in_order(apply, runs)):
            if isinstance(result, RowError):
                line = f" (line {piece.line_of(result.row)})" if piece.line_of else ""
                row = self.rows[file.path] + result.row + 1
                raise UserError(f"{file.path}, row {row}{line}: {result.problem}") from result
            if isinstance(result, Exception):
                raise _in_file(file, result) from result
            self.rows[file.path] += rows
            total += rows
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

        def work(table: pa.Table) -> tuple[set[int], R]:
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
                pieces = read_parquet(file, select)
            elif format == "jsonl":
                pieces = read_json_lines(file, self.dialect.encoding)
            elif format == "movielens":
                pieces = read_movielens(file, labelled)
            else:
                pieces = read_csv(file, replace(self.dialect, format=format), self.known, labelled)
            try:
                for piece in pieces:
                    yield file, piece
            except _READ_ERRORS as error:
                raise _in_file(file, error) from error


def training_sources(config: DataConfig, as_given: bool = False) -> dict[str, Source]:
    """The rows to train on and any held-out ones: those given, and those in files so named.

    `as_given` takes every file at each path, and refuses no overlap.
    """
    if not config.path:
        raise UserError("Set data.path to a file, folder or glob.")
    separator = "\t" if config.separator == r"\t" else config.separator  # As shells pass a tab.
    dialect = Dialect(config.format, separator, config.encoding, config.decimal, config.columns)
    known = [config.label or "", *(name for one in config.fields for name in one.sources)]
    paths = {"train": config.path, "valid": config.valid_path, "test": config.test_path}
    sources = {split: Source.at(at, dialect, known, as_given) for split, at in paths.items() if at}
    if not config.label:
        raise UserError(f"Set data.label to the name of the label column of {config.path}.")
    if as_given:
        return sources
    named = _splits_by_name(sources.pop("train"))
    sources = {split: one for split in paths if (one := sources.get(split) or named.get(split))}
    splits: dict[str, str] = {}
    for split, source in sources.items():
        for file in source.files:
            if (other := splits.setdefault(os.path.realpath(file.path), split)) != split:
                raise UserError(
                    f"{file.path} is among both the {other} and the {split} files, so the test "
                    "would flatter the model. Give each split files of its own, or leave out "
                    f"data.{split}_path to have a share of data.path."
                )
    return sources


def _splits_by_name(source: Source) -> dict[str, Source]:
    groups: dict[str | None, list[File]] = {}
    for file in source.files:
        words = re.findall("[a-z]+", file.below.lower())
        named = [
            s for word in words for s, name in _SPLIT_NAMES.items() if re.fullmatch(name, word)
        ]
        groups.setdefault(named[-1] if named else None, []).append(file)
    held_out = [file for split in ("valid", "test") for file in groups.get(split, [])]
    starts = f"({_SPLIT_NAMES['valid']}|{_SPLIT_NAMES['test']})[^a-z]"
    # In `group=test/` or `ab_test.csv` the word is chance, unless other files are `train`.
    meant = "train" in groups or any(re.search(f"/{starts}", f.below.lower()) for f in held_out)
    if len(groups) == 1 or not held_out or not meant:
        return {"train": source}
    if None in groups or "train" not in groups:
        raise UserError(
            f"{held_out[0].path} is named like held-out rows, but not every other file at "
            f"{source.location} is named train, valid or test. Name the training files with "
            "data.path, and the others with data.valid_path and data.test_path."
        )
    return {
        str(split): Source(source.location, files, source.dialect, source.known)
        for split, files in groups.items()
    }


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
        return UserError(f"{file.path} is not in the encoding that was named: {error}")
    return UserError(f"{file.path} cannot be read: {str(error).strip()}")


def _with_partitions(table: pa.Table, file: File) -> pa.Table:
    for key, value in file.partitions.items():
        if key not in table.column_names:
            column = pa.DictionaryArray.from_arrays(np.zeros(len(table), np.int32), [value])
            table = table.append_column(key, column)
    return table


def encode_files(
    path: str,
    encoder: Encoder,
    *,
    labelled: bool,
    format: Format | None = None,
    encoding: str | None = None,
) -> Iterator[Block]:
    """Every row at `path`, in order. Unless `labelled`, any label column is left unread."""
    purpose: Purpose = "evaluate" if labelled else "predict"
    return _source(path, encoder, format, encoding).clean(
        encoder.recipe, purpose, encoder.encode_clean
    )


def encode_and_keep(
    path: str,
    encoder: Encoder,
    keep: Sequence[str],
    format: Format | None = None,
    encoding: str | None = None,
) -> Iterator[tuple[Block, pa.Table]]:
    """Unlabelled blocks, each with the columns in `keep` as the file has them."""

    def select(names: Sequence[str]) -> dict[str, int]:
        return find_columns(names, keep) | encoder.recipe.find(names, "predict")

    def work(table: pa.Table) -> tuple[Block, pa.Table]:
        kept = {name: table[at] for name, at in find_columns(table.column_names, keep).items()}
        return encoder.encode(table), pa.table(kept)

    return _source(path, encoder, format, encoding).map(work, labelled=False, select=select)


def _source(path: str, encoder: Encoder, format: Format | None, encoding: str | None) -> Source:
    dialect = encoder.recipe.dialect
    dialect = replace(
        dialect, format=format or dialect.format, encoding=encoding or dialect.encoding
    )
    return Source.at(path, dialect, encoder.recipe.columns)
