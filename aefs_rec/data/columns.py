"""What each column of a log holds, judged on a sample of its rows."""

import re
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from aefs_rec.config.data import MAX_VECTOR_LENGTH, DataConfig, DateOrder, FieldConfig
from aefs_rec.data.source import Source
from aefs_rec.errors import UserError
from aefs_rec.features import cells as rules
from aefs_rec.features.cells import Cells, Mask, Numbers, RowError, Spelling, matches
from aefs_rec.features.multi_value import (
    OTHER_BRACKETS,
    SEPARATORS,
    join_lists,
    list_lengths,
    read_floats,
    read_lists,
)
from aefs_rec.features.schema import MAX_FIELDS, MAX_LIST_LENGTH, among, find_columns, fold
from aefs_rec.features.vocabulary import hash_tokens, mix

_SAMPLE_CELLS, _SAMPLE_ROWS = 2**21, 2**15
"""Both are for each class, so that rare positives are all there."""
_FEWEST_ROWS, _LONG_CELL = 2**11, 256
"""A cell of more bytes, as a long list or a vector is, counts as many."""
_SHOWN_FLOATS = 4
"""Of a vector's, in the sample. Turning them all into text would take most of a preparation."""
_KEPT_VALUES = 2**14
"""With fewer distinct values a tally is exact. With more, it is good to about 1%."""
_TYPED = "\x1f"
"""Between the values of a list column, once the sample has made it text."""

# Patterns for the words of a column's name, joined by underscores.
ITEM = "item|video|movie|product|article|song|track|book|ad|app|post|news|sku|goods"
ID = (
    r"(?!(n|num)_|.*_(per|by|of)_)"
    rf"(.*_)?(ids?|uid|user|(user|{ITEM})id|{ITEM}|code|zip|key|hash|type|category|version)"
    r"|(phone|account|card|serial|store)_(no|num|number)"
)
TAGS = r".*(tag|genre|cate|topic|keyword).*"
HISTORY = r".*(ids|list|hist|seq|recent|viewed|clicked|seen|past).*"
EVENT_TIME = r"((event|request|impression|log)_?)?(time|time_?stamp|ts|date|datetime|dt|day)(_ms)?"
_TIME = (
    r".*(time|timestamp|date|datetime)(_.*)?|(.*_)?(ts|at|dt|ds|day|hour|epoch)(_ms|_utc)?"
    r"|(.*_)?(sign_?up|created|updated|joined|published|released)"
)
_AMOUNT = (
    r"(.*_)?(count|cnt|num|amount|total|sum|price|cost|spend|revenue|income|age|qty|quantity"
    r"|duration|length|ms|seconds|secs|minutes|days|cents|views|clicks|visits|impressions|orders"
    r"|purchases|likes|followers|sessions|balance|stock|plays|reviews|votes|salary|budget|bid)"
    r"(_(last_)?\d+_?[a-z]*|_per_.*|_usd|_eur)?|(n|num|cnt|count|total|number_of|days)_.*"
)
_OUTCOME = (
    r"((is|has|was|did)_)?(click(ed)?|liked?|purchased?|buy|bought|ordered|conv(ersion|erted)?"
    r"|install(ed)?|(add(ed)?_to_)?cart|follow|comment|forward|shared?|long_view|attributed|dwell"
    r"|(dwell|play|watch|stay|view|read|listen)_?(time|ratio|duration|ms|secs?|seconds)"
    r"|time_(on_page|spent)|post_click.*)(_(ms|s|secs?|seconds))?"
)
_DAY = r"(0[1-9]|1[0-2])(0[1-9]|[12]\d|3[01])"


