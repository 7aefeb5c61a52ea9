"""The files at a location, and a reader for each format."""

import codecs
import glob
import os
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from itertools import islice
from pathlib import Path, PurePosixPath
from typing import Self
from urllib.parse import unquote

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from fsspec.implementations.arrow import ArrowFSWrapper
from fsspec.utils import glob_translate
from pyarrow import csv, dataset, fs

from aefs_rec.config.data import FieldConfig, Format, Side
from aefs_rec.errors import UserError
from aefs_rec.features.cells import Cells, RowError, fold, is_empty
from aefs_rec.features.encoder import Dialect
from aefs_rec.features.schema import MAX_LINE_BYTES
from aefs_rec.features.vocabulary import LOW_BYTES, words_at_each_byte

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


_SHORT_BLOCK_BYTES = 2**18  # With its intermediate arrays, it stays in the processor's cache.


def read_short_cells(data: bytes, separator: str, names: Sequence[str]) -> pa.Table | None:
    """None unless `data` is full rows of short, unquoted cells, each row ending in a line feed."""
    if len(names) < 2 or not data.endswith(b"\n") or any(byte in data for byte in b'"\r\0'):
        return None
    blocks, start = [], 0
    while start < len(data):
        stop = data.find(b"\n", start + _SHORT_BLOCK_BYTES) + 1 or len(data)
        block = data[start:stop]
        codes = np.frombuffer(block, np.uint8)
        line_ends = codes == ord("\n")
        ends = np.flatnonzero(line_ends | (codes == ord(separator)))
        starts = np.concatenate([[0], ends[:-1] + 1])
        lengths = ends - starts
        regular = len(ends) == np.count_nonzero(line_ends) * len(names)
        if (
            not (regular and line_ends[ends[len(names) - 1 :: len(names)]].all())
            or lengths.max() > 8
        ):
            return None
        words = words_at_each_byte(block)[starts]
        words &= LOW_BYTES.take(lengths)
        blocks.append(words.reshape(-1, len(names)).T.copy())
        start = stop

    columns = []
    for parts in zip(*blocks, strict=True):
        encoded = pa.array(np.concatenate(parts)).dictionary_encode()
        text = pa.array(encoded.dictionary.to_numpy().view("S8")).cast(pa.string())
        columns.append(pa.DictionaryArray.from_arrays(encoded.indices, text, safe=False))
    return pa.table(columns, list(names))


_SEPARATORS = (",", "\t", ";", "|")
_BLOCK_BYTES = 2**20  # Arrow parses fastest when a block stays in the processor's cache.
_LINE_END = rb"(?:\r\n?|\n)"
_NOT_TEXT = (
    "this is not UTF-8 text. If it is text, save it as UTF-8 or set data.encoding "
    "(such as cp1252 or utf-16)."
)


class Syntax:
    """Where cells and rows end, given that a quoted cell may hold separators and line breaks."""

    def __init__(self, separator: str) -> None:
        # Arrow splits at one byte, so a longer separator is replaced by a control character.
        self.written = separator
        self.separator = separator if len(separator.encode()) == 1 else "\x1f"
        self.quoting = self.separator == separator
        mark = re.escape(self.separator.encode())
        plain = rb"[^%b\r\n]*+" % mark
        # Text after a closing quote is allowed on one line only. Across lines it is the sign of a
        # stray quote, which would swallow the rows up to the next one.
        quoted = rb'"(?:[^"]++|"")*+" *+(?=[%b\r\n])|"(?:[^"\r\n]++|"")*+"%b' % (mark, plain)
        cell = rb'(?:%b|(?!")%b)' % (quoted, plain) if self.quoting else plain
        row = rb"%b(?:%b%b)*+%b" % (cell, mark, cell, _LINE_END)
        self._cell = re.compile(rb"(%b)(?:%b|%b)" % (cell, mark, _LINE_END))
        self.row = re.compile(row)
        self._rows = re.compile(rb"(?:%b)*+" % row)

    def complete(self, data: bytes) -> int:
        """The length of the whole rows at the start of `data`."""
        if self.quoting and b'"' in data:
            found = self._rows.match(data)
            return found.end() if found else 0
        return data.rfind(b"\n") + 1 or data.rfind(b"\r") + 1

    def cells(self, row: bytes) -> list[bytes]:
        return self._cell.findall(self.normalise(row))

    def normalise(self, data: bytes) -> bytes:
        if self.written == self.separator:
            return data
        return data.replace(self.written.encode(), self.separator.encode())


