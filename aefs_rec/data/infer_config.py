"""What the config leaves open, inferred from the data: for training, and for `aefs init`."""

import re
from collections import Counter, defaultdict
from dataclasses import dataclass
from typing import Any

import msgspec
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import tomli_w
from msgspec.structs import replace

from aefs_rec.config.data import MAX_VECTOR_LENGTH, DataConfig, FieldConfig
from aefs_rec.data.columns import EVENT_TIME, HISTORY, ID, ITEM, TAGS, Column, Sample
from aefs_rec.data.readers import RAW_FORMATS
from aefs_rec.data.source import Source, training_sources
from aefs_rec.errors import UserError
from aefs_rec.features import cells as rules
from aefs_rec.features.cells import Mask, Spelling, matches
from aefs_rec.features.encoder import Recipe
from aefs_rec.features.multi_value import SEPARATORS, list_lengths
from aefs_rec.features.schema import (
    ITEM_NAMES,
    MAX_FIELDS,
    MAX_LIST_LENGTH,
    MAX_TABLE_ROWS,
    USER_NAMES,
    among,
    find_columns,
    fold,
    name_some,
)

DEFAULT_MIN_COUNT = 2
"""Above 1, so that some training rows reach the unknown row and train it."""
_OTHER_TIME = r"(.*_)?(birth|dob|sign_?up|regist|join|releas|publish|upload|expir|last|first).*"
_EVENT_ID = r".*(request|session|impression|query|search|event|visit|page_?view).*"
_KINDS = {
    "sparse": "sparse",
    "dense": "dense",
    "multi": "multi-valued",
    "sequence": "sequences, oldest first",
    "vector": "vectors",
    "time": "hour and weekday, in UTC",
}
_SEQUENCE = r".*(hist|seq|recent|viewed|clicked|watched|bought|seen|past).*"
_WEEK = 7 * 86_400
BY_TIME = "Split by time, at"
_KEEP = "To keep one, list it in [[data.fields]] with known_in_advance = true."


def with_defaults(config: DataConfig) -> DataConfig:
    """With all that follows from the format, and checked."""
    if raw := RAW_FORMATS.get(config.format):
        try:
            find_columns([*{*raw.columns, *(one.name for one in raw.fields)}], config.ignore)
        except UserError as error:
            raise UserError(f"data.ignore: the {config.format} format has {error}") from None
        if config.label_threshold is None and among(raw.label, [config.first_label or raw.label]):
            config = replace(config, label_threshold=raw.label_threshold)
        others = *config.labels, config.weight, config.time
        fields = config.fields or tuple(one for one in raw.fields if not among(one.name, others))
        label, user = config.label or raw.label, config.user or raw.user
        config = replace(config, label=label, user=user, fields=fields)
    config.check()
    for field in config.fields:
        if read := [label for label in config.labels if among(label, field.sources)]:
            raise UserError(f"Field {field.name!r} reads the label column {read[0]!r}.")
        if (field.max_length or 0) > MAX_LIST_LENGTH:
            raise UserError(f"Field {field.name!r}: max_length is at most {MAX_LIST_LENGTH:,}.")
    min_count = config.min_count or (raw.min_count if raw else DEFAULT_MIN_COUNT)
    time = config.time if config.split == "auto" else None
    return replace(config, min_count=min_count, time=time)


@dataclass
class Inference:
    fields: list[FieldConfig]
    time: str | None
    spellings: dict[str, Spelling]
    left_out: dict[str, str]
    """The reason for each."""

    def recipe(self, config: DataConfig, source: Source) -> Recipe:
        if not 0 < len(self.fields) <= MAX_FIELDS:
            reasons = "".join(f" {name!r} {why}." for name, why in [*self.left_out.items()][:10])
            raise UserError(
                f"{config.path} gives {len(self.fields):,} fields; the limit is 1 to "
                f"{MAX_FIELDS:,}.{reasons} {_KEEP * bool(reasons)}"
            )
        fields = config.with_table_settings(self.fields)
        if sum({one.table_name: one.hash_rows or 0 for one in fields}.values()) > MAX_TABLE_ROWS:
            raise UserError(f"All tables' hash_rows are over the limit of {MAX_TABLE_ROWS:,}.")
        format = config.format or source.format_of(source.files[0])
        return Recipe(
            tuple(fields),
            config.first_label,
            config.label_threshold,
            config.weight,
            config.user,
            self.time,
            replace(source.dialect, format=format, encoding="utf-8"),
            config.positive,
            self.spellings,
            config.negatives,
            tuple(config.labels[1:]),
        )


