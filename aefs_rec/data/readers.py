"""The files at a location, and a reader for each format."""

import codecs
import csv
import glob
import io
import json
import os
import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cache, cached_property, partial
from itertools import islice
from pathlib import Path, PurePosixPath
from typing import Literal, Self
from urllib.parse import unquote

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
from fsspec.implementations.arrow import ArrowFSWrapper
from fsspec.utils import glob_translate
from pyarrow import csv as arrow_csv
from pyarrow import dataset, fs
from pyarrow import json as arrow_json

from aefs_rec.config.data import FieldConfig, Format, Side
from aefs_rec.errors import UserError
from aefs_rec.features.cells import Cells, RowError, fold, is_empty, matches, whole
from aefs_rec.features.encoder import Dialect

Select = Callable[[Sequence[str]], dict[str, int]]
"""From the names of a file's columns to the positions of the wanted ones."""

MAX_LINE_BYTES = 16 * 2**20
_PIECE_BYTES = 12 * 2**20
_BLOCK_BYTES = 2**20  # Arrow parses fastest when a block stays in the processor's cache.
_PARQUET_VALUES = 2**21
"""About how many values of a Parquet file are read at a time. A long one counts as several."""
_MOST_CELL_LINES = 1000
_TITLE_LINES = 50
_ENCODE = (
    "Save the file as UTF-8, or name its encoding (such as cp1252 or utf-16): with data.encoding "
    "for training, and --encoding for scoring."
)
_EXPORT = "Its folder also holds superseded rows: export the table to plain Parquet files."
_NOT_DATA = re.compile(r"/(\.|_|README)[^/=]*(/|$)")
"""Markers, checksums and unfinished output, as Spark and Hadoop leave them."""
_COMPRESSIONS = {".gz": "gzip", ".bz2": "bz2", ".zst": "zstd", ".lz4": "lz4"}


@dataclass(frozen=True)
class File:
    system: fs.FileSystem
    path: str
    below: str = ""
    """The part of the path that the location did not spell out."""

    @cached_property
    def partitions(self) -> dict[str, str]:
        """Columns that `key=value` folders stand for, as text: 007 is not 7."""
        if not (keys := [unquote(key) for key in re.findall(r"/([^/=]+)=[^/]*(?=/)", self.below)]):
            return {}
        hive = dataset.HivePartitioning(pa.schema(dict.fromkeys(keys, pa.string())))
        values = dataset.get_partition_keys(hive.parse(self.below))
        return {key: values[key] or "" for key in keys}

    @property
    def name(self) -> str:
        return PurePosixPath(self.path).name

    @property
    def compression(self) -> str | None:
        """Arrow's own detection knows lower-case extensions only."""
        return _COMPRESSIONS.get(PurePosixPath(self.path.lower()).suffix)

    @property
    def extension(self) -> str:
        """That of the content, if the file is compressed."""
        name = PurePosixPath(self.path.lower())
        return PurePosixPath(name.stem).suffix if self.compression else name.suffix

    def sibling(self, name: str) -> Self:
        return type(self)(self.system, str(PurePosixPath(self.path).with_name(name)))

    def exists(self) -> bool:
        return self.system.get_file_info(self.path).is_file

    def identity(self) -> tuple:
        """Changes whenever the content may have."""
        info = self.system.get_file_info(self.path)
        # Unlike the modification time, the change time is not kept by `cp -p` or an archive.
        changed = Path(self.path).stat().st_ctime_ns if self.system.type_name == "local" else None
        return self.system.type_name, self.path, info.size, info.mtime_ns, changed, self.partitions