@dataclass(frozen=True)
class Tally:
    """The counts, in all rows, of the values that have the lowest hashes.

    A sample of rows cannot tell a row id from a user: in a small share of a large log, even a
    returning user is seen once. A sample of values can.
    """

    keys: np.ndarray
    counts: np.ndarray
    total: int

    @classmethod
    def of(cls, cells: Cells) -> Self:
        counts = np.bincount(cells.indices, minlength=len(cells.values))
        return cls._lowest(hash_tokens(cells.text())[counts > 0], counts[counts > 0], counts.sum())

    def __add__(self, other: Self) -> Self:
        keys, counts = np.append(self.keys, other.keys), np.append(self.counts, other.counts)
        return self._lowest(keys, counts, self.total + other.total)

    @classmethod
    def _lowest(cls, keys: np.ndarray, counts: np.ndarray, total: int) -> Self:
        keys, places = np.unique(keys, return_inverse=True)
        return cls(keys[:_KEPT_VALUES], np.bincount(places, counts)[:_KEPT_VALUES], total)

    @property
    def share(self) -> float:
        """Of all distinct values, those that are counted."""
        return float(self.keys[-1]) / 2**64 if len(self.keys) == _KEPT_VALUES else 1.0

    @property
    def distinct(self) -> float:
        return min(len(self.keys) / self.share, self.total)


