"""Columns found by name, and their cells as tokens, numbers, labels or times.

A value is the same whichever type or spelling a file gave it. Every rule runs on a column's
distinct values, which are far fewer than its rows.
"""

import re
import unicodedata
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import UTC, datetime
from difflib import get_close_matches
from typing import Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from aefs_rec.errors import UserError

USER_NAMES = ("user", "user_id", "userid", "uid")
ITEM_NAMES = ("item", "item_id", "itemid")
"""Folded names by which a column of ids is recognised."""


def fold(name: str) -> str:
    return re.sub(r"[\s_-]+", "_", unicodedata.normalize("NFC", name).strip()).casefold()


def name_some(names: Sequence[str], most: int = 12) -> str:
    """The first names of a list, for a message."""
    shown = ", ".join(name if name.isprintable() else repr(name) for name in names[:most])
    return shown[:1000] + (f" and {len(names) - most} more" if len(names) > most else "")


def find_columns(
    names: Sequence[str], required: Sequence[str], optional: Sequence[str] = ()
) -> dict[str, int]:
    """The position in `names` of each wanted column that is there."""
    positions: dict[str, list[int]] = {}
    for position, name in enumerate(names):
        positions.setdefault(fold(name), []).append(position)
    found = {}
    for name in (*required, *optional):
        alike = positions.get(fold(name), [])
        matches = [at for at in alike if names[at].strip() == name.strip()] or alike
        if len(matches) > 1:
            raise UserError(f"{len(matches)} columns are named {name!r}; rename all but one.")
        if matches:
            found[name] = matches[0]
        elif name in required:
            close = get_close_matches(name, [other for other in names if other not in required], 1)
            hint = f" Did you mean {close[0]!r}?" if close else ""
            if not close and sum(not other.strip() for other in names) > 1:
                hint = " The first line must name the columns: is there a title above them?"
            raise UserError(f"no column {name!r}. The columns are: {name_some(names)}.{hint}")
    return found


NUMBER = r"[+-]?((\d+\.?\d*|\.\d+)(e[+-]?\d+)?|inf|infinity)"
_SPREADSHEET_ERROR = r"#(n/a|name\?|(div/0|value|ref|num|null|spill|calc|error)!)"
NO_NUMBER = rf"|na|n/a|<na>|-?nan|null|none|\\n|{_SPREADSHEET_ERROR}"
# The exponent needs its plus sign, or hexadecimal ids such as 12345e10 would match.
_WHOLE_FLOAT = r"-?(?:0|[1-9]\d*)\.0+"
_EXPONENT = r"-?\d(?:\.\d+)?e\+\d+"
_PLAIN = re.compile(r"(?!(?:true|false)$)[\w:/-]*", re.ASCII | re.IGNORECASE)
_WIDER = {
    pa.null(): pa.string(),
    pa.string_view(): pa.string(),
    pa.binary_view(): pa.binary(),
    pa.float16(): pa.float32(),
}
"""Types for which Arrow lacks functions that are needed here."""
_NAN = pa.scalar("nan")
_TRUE, _FALSE = pa.array(["true", "t", "yes", "y"]), pa.array(["false", "f", "no", "n"])


class RowError(UserError):
    """A fault in one row of a table. The reader knows where that row is in its file."""

    def __init__(self, row: int, problem: str) -> None:
        super().__init__(f"row {row + 1}: {problem}")
        self.row, self.problem = row, problem


def matches(text: pa.Array, pattern: str) -> NDArray[np.bool_]:
    found = pc.match_substring_regex(text, f"(?is)^(?:{pattern})$")
    return found.to_numpy(zero_copy_only=False)


def is_empty(tokens: pa.Array) -> NDArray[np.bool_]:
    return pc.binary_length(tokens).to_numpy() == 0


def is_list(type: pa.DataType) -> bool:
    return pa.types.is_nested(type) and hasattr(type, "value_field")


def whole(column: pa.Array | pa.ChunkedArray) -> pa.Array:
    if isinstance(column, pa.ChunkedArray):
        return column.chunk(0) if column.num_chunks == 1 else column.combine_chunks()
    return column


def spelled_out(column: pa.Array | pa.ChunkedArray) -> pa.Array:
    """An extension type, such as UUID, as text."""
    return pa.array([None if value is None else str(value) for value in column.to_pylist()])


def without_dictionaries(table: pa.Table) -> pa.Table:
    """Whether a column comes as a dictionary differs from piece to piece of one input."""
    columns = [
        column.cast(column.type.value_type) if pa.types.is_dictionary(column.type) else column
        for column in table.columns
    ]
    return pa.table(columns, table.column_names)