def find_files(location: str) -> list[File]:
    """The files at `location`, in the order of their paths. A folder is taken whole."""
    try:
        system, root, pattern = _resolve(location)
        if not pattern and system.get_file_info(root).is_file:
            return [File(system, root)]
        if pattern and not glob.has_magic(pattern):
            raise UserError(f"{location}: no such file or folder.")
        tops = ArrowFSWrapper(system).glob(f"{glob.escape(root)}/{pattern}") if pattern else [root]
        found = system.get_file_info(tops)
        for folder in [info.path for info in found if info.type == fs.FileType.Directory]:
            found += system.get_file_info(fs.FileSelector(folder, recursive=True))
        below = {info.path: info.path.removeprefix(root) for info in found if info.is_file}
        paths = sorted(path for path in below if not _NOT_DATA.search(below[path]))
        files = [File(system, path, below[path]) for path in paths]
    except (OSError, ValueError, pa.ArrowException) as error:
        raise UserError(f"{location}: {error}") from error
    if not files:
        raise UserError(f"{location}: no data files there.")
    return files


def current_files(files: list[File]) -> list[File]:
    """Without those that a Delta Lake table has superseded, which stay in its folder."""
    system = files[0].system

    def table_of(file: File) -> str:
        return re.sub(r"(/[^/=]+=[^/]*)*/[^/]*$", "", file.path)

    live: dict[str, set[str]] = {}
    for table in {table_of(file) for file in files if file.below and file.extension == ".parquet"}:
        marks = [
            f"{table}/_delta_log",
            f"{table}/.hoodie",
            f"{table.removesuffix('/data')}/metadata",
        ]
        delta, hudi, iceberg = (
            [info.path for info in system.get_file_info(fs.FileSelector(mark, True))]
            if system.get_file_info(mark).type == fs.FileType.Directory
            else []
            for mark in marks
        )
        if hudi or any(path.endswith(".metadata.json") for path in iceberg):
            raise UserError(f"{table} is a Hudi or Iceberg table. {_EXPORT}")
        if delta:
            live[table] = {f"{table}/{unquote(path)}" for path in _replay(system, sorted(delta))}
    return [file for file in files if file.path in live.get(table_of(file), [file.path])]


def _replay(system: fs.FileSystem, log: list[str]) -> set[str]:
    """The files of a Delta Lake table: those of its last checkpoint, changed by later commits."""
    checkpoints = [path for path in log if re.search(r"/\d{20}\.checkpoint.*\.parquet$", path)]
    last = checkpoints[-1].rpartition(".checkpoint")[0] if checkpoints else ""
    commits = [path for path in log if re.search(r"/\d{20}\.json$", path) and path[:-5] > last]
    live: dict[str, dict] = {}
    try:
        if not checkpoints and int(commits[0][-25:-5]):
            raise ValueError("its first commits are missing")
        actions = []
        for path in (path for path in checkpoints if path.startswith(last)):
            actions += pq.read_table(path, filesystem=system).to_pylist()
        for path in commits:
            actions += map(json.loads, system.open_input_stream(path).read().splitlines())
        for action in actions:
            if action.get("sidecar") or "delta.columnMapping.physicalName" in str(
                action.get("metaData")
            ):
                raise ValueError("it has sidecar files or renamed columns")
            if added := action.get("add"):
                live[added["path"]] = added
            elif removed := action.get("remove"):
                now = live.get(removed["path"], {})
                if now and removed.get("deletionVector") == now.get("deletionVector"):
                    del live[removed["path"]]
        if not live or any(added.get("deletionVector") for added in live.values()):
            raise ValueError("it has no files, or deletion vectors")
    except (OSError, ValueError, LookupError, AttributeError) as error:
        folder = PurePosixPath(log[0]).parent
        raise UserError(f"Cannot use the Delta Lake log {folder}: {error}. {_EXPORT}") from None
    return set(live)


def check_not_input(out: Path, *locations: str | None) -> None:
    """Refuse a file or folder to write that is or holds an input, or would be read as one."""
    target = Path(os.path.realpath(out))
    for location in filter(None, locations):
        files = [file.path for file in find_files(location) if file.system.type_name == "local"]
        if not files:
            continue
        same = out.exists() and any(
            out.samefile(file) or Path(file).resolve().is_relative_to(target) for file in files
        )
        _, root, pattern = _resolve(location)
        inside = target.is_relative_to(real := Path(root).resolve())
        if inside and not same:
            below = target.relative_to(real)
            wanted = re.compile(glob_translate(pattern or "*")).match
            inside = any(wanted(str(path)) for path in [below, *below.parents][:-1])
            inside = inside and not _NOT_DATA.search(f"/{below}")
        if same or inside:
            raise UserError(f"--out {out} would be part of the input. Choose another place.")


