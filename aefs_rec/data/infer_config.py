"""What the config leaves open, inferred from the data; and the draft that `aefs init` prints."""

import re
from collections import Counter, defaultdict, deque
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Self

import msgspec
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import tomli_w
from msgspec.structs import replace

from aefs_rec.config.data import DataConfig, DateOrder, FieldConfig
from aefs_rec.data.readers import RAW_FORMATS
from aefs_rec.data.source import Source, training_sources
from aefs_rec.errors import UserError
from aefs_rec.features import cells as rules
from aefs_rec.features.cells import Cells, Mask, Numbers, RowError, Spelling, fold, matches
from aefs_rec.features.encoder import Recipe
from aefs_rec.features.multi_value import (
    OTHER_BRACKETS,
    SEPARATORS,
    join_lists,
    list_lengths,
    read_lists,
)
from aefs_rec.features.schema import MAX_FIELDS, MAX_LIST_LENGTH, MAX_TABLE_ROWS
from aefs_rec.features.vocabulary import Tally, mix

DEFAULT_MIN_COUNT = 2
"""Above 1, so that some training rows reach the unknown row and train it."""
_SAMPLE_CELLS = 2**21
_SAMPLE_ROWS = 2**15
"""Both are for each class, so that rare positives are all there."""
_MIN_CLASS_ROWS = 10
"""With fewer rows of a class, a column can match the label by chance."""
_TYPED = "\x1f"
"""Between the values of a list column, once the sample has made it text."""

# Patterns for the words of a column's name, joined by underscores.
_ITEM = "item|video|movie|product|article|song|track|book|ad|app|post|news|sku|goods"
_ID = rf"(.*_)?(ids?|uid|user|(user|{_ITEM})id|{_ITEM}|code|zip|key|hash|type|category|version)"
_AMOUNT = (
    r"(.*_)?(count|cnt|num|amount|total|sum|price|cost|spend|revenue|income|age|qty|quantity"
    r"|duration|length|ms|seconds|secs|minutes|days|cents|views|clicks|visits|impressions|orders"
    r"|purchases|likes|followers)(_\d+_?[a-z]?)?|(n|num|count|total|number_of|days)_.*"
)
_OUTCOME = (
    r"((is|has|was)_)?(click(ed)?|liked?|purchased?|buy|bought|ordered|conversion|converted|install"
    r"|(add_to_)?cart|follow|comment|forward|shared?|long_view|attributed"
    r"|(dwell|play|watch|stay|view)_?(time|ratio|duration)|dwell)(_(ms|s|secs?|seconds))?"
)
_TIME = r".*(time|timestamp|date|datetime)(_.*)?|(.*_)?(ts|at|dt|ds|day|hour)(_ms|_utc)?"
_EVENT_TIME = r"((event|request|impression|log)_)?(time|time_?stamp|ts|date|datetime|dt|day)(_ms)?"
_OTHER_TIME = r"(.*_)?(birth|dob|sign_?up|regist|join|releas|publish|upload|expir"
_OTHER_TIME += r"|last|first|prev|user|item).*"
_NOT_IDS = r".*(tag|genre|categor|cate|topic|keyword).*"