@dataclass(frozen=True)
class Layout:
    syntax: Syntax
    names: Sequence[str]
    skip_empty_rows: bool
    """Whether a line of separators only is a blank line, as it is to a spreadsheet."""

    def parse(self, data: bytes) -> pa.Table:
        try:
            table = self._read(data, _BLOCK_BYTES)
            if not (self.skip_empty_rows and _has_empty_row(table)):
                return table
        except pa.ArrowInvalid:
            pass
        # Row by row, which is slow but finds the fault or the blank lines, and takes long lines.
        rows = [self._checked(row, match[0]) for row, match in enumerate(self._rows(data))]
        return self._read(b"".join(rows) or b"\n", len(data) + 1)

    def line_of(self, data: bytes, first_line: int, row: int) -> int:
        match = next(islice(self._rows(data), row, None))
        return first_line + _count_lines(data, match.start())

    def _rows(self, data: bytes) -> Iterator[re.Match[bytes]]:
        separator = self.syntax.written.encode()
        for match in self.syntax.row.finditer(data):
            if self.skip_empty_rows:
                blank = not match[0].replace(b'""', b"").strip(b" \t\r\n" + separator)
            else:
                blank = not match[0].strip() and separator not in match[0]
            if not blank:
                yield match

    def _checked(self, row: int, text: bytes) -> bytes:
        try:
            text.decode()
        except UnicodeDecodeError:
            raise RowError(row, _NOT_TEXT) from None
        count = len(self.syntax.cells(text))
        if count != len(self.names):
            hint = " Is there a title above the header?" if len(self.names) == 1 else ""
            raise RowError(
                row,
                f"{count} cell(s) separated by {self.syntax.written!r}, "
                f"but the file's first line has {len(self.names)}.{hint}",
            )
        return text

    def _read(self, data: bytes, block_bytes: int) -> pa.Table:
        data = self.syntax.normalise(data)
        if (table := read_short_cells(data, self.syntax.separator, self.names)) is not None:
            return table
        positions = [str(position) for position in range(len(self.names))]
        quoted = self.syntax.quoting and b'"' in data
        if quoted and b"\r" in data:  # Arrow drops the \n of a quoted \r\n that spans two blocks.
            block_bytes = len(data) + 1
        table = csv.read_csv(
            pa.BufferReader(data),
            csv.ReadOptions(column_names=positions, use_threads=False, block_size=block_bytes),
            csv.ParseOptions(
                delimiter=self.syntax.separator,
                quote_char=quoted and '"',
                newlines_in_values=quoted,
            ),
            csv.ConvertOptions(column_types=dict.fromkeys(positions, pa.string())),
        )
        return table.rename_columns(list(self.names))


def read_delimited(
    file: File, dialect: Dialect, raw: RawFormat | None, labelled: bool
) -> Iterator[Piece]:
    """The file's rows. Its first line names the columns, unless it is in a `raw` format."""
    layout, line, rest = None, 1, b""
    with _open(file, dialect.encoding) as stream:
        while True:
            wanted = MAX_LINE_BYTES - len(rest)
            fresh = stream.read(wanted)
            data, ended = rest + fresh, len(fresh) < wanted
            if ended and not data.endswith((b"\n", b"\r")):
                data += b"\n"
            start = 0
            if layout is None:
                layout, start = _read_header(data, dialect, raw, labelled)
                line += _count_lines(data[:start])
                data = data[start:]
            end = layout.syntax.complete(data)
            if end:
                rows = data[:end]
                yield Piece(partial(layout.parse, rows), end, partial(layout.line_of, rows, line))
                line += _count_lines(data, end)
            rest = data[end:]
            if rest and (ended or not (end or start)):
                raise _unended(line, rest)
            if ended:
                return