def _resolve(location: str) -> tuple[fs.FileSystem, str, str]:
    """The file system, the longest start of the path that exists, and the rest."""
    if "://" in location:
        system, path = fs.FileSystem.from_uri(location)
    else:
        system, path = fs.LocalFileSystem(), str(Path(location).expanduser().absolute())
    whole = PurePosixPath(path)
    root = next(
        (
            start
            for start in (whole, *whole.parents)
            if system.get_file_info(str(start)).type != fs.FileType.NotFound
        ),
        whole.parent,
    )
    return system, str(root), "/".join(whole.relative_to(root).parts)


@dataclass(frozen=True)
class Piece:
    """Consecutive rows of one file. Parsing waits for `load`, so that threads can share it."""

    load: Callable[[], pa.Table]
    size: int
    """In bytes, uncompressed."""
    line_of: Callable[[int], int] | None = None
    """For text: the line of the file on which a row of this piece starts."""


@dataclass(frozen=True)
class RawFormat:
    """A public click log: its columns, and the preprocessing customary for it."""

    columns: tuple[str, ...]
    """In file order."""
    label: str
    fields: tuple[FieldConfig, ...]
    min_count: int
    label_threshold: float | None = None
    user: str | None = None


def _sparse(names: str, side: Side = "context") -> tuple[FieldConfig, ...]:
    return tuple(FieldConfig(name, side=side) for name in names.split())


def _numbered(prefix: str, first: int, last: int) -> str:
    return " ".join(f"{prefix}{number}" for number in range(first, last + 1))


_CRITEO = (
    *(
        FieldConfig(name, "dense", transform="log_squared")
        for name in _numbered("I", 1, 13).split()
    ),
    *_sparse(_numbered("C", 1, 26)),
)
_AVAZU = _sparse(
    "hour C1 banner_pos site_id site_domain site_category app_id app_domain app_category "
    f"device_id device_ip device_model device_type device_conn_type {_numbered('C', 14, 21)}"
)
_KDD12 = _sparse(
    "Impression DisplayURL AdID AdvertiserID Depth Position QueryID KeywordID TitleID "
    "DescriptionID UserID"
)
_MOVIELENS = (
    *_sparse("user", "user"),
    *_sparse("item", "item"),
    *_sparse("sex age occupation zip", "user"),
    FieldConfig("genres", "multi", "item"),
    *_sparse("year", "item"),
)

RAW_FORMATS: dict[Format | None, RawFormat] = {
    "criteo": RawFormat(("label", *(f.name for f in _CRITEO)), "label", _CRITEO, 10),
    "avazu": RawFormat(("id", "click", *(f.name for f in _AVAZU)), "click", _AVAZU, 4),
    "kdd12": RawFormat(("Click", *(f.name for f in _KDD12)), "Click", _KDD12, 10, 0),
    "movielens": RawFormat(("user", "item", "rating", "time"), "rating", _MOVIELENS, 1, 3, "user"),
}


def read_parquet(file: File, select: Select | None) -> Iterator[Piece]:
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


def _read_text(file: File, encoding: str, quoted: bool) -> Iterator[tuple[bytes, int]]:
    """The file as UTF-8 in pieces of whole lines, each with the number of its first line."""
    stream, line = file.system.open_input_stream(file.path, file.compression), 1
    with io.TextIOWrapper(stream, encoding, "surrogateescape", newline="") as text:
        while piece := text.read(_PIECE_BYTES):
            rest = [text.readline(MAX_LINE_BYTES)]
            too_long = len(rest[0]) == MAX_LINE_BYTES
            # An odd quote may have opened a cell of several lines, which must stay in one piece.
            quotes = (
                piece.count('"') + rest[0].count('"') if quoted and '"' in piece + rest[0] else 0
            )
            while quotes % 2 and rest[-1] and len(rest) < _MOST_CELL_LINES:
                rest.append(text.readline(MAX_LINE_BYTES))
                quotes += rest[-1].count('"')
            piece += "".join(rest)
            try:
                data = piece.encode()
            except UnicodeError as error:
                line += piece.count("\n", 0, error.args[2])
                raise UserError(f"line {line} is not {encoding.upper()} text. {_ENCODE}") from None
            lines = data.count(b"\n") or data.count(b"\r")
            if too_long:
                raise UserError(f"line {line + lines} is longer than {MAX_LINE_BYTES >> 20} MiB.")
            yield data.removeprefix(codecs.BOM_UTF8), line
            line += lines