class Column:
    """A column of the sample, as text. `tally` is of all rows."""

    def __init__(self, name: str, text: pa.Array, tally: Tally | None, config: DataConfig) -> None:
        self.name, self.text, self.tally, self._config = name, text, tally, config
        self.cells = Cells.of(name, text)
        self.counts = np.bincount(self.cells.indices, minlength=len(self.cells.values))
        present = ~matches(self.cells.values, rules.MISSING)
        self.values, self._rows = self.cells.values.filter(present), self.counts[present]
        self._lists: dict[str, pa.LargeListArray] = {}
        self.present_rows = int(self._rows.sum())

    def is_named(self, pattern: str) -> bool:
        words = fold(re.sub(r"(?<=[a-z])(?=[A-Z])", "_", self.name))
        return bool(re.fullmatch(pattern, words))

    def share(self, pattern: str) -> float:
        """Of the cells that are not missing."""
        return float(self._rows[matches(self.values, pattern)].sum() / max(self.present_rows, 1))

    @cached_property
    def unit(self) -> str:
        found = re.fullmatch(r".*(\d |\.\d+)([a-zA-Z]{1,4})", "".join(self.values[:1].to_pylist()))
        return found[2] if found and self.share(f".*{found[2]}") == 1 else ""

    @cached_property
    def is_numeric(self) -> bool:
        """A few stray words do not make amounts text: their rows are refused."""
        if not self.share(r"[^a-z]*\d[^a-z]*(e[+-]?\d+)?" + f"({self.unit})?") > 0.9:
            return False
        bare = rules.bare_numbers(self.values, self.unit)
        numeric = matches(bare, f"{rules.WITH_POINT}|{rules.WITH_COMMA}")
        return (
            bool(self._rows[numeric].sum() >= 0.98 * self.present_rows) and not self._lists_digits
        )

    @property
    def _lists_digits(self) -> bool:
        """Whether `12,5` and `120 365` are lists of ids."""
        if not self.share(r"\d+([, ]\d+)+") or self.is_named(_AMOUNT):
            return False
        thousands = self.share(r"\d+|\d{1,3}([, ]\d{3}){1,4}") == 1
        if thousands and self.share(r"\d\d?([, ]\d{3})+"):
            return False
        named = self.is_named(f"{_NOT_IDS}|.*(ids|list|hist|seq).*")
        return named or self.share(r"\d+(,\d+){2,}") > 0 or 0 < self.share(r"\d+,\d+") < 0.5

    @cached_property
    def numbers(self) -> Numbers | None:
        """Of each distinct value."""
        with suppress(RowError):
            if self.is_numeric or self.spelling.kind in ("time", "duration"):
                spelling = Spelling(unit=self.unit) if self.is_numeric else self.spelling
                cells = Cells(self.name, self.cells.values, self.cells.indices, spelling)
                return cells.numbers(self._config.decimal or ".")
        return None

    @cached_property
    def spelling(self) -> Spelling:
        """As a single value."""
        if self.share("|".join(rules.BOOLEANS)) == 1 and len(self.values) <= 6:
            return Spelling("boolean")
        if self.share(r"\d{1,4}[-/. ]\w+[-/., ]+\d\d.*|[a-z]+ \d.*") == 1 == self.share(rules.TIME):
            with suppress(RowError):  # Either order will do, to tell times from other text.
                Cells.of("", self.values, Spelling(date_order="dmy")).times()
                if self.share(r".*\d{4}.*|.*/.*|.*[a-z].*") == 1:  # 1.2.10 is a version.
                    return Spelling("time", date_order=self._config.date_order or self._date_order)
        clock = r"\d+:[0-5]\d(:[0-5]\d([.,]\d+)?)?( ?[ap]m)?"
        if self.share(rf"-?(\d+ days?,? ?\+?)?{clock}|-?\d+ days?|-?p(\d+d)?t[\d.hms]+") == 1:
            return Spelling("duration")
        if not self.is_numeric:
            return Spelling("text" if self.share(r".*(['\"\p{Pi}\p{Pf}\x{2013}]| - ).*") else None)
        if not (padded := self.values.filter(matches(self.values, r"0\d+"))):
            return Spelling("number", unit=self.unit)
        width = len(padded[0].as_py())
        return Spelling("number", width) if self.share(rf"\d{{{width}}}") > 0.9 else Spelling()

    @property
    def _date_order(self) -> DateOrder | None:
        firsts, seconds = (self.share(rf"{at}(1[3-9]|[23]\d)\D.*") for at in ("", r"\d\d?\D"))
        return "dmy" if firsts else "mdy" if seconds else None

    @cached_property
    def is_epoch(self) -> bool:
        """Unix times look like ids, so they must be named as times too, or be in order."""
        if self.is_named(_ID) or self.numbers is None or not self.is_numeric:
            return False
        low, high = np.nanmin(self.numbers), np.nanmax(self.numbers)
        fits = any(3e8 * scale < low and high < 2e9 * scale for scale in (1, 1e3, 1e6, 1e9))
        return fits and (self.is_named(_TIME) or self.is_in_order)

    @cached_property
    def is_in_order(self) -> bool:
        """Sorted, or in long runs as partitions are."""
        steps = np.diff(
            self.cells.indices if self.numbers is None else self.numbers[self.cells.indices]
        )
        runs = np.count_nonzero(steps) < min(len(self.counts), len(steps) / 10)
        return bool(
            runs
            or (self.numbers is not None and max((steps >= 0).mean(), (steps <= 0).mean()) > 0.99)
        )

    @cached_property
    def list_separator(self) -> str | None:
        """Empty for a list in brackets."""
        if self.share(f"{_TYPED}.*"):
            return _TYPED
        if self.share(rf"\[.*\]|{OTHER_BRACKETS}") == 1 > self.share(r'\{.*":.*'):
            return ""
        if self.is_numeric or self.spelling.kind in ("time", "duration"):
            return None
        for mark in SEPARATORS:
            if not self.share(f".*{re.escape(mark)}.*") >= 0.02:
                continue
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
        separator = separator or self.list_separator or "|"
        if separator not in self._lists:
            field = FieldConfig(self.name, "multi", separator=separator, max_length=MAX_LIST_LENGTH)
            self._lists[separator] = read_lists(
                field, [self.cells.values], "{ " * (not self.list_separator)
            )
        return self._lists[separator]

    def is_amount(self, positive: Mask) -> bool:
        if self.spelling.kind == "duration":
            return True
        rounded = self.share(rules.ROUNDED) > 0.5
        if not self.is_numeric or self.is_named(_ID) or self.share(r"[+-]?(0\d+|\d{17,})"):
            return False
        if self.is_named(_AMOUNT):
            return len(self.values) > 2
        if self.numbers is None:  # Some cell is no number, or its decimal mark is in doubt.
            return bool(self.share(r".*\d[.,]\d*[1-9].*|.*,.*")) and not rounded
        if self.unit or self.share(r".*[%\p{Sc}].*") or (self.numbers % 1 > 0).any():
            return True
        return not rounded and _spread_like_amounts(self.numbers[self.cells.indices], positive)