class Column:
    """A column of the sample, as text. `positive` arguments hold the sample's labels."""

    def __init__(self, name: str, text: pa.Array, tally: Tally | None, config: DataConfig) -> None:
        self.name, self.text, self._config = name, text, config
        self.cells = Cells.of(name, text)
        self.tally = tally or Tally.of(self.cells)
        self.counts = np.bincount(self.cells.indices, minlength=len(self.cells.values))
        present = ~matches(self.cells.values, rules.MISSING)
        self.values, self._rows = self.cells.values.filter(present), self.counts[present]
        self.present = self._rows.sum() / len(text)
        self.shown: str | None = None
        """The decimal mark of the other columns."""

    def is_named(self, pattern: str) -> bool:
        return bool(re.fullmatch(pattern, fold(re.sub(r"(?<=[a-z])(?=[A-Z])", "_", self.name))))

    def share(self, pattern: str) -> float:
        """Of the cells that are not missing."""
        return float(self._rows[matches(self.values, pattern)].sum() / max(self._rows.sum(), 1))

    @cached_property
    def unit(self) -> str:
        found = re.fullmatch(r".*(\d |\.\d+)([a-zA-Z]{1,4})", "".join(self.values[:1].to_pylist()))
        return found[2] if found and self.share(f".*{found[2]}") == 1 else ""

    @cached_property
    def is_numeric(self) -> bool:
        """A few stray words do not make amounts text: their rows are refused."""
        if not self.share(rf"[^a-z]*\d[^a-z]*(e[+-]?\d+)?({self.unit})?") > 0.9:
            return False
        if self.share(r"\d+([, ]\d+)+") and not self.is_named(_AMOUNT):  # Is 12,5 a list of ids?
            if self.share(r"\d+|\d{1,3}([, ]\d{3}){1,6}") == 1:  # Or are these thousands?
                even = np.ptp(pc.binary_length(self.values)) == 0 and not self.is_named(HISTORY)
                return bool(even or self.share(r"\d\d?([, ]\d{3})+"))
            # No tool writes both 2,5 and 2,50, and only decimals have 2,05.
            ragged = self.share(r".*,\d") and self.share(r".*,\d+0") and not self.share(r".*,0\d+")
            if ragged or self.share(r"\d+(,\d+){2,}") or self.is_named(f"{TAGS}|{HISTORY}"):
                return False
        bare = rules.bare_numbers(self.values, self.unit)
        numeric = matches(bare, f"{rules.WITH_POINT}|{rules.WITH_COMMA}")
        return bool(self._rows[numeric].sum() >= 0.98 * self._rows.sum())

    @cached_property
    def numbers(self) -> Numbers | None:
        """Of each distinct value, if all are numbers, times or durations."""
        with suppress(RowError):
            if self.is_numeric or self.spelling.kind in ("time", "duration"):
                spelling = Spelling(unit=self.unit) if self.is_numeric else self.spelling
                cells = Cells(self.name, self.cells.values, self.cells.indices, spelling)
                return cells.numbers(self._config.decimal or ".", self.shown)
        return None

    @cached_property
    def spelling(self) -> Spelling:
        """As a single value."""
        if self.share("|".join(rules.BOOLEANS)) == 1 and len(self.values) <= 6:
            return Spelling("boolean")
        if self.is_epoch or (self.is_named(_TIME) and self.share(rf"(19|20)\d\d{_DAY}") == 1):
            return Spelling("time")
        if not self.is_numeric and self.share(f"{rules.TIME}|{rules.CTIME}") == 1:
            with suppress(RowError):  # Either order will do, to tell times from other text.
                Cells.of("", self.values[:1000], Spelling(date_order="dmy")).times()
                if self.share(r".*\d{4}.*|.*/.*|.*[a-z].*") == 1:  # 1.2.10 is a version.
                    return Spelling("time", date_order=self._config.date_order or self._date_order)
        clocks = self.share(r".*\d:[0-5]\d.*|.*days?|-?p(\d+d)?t.*") == 1
        if (clocks or self.share(r".*\d[dhm] \d+[a-z]+")) and self.share(rules.DURATION) == 1:
            return Spelling("duration")
        if not self.is_numeric:
            return Spelling("text" if self.share(r".*(['\"\p{Pi}\p{Pf}\x{2013}]| - ).*") else None)
        if padded := self.values.filter(matches(self.values, r"0\d+")):
            width = int(np.median(pc.binary_length(padded)))
            short = self.values.filter(matches(self.values, rf"\d{{1,{width - 1}}}"))
            stripped = pc.is_in(pc.utf8_lpad(short, width, "0"), padded).true_count > 5
            even = stripped or self.share(rf"\d{{{width}}}") > 0.9
            return Spelling("integer", width, padded=True) if even else Spelling()
        if self.numbers is None or self.has_fractions:
            return Spelling("number", unit=self.unit)
        return Spelling("integer", len(f"{np.nanmin(np.abs(self.numbers)):.0f}"), unit=self.unit)

    @property
    def _date_order(self) -> DateOrder | None:
        first, second = (self.share(rf"{at}(1[3-9]|[23]\d)\D.*") for at in ("", r"\d\d?\D"))
        return "dmy" if first else "mdy" if second else None

    @property
    def has_fractions(self) -> bool:
        return self.numbers is not None and bool((np.floor(self.numbers) < self.numbers).any())

    @cached_property
    def is_epoch(self) -> bool:
        """Unix times and a spreadsheet's days look like ids, but for name, order or span."""
        if self.is_named(ID) or not self.is_numeric or self.numbers is None:
            return False
        low, high = np.nanmin(self.numbers), np.nanmax(self.numbers)
        if low > 36_526 and high < 55_000:
            return self.is_named(_TIME)
        fits = any(3e8 * scale < low and high < 2e9 * scale for scale in (1, 1e3, 1e6, 1e9))
        brief = high < 1.05 * low and 2 * len(self.values) > len(self.text)
        return fits and (brief or self.is_named(_TIME) or self.is_in_order)

    @cached_property
    def is_in_order(self) -> bool:
        """Sorted, or in long runs as partitions are."""
        codes = self.cells.indices
        if np.count_nonzero(np.diff(codes)) < min(len(self.counts), len(codes) / 10):
            return True
        steps = np.diff(self.numbers[codes]) if self.numbers is not None else np.array([1, -1])
        return bool(max((steps >= 0).mean(), (steps <= 0).mean()) > 0.99)

    @property
    def holds_times(self) -> bool:
        """Dates, or numbers that count time: 14102100 as an hour, or the days since a start."""
        if self.spelling.kind == "time" or self.share(rf"20\d\d{_DAY}([0-5]\d){{3}}") == 1:
            return True
        if self.numbers is None or not (self.is_numeric and self.is_named(_TIME)):
            return False
        # Times are spread evenly, and durations are not. Few values are weekdays or clock times.
        low, lower, upper, high = np.nanpercentile(self.numbers, [0, 25, 75, 100])
        few = 7 if self.is_named("day") else 1440
        even = len(self.values) > few and upper - lower > 0.3 * (high - low)
        counted = even or self.is_in_order or self.is_named(r"time_?stamp|ts|date")
        compact = all(re.fullmatch(rf"(19|20)?\d\d{_DAY}(\d\d)*", f"{n:.0f}") for n in (low, high))
        return compact or (self.is_named(EVENT_TIME) and counted)

    @property
    def is_compact_clock(self) -> bool:
        """As 2024033118, or with minutes and seconds too."""
        return self.share(rf"(19|20)\d\d{_DAY}[0-2]\d([0-5]\d){{0,2}}(\.0*)?") == 1

    @property
    def has_clock(self) -> bool:
        """Whether it holds times within days. Midnight has two in a zone with summer time."""
        if self.spelling.kind != "time":
            return False
        spelling = Spelling("time", date_order=self.spelling.date_order or "dmy")
        return len(np.unique(Cells.of("", self.values, spelling).times() % 86_400)) > 2

    @cached_property
    def list_separator(self) -> str | None:
        """Empty for a list column or a list in brackets, and None for single values."""
        bracketed = self.share(rf"\[.*\]|{OTHER_BRACKETS}") == 1 > self.share(r'\{.*":.*')
        if bracketed or self.share(f"{_TYPED}.*"):
            return ""
        if self.is_numeric or self.spelling.kind in ("time", "duration"):
            return None
        for mark in (mark for mark in SEPARATORS if self.share(f".*{re.escape(mark)}.*") >= 0.02):
            lists = pc.split_pattern(self.values[:4096], mark)
            parts, lengths = pc.utf8_trim_whitespace(lists.flatten()), list_lengths(lists)
            first = np.isin(np.arange(len(parts)), np.cumsum(lengths) - lengths)
            # Names and addresses have these marks too, but their parts are many and keep a place.
            reused = len(parts.unique()) < len(lists)
            moving = pc.mean(pc.is_in(parts.filter(~first), parts.filter(first))).as_py() or 0
            ids = matches(parts, r"\d*" if np.ptp(lengths) < 2 else r"([\w-]*\d[\w-]*)?").all()
            if mark in "|^" or ids or (reused and moving > 0.5):
                return mark
        return None

    def lists(self, separator: str | None = None) -> pa.LargeListArray:
        """Of each distinct value."""
        separator = _TYPED if self.share(f"{_TYPED}.*") else separator or self.list_separator
        field = FieldConfig(self.name, "multi", separator=separator, max_length=MAX_LIST_LENGTH)
        return read_lists(field, [self.cells.values], "{ " * (self.list_separator == ""))

    @cached_property
    def floats(self) -> tuple[np.ndarray, np.ndarray]:
        """The first distinct cells as lists of numbers, and the lengths of those with any."""
        values, lengths = read_floats(self.name, self.values[:200])
        return values, lengths[lengths > 0]

    @property
    def vector_length(self) -> int:
        """The values that most cells have."""
        return int(np.bincount(self.floats[1], minlength=1).argmax())

    @property
    def holds_vectors(self) -> bool:
        fits = self.holds_floats and self.vector_length <= MAX_VECTOR_LENGTH
        return fits and bool(np.mean(self.floats[1] == self.vector_length) > 0.9)

    @cached_property
    def holds_floats(self) -> bool:
        """Whether its cells are lists of measurements, and not of ids."""
        marks = r"[\[{(|;^\x1f]|\d[, ]+-?\d+\.\d|\.\d+[, ]+-?\d"
        if not pc.match_substring_regex(self.values[:200], marks).true_count or self.is_numeric:
            return False
        values, lengths = self.floats
        if self.spelling.kind or np.count_nonzero(np.isnan(values)) >= 0.1 * len(values):
            return False
        # Tags such as 1.5 and 2.0 come in short lists of any length, and there are few of them.
        varied, even = len(np.unique(values)) > 50, np.ptp(lengths) == 0 and lengths[0] > 2
        return bool(np.mean(values != np.floor(values)) > 0.1 and (varied or even))

    def is_amount(self, positive: Mask) -> bool:
        if not self.is_numeric or self.share(r"[+-]?(0\d+|\d{17,})"):
            return self.spelling.kind == "duration"
        if self.is_named(ID):  # As a rate by item is, but not a version.
            return self.has_fractions and len(self.values) > 100
        if self.is_named(_AMOUNT):
            return len(self.values) > 2
        if self.share(rules.ROUNDED) > 0.5:
            return False
        if self.numbers is None:  # Some cell is no number, or its decimal mark is in doubt.
            return bool(self.share(r".*\d[.,]\d*[1-9].*|.*,.*"))
        if self.unit or self.has_fractions or self.share(r".*[%\p{Sc}].*"):
            return True
        return _spread_like_amounts(self.numbers[self.cells.indices], positive)

    def leak(self, labels: Numbers | Mask, weights: Numbers) -> str | None:
        """How the column gives the label away, if it does. Rows whose label is NaN play no part."""
        known = ~np.isnan(labels)
        codes, positive, weights = self.cells.indices[known], labels[known] > 0, weights[known]
        if min(positive.sum(), (~positive).sum()) < 3:
            return None
        # Each value's rate in one half of the rows ranks the other half.
        fitted = np.random.default_rng(0).random(len(codes)) < 0.5
        hits = np.bincount(codes[fitted], positive[fitted], len(self.counts)) + positive.mean()
        rates = hits / (np.bincount(codes[fitted], minlength=len(self.counts)) + 1)
        auc = _auc(rates[codes[~fitted]], positive[~fitted])
        if self.numbers is not None:
            auc = max(auc, 0.5 + abs(_auc(self.numbers[codes], positive) - 0.5))
        if auc >= (0.99 if self.is_named(ID) else 0.95):
            return f"gives the label away: alone, it reaches an AUC of {auc:.3f}"

        blank = matches(self.cells.values, rf"{rules.MISSING}|{_TYPED}|\[\]|0(\.0*)?|false|f|no|n")
        unusual = ~blank[codes] & (codes != np.bincount(codes[~positive]).argmax())
        in_positives, in_negatives = unusual[positive].mean(), unusual[~positive].mean()
        if in_positives > 20 * in_negatives and positive.mean() ** unusual[positive].sum() < 1e-6:
            precision = np.average(positive[unusual], weights=weights[unusual])
            if precision >= 0.9:
                return f"seems to follow a click: {precision:.1%} of the rows with it are positive"
        missed = (~blank[codes])[~positive].mean()
        if blank[codes[positive]].all() and missed > 0.1 and (1 - missed) ** positive.sum() < 1e-9:
            return "gives the label away: only negative rows have it"
        if self.is_named(_OUTCOME) and (auc > 0.6 or in_positives > 3 * in_negatives):
            return "is named like an outcome, and goes with the label"
        return None