def read_json_lines(file: File, encoding: str) -> Iterator[Piece]:
    """A key that the first rows have is null wherever it is absent."""
    first = None
    for data, line in _read_text(file, encoding, quoted=False):
        load: Callable[[], pa.Table] = partial(
            _parse_json, data, first.column_names if first else []
        )
        if first is None:
            load = cache(load)
        yield Piece(load, len(data), partial(_json_line, data, line))
        with suppress(UserError, pa.ArrowException):  # The piece itself reports it, with its row.
            first = first or load()


def _parse_json(data: bytes, names: list[str]) -> pa.Table:
    def read(data: bytes, text: Sequence[str] = ()) -> pa.Table:
        options = arrow_json.ParseOptions(
            explicit_schema=pa.schema(dict.fromkeys(text, pa.string()))
        )
        whole = arrow_json.ReadOptions(use_threads=False, block_size=len(data) + 1)
        return arrow_json.read_json(pa.BufferReader(data), whole, options)

    if not data.strip():
        return pa.table({})
    try:
        table = read(data)
    except pa.ArrowInvalid as error:
        for row, line in enumerate(filter(bytes.strip, data.splitlines())):
            with suppress(ValueError, RecursionError):
                if isinstance(json.loads(line), dict):
                    continue
            raise RowError(row, "not a JSON object. Save one object on each line.") from None
        if found := re.search(r"Column\(/(.*)\) (changed .*) in row (\d+)", str(error)):
            raise RowError(int(found[3]), f"column {found[1]!r} has {found[2]}.") from None
        raise
    if guessed := [field.name for field in table.schema if pa.types.is_timestamp(field.type)]:
        table = read(data, guessed).select(table.column_names)
    for name in names:
        if name not in table.column_names:
            table = table.append_column(name, pa.nulls(len(table)))
    return table


def _json_line(data: bytes, first_line: int, row: int) -> int:
    return [at for at, line in enumerate(data.splitlines(), first_line) if line.strip()][row]


def read_csv(file: File, dialect: Dialect, known: Sequence[str], labelled: bool) -> Iterator[Piece]:
    """Every cell as text. The header is the line with the `known` names, the label's first."""
    layout = None
    for data, line in _read_text(file, dialect.encoding, len(dialect.separator or "") < 2):
        if layout is None:
            layout, header_lines = _find_header(data, dialect, known, labelled)
            data, line = data[len(_first_lines(data, header_lines)) :], line + header_lines
        if data.strip():
            yield Piece(partial(layout.parse, data), len(data), partial(layout.line_of, data, line))
    if layout is None:
        raise UserError("the file is empty.")