def _spread_like_amounts(numbers: Numbers, positive: Mask) -> bool:
    """Neighbouring amounts are alike in frequency and in click rate. Neighbouring ids are not."""
    numbers, positive = numbers[np.isfinite(numbers)], positive[np.isfinite(numbers)]
    _, level, counts = np.unique(numbers, return_inverse=True, return_counts=True)
    noise = np.sqrt(counts[1:] + counts[:-1]).sum() + 2 * counts.max()
    if len(counts) <= 20 or np.abs(np.diff(counts)).sum() - noise > 0.1 * len(numbers):
        return False
    inverse = 1 / counts[1:] + 1 / counts[:-1]
    jumps = np.diff(np.bincount(level, positive) / counts) ** 2 / inverse
    commonest = np.argsort(inverse, kind="stable")[: max(np.count_nonzero(inverse < 0.2), 20)]
    if np.median(jumps[commonest]) > 1.2 * positive.var():  # By chance alone it is 0.45.
        return False
    rarer = max(min(positive.sum(), (~positive).sum()), 1)
    trend = abs(_auc(numbers, positive) - 0.5) > 4 / np.sqrt(6 * rarer)
    # Without a trend, only a hump with a tail tells them from ids numbered by frequency.
    low, tenth, fifth, quarter, third, upper, high = np.percentile(
        numbers, [0, 10, 20, 25, 30, 75, 99.5]
    )
    return bool(
        trend or (high - low > 2.7 * (upper - quarter) and tenth - low > 1.2 * (third - fifth))
    )


