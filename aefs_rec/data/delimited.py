"""Delimited text, cut into pieces at row ends. Every cell is read as text: no type is guessed."""

import codecs
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import islice

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from pyarrow import csv

from aefs_rec.data.files import File
from aefs_rec.data.formats import RawFormat
from aefs_rec.data.piece import Piece
from aefs_rec.data.short_cells import read_short_cells
from aefs_rec.errors import UserError
from aefs_rec.features.cells import RowError, is_empty
from aefs_rec.features.columns import fold
from aefs_rec.features.limits import MAX_LINE_BYTES
from aefs_rec.features.recipe import Dialect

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