def make_recipe(
    config: DataConfig,
    sources: dict[str, Source],
    earlier: Recipe | None = None,
    earlier_columns: list[str] | None = None,
) -> tuple[Recipe, list[str]]:
    """The recipe, and what was assumed for it. Columns are read as they were for `earlier`."""
    given = config
    if earlier:
        if (earlier.tasks or config.labels[1:]) and [*earlier.tasks] != config.labels:
            raise UserError(
                "A warm start keeps the earlier run's tasks, in their order: set data.label to "
                f"{' '.join(earlier.tasks or [earlier.label])}."
            )
        config = _following(config, sources, earlier, earlier_columns)
    if config.format == "criteo":  # There is nothing to find, so a terabyte is spared a reading.
        found = Inference(_listed(config), config.time, {}, {})
    else:
        found = infer(config, Sample.draw(config, sources["train"]), splits=len(sources) < 3)
    if earlier:
        found.spellings |= dict.fromkeys(earlier.columns[1:], Spelling()) | earlier.spellings
        order = {field.name: at for at, field in enumerate(earlier.fields)}
        found.fields.sort(key=lambda field: order.get(field.name, len(order)))
    lines = [
        f"Assumed {words}: {name_some(names, 40)}"
        for kind, words in _KINDS.items()
        if (names := [one.name for one in found.fields if one.kind == kind]) and not config.fields
    ]
    left_out = {name: why for name, why in found.left_out.items() if name != found.time}
    lines += [f"Left out {name!r}: it {why}" for name, why in left_out.items()][:40]
    lines += [_KEEP] * bool(left_out)
    if found.time != given.time:
        lines.append(f'{BY_TIME} {found.time!r}. data.split = "random" draws the rows.')
    return found.recipe(config, sources["train"]), lines


def _following(
    config: DataConfig, sources: dict[str, Source], earlier: Recipe, columns: list[str] | None
) -> DataConfig:
    """With the earlier time and fields where it names none, and with a field for a new column."""
    source = sources["train"]
    first, last = source.header(), source.header(last=True)
    if config.split == "auto" and len(sources) < 3 and earlier.time and among(earlier.time, first):
        config = replace(config, time=config.time or earlier.time)
    if config.fields:
        return config
    fields = [replace(one, min_count=None, hash_rows=None) for one in earlier.fields]
    left = [one for one in fields if all(among(name, first + last) for name in one.sources)]
    if 2 * len(left) >= len(fields):  # Or else these are the wrong files, and reading will say so.
        fields = left
    new = [name for name in first if among(name, last) and columns and not among(name, columns)]
    if new:
        drafted = infer(config, Sample.draw(config, source), splits=True).fields
        # A table of its own starts at zero, and so leaves the scores as they are.
        fields += [
            _pooled(one)
            for one in drafted
            if set(one.sources) <= {name.strip() for name in new}
            and not among(one.name, [field.name for field in fields])
        ]
    return replace(config, fields=tuple(fields))


def _pooled(field: FieldConfig) -> FieldConfig:
    kind = "multi" if field.kind == "sequence" else field.kind
    return replace(field, kind=kind, table=None, target=None, parallel_to=None)


def infer(config: DataConfig, sample: Sample, splits: bool) -> Inference:
    """`splits` is whether any rows are to be held out."""
    columns, positive = sample.columns, sample.labels > (_label_threshold(config, sample) or 0)
    leaks = {name: column.leak(positive, sample.weights) for name, column in columns.items()}
    for label, labels in sample.other_labels.items():
        for name in (name for name in columns if not leaks[name]):
            reason = columns[name].leak(labels, sample.weights)
            leaks[name] = reason and f"{reason} (the label {label!r})"
    honest = [one for name, one in columns.items() if not leaks[name]]
    event = config.time or _event_time(honest, positive)
    time = event if splits and config.split == "auto" else config.time
    fields, left_out = _listed(config), dict[str, str]()
    if not config.fields:
        usable = {k: one for k, one in columns.items() if not among(k, [time, *config.ignore])}
        fields, left_out = _draft_fields(usable, leaks, positive, config)
        left_out |= {name: f"holds {type}" for name, type in sample.nested.items()}
        left_out |= {time: "holds times, by which the rows are split"} if time else {}
        if event and not among(event, config.ignore) and _spans_a_week(columns[event]):
            fields.append(FieldConfig(event, "time", zone="UTC"))
            left_out.pop(event, None)
    public = RAW_FORMATS[config.format].fields if config.format in RAW_FORMATS else ()
    for field in (one for one in fields if not one.known_in_advance and one not in public):
        if reason := next(filter(None, map(leaks.get, field.sources)), None):
            left_out[field.name] = reason
    fields = [
        _completed(one, columns[one.sources[0]]) for one in fields if one.name not in left_out
    ]

    spellings = {time: columns[time].spelling} if time else {}
    tables = Counter(field.table_name for field in fields)
    for field in (field for field in fields if len(field.sources) == 1):
        spelling = _spelling(field, columns[field.sources[0]])
        # The fields of one table must spell its tokens alike.
        if tables[field.table_name] == 1 or spelling.kind in ("list", "number", "integer"):
            spellings[field.sources[0]] = spelling
    spellings = {name: one for name, one in spellings.items() if one != Spelling()}
    return Inference(fields, time, spellings, left_out)