@dataclass(frozen=True)
class Cells:
    """A column as its distinct `values` and, for each cell, an index into them."""

    name: str
    values: pa.Array
    indices: NDArray[np.int32]

    @classmethod
    def of(cls, name: str, column: pa.Array | pa.ChunkedArray) -> Self:
        if pa.types.is_nested(column.type):
            advice = 'give it kind = "multi"' if is_list(column.type) else "add it to data.ignore"
            raise UserError(f"column {name!r} holds {column.type}, not single values; {advice}.")
        if isinstance(column.type, pa.BaseExtensionType):
            return cls.of(name, spelled_out(column))
        if pa.types.is_dictionary(column.type):
            column = whole(column)
            if not column.null_count and len(column.dictionary) <= len(column):
                return cls(name, column.dictionary, column.indices.to_numpy().astype(np.int32))
            column = column.dictionary_decode()
        if column.type in _WIDER:
            column = column.cast(_WIDER[column.type])
        elif pa.types.is_decimal(column.type) and column.type.bit_width < 128:
            column = column.cast(pa.decimal128(column.type.precision, column.type.scale))
        encoded = pc.dictionary_encode(column if len(column) else whole(column), "encode")
        chunks = getattr(encoded, "chunks", [encoded])  # They share one dictionary.
        indices = np.concatenate([chunk.indices.to_numpy() for chunk in chunks])
        return cls(name, chunks[-1].dictionary, indices)

    def refuse(self, bad: NDArray[np.bool_], problem: str) -> None:
        """Raise at the first cell whose value is marked in `bad`."""
        if bad.any() and len(rows := np.flatnonzero(bad[self.indices])):
            value = self.values[self.indices[rows[0]]].as_py()
            shown = "nothing" if value in (None, "") else repr(value)[:80]
            raise RowError(int(rows[0]), f"column {self.name!r} holds {shown}, {problem}")

    def text(self) -> pa.Array:
        """The values as trimmed text in one Unicode form, with null as the empty string."""
        try:
            text = self.values.cast(pa.string())
        except pa.ArrowInvalid:  # Binary ids: the bytes that are not text are spelled out.
            raw = self.values.to_pylist()
            text = pa.array([(value or b"").decode(errors="backslashreplace") for value in raw])
        if pa.types.is_timestamp(self.values.type):
            text = pc.replace_substring_regex(text, r"\.0+($|[Z+-])", r"\1")
        text = text.fill_null("") if text.null_count else text
        if (ascii := pc.string_is_ascii(text)).false_count:
            # Not Arrow's NFC, whose result differs between its releases.
            others = pc.invert(ascii)
            composed = [unicodedata.normalize("NFC", v) for v in text.filter(others).to_pylist()]
            text = pc.replace_with_mask(text, others, pa.array(composed, pa.string()))
            text = pc.replace_substring(text, "\N{NO-BREAK SPACE}", " ")
            text = pc.replace_substring(text, "\N{MINUS SIGN}", "-")
        return pc.utf8_trim_whitespace(text)

    def tokens(self) -> pa.Array:
        """The values as text, with one spelling for 7, 7.0 and 7e+00, and for true and TRUE."""
        if pa.types.is_floating(self.values.type):
            return self._float_tokens()
        if _is_plain(self.values):
            return self.values
        text = self.text()
        if pa.types.is_integer(self.values.type):
            return text
        odd = matches(text, f'{_WHOLE_FLOAT}|{_EXPONENT}|true|false|".*"')
        if not odd.any():
            return text
        respelled = pa.array([_respell(token) for token in text.filter(odd).to_pylist()])
        text = pc.replace_with_mask(text, pa.array(odd), respelled.cast(pa.string()))
        self._refuse_rounded(text.is_null().to_numpy(zero_copy_only=False))
        return text.fill_null("")

    def _float_tokens(self) -> pa.Array:
        numbers = self.values.to_numpy(zero_copy_only=False)
        exact = np.abs(numbers) <= 2.0 ** (np.finfo(numbers.dtype).nmant + 1)
        self._refuse_rounded(np.isfinite(numbers) & ~exact)
        is_whole = exact & (numbers == np.floor(numbers))
        integers = pa.array(np.where(is_whole, numbers, 0).astype(np.int64)).cast(pa.string())
        return pc.if_else(np.isnan(numbers), "", pc.if_else(is_whole, integers, self.text()))

    def _refuse_rounded(self, rounded: NDArray[np.bool_]) -> None:
        self.refuse(
            rounded,
            "a float too large to be an exact id. Save the column as integers or text, "
            "make it dense, or add it to data.ignore.",
        )

    def numbers(self, decimal: str = ".") -> NDArray[np.float64]:
        """The values as numbers, with NaN for the missing ones."""
        type = self.values.type
        if pa.types.is_integer(type) or pa.types.is_floating(type) or pa.types.is_boolean(type):
            return self.values.cast(pa.float64(), safe=False).to_numpy(zero_copy_only=False)
        text = self.text()
        if decimal == "," and not pa.types.is_decimal(type):
            self.refuse(matches(text, r".*\..*"), 'but data.decimal is ",".')
            text = pc.replace_substring(text, ",", ".")
        # Counts, the usual case, are spared the cost of compiling patterns.
        digits = pc.ascii_is_decimal(text)
        if digits.false_count == np.count_nonzero(is_empty(text)):
            return pc.if_else(digits, text, _NAN).cast(pa.float64()).to_numpy()
        known = matches(text, NUMBER)
        if not known.all():
            others = pc.utf8_lower(text.filter(~known))
            words = pc.if_else(pc.is_in(others, _FALSE), "0", others)
            words = pc.if_else(pc.is_in(others, _TRUE), "1", words)
            text = pc.replace_with_mask(text, pa.array(~known), words)
            known[~known] = matches(words, NUMBER)
            bad = ~known
            bad[bad] = ~matches(text.filter(bad), NO_NUMBER)
            comma = bad.any() and matches(text.filter(bad), r"[+-]?\d+,\d+").any()
            hint = ' If the comma is a decimal mark, set data.decimal = ",".' if comma else ""
            self.refuse(bad, f"which is not a number.{hint}")
        return pc.if_else(known, text, _NAN).cast(pa.float64()).to_numpy()

    def spread(self, tokens: pa.Array) -> pa.DictionaryArray:
        """One of `tokens` for each cell, given one for each value."""
        narrow = self.indices.astype(np.min_scalar_type(len(tokens)))
        return pa.DictionaryArray.from_arrays(narrow, tokens, safe=False)


