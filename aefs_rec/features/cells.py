"""The cells of a column as tokens, numbers, times or labels.

A value is the same whichever type or spelling a file gave it. Every rule runs on a column's
distinct values, which are far fewer than its rows.
"""

import re
import unicodedata
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import dataclass, replace
from datetime import UTC, datetime
from decimal import Decimal
from typing import Literal, Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from msgspec import Struct
from numpy.typing import NDArray

from aefs_rec.config.data import DateOrder
from aefs_rec.errors import UserError

Mask = NDArray[np.bool_]
Numbers = NDArray[np.float64]

BOOLEANS = dict.fromkeys(["true", "t", "yes", "y", "1"], "1")
BOOLEANS |= dict.fromkeys(["false", "f", "no", "n", "0"], "0")
NUMBER = r"[+-]?((\d+\.?\d*|\.\d+)(e[+-]?\d+)?|inf|infinity)"
MISSING = (
    r"|-|\?|na|n/a|<na>|-?nan|nat|null|none|unknown|missing|\\n"
    r"|#(n/a|name\?|(div/0|value|ref|num|null|spill|calc|error)!)"
)
WITH_POINT = r"[+-]?(([1-9]\d{0,2}([,' ]\d{3})+|\d+)(\.\d*)?|\.\d+)(e[+-]?\d+)?|[+-]?inf(inity)?"
WITH_COMMA = WITH_POINT.replace("[,", "[.").replace(r"\.", ",")
ROUNDED = r"-?\d(([.,]\d{1,5})?e\+1[1-9]|[.,]\d{4,5}e\+(0[6-9]|10))|(?-i:\d[.,]\d{2,3}E\+\d\d)"
"""A large number that a spreadsheet has cut to a few digits."""
_ZONE_NAMES = {
    "hst": -10,
    "akst": -9,
    "akdt": -8,
    "pst": -8,
    "pdt": -7,
    "mst": -7,
    "mdt": -6,
    "cst": -6,
    "cdt": -5,
    "est": -5,
    "edt": -4,
    "wet": 0,
    "west": 1,
    "cet": 1,
    "cest": 2,
    "eet": 2,
    "eest": 3,
    "msk": 3,
    "hkt": 8,
    "sgt": 8,
    "jst": 9,
    "kst": 9,
    "aest": 10,
    "aedt": 11,
    "nzst": 12,
    "nzdt": 13,
}
"""Hours from UTC. CST is America's, as in mail. IST and BST each name several zones."""
CTIME = r"([a-z]{3},? )?([a-z]{3} +\d\d?) (\d\d?:\d\d:[\d.]+)( [a-z]{3,4}| [+-]\d{4})? (\d{4})"
"""As C, `date` and Java print a time: with the year last."""
TIME = (
    r"((mon|tue|wed|thu|fri|sat|sun)[a-z]*,? )?"
    r"(?P<date>(\d{1,4}|[a-z]{3,9})[-/. ]+(\d{1,2}|[a-z]{3,9})[-/., ]+\d{1,4}|\d{8})"
    r"([t ,:]+(?P<clock>\d{1,2}:\d\d(:[\d.,]+)?( ?[ap]m)?|\d{6}|\d\d))?"
    r" ?(?P<zone>[+-]\d\d)?:?(?P<minutes>\d\d)? ?"
    rf"(?P<name>z|utc|gmt|{'|'.join(_ZONE_NAMES)})?"
)
DURATION = (
    r"(?P<sign>-)?p?((?P<d>\d+) ?d(ays?)?)?[ ,t+]*((?P<h>\d+)[h:] ?)?((?P<m>\d+)(m ?|:|\b))?"
    r"((?P<s>\d+([.,]\d*)?)(s ?|\b))?((?P<ms>\d+)ms)? ?(?P<half>[ap]m)?"
)
_DATE_FORMATS = [
    *("%Y-%m-%d", "%Y%m%d", "%d-%m-%Y", "%m-%d-%Y", "%d-%m-%y", "%m-%d-%y"),
    *("%d-%b-%Y", "%d-%B-%Y", "%b-%d-%Y", "%B-%d-%Y", "%d-%b-%y"),
]
# The exponent needs its plus sign, or hexadecimal ids such as 12345e10 would match.
_WHOLE_FLOAT = r"-?(?:0|[1-9]\d*)\.0+"
_EXPONENT = r"-?\d(?:\.\d+)?e\+\d+"
_ACCOUNTED = r"^\((.*)\)$|^(.*\d)-$"  # Negative numbers, such as (7) and 7-.
_TYPEWRITER = str.maketrans("\u2018\u2019\u201c\u201d\u2013\u2014", "''\"\"--")
_WIDER = {
    pa.null(): pa.string(),
    pa.string_view(): pa.string(),
    pa.binary_view(): pa.binary(),
    pa.float16(): pa.float32(),
}
"""Types for which Arrow lacks functions that are needed here."""
_NAN = pa.scalar("nan")