def _spans_a_week(column: Column) -> bool:
    """In a shorter log, an hour of the week is the absolute time."""
    return (
        column.has_clock
        and column.numbers is not None
        and bool(np.nanmax(column.numbers) - np.nanmin(column.numbers) >= _WEEK)
    )


def _completed(field: FieldConfig, column: Column) -> FieldConfig:
    """With a vector's length. Refuses a column that cannot be of the field's kind."""
    if field.kind == "vector" and not field.length:
        if not 0 < column.vector_length <= MAX_VECTOR_LENGTH:
            raise UserError(
                f"Field {field.name!r}: its column holds no lists of 1 to {MAX_VECTOR_LENGTH:,} "
                "numbers, as a vector's must."
            )
        return replace(field, length=column.vector_length)
    if field.is_list and not field.columns[1:] and column.holds_vectors:
        raise UserError(
            f"Field {field.name!r} holds lists of decimals, which would be read as ids. Give it "
            'kind = "vector".'
        )
    if field.kind == "time" and column.is_numeric and column.numbers is not None:
        if column.is_compact_clock:
            raise UserError(
                f"Field {field.name!r} holds numbers such as {column.values[0]}, which would be "
                "read as Unix times. Write its times as 2024-03-31 18:05."
            )
        middle = pa.array([np.nanmedian(column.numbers).round()])
        if not rules.Cells.of(field.name, middle, Spelling("time")).times()[0] > 3e8:
            raise UserError(
                f"Field {field.name!r} holds numbers such as {middle[0].as_py():.0f}, which are "
                'not Unix times since 1980. An hour or a weekday by itself has kind = "sparse".'
            )
    return field


def _listed(config: DataConfig) -> list[FieldConfig]:
    return [field for field in config.fields if not among(field.name, config.ignore)]


def _draft_fields(
    columns: dict[str, Column], leaks: dict[str, str | None], positive: Mask, config: DataConfig
) -> tuple[list[FieldConfig], dict[str, str]]:
    """A field for each useful column or group of slots, and the reason against each other one."""
    groups, fields, left_out = _slot_groups(columns), [], {}
    for name, column in columns.items():
        field = groups.get(name) or _field(column, positive, config)
        if name not in groups and (reason := leaks[name] or _objection(field, column)):
            left_out[name] = reason
        elif field not in fields:
            fields.append(field)
    sparse = [columns[field.name] for field in fields if field.kind == "sparse"]
    for at, field in enumerate(fields):
        if field.kind == "multi" and not field.columns:
            fields[at] = replace(field, table=_shared_table(columns[field.name], sparse))
    return _with_sequences(fields, columns), left_out


def _with_sequences(fields: list[FieldConfig], columns: dict[str, Column]) -> list[FieldConfig]:
    """Lists that are named like histories: those of a field's ids, and those as long as one."""
    named = [
        one
        for one in fields
        if one.kind == "multi" and not one.columns and columns[one.name].is_named(_SEQUENCE)
    ]
    named.sort(key=lambda one: -columns[one.table].tally.distinct if one.table else 0)
    found, leaders = dict[str, FieldConfig](), dict[bytes, str]()
    for field in named:
        column = columns[field.name]
        lengths = list_lengths(column.lists())[column.cells.indices]
        leader = leaders.get(lengths.tobytes())
        # Two full histories of the same kind of item are as long by chance.
        if leader and found[leader].table == field.table:
            leader = None
        if leader or field.table:
            own: dict[str, Any] = {"target": field.table, "parallel_to": leader, "max_length": None}
            found[field.name] = replace(field, kind="sequence", side="user", **own)
            leaders.setdefault(lengths.tobytes(), field.name)
    return [found.get(field.name, field) for field in fields]