def _spread_like_amounts(numbers: Numbers, positive: Mask) -> bool:
    """Neighbouring amounts are alike in frequency and in click rate. Neighbouring ids are not."""
    known = np.isfinite(numbers) & (numbers != -1)  # It often stands for a missing id.
    numbers, positive = numbers[known], positive[known]
    _, level, counts = np.unique(numbers, return_inverse=True, return_counts=True)
    noise = np.sqrt(counts[1:] + counts[:-1]).sum() + 2 * counts.max(initial=0)
    if len(counts) <= 20 or np.abs(np.diff(counts)).sum() - noise > 0.1 * len(numbers):
        return False
    inverse = 1 / counts[1:] + 1 / counts[:-1]
    jumps = np.diff(np.bincount(level, positive) / counts) ** 2 / inverse
    commonest = np.argsort(inverse, kind="stable")[: max(np.count_nonzero(inverse < 0.2), 20)]
    if np.median(jumps[commonest]) > 1.2 * positive.var():  # By chance alone it is 0.45.
        return False
    rarer = max(min(positive.sum(), (~positive).sum()), 1)
    trend = abs(_auc(numbers, positive) - 0.5) > 4 / np.sqrt(6 * rarer)
    # Without a trend, only a sign, or a flat top with a tail, tells them from ids ranked by count.
    low, lower, upper, high = np.percentile(numbers, [0, 25, 75, 99.5])
    first, second = np.histogram(numbers, low + (lower - low + 1) * np.arange(3) - 0.5)[0]
    tailed = second > first / 2 and high - low > 2.7 * (upper - lower)
    return bool(trend or tailed or -1e6 < low < 0)