class Spelling(Struct, frozen=True, omit_defaults=True):
    """What a column held in training, which says how to read other spellings of its values."""

    kind: Literal["boolean", "integer", "number", "time", "duration", "text", "list"] | None = None
    width: int = 0
    """The digits of the shortest integer."""
    padded: bool = False
    """Whether zeros fill the integers up to that width."""
    unit: str = ""
    """Written after each number."""
    date_order: DateOrder | None = None
    marks: str = ""
    """Characters that no value of a list held, and that can so be its separator."""


AS_WRITTEN = Spelling()


class RowError(UserError):
    """A fault in one row of a table. The reader knows where that row is in its file."""

    def __init__(self, row: int, problem: str) -> None:
        super().__init__(f"row {row + 1}: {problem}")
        self.row, self.problem = row, problem


def matches(text: pa.Array, pattern: str) -> Mask:
    found = pc.match_substring_regex(text, f"(?is)^(?:{pattern})$")
    return found.to_numpy(zero_copy_only=False)


def is_empty(tokens: pa.Array) -> Mask:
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
    spelling: Spelling = AS_WRITTEN

    @classmethod
    def of(
        cls, name: str, column: pa.Array | pa.ChunkedArray, spelling: Spelling = AS_WRITTEN
    ) -> Self:
        if pa.types.is_nested(column.type):
            kinds = 'give it kind = "multi", "sequence" or "vector"'
            advice = kinds if is_list(column.type) else "add it to data.ignore"
            raise UserError(f"column {name!r} holds {column.type}, not single values; {advice}.")
        if isinstance(column.type, pa.BaseExtensionType):
            column = spelled_out(column)
        if pa.types.is_dictionary(column.type):
            column = whole(column)
            if not column.null_count and len(column.dictionary) <= len(column):
                indices = column.indices.to_numpy().astype(np.int32)
                return cls(name, column.dictionary, indices, spelling)
            column = column.dictionary_decode()
        if column.type in _WIDER:
            column = column.cast(_WIDER[column.type])
        elif pa.types.is_decimal(column.type) and column.type.bit_width < 128:
            column = column.cast(pa.decimal128(column.type.precision, column.type.scale))
        encoded = pc.dictionary_encode(column if len(column) else whole(column), "encode")
        chunks = getattr(encoded, "chunks", [encoded])  # They share one dictionary.
        indices = np.concatenate([chunk.indices.to_numpy() for chunk in chunks])
        return cls(name, chunks[-1].dictionary, indices, spelling)

    def refuse(self, bad: Mask, problem: str) -> None:
        """Raise at the first cell whose value is marked in `bad`."""
        if bad.any() and len(rows := np.flatnonzero(bad[self.indices])):
            value = self.values[self.indices[rows[0]]].as_py()
            shown = "nothing" if value in (None, "") else repr(value)[:80]
            raise RowError(int(rows[0]), f"column {self.name!r} holds {shown}, {problem}")

    def spread(self, tokens: pa.Array) -> pa.DictionaryArray:
        """One of `tokens` for each cell, given one for each value."""
        narrow = self.indices.astype(np.min_scalar_type(len(tokens)))
        return pa.DictionaryArray.from_arrays(narrow, tokens, safe=False)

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
            text = _mapped(text, ~np.array(ascii), lambda one: unicodedata.normalize("NFC", one))
            text = pc.replace_substring(text, "\N{NO-BREAK SPACE}", " ")
            text = pc.replace_substring(text, "\N{MINUS SIGN}", "-")
        return pc.utf8_trim_whitespace(text)

    def tokens(self) -> pa.Array:
        """The values as text, with one spelling for all the ways to write each."""
        kind = self.spelling.kind
        if kind in ("time", "duration"):
            milliseconds = pa.array(np.round(self.numbers() * 1000), from_pandas=True)
            typed = milliseconds.cast(pa.int64(), safe=False)
            typed = typed.cast(pa.timestamp("ms")) if kind == "time" else typed
            return Cells(self.name, typed, self.indices).text()
        if kind == "integer" and "string" in str(self.values.type):
            grouped = matches(self.values, r"-?[1-9]\d{0,2}(\.\d{3})+")
            if grouped.any() and not matches(self.values.filter(grouped), r"[-\d]+\.000").all():
                digits = _mapped(self.text(), grouped, lambda one: one.replace(".", ""))
                return replace(self, values=digits).tokens()
        tokens = self._written_tokens()
        if kind == "text":
            return _mapped(tokens, ~matches(tokens, "[ -~]*"), lambda t: t.translate(_TYPEWRITER))
        if kind == "boolean":
            return _mapped(tokens, ~is_empty(tokens), lambda t: _word(t) or _number_token(t))
        exact = pa.types.is_integer(self.values.type) and not self.spelling.padded
        if kind in ("integer", "number") and not exact:
            tokens = _mapped(tokens, ~matches(tokens, r"-?\d*"), _number_token)
            self._check_digits(tokens)
        return tokens

    def _written_tokens(self) -> pa.Array:
        """Whatever the column, 7, 7.0 and 7e+00 are one token, and so are true and TRUE."""
        if pa.types.is_floating(self.values.type):
            numbers = self.values.to_numpy(zero_copy_only=False)
            exact = np.abs(numbers) <= 2.0 ** (np.finfo(numbers.dtype).nmant + 1)
            self._refuse_rounded(np.isfinite(numbers) & ~exact)
            is_whole = exact & (numbers == np.floor(numbers))
            integers = pa.array(np.where(is_whole, numbers, 0).astype(np.int64)).cast(pa.string())
            return pc.if_else(np.isnan(numbers), "", pc.if_else(is_whole, integers, self.text()))
        if _is_plain(self.values):
            return self.values
        text = self.text()
        if pa.types.is_integer(self.values.type):
            return text
        odd = matches(text, f'{_WHOLE_FLOAT}|{_EXPONENT}|{ROUNDED}|true|false|".*"')
        if not odd.any():
            return text
        tokens, rounded = _mapped(text, odd, _respell), matches(text, ROUNDED)
        # Among floats that have all their digits, a short one is a round number.
        rounded &= 2 * rounded.sum() >= matches(text, _EXPONENT).sum()
        self._refuse_rounded(rounded | np.array(tokens.is_null()))
        return tokens.fill_null("")

    def _refuse_rounded(self, rounded: Mask) -> None:
        self.refuse(
            rounded,
            "which was rounded: it is too large to be an exact id. Export the column again as "
            "integers or text, make it dense, or add it to data.ignore.",
        )

    def _check_digits(self, tokens: pa.Array) -> None:
        """A spreadsheet drops an id's leading zeros, and all its digits after the 15th."""
        lengths, width = pc.binary_length(tokens).to_numpy(), self.spelling.width
        padded, digits = matches(tokens, r"0\d+"), np.array(pc.ascii_is_decimal(tokens))
        advice = "Export both files with the column as text."
        short = digits & (lengths < width) & ~matches(tokens, "0")
        if self.spelling.padded and short.sum() > padded.sum() / 4:
            self.refuse(short, f"but other ids have {width} digits: were zeros lost? {advice}")
        elif width and not self.spelling.padded and padded.any() and np.ptp(lengths[digits]) == 0:
            problem = "but the training ids have no leading zeros: were they lost?"
            self.refuse(padded & (lengths > width), f"{problem} {advice}")
        if (long := digits & (lengths > 15)).sum() >= 10:
            self._refuse_rounded(long & matches(tokens.filter(long), r"\d{15}0+").all())

    def numbers(self, decimal: str | None = None, shown: str | None = None) -> Numbers:
        """The values as numbers, with NaN for the missing ones. Times and durations are seconds.

        The column's own decimal mark counts first, then the one `shown` by the other columns,
        then the setting `decimal`.
        """
        type = self.values.type
        if self.spelling.kind in ("time", "duration"):
            return self.times() if self.spelling.kind == "time" else self._durations()
        if type == pa.float32() and self.spelling.kind:  # Its 0.1 must fall in the bucket of "0.1".
            return self.values.cast(pa.string()).cast(pa.float64()).to_numpy(zero_copy_only=False)
        if pa.types.is_integer(type) or pa.types.is_floating(type) or pa.types.is_boolean(type):
            return self.values.cast(pa.float64(), safe=False).to_numpy(zero_copy_only=False)
        text = self.text()
        # Counts, the usual case, are spared the cost of compiling patterns.
        digits = pc.ascii_is_decimal(text)
        if digits.false_count == np.count_nonzero(is_empty(text)) or pa.types.is_decimal(type):
            return pc.if_else(is_empty(text), _NAN, text).cast(pa.float64()).to_numpy()
        missing, known = matches(text, MISSING), matches(text, NUMBER)
        points = "," not in (decimal, shown) and not _has_thousands(text, ".")
        if points and (missing | known).all():
            return pc.if_else(known, text, _NAN).cast(pa.float64()).to_numpy()

        bare = bare_numbers(pc.if_else(missing, "0", text), self.spelling.unit)
        mark = _decimal_mark(bare) or shown
        if not mark and decimal != ".":
            self.refuse(
                matches(bare, r"[+-]?[1-9]\d{0,2}" + (r"\.\d{3}" if decimal else r",\d{3}")),
                'whose last digits may be decimals or thousands. Set data.decimal to "." or ",".',
            )
        mark = mark or decimal or "."
        readable = matches(bare, WITH_POINT if mark == "." else WITH_COMMA)
        self.refuse(~readable, "which is not a number like the column's others.")
        bare = pc.replace_substring_regex(bare, "[,' ]" if mark == "." else "[.' ]", "")
        numbers = pc.replace_substring(bare, ",", ".").cast(pa.float64()).to_numpy()
        return np.where(missing, np.nan, numbers / np.where(matches(text, ".*%"), 100, 1))

    def times(self, decimal: str | None = None) -> Numbers:
        """Unix seconds, in UTC unless a zone is named. With no spelling, numbers stay numbers."""
        if pa.types.is_timestamp(self.values.type) or pa.types.is_date(self.values.type):
            return _in_seconds(self.values, pa.timestamp("us"))
        is_typed = pa.types.is_integer(self.values.type) or self.values.type == pa.float64()
        if is_typed and (times := self._counted_times(decimal)) is not None:
            return times
        text = self.text()
        text = pc.if_else(missing := matches(text, MISSING), "", text)
        counted = (missing | matches(text, f"{WITH_POINT}|{WITH_COMMA}")).all()
        if counted and (times := self._counted_times(decimal)) is not None:
            return times
        for zone in (None, "UTC"):
            with suppress(pa.ArrowInvalid):
                iso = pc.if_else(missing, None, text).cast(pa.timestamp("ns", zone))
                return _in_seconds(iso, pa.timestamp("us", zone))
        parts = _groups(pc.replace_substring_regex(text, f"(?i)^{CTIME}$", r"\2 \5 \3\4"), TIME)
        days = self._dates(parts["date"])
        offset = np.abs(_or_zero(parts["zone"])) * 3600 + _or_zero(parts["minutes"]) * 60
        offset *= np.where(matches(parts["zone"], "-.*"), -1, 1)
        named = pc.index_in(pc.utf8_lower(parts["name"]), pa.array([*_ZONE_NAMES])).fill_null(-1)
        hours = np.array([*_ZONE_NAMES.values(), 0])[named.to_numpy()]
        offset = np.where(matches(parts["zone"], ".+"), offset, hours * 3600)
        clock = pc.replace_substring_regex(parts["clock"], r"^(\d\d)(\d\d)?(\d\d)?$", r"\1:0\2:0\3")
        times = days + _clock_seconds(clock) - offset
        self.refuse(np.isnan(times) & ~missing, "which is not a time such as 2024-03-31 18:05.")
        return times

    def _counted_times(self, decimal: str | None) -> Numbers | None:
        """Of numbers, unless they are dates such as 20240331."""
        numbers = replace(self, spelling=AS_WRITTEN).numbers(decimal)
        largest = np.abs(numbers[np.isfinite(numbers)]).max(initial=1)
        if self.spelling.kind != "time":
            return numbers
        if largest < 1e5:  # A spreadsheet counts days from the end of 1899.
            return np.round((numbers - 25_569) * 86_400)
        if 19e6 < largest < 22e6:
            return None
        return numbers / 1000.0 ** max(np.ceil(np.log10(largest / 1e11) / 3), 0)

    def hours_of_week(self, zone: str, decimal: str | None = None) -> Numbers:
        """From 0, Monday's first, to 167, on the clocks of `zone`; NaN for a missing time."""
        seconds = replace(self, spelling=Spelling("time", date_order=self.spelling.date_order))
        times = seconds.times(decimal)
        self.refuse(np.abs(times) > 1e11, "which is not a time such as 2024-03-31 18:05.")
        known = np.floor(np.nan_to_num(times)).astype(np.int64)
        hours = (local_seconds(known, zone) // 3600 + 72) % 168  # 1970 began on a Thursday
        return np.where(np.isnan(times), np.nan, hours)

    def _dates(self, dates: pa.Array) -> Numbers:
        """By the format that reads the most of them."""
        distinct = Cells.of(self.name, dates)
        written = [re.sub(r"[-/., ]+", "-", date) for date in distinct.values.to_pylist()]
        readings = {one: np.array([_day(date, one) for date in written]) for one in _DATE_FORMATS}
        order = self.spelling.date_order or ("dmy" if matches(dates, r".*\..*").any() else None)
        best, second, *_ = sorted(
            readings,
            key=lambda one: (np.isnan(readings[one]).sum(), order is None or one[1] != order[0]),
        )
        if not order and np.isnan(readings[best]).sum() == np.isnan(readings[second]).sum():
            self.refuse(
                (np.abs(readings[best] - readings[second]) > 0)[distinct.indices],
                'where the day or the month may be first. Set data.date_order to "dmy" or "mdy" '
                "for training, or write dates such as 2024-03-31.",
            )
        return readings[best][distinct.indices]

    def _durations(self) -> Numbers:
        if pa.types.is_duration(self.values.type):
            return _in_seconds(self.values, pa.duration("us"))
        missing = matches(text := self.text(), MISSING)
        seconds = np.where(missing, np.nan, np.round(_clock_seconds(text), 6))
        self.refuse(np.isnan(seconds) & ~missing, "which is not a duration such as 1:05:30 or 90s.")
        return seconds

    def other_labels(self, decimal: str | None) -> Numbers:
        """Of a task after the first: 0, 1, or NaN for a missing one."""
        numbers = self.numbers(decimal)
        odd = ~(np.isin(numbers, (-1, 0, 1)) | np.isnan(numbers))
        self.refuse(odd, "but a label after the first is 0/1, -1/1, true/false or empty.")
        if (numbers[self.indices] == 0).any():
            self.refuse(numbers == -1, "and 0 elsewhere. Leave a missing label empty.")
        return numbers.clip(0)

    def label_numbers(self, positive: str | None, decimal: str | None) -> Numbers:
        """Under `positive`, 1 for that value and 0 for any other."""
        if positive is not None:
            tokens = pc.utf8_lower(self.tokens())
            self.refuse(is_empty(tokens), "but every row needs a label.")
            wanted = pc.utf8_lower(Cells.of("", pa.array([positive])).tokens())[0]
            if positive.isdecimal() or not matches(tokens, "0|1").all():
                return np.array(pc.equal(tokens, wanted), np.float64)
        try:
            numbers = self.numbers(decimal)
        except RowError as error:
            advice = "For labels in words, set data.positive to the positive one."
            raise RowError(error.row, f"{error.problem} {advice}") from None
        self.refuse(np.isnan(numbers), "but every row needs a label.")
        return numbers


def local_seconds(unix: NDArray[np.int64], zone: str) -> NDArray[np.int64]:
    """Since the start of 1970 on the clocks of `zone`."""
    if zone == "UTC":
        return unix
    try:
        return pc.local_timestamp(pa.array(unix, pa.timestamp("s", zone))).to_numpy().view(np.int64)
    except pa.ArrowInvalid:
        raise UserError(
            f'This system knows no time zone {zone!r}. Name one such as "Asia/Tokyo" or "+09:00".'
        ) from None


def bare_numbers(text: pa.Array, unit: str = "") -> pa.Array:
    """Without currencies and units, with the sign in front, and with booleans as 1 and 0."""
    text = _mapped(text, matches(text, "|".join(BOOLEANS)), _word)
    for pattern, replacement in (
        (rf" ?\p{{Sc}} ?|(\d) ?(%|{re.escape(unit) or '%'})$", r"\1"),
        (_ACCOUNTED, r"-\1\2"),
        (r"[\x{202f}\x{2009}\x{2019}]", " "),
    ):
        text = pc.replace_substring_regex(text, pattern, replacement)
    return text


def shown_decimal_mark(columns: Iterable[Cells]) -> str | None:
    """The mark on which a table's columns of numbers agree, if any has a comma or two points."""
    texts = [cells.text() for cells in columns if "string" in str(cells.values.type)]
    if not any(pc.match_substring_regex(text, r",|\..*\.").true_count for text in texts):
        return None
    marks = {_decimal_mark(bare_numbers(text)) for text in texts} - {None}
    return marks.pop() if len(marks) == 1 else None


def _decimal_mark(bare: pa.Array) -> str | None:
    point, comma = matches(bare, WITH_POINT).sum(), matches(bare, WITH_COMMA).sum()
    if point != comma:
        return "." if point > comma else ","
    return "," if _has_thousands(bare, ".") else "." if _has_thousands(bare, ",") else None


def _has_thousands(text: pa.Array, mark: str) -> bool:
    """As 987 beside 1.250 and many like it. Decimals would all keep their zeros, or none."""
    if len(text) < 20 or not matches(text, rf"-?\d{{1,3}}(\{mark}\d{{3}})?|{MISSING}").all():
        return False
    bare, below_one = matches(text, r"-?[1-9]\d*").sum(), matches(text, r"-?0\D.*").any()
    return bare > 2 and not below_one and bool(matches(text, r".*\d\D\d\d0").any())


def _mapped(text: pa.Array, where: Mask, change: Callable[[str], str | None]) -> pa.Array:
    if not where.any():
        return text
    changed = pa.array(map(change, text.filter(where).to_pylist()), pa.string())
    return pc.replace_with_mask(text, pa.array(where), changed)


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
    number = float(token.replace(",", "."))
    if abs(number) > 2**53:
        return None
    return str(int(number)) if number.is_integer() else token


def _word(token: str) -> str | None:
    return BOOLEANS.get(token.lower())


def _number_token(token: str) -> str:
    signed = re.sub(_ACCOUNTED, r"-\1\2", token)
    for pattern, thousands in ((WITH_POINT, "[,' ]"), (WITH_COMMA, "[.' ]")):
        if re.fullmatch(rf"(?i)(?!.*e[+-]?\d{{3}})(?:{pattern})", signed):
            return format(Decimal(re.sub(thousands, "", signed).replace(",", ".")).normalize(), "f")
    return "" if re.fullmatch(MISSING, token, re.IGNORECASE) else token


def _groups(text: pa.Array, pattern: str) -> dict[str, pa.Array]:
    """The named groups of a pattern, empty where it does not match."""
    named_only = re.sub(r"\((?!\?)", "(?:", pattern)
    found = pc.extract_regex(pc.utf8_lower(text), f"^{named_only}$")
    return {key.name: pc.struct_field(found, key.name).fill_null("") for key in found.type}


def _or_zero(text: pa.Array) -> Numbers:
    return pc.if_else(is_empty(text), "0", text).cast(pa.float64()).to_numpy()


def _in_seconds(values: pa.Array, microseconds: pa.DataType) -> Numbers:
    counts = values.cast(microseconds, safe=False).cast(pa.int64())
    return counts.to_numpy(zero_copy_only=False) / 1e6


def _day(date: str, format: str) -> float:
    try:
        return datetime.strptime(date, format).replace(tzinfo=UTC).timestamp()
    except ValueError:
        return np.nan


def _clock_seconds(text: pa.Array) -> Numbers:
    """Of `8:30 PM`, `1 days 02:00:05.5`, `PT1H5M` and `1h 5m`; NaN for other text."""
    parts = _groups(pc.replace_substring_regex(text, r"(\d),(\d)", r"\1.\2"), DURATION)
    days, hours, minutes, seconds = (_or_zero(parts[unit]) for unit in "dhms")
    seconds = seconds + _or_zero(parts["ms"]) / 1000
    hours = np.where(is_empty(parts["half"]), hours, hours % 12 + 12 * matches(parts["half"], "pm"))
    clock, sign = hours * 3600 + minutes * 60 + seconds, np.where(is_empty(parts["sign"]), 1, -1)
    total = np.where(days > 0, sign * days * 86_400 + clock, sign * clock)  # -1 days +23:00:00
    return np.where(matches(text, DURATION) & ~matches(text, r"[-\d.,]+"), total, np.nan)