def _label_threshold(config: DataConfig, sample: Sample) -> float | None:
    """A guess if there is none. Counts are positive above zero; ratings are cut evenly."""
    values, level = np.unique(sample.labels, return_inverse=True)
    if config.label_threshold is not None or values.tolist() in ([0, 1], [-1, 1], [values[0]]):
        return config.label_threshold
    below = np.cumsum(np.bincount(level, sample.weights))[:-1] / sample.weights.sum()
    return 0.0 if values[0] == 0 and below[0] > 0.5 else float(values[np.abs(below - 0.5).argmin()])


def _event_time(columns: list[Column], positive: Mask) -> str | None:
    """The time of the row itself, not a date that belongs to its user or item."""
    ids = [one for one in columns if one.is_named(ID) and not one.is_named(_EVENT_ID)]

    def is_event(column: Column) -> bool:
        times = column.cells.indices
        sides = [positive] if positive.all() else [positive, ~positive]
        enough = min(len(np.unique(times[side])) for side in sides) >= 3
        if not enough or column.is_named(_OTHER_TIME) or column.present < 0.5:
            return False
        belongs = (
            len(np.unique(one.cells.indices.astype(np.int64) << 32 | times))
            < min(1.05 * len(one.counts), 0.8 * len(times))
            for one in ids
        )
        return column.is_named(EVENT_TIME) or column.is_in_order or not any(belongs)

    found = [column for column in columns if column.holds_times and is_event(column)]
    if any(column.is_named("month") and len(column.values) > 1 for column in columns):
        found = [one for one in found if one.spelling.kind == "time" or not one.is_named("day")]
    found.sort(key=lambda one: (not one.is_named(EVENT_TIME), -len(one.counts)))
    return found[0].name if found else None


def _field(column: Column, positive: Mask, config: DataConfig) -> FieldConfig:
    name = fold(column.name)
    if among(name, [config.user]):
        return FieldConfig(column.name, side="user")
    of_user = name in USER_NAMES or name.startswith("user_")
    of_item = name in ITEM_NAMES or name.startswith("item_")
    field = FieldConfig(column.name, side="user" if of_user else "item" if of_item else "context")
    if column.holds_floats:
        return replace(field, kind="vector")
    if column.list_separator is None:
        return replace(field, kind="dense") if column.is_amount(positive) else field
    longest = MAX_LIST_LENGTH if list_lengths(column.lists()).max() == MAX_LIST_LENGTH else None
    return replace(field, kind="multi", separator=column.list_separator or None, max_length=longest)


def _objection(field: FieldConfig, column: Column) -> str | None:
    """Why a column that nobody asked for should be left out."""
    if field.kind == "vector" and not column.holds_vectors:
        return f"holds lists of decimals, but not of one length up to {MAX_VECTOR_LENGTH:,}"
    if field.kind == "vector" and len(np.unique(column.floats[0])) > column.vector_length:
        return None  # The sample may show only its first floats.
    if column.tally.distinct == 1 and not column.share(rules.ROUNDED):
        return "is constant"
    if column.present < 0.5 and column.tally.counts.max() == column.tally.total - 1:
        return "has a value in one row only"
    if column.has_clock:
        return "holds times, which later rows will not repeat"
    unique = column.tally.distinct >= max(0.95 * column.tally.total, 20)
    if field.kind == "sparse" and unique:
        return "differs in nearly every row, like a row id"
    return None


def _slot_groups(columns: dict[str, Column]) -> dict[str, FieldConfig]:
    """Columns such as `genre1` and `genre2`, with like values and padding that fills the last."""
    groups = defaultdict(list)
    for name, column in columns.items():
        if slot := re.fullmatch(r"(?s)(.*?\D)[ _]?\d+", name):
            groups[slot[1].rstrip(" _")].append(column)
    found: dict[str, FieldConfig] = {}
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
    items, ranks = column.lists().values, {}
    counts = np.bincount(items.indices.to_numpy(), minlength=len(items.dictionary))
    telling = column.is_named(HISTORY) or not matches(items.dictionary, r"\d*").all()
    for other in (one for one in sparse if one.spelling.kind in (None, "integer")):
        ids = pc.replace_substring_regex(other.cells.values, r"\.0+$", "")
        of_list = counts[np.array(pc.is_in(items.dictionary, ids))].sum() / max(counts.sum(), 1)
        of_field = np.average(np.array(pc.is_in(ids, items.dictionary)), weights=other.counts)
        named = len(stem := re.sub("_?id$", "", fold(other.name))) > 2 and stem in fold(column.name)
        is_item = other.is_named(f"(.*_)?({ITEM})(_?id)?") and not column.is_named(
            f"{TAGS}|.*friend.*"
        )
        least = 0.02 if named or is_item else 0.5 if telling else 1
        if min(of_list, of_field) > least and max(of_list, of_field) > 0.1:
            ranks[other.name] = named, is_item, of_list * of_field
    return max(ranks, key=ranks.__getitem__, default=None)