def _auc(numbers: Numbers, positive: Mask) -> float:
    """With few rows of a class a column can match the label by chance, so it is 0.5."""
    positives, negatives = int(positive.sum()), int((~positive).sum())
    if min(positives, negatives) < 10:
        return 0.5
    _, level, counts = np.unique(numbers, return_inverse=True, return_counts=True)
    ranks = (np.cumsum(counts) - (counts - 1) / 2)[level]
    return float((ranks[positive].sum() - positives * (positives + 1) / 2) / positives / negatives)


@dataclass
class Sample:
    """Random rows of each class, in the files' order. They do not depend on how files are cut."""

    columns: dict[str, Column]
    nested: dict[str, str]
    """The types of the columns that hold neither values nor lists of values."""
    labels: Numbers
    """Before any threshold."""
    weights: Numbers
    """How many rows each stands for."""
    other_labels: dict[str, Numbers]
    """0, 1, or NaN for one that is missing or cannot be read."""

    @classmethod
    def draw(cls, config: DataConfig, source: Source) -> Self:
        names, nested, head = _wanted_columns(config, source)
        vectors, cells = _long_cells({name: head[name] for name in names if name in head})
        select = partial(find_columns, required=[*config.labels[:1], *names])
        most = min(_SAMPLE_ROWS, max(_SAMPLE_CELLS // (len(names) + 1), 1))
        most = min(most, max(_SAMPLE_CELLS // cells, _FEWEST_ROWS))

        def read(table: pa.Table) -> tuple[Numbers, pa.Table, dict[str, Tally]]:
            at = select(table.column_names)
            ones = pa.array(np.ones(len(table), np.int8))
            label = Cells.of(
                config.first_label, table[at[config.first_label]] if config.label else ones
            )
            table = table.select([at[name] for name in names]).rename_columns(names)
            for name in (name for name in vectors if rules.is_list(table[name].type)):
                first = pc.list_slice(table[name], 0, _SHOWN_FLOATS, return_fixed_size_list=False)
                table = table.set_column(names.index(name), name, first)
            tallies = {  # Lists and prose are judged on the sample alone.
                name: Tally.of(Cells.of(name, table[name]))
                for name in (() if config.fields else names)
                if not rules.is_list(table[name].type) and table[name].nbytes < 50 * len(table)
            }
            labels = label.label_numbers(config.positive, config.decimal)
            return labels[label.indices], table, tallies

        # Each row has a random key, and the sample is the rows of the lowest keys.
        keys, labels, limits, rows = np.zeros(0), np.zeros(0), np.ones(2), 0
        text = pa.schema(dict.fromkeys(names, pa.string())).empty_table()
        tallies: dict[str, Tally] = {}
        for own_labels, table, own in source.map(read, labelled=True, select=select):
            tallies |= {k: tallies[k] + one if k in tallies else one for k, one in own.items()}
            own_keys = mix(np.arange(rows, rows + len(own_labels), dtype=np.uint64)) / 2.0**64
            rows, before = rows + len(own_labels), len(keys)
            keys, labels = np.append(keys, own_keys), np.append(labels, own_labels)
            classes = (labels > (config.label_threshold or 0)).astype(int)
            for side in np.flatnonzero(np.bincount(classes) > most):
                limits[side] = min(limits[side], np.partition(keys[classes == side], most)[most])
            keep = keys < limits[classes]
            added = pa.table([*map(as_text, names, table.filter(keep[before:]).columns)], names)
            text = pa.concat_tables([text.filter(keep[:before]), added]).combine_chunks()
            keys, labels, weights = keys[keep], labels[keep], 1 / limits[classes[keep]]
        columns = {n: Column(n, rules.whole(text[n]), tallies.get(n), config) for n in names}
        for name, floats in vectors.items():
            columns[name].floats = floats
        others = {name: _labels_of(columns.pop(name)) for name in config.labels[1:]}
        shown = rules.shown_decimal_mark(one.cells for one in columns.values() if one.is_numeric)
        for column in columns.values():
            column.shown = shown
        return cls(columns, nested, labels, weights, others)


def _labels_of(column: Column) -> Numbers:
    with suppress(RowError):  # Reading the files will name the row.
        return column.cells.other_labels(".")[column.cells.indices]
    return np.full(len(column.text), np.nan)


def _wanted_columns(config: DataConfig, source: Source) -> tuple[list[str], dict[str, str], dict]:
    """Those that are or may be fields, or may be the time; the nested ones, which cannot; and the
    first rows of the former."""
    head = next(source.map(lambda table: table[:1000], labelled=True))
    listed = [name for field in config.fields for name in field.sources]
    named = [*filter(None, (*config.labels, config.weight, config.time, config.user))]
    try:
        if head.num_columns > MAX_FIELDS + len(named) + len(config.ignore) and not listed:
            raise UserError(f"{head.num_columns:,} columns are over the limit of {MAX_FIELDS:,}.")
        found = find_columns(head.column_names, named + (listed or list(config.ignore)))
    except UserError as error:
        raise UserError(f"{source.files[0].path}: {error}") from None
    names, nested = [*listed, *filter(None, [config.time]), *config.labels[1:]], {}
    taken = {found[name] for name in (*names, config.first_label, config.weight) if name}
    for at, (name, column) in enumerate(zip(head.column_names, head.columns, strict=True)):
        if at in taken or not (name := name.strip()):
            continue
        if pa.types.is_nested(getattr(column.type, "value_field", column).type):
            nested[name] = str(column.type)
            continue
        saved_index = name.startswith(("__index_level_", "Unnamed: "))
        may_be_field = not (listed or saved_index or among(name, config.ignore))
        if may_be_field or Column(name, as_text(name, column), None, config).holds_times:
            names.append(name)
    wanted = {*map(fold, names)}
    pairs = zip(head.column_names, head[:200].columns, strict=True)
    first = {name.strip(): one for name, one in pairs if fold(name) in wanted}
    return list(dict.fromkeys(names)), nested, first


def _long_cells(head: dict[str, pa.ChunkedArray]) -> tuple[dict[str, tuple], int]:
    """`Column.floats` of the typed columns of vectors, and the cells that a row counts as."""
    vectors, cells = {}, 1
    for name, column in head.items():
        if rules.is_list(column.type) and pa.types.is_floating(column.type.value_type):
            values, lengths = read_floats(name, rules.whole(column))
            if np.count_nonzero(np.floor(values) < values) > 0.1 * len(values):
                vectors[name], column = (values, lengths[lengths > 0]), column[:0]
        size = as_text(name, column[:50]).nbytes // max(len(column[:50]), 1)
        cells += size // 4 if size > _LONG_CELL else 1
    return vectors, cells


def as_text(name: str, column: pa.Array | pa.ChunkedArray) -> pa.Array:
    if rules.is_list(getattr(column.type, "storage_type", pa.null())):  # as a tensor's is
        column = rules.whole(column).storage
    if rules.is_list(column.type):
        joined = join_lists(rules.whole(column), as_text(name, pc.list_flatten(column)), _TYPED)
        return pc.utf8_replace_slice(joined, 0, 0, _TYPED)
    cells = Cells.of(name, column, Spelling("duration"))
    if pa.types.is_duration(column.type):
        seconds = [f"{'-' * (s < 0)}PT{abs(s):f}S" * (s == s) for s in cells.numbers().tolist()]
        return pa.array(seconds, pa.string()).take(cells.indices)
    return cells.text().take(cells.indices)