def plain_token(value: object) -> str | None:
    """The token of a Python value that no rule changes, or else None."""
    if type(value) is int:
        return str(value)
    if type(value) is str and _PLAIN.fullmatch(value):
        return value
    return "" if value is None else None


def _is_plain(values: pa.Array) -> bool:
    """A quick test, passed by most ids, that no text needs trimming or respelling."""
    if values.type != pa.string() or values.null_count:
        return False
    data = np.frombuffer(values.buffers()[2], np.int8)
    lower = data | 0x20
    # Signed, so that the first test also finds all that is not ASCII. "u" and "l": true and false.
    return not ((data <= ord(".")) | (lower == ord("u")) | (lower == ord("l"))).any()


def _respell(token: str) -> str | None:
    """None for a float that has lost digits."""
    if token.startswith('"'):  # A quote after a space is not CSV quoting, but is meant as it.
        return token[1:-1]
    if re.fullmatch(_WHOLE_FLOAT, token):
        return token.partition(".")[0]
    if token.isalpha():
        return token.lower()
    number = float(token)
    if abs(number) > 2**53:
        return None
    return str(int(number)) if number.is_integer() else token


def read_label_numbers(cells: Cells, decimal: str) -> NDArray[np.float64]:
    """A number for each distinct value."""
    numbers = cells.numbers(decimal)
    cells.refuse(np.isnan(numbers), "but every row needs a label.")
    return numbers


def read_labels(cells: Cells, threshold: float | None, decimal: str) -> NDArray[np.int8]:
    """1 for a positive row. A negative one keeps its 0 or -1, so that a mix can be refused."""
    numbers = read_label_numbers(cells, decimal)
    if threshold is not None:
        return (numbers > threshold).astype(np.int8)[cells.indices]
    cells.refuse(
        ~np.isin(numbers, (-1, 0, 1)),
        "but labels are 0/1, -1/1 or true/false. To count the numbers above some value "
        "as positive, set data.label_threshold.",
    )
    return numbers[cells.indices].astype(np.int8)


def read_weights(cells: Cells, decimal: str) -> NDArray[np.float32]:
    numbers = cells.numbers(decimal)
    cells.refuse(~((numbers >= 0) & (numbers <= 1e12)), "but a weight is from 0 to 1e12.")
    return numbers[cells.indices].astype(np.float32)


def read_times(cells: Cells, decimal: str) -> NDArray[np.float64]:
    """Numbers as they are; dates and times as Unix seconds, in UTC unless they name a zone."""
    type = cells.values.type
    if pa.types.is_timestamp(type) or pa.types.is_date(type):
        micros = cells.values.cast(pa.timestamp("us"), safe=False).cast(pa.int64())
        times = micros.to_numpy(zero_copy_only=False) / 1e6
    elif matches(text := cells.text(), rf"{NUMBER}|\d+,\d+|").all():
        times = cells.numbers(decimal)
    else:
        times = np.array([_seconds(value) for value in text.to_pylist()])
    cells.refuse(
        ~np.isfinite(times), "but a time is a number or an ISO date such as 2024-03-31 18:05."
    )
    return times[cells.indices]


def _seconds(text: str) -> float:
    try:
        moment = datetime.fromisoformat(text.removesuffix(" UTC"))
    except ValueError:
        return float(text) if text.isdecimal() else np.nan
    return moment.replace(tzinfo=moment.tzinfo or UTC).timestamp()