def _spelling(field: FieldConfig, column: Column) -> Spelling:
    if field.kind == "vector":
        return Spelling()
    if field.is_list:
        items = column.lists(field.separator).values.dictionary
        marks = [
            mark for mark in SEPARATORS + "{" if not pc.match_substring(items, mark).true_count
        ]
        return Spelling("list", marks="".join(marks))
    if field.kind == "dense" and column.spelling.kind not in ("time", "duration"):
        return Spelling("number" if field.transform == "quantiles" else None, unit=column.unit)
    return column.spelling


def draft_config(config: DataConfig) -> str:
    """TOML for `config`, with a field for each useful column and a reason for each other one."""
    full = with_defaults(config)
    sources = training_sources(full)
    sample = Sample.draw(full, sources["train"])
    found, threshold = infer(full, sample, len(sources) < 3), _label_threshold(full, sample)
    rate = np.average(sample.labels > (threshold or 0), weights=sample.weights)
    if not rate or (rate == 1 and not full.negatives):
        advice = " For a log of positives only, set data.negatives." * bool(rate)
        raise UserError(f"{config.path}: column {full.first_label!r} has one class only.{advice}")
    users = [field.name for field in found.fields if fold(field.name) in USER_NAMES]
    settings = {"label_threshold": threshold, "user": full.user or next(iter(users), None)}

    found.recipe(replace(full, **settings), sources["train"])  # It refuses a draft without fields.

    lines = [f"# {sum(sources['train'].rows.values()):,} rows, {rate:.1%} positive."]
    for name, labels in sample.other_labels.items():
        known, positive = (sample.weights @ rows for rows in (labels >= 0, labels > 0))
        lines.append(
            f"# {name!r} is known in {known / sample.weights.sum():.1%} of them, and positive in "
            f"{positive / (known or 1):.1%} of those."
        )
    if threshold != full.label_threshold:
        span = f"from {sample.labels.min():g} to {sample.labels.max():g}"
        lines.append(f"# The labels run {span}, so label_threshold is a guess: check it.")
    if found.time != full.time:
        lines.append('# The latest rows are held out. split = "random" draws them instead.')
    drafted = replace(config, time=found.time, min_count=full.min_count, fields=(), **settings)
    defaults = msgspec.structs.asdict(DataConfig())
    changed = {k: v for k, v in msgspec.structs.asdict(drafted).items() if v != defaults[k]}
    lines += ["[data]", tomli_w.dumps(changed)]
    if found.left_out:
        lines += [f"# Left out. {_KEEP}"]
        lines += [*(f"#   {name!r} {reason}" for name, reason in found.left_out.items()), ""]
    for field in found.fields:
        entry = {"name": field.name, "kind": field.kind} | msgspec.to_builtins(field)
        description = _describe(field, sample.columns[field.sources[0]], full.min_count or 1)
        lines += [f"# {description}", "[[data.fields]]", tomli_w.dumps(entry)]
    return "\n".join(lines)


def _describe(field: FieldConfig, column: Column, min_count: int) -> str:
    if field.kind == "vector":
        return f"{field.length:,} floats a row."
    if field.kind == "time":
        return "Its hour and its weekday. Name your users' zone, if it has summer time."
    if field.kind == "dense":
        numbers, missing = column.numbers, f"{1 - column.present:.1%} missing."
        span = "" if numbers is None else f"From {np.nanmin(numbers):g} to {np.nanmax(numbers):g}; "
        return span + missing
    if field.is_list and len(field.sources) == 1:
        lengths = list_lengths(column.lists(field.separator))[column.cells.indices]
        order = " The oldest must come first." * (field.kind == "sequence")
        return f"{lengths.mean():.1f} values a row, {lengths.max()} at most.{order}"
    words, tally = column.values.filter(~matches(column.values, rules.NUMBER)), column.tally
    if len(words) and column.share(r"-?\d+\.\d+") > 0.5:
        return f"{column.name!r} has decimals but is sparse, because it holds {words[0].as_py()!r}."
    # A value is unknown if a vocabulary fitted on all the other cells would not have it.
    unknown = min(tally.counts[tally.counts <= min_count].sum() / tally.share / tally.total, 1)
    rough = f"About {float(f'{tally.distinct:.2g}'):,.0f}"
    distinct = rough if tally.share < 1 else f"{len(tally.keys):,}"
    return f"{distinct} distinct values; about {unknown:.1%} unknown."
