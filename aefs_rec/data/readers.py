"""A reader for each format: one file in, Arrow tables out."""

import codecs
import csv
import io
import json
import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from itertools import islice, product

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv
import pyarrow.json
import pyarrow.parquet as pq

from aefs_rec.config.data import FieldConfig, Format, Side
from aefs_rec.data.files import File
from aefs_rec.errors import UserError
from aefs_rec.features.cells import Cells, RowError, is_empty, matches, whole
from aefs_rec.features.encoder import Dialect
from aefs_rec.features.schema import fold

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
_OPEN_QUOTE = "it opens a quote that does not close at a cell's end."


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
    """A public click log: its columns in file order, and the settings customary for it."""

    columns: tuple[str, ...]
    label: str
    fields: tuple[FieldConfig, ...]
    min_count: int
    label_threshold: float | None = None
    user: str | None = None


def _sparse(names: str, side: Side = "context") -> tuple[FieldConfig, ...]:
    return tuple(FieldConfig(name, side=side) for name in names.split())


_CRITEO = (
    *(FieldConfig(f"I{number}", "dense", transform="log_squared") for number in range(1, 14)),
    *(FieldConfig(f"C{number}") for number in range(1, 27)),
)
_AVAZU = _sparse(
    "hour C1 banner_pos site_id site_domain site_category app_id app_domain app_category device_id "
    "device_ip device_model device_type device_conn_type C14 C15 C16 C17 C18 C19 C20 C21"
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
_RATINGS = ("user", "item", "rating", "time")
RAW_FORMATS: dict[Format | None, RawFormat] = {
    "criteo": RawFormat(("label", *(f.name for f in _CRITEO)), "label", _CRITEO, 10),
    "avazu": RawFormat(("id", "click", *(f.name for f in _AVAZU)), "click", _AVAZU, 4),
    "kdd12": RawFormat(("Click", *(f.name for f in _KDD12)), "Click", _KDD12, 10, 0),
    "movielens": RawFormat(_RATINGS, "rating", _MOVIELENS, 1, 3, "user"),
}
SIDE_FILES = {
    "users.dat": ("user", "sex", "age", "occupation", "zip"),
    "movies.dat": ("item", "title", "genres"),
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
            parts = [piece, text.readline(MAX_LINE_BYTES)]
            # An odd quote may have opened a cell of several lines, which must stay in one piece.
            quotes = sum(part.count('"') for part in parts if quoted and '"' in part)
            while quotes % 2 and parts[-1] and len(parts) < _MOST_CELL_LINES:
                parts.append(text.readline(MAX_LINE_BYTES))
                quotes += parts[-1].count('"')
            try:
                data = "".join(parts).encode()
            except UnicodeEncodeError as error:
                line += error.object.count("\n", 0, error.start)
                raise UserError(f"line {line} is not {encoding.upper()} text. {_ENCODE}") from None
            lines = data.count(b"\n") or data.count(b"\r")
            if len(parts[1]) == MAX_LINE_BYTES:
                raise UserError(f"line {line + lines} is longer than {MAX_LINE_BYTES >> 20} MiB.")
            yield data.removeprefix(codecs.BOM_UTF8), line
            line += lines


def _line_number(data: bytes, first_line: int, place: int, blank: bytes | None = None) -> int:
    """Of the line at `place` among those that are not blank."""
    lines = [at for at, line in enumerate(data.splitlines(), first_line) if line.strip(blank)]
    return lines[min(place, len(lines) - 1)]


def read_json_lines(file: File, encoding: str) -> Iterator[Piece]:
    """A key that the first rows have is null wherever it is absent."""
    names: list[str] = []
    for data, line in _read_text(file, encoding, quoted=False):
        if data.strip():
            line_of = partial(_line_number, data, line)
            yield Piece(partial(_parse_json, data, names), len(data), line_of)
            with suppress(RowError):  # The piece itself reports it, with its line.
                names = names or _parse_json(data, []).column_names


def _parse_json(data: bytes, names: list[str]) -> pa.Table:
    options = pyarrow.json.ReadOptions(use_threads=False, block_size=len(data) + 1)
    try:
        table = pyarrow.json.read_json(pa.BufferReader(data), options)
        floats = [one for one in table.columns if pa.types.is_floating(one.type)]
        exact = not any(pc.any(pc.greater(pc.abs(one), 2.0**53)).as_py() for one in floats)
    except pa.ArrowInvalid:
        exact = False
    if not exact:  # Arrow refuses NaN and a mix of numbers and text, and rounds 64-bit ids.
        lines = filter(bytes.strip, data.splitlines())
        table = pa.Table.from_struct_array(pa.array([*map(_json_row, range(len(data)), lines)]))
    elif dates := {one.name: pa.string() for one in table.schema if one.type == pa.timestamp("s")}:
        as_text = pyarrow.json.ParseOptions(explicit_schema=pa.schema(dates))
        again = pyarrow.json.read_json(pa.BufferReader(data), options, as_text)
        table = again.select(table.column_names)
    for name in (name for name in names if name not in table.column_names):
        table = table.append_column(name, pa.nulls(len(table)))
    return table


def _json_row(row: int, line: bytes) -> dict:
    """With numbers and booleans as text."""
    with suppress(ValueError, RecursionError, AttributeError):
        cells = json.loads(line, parse_int=str, parse_float=str, parse_constant=str)
        return {key: str(one) if isinstance(one, bool) else one for key, one in cells.items()}
    raise RowError(row, "not a JSON object. Save one object on each line.")


def read_csv(file: File, dialect: Dialect, known: Sequence[str], labelled: bool) -> Iterator[Piece]:
    """Every cell as text. The header is the line with the `known` names, the label's first."""
    layout = None
    for data, line in _read_text(file, dialect.encoding, len(dialect.separator or "") < 2):
        if layout is None:
            head = [one[0] for one in islice(re.finditer(rb".*?(\r\n?|\n|$)", data), _TITLE_LINES)]
            layout, skipped = _find_header([*map(bytes.decode, head)], dialect, known, labelled)
            data, line = data[sum(map(len, head[:skipped])) :], line + skipped
        if data.strip():
            yield Piece(partial(layout.parse, data), len(data), partial(layout.line_of, data, line))
    if layout is None:
        raise UserError("the file is empty.")


@dataclass(frozen=True)
class _Layout:
    separator: str
    names: Sequence[str]
    skip_empty_rows: bool = True
    """Whether a line of separators only is a blank line, as it is to a spreadsheet."""
    spaced: bool = False
    """Whether a space follows each separator. Arrow would take a quote after it as text."""

    def parse(self, data: bytes) -> pa.Table:
        table, ragged = self._read(data)
        if b'"' in data and len(table) < data.rstrip().count(b"\n") + 1:
            self._refuse_open_quotes(table, data)
        if ragged:
            counts = f"{ragged.actual_columns} cell(s) separated by {self.separator!r}"
            problem = f"{counts}, but there are {len(self.names)} columns."
            raise RowError(len(table), _OPEN_QUOTE if "\n" in ragged.text else problem)
        return table

    def _read(self, data: bytes) -> tuple[pa.Table, pyarrow.csv.InvalidRow | None]:
        """The rows before the first that has the wrong number of cells, and that row."""
        separator, mark = self.separator.encode(), _mark(self.separator).encode()
        quoted = separator == mark and b'"' in data
        data = data if separator == mark else data.replace(separator, mark)
        data = data.replace(mark + b' "', mark + b'"') if self.spaced else data
        positions = [*map(str, range(len(self.names)))]
        invalid: list[pyarrow.csv.InvalidRow] = []

        def skip(row: pyarrow.csv.InvalidRow) -> str:
            invalid.append(row)
            return "skip"

        syntax = pyarrow.csv.ParseOptions(delimiter=mark.decode(), invalid_row_handler=skip)
        syntax.quote_char, syntax.newlines_in_values = quoted and '"', quoted
        types = dict.fromkeys(positions, pa.string())
        as_text = pyarrow.csv.ConvertOptions(check_utf8=False, column_types=types)

        def read(block_bytes: int) -> pa.Table:
            invalid.clear()
            options = pyarrow.csv.ReadOptions(use_threads=False, column_names=positions)
            options.block_size = block_bytes
            table = pyarrow.csv.read_csv(pa.BufferReader(data), options, syntax, as_text)
            return table.rename_columns(list(self.names))

        try:
            # Small blocks are faster, but Arrow drops the \n of a quoted \r\n that spans two.
            table = read(len(data) + 1 if quoted and b"\r" in data else _BLOCK_BYTES)
        except pa.ArrowInvalid:  # A row was longer than a block.
            table = read(len(data) + 1)
        ragged = next((row for row in invalid if row.text.strip(' \t,;"')), None)
        table = table[: ragged.number - 1 - invalid.index(ragged)] if ragged else table
        empty = np.full(len(table), self.skip_empty_rows or len(positions) == 1)
        for column in table.columns:
            if not empty.any():
                return table, ragged
            empty &= is_empty(pc.ascii_trim_whitespace(column))
        return table.filter(~empty), ragged

    def _refuse_open_quotes(self, table: pa.Table, data: bytes) -> None:
        """Arrow lets such a quote swallow rows. A proper cell is in the file as CSV writes it."""
        for column in map(whole, table.columns):
            at = 0
            for row in np.flatnonzero(matches(column, r".*\n.*")).tolist():
                at = data.find(b'"%s"' % column[row].as_py().replace('"', '""').encode(), at)
                if at < 0:
                    raise RowError(row, _OPEN_QUOTE)

    def line_of(self, data: bytes, first_line: int, row: int) -> int:
        above = self._read(data)[0][:row].columns
        within_cells = sum(np.sum(pc.count_substring_regex(one, r"\n\s*\S")) for one in above)
        blank = f' \t"{self.separator}'.encode() if self.skip_empty_rows else b" "
        return _line_number(data, first_line, row + int(within_cells), blank)


def _mark(separator: str) -> str:
    """Parsers split at one byte, so a longer separator is replaced by a control character."""
    return separator if len(separator.encode()) == 1 else "\x1f"


def _find_header(
    head: list[str], dialect: Dialect, known: Sequence[str], labelled: bool
) -> tuple[_Layout, int]:
    """The layout, and how many lines come before the rows."""
    if "\0" in head[0][:2]:
        raise UserError(f"line 1 is not {dialect.encoding.upper()} text. {_ENCODE}")
    raw = RAW_FORMATS.get(dialect.format)
    given = list(dialect.columns or (raw.columns if raw else ()))
    wanted, candidates = set(map(fold, (*known, *given))), []
    for separator in filter(None, (dialect.separator, ",", "\t", ";", "|")):
        mark = _mark(separator)
        marked = (line.replace(separator, mark) for line in head)
        rows, widest, found = csv.reader(marked, delimiter=mark, skipinitialspace=True), 0, 0
        with suppress(csv.Error):  # A huge cell, and so the rows have begun.
            for names in ([cell.strip() for cell in row] for row in rows):
                # A line of the title may have a known name too, but it has fewer cells.
                if (width := sum(map(bool, names))) > widest * bool(found) and names[0] != "sep=":
                    spaced = head[rows.line_num - 1].count(f"{separator} ") >= len(names) - 1 > 0
                    own = len(wanted & set(map(fold, names)))
                    as_set = separator == dialect.separator and width > 1
                    rank = own, bool(own or not widest), as_set, len(names)
                    layout = _Layout(separator, names, labelled, spaced)
                    candidates.append((rank, layout, rows.line_num))
                    widest, found = width if own or not found else widest, found or own
    if not candidates:
        raise UserError("it has no header." if "".join(head).strip() else "the file is empty.")
    (found, *_), layout, last = max(candidates, key=lambda candidate: candidate[0])
    if found >= min(2, len(layout.names)) or not given:
        return layout, last
    # There is no header, so the first line must have a cell for each name.
    top = min(line for *_, line in candidates)
    layouts = [
        one for _, one, line in sorted(candidates, key=lambda one: -one[0][3]) if line == top
    ]
    unlabelled = [name for name in given if fold(name) != fold(raw.label if raw else known[0])]
    for names, layout in product((given,) if labelled else (given, unlabelled), layouts):
        trailing = all(line.rstrip("\r\n")[-1:] in layout.separator for line in head)
        if 0 <= (extra := len(layout.names) - len(names)) <= trailing:
            return replace(layout, names=names + [""] * extra), int(head[0].startswith("sep="))
    count = len(layouts[0].names)
    source = "data.columns" if dialect.columns else f"the {dialect.format} format"
    hint = " Is it a file without labels?" if count == len(unlabelled) else ""
    raise UserError(f"row 1 has {count} cell(s), but {source} has {len(given)}.{hint}")


def read_movielens(ratings: File, labelled: bool) -> Iterator[Piece]:
    sides = {name: _read_side(ratings.sibling(name), names) for name, names in SIDE_FILES.items()}
    titles = sides["movies.dat"]["title"]
    years = pc.struct_field(pc.extract_regex(titles, r"\((?P<year>\d{4})\)\s*$"), "year")
    sides["movies.dat"] = sides["movies.dat"].append_column("year", years)
    for piece in read_csv(ratings, Dialect("movielens", "::"), (), labelled):
        yield replace(piece, load=partial(_join, piece, sides))


def _read_side(file: File, names: tuple[str, ...]) -> pa.Table:
    try:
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
        keys.refuse(np.array(rows.is_null()), f"which is not in {name}.")
        for other in others:
            table = table.append_column(other, side[other].take(rows.take(keys.indices)))
    return table