def _open(file: File, encoding: str) -> pa.NativeFile:
    stream = file.system.open_input_stream(file.path, file.compression)
    if codecs.lookup(encoding).name == "utf-8":
        return stream
    return pa.transcoding_input_stream(stream, encoding, "utf-8")


def _read_header(
    data: bytes, dialect: Dialect, raw: RawFormat | None, labelled: bool
) -> tuple[Layout, int]:
    """The layout that the first line shows, and where the rows start."""
    # Past a byte-order mark, blank lines and Excel's note of the separator.
    found = re.match(rb"(?:\xef\xbb\xbf)?(?:(?:sep=.|[ \t,;]*+)[\r\n])*+", data)
    start = found.end() if found else 0
    if start == len(data):
        raise UserError("the file is empty.")
    first_line = re.sub(
        rb'"[^"]*"', b"", re.split(rb"[\r\n]", data[start : start + 2**20], maxsplit=1)[0]
    )
    separator = dialect.separator or max(_SEPARATORS, key=lambda s: first_line.count(s.encode()))
    syntax = Syntax(separator)
    if b"\0" in first_line:
        raise UserError(_NOT_TEXT)
    if not (first := syntax.row.match(data, start)):
        raise _unended(1 + _count_lines(data[:start]), data[start:])
    try:
        names = [_unquote(cell.decode()) for cell in syntax.cells(first[0])]
    except UnicodeDecodeError:
        raise UserError(_NOT_TEXT) from None
    if raw is None or len(set(map(fold, names)) & set(map(fold, raw.columns))) > 1:
        return Layout(syntax, names, labelled), first.end()
    unlabelled = [name for name in raw.columns if name != raw.label]
    if len(names) == len(raw.columns):
        return Layout(syntax, raw.columns, labelled), start
    if len(names) == len(unlabelled) and not labelled:
        return Layout(syntax, unlabelled, labelled), start
    hint = " Is it a file without labels?" if len(names) == len(unlabelled) else ""
    raise UserError(
        f"row 1 has {len(names)} cell(s), but the {dialect.format} format has "
        f"{len(raw.columns)}.{hint}"
    )


def _unquote(name: str) -> str:
    name = name.strip()
    return name[1:-1].replace('""', '"').strip() if re.fullmatch(r'(?s)".*"', name) else name


def _unended(line: int, rest: bytes) -> UserError:
    if re.search(rb"[\r\n]", rest):
        return UserError(
            f"the row on line {line} opens a quote that does not close at a cell's end."
        )
    return UserError(f"line {line} is longer than the limit of {MAX_LINE_BYTES // 2**20} MiB.")


def _count_lines(data: bytes, end: int | None = None) -> int:
    codes = np.frombuffer(data, np.uint8)[:end]
    return int(np.count_nonzero(codes == ord("\n")) or np.count_nonzero(codes == ord("\r")))


def _has_empty_row(table: pa.Table) -> bool:
    empty = np.ones(len(table), bool)
    for column in table.columns:
        empty &= is_empty(pc.ascii_trim_whitespace(column.cast(pa.string())))
        if not empty.any():
            return False
    return True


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
    for piece in read_delimited(ratings, dialect, RAW_FORMATS["movielens"], labelled):
        yield Piece(partial(_join, piece, sides), piece.size, piece.line_of)


def _read_side(file: File, names: tuple[str, ...]) -> pa.Table:
    try:
        if not file.exists():
            raise UserError("no such file.")
        dialect = Dialect("movielens", "::", "iso-8859-1")
        pieces = read_delimited(file, dialect, RawFormat(names, "", (), 1), labelled=True)
        text = pa.schema(dict.fromkeys(names, pa.string()))
        table = pa.concat_tables(piece.load().select(names).cast(text) for piece in pieces)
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