@dataclass(frozen=True)
class _Layout:
    separator: str
    names: Sequence[str] = ()
    skip_empty_rows: bool = True
    """Whether a line of separators only is a blank line, as it is to a spreadsheet."""
    spaced: bool = False
    """Whether a space follows each separator. Arrow would take a quote after it as text."""

    @property
    def _mark(self) -> str:
        """Arrow splits at one byte, so a longer separator is replaced by a control character."""
        return self.separator if len(self.separator.encode()) == 1 else "\x1f"

    def _for_parsers(self, data: bytes) -> bytes:
        separator, mark = self.separator.encode(), self._mark.encode()
        data = data if separator == mark else data.replace(separator, mark)
        return data.replace(mark + b' "', mark + b'"') if self.spaced else data

    def parse(self, data: bytes) -> pa.Table:
        quoted = self._mark == self.separator and b'"' in data
        positions = [str(position) for position in range(len(self.names))]

        def read(block_bytes: int) -> pa.Table:
            return arrow_csv.read_csv(
                pa.BufferReader(self._for_parsers(data)),
                arrow_csv.ReadOptions(
                    use_threads=False, block_size=block_bytes, column_names=positions
                ),
                arrow_csv.ParseOptions(
                    delimiter=self._mark,
                    quote_char=quoted and '"',
                    newlines_in_values=quoted,
                    invalid_row_handler=lambda row: "error" if row.text.strip(' \t,;"') else "skip",
                ),
                arrow_csv.ConvertOptions(
                    check_utf8=False, column_types=dict.fromkeys(positions, pa.string())
                ),
            ).rename_columns(list(self.names))

        try:
            # Small blocks are faster, but Arrow drops the \n of a quoted \r\n that spans two.
            table = read(len(data) + 1 if quoted and b"\r" in data else _BLOCK_BYTES)
        except pa.ArrowInvalid:
            self._name_the_fault(data)
            table = read(len(data) + 1)  # A line was longer than a block.
        if quoted and len(table) < data.rstrip().count(b"\n") + 1:
            swallowed = rf".*\n(.*{re.escape(self._mark)}){{{min(len(positions) - 1, 5)}}}.*"
            if any(matches(whole(column), swallowed).any() for column in table.columns):
                self._name_the_fault(data)
        empty = np.full(len(table), self.skip_empty_rows or len(positions) == 1)
        for column in table.columns:
            if not empty.any():
                return table
            empty &= is_empty(pc.ascii_trim_whitespace(column))
        return table.filter(~empty)

    def records(self, data: bytes) -> Iterator[tuple[int, int, list[str] | None]]:
        """Each row's first and last line, and its cells: None after a quote that does not close.

        Arrow does not tell lines, so headers and faults are found with Python's reader.
        """
        quoting: Literal[0, 3] = (
            csv.QUOTE_MINIMAL if self._mark == self.separator else csv.QUOTE_NONE
        )
        lines = io.StringIO(self._for_parsers(data).decode(errors="ignore"), "").readlines()
        read = partial(csv.reader, delimiter=self._mark, quoting=quoting)
        reader, done = read(lines, strict=True), 0
        cells: list[str] | None
        while done < len(lines):
            try:
                cells = next(reader)
            except csv.Error:  # Within one line, text may follow a closing quote.
                one_line = reader.line_num == done + 1
                cells = next(read([re.sub(r"[^\W_]{99,}", "", lines[done])])) if one_line else None
            emptied = self.skip_empty_rows or len(cells or ()) != len(self.names)
            if cells is None or "".join(cells).strip() or not emptied:
                yield done, reader.line_num, cells
            done = reader.line_num

    def line_of(self, data: bytes, first_line: int, row: int) -> int:
        return first_line + next(islice(self.records(data), row, None), [row])[0]

    def _name_the_fault(self, data: bytes) -> None:
        for row, (_, _, cells) in enumerate(self.records(data)):
            if cells is None:
                raise RowError(row, "it opens a quote that does not close at a cell's end.")
            if len(cells) != len(self.names):
                raise RowError(
                    row,
                    f"{len(cells)} cell(s) separated by {self.separator!r}, "
                    f"but there are {len(self.names)} columns.",
                )


def _first_lines(data: bytes, count: int) -> bytes:
    return b"".join(line[0] for line in islice(re.finditer(rb"[^\r\n]*(\r\n?|\n|$)", data), count))


