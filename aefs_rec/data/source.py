"""The rows at one location, table by table, with every fault traced to its file and row."""

import dataclasses
import logging
import os
import re
import time
from collections import Counter, deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field
from functools import partial
from itertools import islice, zip_longest
from typing import Self, TypeVar, get_args

import numpy as np
import pyarrow as pa
from msgspec.structs import replace

from aefs_rec.config.data import DataConfig, Format
from aefs_rec.data import readers
from aefs_rec.data.files import File, current_files, find_files
from aefs_rec.data.readers import SIDE_FILES, Piece, Select
from aefs_rec.errors import UserError
from aefs_rec.features.block import Block
from aefs_rec.features.catalogue import id_keys, with_ids
from aefs_rec.features.cells import RowError, without_dictionaries
from aefs_rec.features.encoder import Dialect, Encoder, Purpose, Recipe
from aefs_rec.features.schema import ITEM_NAMES, USER_NAMES, find_columns
from aefs_rec.features.vocabulary import Keys

T = TypeVar("T")
R = TypeVar("R")
_Part = tuple[File, Piece]
Place = tuple[int, int]
"""Of a piece: its group of files, and its number in that."""

_log = logging.getLogger(__name__)
MAX_THREADS = 6  # Each holds a piece of input and its parsed form.
_FORMATS: dict[str, Format] = {
    **dict.fromkeys((".parquet", ".parq", ".pq"), "parquet"),
    **dict.fromkeys((".jsonl", ".ndjson", ".json"), "jsonl"),
}
_SPLIT_NAMES = {
    **dict.fromkeys(("train", "training"), "train"),
    **dict.fromkeys(("val", "valid", "validation", "dev", "eval"), "valid"),
    **dict.fromkeys(("test", "testing", "holdout"), "test"),
}
_FEW_FILES = 8
_JOINED_BYTES = 2**22
"""Many small files are joined up to this size, because each table has a cost for each column."""
GROUP_BYTES = 2**28
"""One reader takes consecutive files up to this size."""
MOST_STRIPES = 4
"""Readers that share a file each read all of it, and so more gain little."""
_READ_ERRORS = (UserError, OSError, UnicodeError, pa.ArrowException)


def map_in_order(
    function: Callable[[T], R], items: Iterable[T], most_threads: int = MAX_THREADS
) -> Iterator[R]:
    """Like `map`, a few items ahead of the consumer, unless it may have no thread."""
    if not most_threads:
        yield from map(function, items)
        return
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    threads = min(cores or 1, most_threads)
    pending: deque[Future[R]] = deque()
    with ThreadPoolExecutor(threads) as pool:
        for item in items:
            pending.append(pool.submit(function, item))
            if len(pending) > threads:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()


def grouped(items: Iterable[T], size: Callable[[T], int], most: int) -> list[list[T]]:
    """Consecutive items, up to `most` together unless one is larger by itself."""
    groups: list[list[T]] = []
    room = -1
    for item in items:
        if (own := size(item)) > room:
            groups.append([])
            room = most
        groups[-1].append(item)
        room -= own
    return groups