def _auc(numbers: Numbers, positive: Mask) -> float:
    positives, negatives = int(positive.sum()), int((~positive).sum())
    if min(positives, negatives) < _MIN_CLASS_ROWS:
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

    @classmethod
    def draw(cls, config: DataConfig, source: Source) -> Self:
        head = next(source.map(lambda table: table[:1000], labelled=True))
        names, nested = _wanted_columns(config, source, head)
        select = partial(rules.find_columns, required=[str(config.label), *names])
        most = min(_SAMPLE_ROWS, max(_SAMPLE_CELLS // (len(names) + 1), 1))

        def read(table: pa.Table) -> tuple[Numbers, pa.Table, dict[str, Tally]]:
            at = select(table.column_names)
            label = Cells.of(str(config.label), table[at[str(config.label)]])
            labels = label.label_numbers(config.positive, config.decimal)[label.indices]
            tallies = {}
            for name in () if config.fields else names:
                if not rules.is_list(table[at[name]].type) and table[at[name]].nbytes < 50 * len(
                    table
                ):
                    cells = Cells.of(name, table[at[name]])
                    tallies[name] = Tally.of(cells.text(), cells.indices)
            return labels, table.select([at[name] for name in names]), tallies

        parts: list[tuple[Numbers, Numbers, pa.Table]] = []
        shares, rows = np.ones(2), 0
        tallies: dict[str, Tally] = {}

        def chosen(keys: Numbers, labels: Numbers) -> Mask:
            return keys < shares[(labels > (config.label_threshold or 0)).astype(int)]

        for labels, table, own in source.map(read, labelled=True, select=select):
            tallies |= {
                name: tallies[name] + one if name in tallies else one for name, one in own.items()
            }
            keys = mix(np.arange(rows, rows + len(labels), dtype=np.uint64)) / 2.0**64
            rows += len(labels)
            pairs = [*(part[:2] for part in parts), (keys, labels)]
            all_keys, all_labels = map(np.concatenate, zip(*pairs, strict=True))
            for side, own_class in enumerate(
                (~(above := all_labels > (config.label_threshold or 0)), above)
            ):
                while np.count_nonzero(all_keys[own_class] < shares[side]) > most:
                    shares[side] /= 2
            keep = chosen(keys, labels)
            text = pa.table([*map(_as_text, names, table.filter(keep).columns)], names)
            parts = [(k[m], y[m], t.filter(m)) for k, y, t in parts for m in [chosen(k, y)]]
            parts.append((keys[keep], labels[keep], text))
            keys, labels, tables = zip(*parts, strict=True)
            parts = [(np.concatenate(keys), np.concatenate(labels), pa.concat_tables(tables))]
        _, labels, table = parts[0]
        columns = {n: Column(n, rules.whole(table[n]), tallies.get(n), config) for n in names}
        weights = 1 / shares[(labels > (config.label_threshold or 0)).astype(int)]
        return cls(columns, nested, labels, weights)


def _wanted_columns(
    config: DataConfig, source: Source, head: pa.Table
) -> tuple[list[str], dict[str, str]]:
    """Those that are or may be fields, or may be the time. And the nested ones, which cannot."""
    listed = [name for field in config.fields for name in field.sources]
    named = [*filter(None, (config.label, config.weight, config.time, config.user))]
    try:
        if head.num_columns > MAX_FIELDS + len(named) + len(config.ignore) and not listed:
            raise UserError(f"{head.num_columns:,} columns are over the limit of {MAX_FIELDS:,}.")
        found = rules.find_columns(head.column_names, named + (listed or list(config.ignore)))
    except UserError as error:
        raise UserError(f"{source.files[0].path}: {error}") from None
    names, nested = [*listed, *filter(None, [config.time])], {}
    for at, (name, column) in enumerate(zip(head.column_names, head.columns, strict=True)):
        name, type = name.strip(), getattr(column.type, "value_field", column).type
        unnamed = not name or name.startswith(("__index_level_", "Unnamed: "))  # A saved index.
        if unnamed or any(
            found.get(one or "") == at for one in (*names, config.label, config.weight)
        ):
            continue
        if pa.types.is_nested(type):
            nested[name] = str(column.type)
        elif not (listed or _among(name, config.ignore)) or (
            head.column_names.count(name) < 2
            and _holds_times(Column(name, _as_text(name, column), None, config))
        ):
            names.append(name)
    return list(dict.fromkeys(names)), nested


def _as_text(name: str, column: pa.Array | pa.ChunkedArray) -> pa.Array:
    if rules.is_list(column.type):
        joined = join_lists(rules.whole(column), _as_text(name, pc.list_flatten(column)), _TYPED)
        return pc.utf8_replace_slice(joined, 0, 0, _TYPED)
    cells = Cells.of(name, column, Spelling("duration"))
    if pa.types.is_duration(column.type):
        seconds = [
            f"{'-' * (one < 0)}PT{abs(one):f}S" if one == one else ""
            for one in cells.numbers().tolist()
        ]
        return pa.array(seconds, pa.string()).take(cells.indices)
    return cells.text().take(cells.indices)


def _among(name: str, names: Sequence[str | None]) -> bool:
    return fold(name) in (fold(other) for other in names if other)


def _holds_times(column: Column) -> bool:
    if column.spelling.kind == "time" or column.is_epoch:
        return True
    if not column.is_numeric or not column.is_named(_TIME):
        return False
    compact = column.share(r"(19|20)?\d\d(0[1-9]|1[0-2])[0-3]\d(\d\d){0,3}") == 1
    counted = column.is_named(r"time_?stamp|ts|date") or column.is_in_order
    return compact or (column.is_named(_EVENT_TIME) and counted)


def _event_time(columns: dict[str, Column], positive: Mask) -> Column | None:
    """The time of the row itself, not a date of birth or of release."""
    ids = [column for column in columns.values() if column.is_named(_ID)]

    def is_event(column: Column) -> bool:
        times = column.cells.indices
        if min(len(np.unique(times[side])) for side in (positive, ~positive)) < 3:
            return False
        if column.is_named(_OTHER_TIME) or column.counts.sum() > 2 * column.present_rows:
            return False
        return (
            column.is_named(_EVENT_TIME)
            or column.is_in_order
            or not any(
                len(np.unique(one.cells.indices.astype(np.int64) << 32 | times))
                < min(1.05 * len(one.counts), 0.8 * len(times))
                for one in ids
            )
        )

    found = [column for column in columns.values() if _holds_times(column) and is_event(column)]
    return max(found, key=lambda one: (one.is_named(_EVENT_TIME), len(one.counts)), default=None)


def _leak(column: Column, positive: Mask, weights: Numbers) -> str | None:
    """How the column gives the label away, if it does."""
    codes, numbers = column.cells.indices, column.numbers
    if min(positive.sum(), (~positive).sum()) < 3:
        return None
    # Each value's rate in one half of the rows ranks the other half.
    fitted = np.random.default_rng(0).random(len(codes)) < 0.5
    hits = np.bincount(codes[fitted], positive[fitted], len(column.counts)) + positive.mean()
    rates = hits / (np.bincount(codes[fitted], minlength=len(column.counts)) + 1)
    auc = _auc(rates[codes[~fitted]], positive[~fitted])
    if numbers is not None:
        auc = max(auc, 0.5 + abs(_auc(numbers[codes], positive) - 0.5))
    if auc >= (0.99 if column.is_named(_ID) else 0.97):
        return f"gives the label away: alone, it reaches an AUC of {auc:.3f}"

    usual = np.bincount(codes[~positive]).argmax()
    blank = matches(column.cells.values, rf"{rules.MISSING}|{_TYPED}|\[\]|0(\.0*)?|false|f|no|n")
    unusual = ~blank[codes] & (codes != usual)
    if not unusual[positive].any():
        return None
    in_positives, in_negatives = unusual[positive].mean(), unusual[~positive].mean()
    precision = np.average(positive[unusual], weights=weights[unusual])
    by_chance = positive.mean() ** unusual[positive].sum()
    if precision >= 0.95 and in_positives > 30 * in_negatives and by_chance < 1e-6:
        return f"seems to follow a click: {precision:.1%} of the rows that have it are positive"
    if column.is_named(_OUTCOME) and (auc > 0.6 or in_positives > 3 * in_negatives):
        return "is named like an outcome, and goes with the label"
    return None


def _slot_groups(columns: dict[str, Column]) -> dict[str, FieldConfig]:
    """Columns such as `genre1` and `genre2`, with like values and padding that fills the last."""
    groups = defaultdict(list)
    found: dict[str, FieldConfig] = {}
    for name, column in columns.items():
        if slot := re.fullmatch(r"(?s)(.*?\D)[ _]?\d+", name):
            groups[slot[1].rstrip(" _")].append(column)
    for stem, slots in groups.items():
        if stem and stem not in columns and len(slots) > 1:
            padding = slots[-1].cells.values[int(slots[-1].counts.argmax())]
            padded = np.array([np.array(pc.equal(slot.text, padding)) for slot in slots])
            trailing = (padded[:-1] <= padded[1:]).all() and padded[0].sum() < padded[-1].sum()
            second = slots[1].text.filter(~padded[1])
            alike = len(second) and pc.mean(pc.is_in(second, slots[0].text)).as_py() > 0.5
            if trailing and alike and slots[0].spelling.kind != "boolean":
                names = tuple(slot.name for slot in slots)
                field = FieldConfig(stem, "multi", columns=names, padding=padding.as_py() or None)
                found |= dict.fromkeys(names, field)
    return found


def _shared_table(column: Column, sparse: list[Column]) -> str | None:
    """The field whose ids a list holds. Small integers overlap by chance, so names count too."""
    items, overlaps = column.lists().values, {}
    counts = np.bincount(items.indices.to_numpy(), minlength=len(items.dictionary))
    digits = matches(items.dictionary, r"\d*").all()
    for other in sparse:
        stem = re.sub("_?id$", "", fold(other.name))
        named = len(stem) > 2 and stem in fold(column.name)
        is_item = other.is_named(f"(.*_)?({_ITEM})(_?id)?") and not column.is_named(_NOT_IDS)
        if (named or is_item or not digits) and other.spelling.kind in (None, "number"):
            ids = pc.replace_substring_regex(other.cells.values, r"\.0+$", "")
            of_list = counts[np.array(pc.is_in(items.dictionary, ids))].sum() / max(counts.sum(), 1)
            of_field = np.average(np.array(pc.is_in(ids, items.dictionary)), weights=other.counts)
            if min(of_list, of_field) > 0.02 and max(of_list, of_field) > (
                0.1 if named or is_item else 0.5
            ):
                overlaps[other.name] = named, is_item, of_list * of_field
    return max(overlaps, key=overlaps.__getitem__, default=None)


def _field(column: Column, positive: Mask, config: DataConfig) -> FieldConfig:
    name = fold(column.name)
    of_user = name in rules.USER_NAMES or name.startswith("user_") or _among(name, [config.user])
    of_item = name in rules.ITEM_NAMES or name.startswith("item_")
    field = FieldConfig(column.name, side="user" if of_user else "item" if of_item else "context")
    if _among(name, [config.user]):
        return field
    if (separator := column.list_separator) is not None:
        longest = MAX_LIST_LENGTH if list_lengths(column.lists()).max() == MAX_LIST_LENGTH else None
        return replace(
            field, kind="multi", separator=separator.strip(_TYPED) or None, max_length=longest
        )
    return replace(field, kind="dense") if column.is_amount(positive) else field


def _objection(field: FieldConfig, column: Column) -> str | None:
    """Why a column that nobody asked for should be left out."""
    tally = column.tally or Tally.of(column.cells.values, column.cells.indices)
    if tally.distinct == 1:
        return "is constant"
    if column.is_epoch or (
        column.spelling.kind == "time"
        and column.share(r".*\d:\d\d.*") > column.share(r".*\D00:00(:00)?")
    ):
        return "holds times, which later rows will not repeat"
    if (
        field.kind == "multi"
        and matches(column.lists().values.dictionary, r"-?\d+\.\d{5,}(e-\d+)?").mean() > 0.5
    ):
        return "holds vectors of decimals, and a list's values are read as ids"
    if (
        field.kind == "sparse"
        and tally.distinct >= max(0.95 * tally.total, 20)
        and not column.share(rules.ROUNDED) > 0.5
    ):
        return "differs in nearly every row, like a row id"
    return None


def _spelling(field: FieldConfig, column: Column) -> Spelling:
    if field.kind == "multi":
        separator = _TYPED if column.list_separator == _TYPED else field.separator
        items = column.lists(separator).values.dictionary
        absent = [
            mark for mark in SEPARATORS + "{" if not pc.match_substring(items, mark).true_count
        ]
        return Spelling("list", marks="".join(absent))
    spelling = column.spelling
    if field.kind == "dense" and spelling.kind not in ("time", "duration"):
        return Spelling(unit=spelling.unit)
    return spelling


@dataclass
class Inference:
    fields: list[FieldConfig]
    time: str | None
    spellings: dict[str, Spelling]
    left_out: dict[str, str]
    """The reason for each."""
    sample: Sample


def infer(
    config: DataConfig, sources: dict[str, Source], earlier: Recipe | None = None
) -> Inference:
    """One reading of the training files. The columns of `earlier` are read as they were there."""
    sample = Sample.draw(config, sources["train"])
    columns = sample.columns
    positive = sample.labels > (_label_threshold(config, sample) or 0)
    before = {name: field for field in earlier.fields for name in field.sources} if earlier else {}
    before = {
        fold(name): replace(field, min_count=None, hash_rows=None) for name, field in before.items()
    }
    leaks = {name: _leak(column, positive, sample.weights) for name, column in columns.items()}
    time = config.time
    if not time and config.split == "auto" and len(sources) < 3:
        event = _event_time(
            {name: one for name, one in columns.items() if not leaks[name]}, positive
        )
        time = event.name if event else None

    left_out = {}
    fields = [field for field in config.fields if not _among(field.name, config.ignore)]
    if not config.fields:
        left_out = {name: f"holds {type}" for name, type in sample.nested.items()}
        left_out |= dict.fromkeys(config.ignore, "is in data.ignore")
        usable = {n: one for n, one in columns.items() if not _among(n, config.ignore)}
        usable = {n: one for n, one in usable.items() if fold(n) in before or not _among(n, [time])}
        if time and fold(time) not in before:
            left_out[time] = "holds times, by which the rows are split"
        groups = _slot_groups(usable)
        for name, column in usable.items():
            field = before.get(fold(name)) or groups.get(name)
            if not field:
                field = _field(column, positive, config)
                if reason := leaks[name] or _objection(field, column):
                    left_out[name] = reason
                    continue
            fields += [] if field in fields else [field]
        sparse = [usable[one.name] for one in fields if one.kind == "sparse" and one.name in usable]
        for at, field in enumerate(fields):
            if field.kind == "multi" and not field.columns and fold(field.name) not in before:
                fields[at] = replace(field, table=_shared_table(usable[field.name], sparse))
    for field in fields:
        reason = next(filter(None, (leaks.get(name) for name in field.sources)), None)
        if reason and not field.known_in_advance:
            left_out[field.name] = reason
    fields = [field for field in fields if field.name not in left_out]
    if not fields:
        reasons = "; ".join(f"{name!r} {reason}" for name, reason in list(left_out.items())[:10])
        raise UserError(f"{config.path}: no column can be a field. {reasons}. {_KEEP}")

    spellings = {}
    if time and (columns[time].spelling.kind == "time" or columns[time].is_epoch):
        spellings[time] = Spelling("time", date_order=columns[time].spelling.date_order)
    tables = Counter(field.table_name for field in fields)
    for field in fields:
        name = field.sources[0]
        if earlier and fold(name) in before:
            spellings[name] = earlier.spellings.get(name, Spelling())
        elif len(field.sources) == 1 and name in columns:
            spelling = _spelling(field, columns[name])
            # The fields of one table must spell its tokens alike.
            if tables[field.table_name] == 1 or spelling.kind in ("list", "number"):
                spellings[name] = spelling
    spellings = {name: one for name, one in spellings.items() if one != Spelling()}
    return Inference(fields, time, spellings, left_out, sample)


_KEEP = "To keep one, list it in [[data.fields]], with known_in_advance = true."


def _label_threshold(config: DataConfig, sample: Sample) -> float | None:
    """A guess if there is none. Counts are positive above zero; ratings are cut evenly."""
    values, level = np.unique(sample.labels, return_inverse=True)
    if (
        config.label_threshold is not None
        or len(values) < 2
        or values.tolist() in ([0, 1], [-1, 1])
    ):
        return config.label_threshold
    below = np.cumsum(np.bincount(level, sample.weights))[:-1] / sample.weights.sum()
    return 0.0 if values[0] == 0 and below[0] > 0.5 else float(values[np.abs(below - 0.5).argmin()])


def with_format_defaults(config: DataConfig) -> DataConfig:
    if raw := RAW_FORMATS.get(config.format):
        own_label = fold(config.label or raw.label) == fold(raw.label)
        if own_label and config.label_threshold is None:
            config = replace(config, label_threshold=raw.label_threshold)
        config = replace(config, label=config.label or raw.label, user=config.user or raw.user)
    config.check()
    for field in config.fields:
        if _among(str(config.label), field.sources):
            raise UserError(f"Field {field.name!r} reads the label column {config.label!r}.")
    return replace(
        config, min_count=config.min_count or (raw.min_count if raw else DEFAULT_MIN_COUNT)
    )


def make_recipe(
    config: DataConfig, sources: dict[str, Source], earlier: Recipe | None = None
) -> tuple[Recipe, list[str]]:
    """The recipe, and what was assumed for it."""
    if config.format in RAW_FORMATS:
        return _recipe(config, sources["train"], _format_fields(config), config.time, {}), []
    found = infer(config, sources, earlier)
    lines = [
        f"Assumed {words}: {rules.name_some(names, 40)}"
        for kind, words in (("sparse", "sparse"), ("dense", "dense"), ("multi", "multi-valued"))
        if (names := [field.name for field in found.fields if field.kind == kind])
        and not config.fields
    ]
    left_out = [item for item in found.left_out.items() if item[0] not in config.ignore]
    lines += [f"Left out {name!r}: it {reason}" for name, reason in left_out[:40]]
    lines += [_KEEP] * bool(left_out)
    if found.time != config.time:
        lines.append(
            f'Split by time, at {found.time!r}. For a random split, set data.split = "random".'
        )
    return _recipe(config, sources["train"], found.fields, found.time, found.spellings), lines


def _format_fields(config: DataConfig) -> list[FieldConfig]:
    raw = RAW_FORMATS[config.format]
    if config.fields:
        return [field for field in config.fields if not _among(field.name, config.ignore)]
    try:
        rules.find_columns(
            list({*raw.columns, *(field.name for field in raw.fields)}), config.ignore
        )
    except UserError as error:
        raise UserError(f"data.ignore: the {config.format} format has {error}") from None
    others = (config.label, config.weight, config.time, *config.ignore)
    return [field for field in raw.fields if not _among(field.name, others)]


def _recipe(
    config: DataConfig,
    source: Source,
    fields: list[FieldConfig],
    time: str | None,
    spellings: dict[str, Spelling],
) -> Recipe:
    if not 0 < len(fields) <= MAX_FIELDS:
        raise UserError(f"There are {len(fields):,} fields; the limit is 1 to {MAX_FIELDS:,}.")
    for field in fields:
        if (field.max_length or 0) > MAX_LIST_LENGTH:
            raise UserError(f"Field {field.name!r}: max_length is at most {MAX_LIST_LENGTH:,}.")
    fields = config.with_table_settings(fields)
    hashed = sum({field.table_name: field.hash_rows or 0 for field in fields}.values())
    if hashed > MAX_TABLE_ROWS:
        raise UserError(f"hash_rows add up to {hashed:,}, over the limit of {MAX_TABLE_ROWS:,}.")
    format = config.format or source.format_of(source.files[0])
    return Recipe(
        tuple(fields),
        str(config.label),
        config.label_threshold,
        config.weight,
        config.user,
        time,
        replace(source.dialect, format=format, encoding="utf-8"),
        config.positive,
        spellings,
    )


def draft_config(config: DataConfig) -> str:
    """TOML for `config`, with a field for each useful column and a reason for each other one."""
    full = with_format_defaults(config)
    sources = training_sources(full)
    source, notes = sources["train"], []
    if config.format in RAW_FORMATS:
        fields = _format_fields(full)
        found = Inference(
            fields, config.time, {}, {}, Sample.draw(replace(full, fields=tuple(fields)), source)
        )
    else:
        found = infer(full, sources)
    sample, threshold = found.sample, _label_threshold(full, found.sample)
    positive = sample.labels > (threshold or 0)
    if positive.all() or not positive.any():
        raise UserError(f"{config.path}: column {full.label!r} has one class only.")
    if threshold != full.label_threshold:
        span = f"from {sample.labels.min():g} to {sample.labels.max():g}"
        notes.append(f"The labels run {span}, so label_threshold is a guess: check it.")
    if found.time != config.time:
        notes.append('The latest rows are held out. Without time, split = "random" draws them.')
    users = [field.name for field in found.fields if fold(field.name) in rules.USER_NAMES]
    settings = {"label_threshold": threshold, "user": full.user or next(iter(users), None)}
    drafted = replace(config, time=found.time, min_count=full.min_count, fields=(), **settings)

    # Whatever training would refuse in the rows is refused now.
    recipe = _recipe(replace(full, **settings), source, found.fields, found.time, found.spellings)
    for split, one in sources.items():
        deque(one.clean(recipe, "train" if split == "train" else "evaluate", len), maxlen=0)

    rate = np.average(positive, weights=sample.weights)
    lines = [f"# {sum(source.rows.values()):,} rows, {rate:.1%} positive."]
    defaults = msgspec.structs.asdict(DataConfig())
    changed = {k: v for k, v in msgspec.structs.asdict(drafted).items() if v != defaults[k]}
    lines += [*(f"# {note}" for note in notes), "[data]", tomli_w.dumps(changed)]
    if found.left_out:
        lines += [f"# Left out. {_KEEP}"]
        lines += [*(f"#   {name!r} {reason}" for name, reason in found.left_out.items()), ""]
    for field in found.fields:
        entry = {"name": field.name, "kind": field.kind} | msgspec.to_builtins(field)
        description = _describe(field, sample.columns[field.sources[0]], full.min_count or 1)
        lines += [f"# {description}", "[[data.fields]]", tomli_w.dumps(entry)]
    return "\n".join(lines)


def _describe(field: FieldConfig, column: Column, min_count: int) -> str:
    if field.kind == "dense":
        missing = f"{1 - column.present_rows / column.counts.sum():.1%} missing."
        if column.numbers is None:
            return missing
        return f"From {np.nanmin(column.numbers):g} to {np.nanmax(column.numbers):g}; {missing}"
    if field.kind == "multi" and len(field.sources) == 1:
        lengths = list_lengths(column.lists())[column.cells.indices]
        return f"{lengths.mean():.1f} values a row, {lengths.max()} at most."
    tally = column.tally or Tally.of(column.cells.values, column.cells.indices)
    words = column.values.filter(~matches(column.values, rules.NUMBER))
    if len(words) and column.share(r"-?\d+\.\d+") > 0.5:
        return f"{column.name!r} has decimals but is sparse, because it holds {words[0].as_py()!r}."
    return tally.describe(min_count)