def _find_header(
    data: bytes, dialect: Dialect, known: Sequence[str], labelled: bool
) -> tuple[_Layout, int]:
    """The layout, and how many lines come before the rows."""
    if b"\0" in data[:2]:
        raise UserError(f"line 1 is not {dialect.encoding.upper()} text. {_ENCODE}")
    raw = RAW_FORMATS.get(dialect.format)
    given = dialect.columns or (raw.columns if raw else ())
    wanted, head = set(map(fold, (*known, *given))), _first_lines(data, _TITLE_LINES)
    candidates = []
    for separator in filter(None, (dialect.separator, ",", "\t", ";", "|")):
        widest = 0
        for first, last, cells in _Layout(separator).records(head):
            names = [re.sub(r'^ +"(.*)" *$', r"\1", cell).strip() for cell in cells or ()]
            found, width = len(wanted & set(map(fold, names))), sum(map(bool, names))
            # The lines of a title have fewer cells than the header below them.
            if width > widest and (found or not widest) and names[0] != "sep=":
                spaced = len(names) > 1 and all(cell[:1] == " " for cell in (cells or ())[1:])
                layout = _Layout(separator, names, labelled, spaced)
                rank = found, separator == dialect.separator and width > 1, len(names)
                candidates.append((rank, layout, first, last))
            widest = max(widest, width)
    if not candidates:
        raise UserError("the file is empty." if not data.strip() else "it has no header.")
    (found, *_), layout, first, last = max(candidates, key=lambda candidate: candidate[0])
    if found > 1 or not given:
        return layout, last
    _, layout, first, _ = max(candidates, key=lambda one: (-one[2], *one[0][1:]))
    unlabelled = [name for name in given if fold(name) != fold(raw.label if raw else known[0])]
    for names in (list(given), unlabelled)[: 1 if labelled else 2]:
        if len(names) == len(layout.names):
            return replace(layout, names=names), first
    source = "data.columns" if dialect.columns else f"the {dialect.format} format"
    hint = " Is it a file without labels?" if len(layout.names) == len(unlabelled) else ""
    raise UserError(f"row 1 has {len(layout.names)} cell(s), but {source} has {len(given)}.{hint}")


SIDE_FILES = {
    "users.dat": ("user", "sex", "age", "occupation", "zip"),
    "movies.dat": ("item", "title", "genres"),
}


def find_ratings(files: list[File]) -> list[File]:
    """Beside a `.dat` file of ratings, other files are notes or converted copies."""
    ratings = [file for file in files if file.name not in SIDE_FILES]
    return [file for file in ratings if file.extension == ".dat"] or ratings


def read_movielens(ratings: File, labelled: bool) -> Iterator[Piece]:
    sides = {name: _read_side(ratings.sibling(name), names) for name, names in SIDE_FILES.items()}
    titles = sides["movies.dat"]["title"]
    years = pc.struct_field(pc.extract_regex(titles, r"\((?P<year>\d{4})\)\s*$"), "year")
    sides["movies.dat"] = sides["movies.dat"].append_column("year", years)
    dialect = Dialect("movielens", "::")
    for piece in read_csv(ratings, dialect, (), labelled):
        yield Piece(partial(_join, piece, sides), piece.size, piece.line_of)


def _read_side(file: File, names: tuple[str, ...]) -> pa.Table:
    try:
        if not file.exists():
            raise UserError("no such file.")
        pieces = read_csv(file, Dialect("csv", "::", "iso-8859-1", columns=names), names, True)
        table = pa.concat_tables(piece.load().select(names) for piece in pieces)
    except (UserError, KeyError) as error:
        raise UserError(f"in {file.path}, {error}") from error
    keys = Cells.of(names[0], table[0])
    tokens = keys.tokens().take(keys.indices)
    if len(tokens.unique()) < len(tokens):
        raise UserError(f"{file.path} lists the same {names[0]} twice.")
    return table.set_column(0, names[0], tokens)


def _join(ratings: Piece, sides: dict[str, pa.Table]) -> pa.Table:
    table = ratings.load()
    for name, side in sides.items():
        key, *others = side.column_names
        keys = Cells.of(key, table[key])
        rows = pc.index_in(keys.tokens(), side[key])
        keys.refuse(rows.is_null().to_numpy(zero_copy_only=False), f"which is not in {name}.")
        for other in others:
            table = table.append_column(other, side[other].take(rows.take(keys.indices)))
    return table