@dataclass(frozen=True)
class Source:
    location: str
    files: list[File]
    dialect: Dialect
    known: Sequence[str]
    """Names of columns, which show where a header is. The label's is first."""
    rows: dict[str, int] = field(default_factory=dict)
    """Of each file, once it has been read."""
    group: int = 0
    stripe: tuple[int, int] = (0, 1)
    """One of several readers parses every so many pieces: the first, and that step."""
    threads: int = MAX_THREADS

    @classmethod
    def at(cls, location: str, dialect: Dialect, known: Sequence[str]) -> Self:
        try:
            "".encode(dialect.encoding)
        except LookupError:
            raise UserError(f"{dialect.encoding!r} is not a text encoding.") from None
        files = current_files(find_files(location))
        if dialect.format == "movielens":  # Beside a .dat file, the rest are notes or copies.
            files = [file for file in files if file.name not in SIDE_FILES]
            files = [file for file in files if file.extension == ".dat"] or files
        if not files:
            raise UserError(f"{location}: no current data files there.")
        return cls(location, files, dialect, known)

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
        return [file.identity() for file in self.files + sides]

    def of_files(self, files: Iterable[File]) -> "Source":
        return Source(self.location, [*files], self.dialect, self.known)

    def shares(self, readers: int, threads: int, group_bytes: int | None = None) -> list["Source"]:
        """Parts to read apart. The pieces and their places do not depend on the `readers`."""
        groups = grouped(self.files, lambda file: file.size, group_bytes or GROUP_BYTES)
        stripes = min(-(-readers // len(groups)), MOST_STRIPES)
        return [
            Source(self.location, files, self.dialect, self.known, {}, at, (k, stripes), threads)
            for at, files in enumerate(groups)
            for k in range(stripes)
        ]

    def require_rows(self, rows: int) -> None:
        if not rows:
            raise UserError(f"{self.location} has no rows.")

    def header(self, last: bool = False) -> list[str]:
        """The names of the columns of the first file that has rows, or of the last."""
        source = self.of_files(self.files[:: -1 if last else 1])
        return next(source.map(lambda table: table.column_names, labelled=True))

    def by_split(self) -> dict[str, "Source"]:
        """The files by the split that their names or folders give. Without such names, "train"."""
        groups: dict[str, list[File]] = {}
        meant = False  # In `group=test/` or `ab_test.csv` the word is chance, unless others train.
        for file in self.files:
            words = re.findall("(/?)([A-Z]?[a-z]+|[A-Z]+)", file.below)
            named = [(first, word) for first, word in words if word.lower() in _SPLIT_NAMES]
            split = _SPLIT_NAMES[named[-1][1].lower()] if named else ""
            meant |= split == "train" or any(first for first, _ in named)
            groups.setdefault(split, []).append(file)
        held_out = groups.get("valid", []) + groups.get("test", [])
        if len(groups) == 1 or not held_out or not meant:
            return {"train": self}
        if "" in groups or "train" not in groups:
            raise UserError(
                f"{held_out[0].path} is named like held-out rows, but not every other file at "
                f"{self.location} is named train, valid or test. Give each split's files by "
                "themselves: for training, as data.path, data.valid_path and data.test_path."
            )
        return {split: self.of_files(files) for split, files in groups.items()}

    def map(
        self, work: Callable[[pa.Table], R], *, labelled: bool, select: Select | None = None
    ) -> Iterator[R]:
        """Apply `work`, in threads, to each table. `select` spares reading unwanted columns."""
        return self._results(self._pieces(work, labelled, select))

    def _results(self, pieces: Iterator[tuple[Place, Counter[str], list[R]]]) -> Iterator[R]:
        for _, _, results in pieces:
            yield from results
        self.require_rows(sum(self.rows.values()))

    def _pieces(
        self,
        work: Callable[[pa.Table], R],
        labelled: bool,
        select: Select | None,
        wanted: Callable[[Place], bool] = lambda place: True,
    ) -> Iterator[tuple[Place, Counter[str], list[R]]]:
        def apply(parts: list[_Part]) -> list[tuple[_Part, int, R | Exception | None]]:
            """Each part with its rows. The first has the result for all."""
            try:
                tables = [_with_partitions(piece.load(), file) for file, piece in parts]
                table = pa.concat_tables(map(without_dictionaries, tables) if parts[1:] else tables)
                result = work(table) if len(table) else None
                return list(zip_longest(parts, map(len, tables), [result]))
            except _READ_ERRORS as error:
                if len(parts) == 1:
                    return [(parts[0], 0, error)]
            # One of the files has a fault, or other columns than the rest.
            return [outcome for part in parts for outcome in apply([part])]

        self.rows.update(dict.fromkeys((file.path for file in self.files), 0))
        runs = islice(enumerate(self._runs(labelled, select)), self.stripe[0], None, self.stripe[1])
        left, logged = (run for run in runs if wanted((self.group, run[0]))), time.monotonic()
        outcomes = map_in_order(lambda run: (run[0], apply(run[1])), left, self.threads)
        for read, (number, parts) in enumerate(outcomes):
            counts, results = Counter[str](), []
            for (file, piece), rows, result in parts:
                if isinstance(result, RowError):
                    line = f" (line {piece.line_of(result.row)})" if piece.line_of else ""
                    before = self if read == number else self._up_to(number, labelled, select)
                    row = before.rows[file.path] + counts[file.path] + result.row + 1
                    raise UserError(f"{file.path}, row {row}{line}: {result.problem}") from result
                if isinstance(result, Exception):
                    raise _in_file(file, result) from result
                counts[file.path] += rows
                results += [] if result is None else [result]
            self.rows.update({path: self.rows[path] + rows for path, rows in counts.items()})
            if time.monotonic() - logged > 10:
                _log.info("Read %s rows of %s", f"{self.rows[file.path]:,}", file.path)
                logged = time.monotonic()
            yield (self.group, number), counts, results

    def _up_to(self, piece: int, labelled: bool, select: Select | None) -> "Source":
        """With the `rows` of all pieces before this one, which others have read."""
        whole = dataclasses.replace(self, rows={}, stripe=(0, 1))
        deque(islice(whole._pieces(len, labelled, select), piece), maxlen=0)
        return whole

    def clean(
        self, recipe: Recipe, purpose: Purpose, then: Callable[[pa.RecordBatch], R]
    ) -> Iterator[R]:
        """Apply `then` to each clean batch."""
        return self.clean_and_keep(recipe, purpose, (), lambda batch, _: then(batch))

    def clean_and_keep(
        self,
        recipe: Recipe,
        purpose: Purpose,
        keep: Sequence[str],
        then: Callable[[pa.RecordBatch, pa.Table], R],
    ) -> Iterator[R]:
        """`then` also gets the columns in `keep`, as the file has them."""
        return self._results(self.clean_pieces(recipe, purpose, keep, then))

    def clean_pieces(
        self,
        recipe: Recipe,
        purpose: Purpose,
        keep: Sequence[str],
        then: Callable[[pa.RecordBatch, pa.Table], R],
        wanted: Callable[[Place], bool] = lambda place: True,
    ) -> Iterator[tuple[Place, Counter[str], list[R]]]:
        """Each piece's place, its rows by file, and its results. There may be no rows at all."""
        seen: set[int] = set()

        def select(names: Sequence[str]) -> dict[str, int]:
            return find_columns(names, keep) | recipe.find(names, purpose)

        def work(table: pa.Table) -> R:
            batch = recipe.clean(table, purpose)
            seen.update([] if purpose == "predict" else batch["label"].unique().to_pylist())
            check_labels(recipe, seen)
            kept = find_columns(table.column_names, keep)
            return then(batch, pa.table({name: table[at] for name, at in kept.items()}))

        return self._pieces(work, purpose != "predict", select, wanted)

    def _runs(self, labelled: bool, select: Select | None) -> Iterator[list[_Part]]:
        """The pieces of all files, with the small ones together if there are many files."""
        run: list[_Part] = []
        size, most = 0, _JOINED_BYTES * (len(self.files) > _FEW_FILES)
        for file, format in zip(self.files, [*map(self.format_of, self.files)], strict=True):
            if format == "parquet":
                pieces = readers.read_parquet(file, select)
            elif format == "jsonl":
                pieces = readers.read_json_lines(file, self.dialect.encoding)
            elif format == "movielens":
                pieces = readers.read_movielens(file, labelled)
            else:
                dialect = replace(self.dialect, format=format)
                pieces = readers.read_csv(file, dialect, self.known, labelled)
            try:
                for piece in pieces:
                    if run and size + piece.size >= most:
                        yield run
                        run, size = [], 0
                    run.append((file, piece))
                    size += piece.size
            except _READ_ERRORS as error:
                raise _in_file(file, error) from error
        if run:
            yield run


def check_labels(recipe: Recipe, seen: set[int]) -> None:
    if {-1, 0} <= seen:
        raise UserError(
            f"column {recipe.label!r} holds both -1 and 0, here or with the other files. "
            "If both are negative, set data.label_threshold = 0."
        )


def _in_file(file: File, error: Exception) -> UserError:
    if isinstance(error, UserError):
        return UserError(f"{file.path}: {error}")
    return UserError(f"{file.path} cannot be read: {str(error).strip()}")


def _with_partitions(table: pa.Table, file: File) -> pa.Table:
    for key, value in file.partitions.items():
        if key not in table.column_names:
            column = pa.DictionaryArray.from_arrays(np.zeros(len(table), np.int32), [value])
            table = table.append_column(key, column)
    return table


def training_sources(config: DataConfig, as_given: bool = False) -> dict[str, Source]:
    """The rows to train on and any held-out ones: those given, and those in files so named.

    `as_given` takes every file at each path, and refuses no overlap.
    """
    if not config.path:
        raise UserError("Set data.path to a file, folder or glob.")
    separator = "\t" if config.separator == r"\t" else config.separator  # As shells pass a tab.
    dialect = Dialect(config.format, separator, config.encoding, config.decimal, config.columns)
    known = [config.first_label, *(name for one in config.fields for name in one.sources)]
    paths = {"train": config.path, "valid": config.valid_path, "test": config.test_path}
    known += [] if config.label else [*USER_NAMES, *ITEM_NAMES, config.user or ""]
    sources = {split: Source.at(at, dialect, known) for split, at in paths.items() if at}
    if not (config.label or config.negatives):
        raise UserError(
            f"Set data.label to the name of the label column of {config.path}, or data.negatives "
            "if all its rows are positive."
        )
    if as_given:
        return sources
    sources = sources.pop("train").by_split() | sources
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


def encode_files(
    path: str,
    encoder: Encoder,
    *,
    labelled: bool,
    format: Format | None = None,
    encoding: str | None = None,
) -> Iterator[Block]:
    """Every row at `path`, in order. Unless `labelled`, any label column is left unread."""
    return (block for block, _ in encode_and_keep(path, encoder, (), labelled, format, encoding))


def encode_and_keep(
    path: str,
    encoder: Encoder,
    keep: Sequence[str],
    labelled: bool,
    format: Format | None = None,
    encoding: str | None = None,
) -> Iterator[tuple[Block, pa.Table]]:
    """`encode_files`, each block with the columns in `keep` as the file has them."""
    source = _source_to_encode(path, encoder, labelled, format, encoding)
    purpose: Purpose = "evaluate" if labelled else "predict"
    return source.clean_and_keep(encoder.recipe, purpose, keep, partial(_encode, encoder))


def encode_share(
    path: str,
    encoder: Encoder,
    keep: Sequence[str],
    labelled: bool,
    rank: int,
    ranks: int,
    format: Format | None = None,
    encoding: str | None = None,
) -> Iterator[tuple[tuple[int, ...], Block, pa.Table]]:
    """One rank's part of `encode_and_keep`, possibly empty. The numbers give the blocks' order."""
    source = _source_to_encode(path, encoder, labelled, format, encoding)
    purpose: Purpose = "evaluate" if labelled else "predict"
    each = min(sum(file.size for file in source.files) // ranks + 1, GROUP_BYTES)
    for share in source.shares(ranks, MAX_THREADS, each)[rank::ranks]:
        pieces = share.clean_pieces(encoder.recipe, purpose, keep, partial(_encode, encoder))
        for place, _, results in pieces:
            yield from (((*place, at), *result) for at, result in enumerate(results))


def _source_to_encode(
    path: str, encoder: Encoder, labelled: bool, format: Format | None, encoding: str | None
) -> Source:
    source = scoring_source(path, encoder.recipe, format, encoding)
    if labelled and len(source.by_split()) > 1:
        raise UserError(f"{path} holds both training and held-out files. Name those to measure on.")
    return source


def _encode(encoder: Encoder, batch: pa.RecordBatch, kept: pa.Table) -> tuple[Block, pa.Table]:
    return encoder.encode_clean(batch), kept


def read_pairs(
    path: str, recipe: Recipe, columns: tuple[str, str], format: Format | None, encoding: str | None
) -> list[Keys]:
    """The hashes of the positive rows' users, and of their items. No other field is read."""

    def pairs(batch: pa.RecordBatch) -> list[Keys]:
        return [id_keys(one)[batch["label"].to_numpy() > 0] for one in batch.columns[-2:]]

    ids = with_ids(replace(recipe, fields=(), user=None), columns)
    parts = scoring_source(path, recipe, format, encoding).clean(ids, "evaluate", pairs)
    return [np.concatenate(side) for side in zip(*parts, strict=True)]


def scoring_source(
    path: str, recipe: Recipe, format: Format | None, encoding: str | None
) -> Source:
    own = recipe.dialect
    dialect = replace(own, format=format or own.format, encoding=encoding or own.encoding)
    return Source.at(path, dialect, recipe.columns)


def map_listed(
    path: str,
    work: Callable[[pa.Table], R],
    columns: Sequence[str],
    format: Format | None,
    encoding: str | None,
) -> Iterator[R]:
    """For a file of users or items, which has some of `columns`. Its layout is not the log's."""

    def select(names: Sequence[str]) -> dict[str, int]:
        # With none of them, `work` names what the file has.
        return find_columns(names, (), columns) or {name: at for at, name in enumerate(names)}

    source = Source.at(path, Dialect(format or "csv", encoding=encoding or "utf-8"), columns)
    return source.map(work, labelled=True, select=select)
