"""What the config leaves open, inferred from the data; and the draft that `aefs init` prints."""

import codecs
import dataclasses
import math
import re
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass
from typing import Self

import msgspec
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import tomli_w
from msgspec.structs import replace
from numpy.typing import NDArray

from aefs_rec.config.data import DataConfig, FieldConfig, Kind
from aefs_rec.data.readers import RAW_FORMATS, File
from aefs_rec.data.source import Source
from aefs_rec.errors import UserError
from aefs_rec.features.cells import (
    ITEM_NAMES,
    NO_NUMBER,
    NUMBER,
    USER_NAMES,
    Cells,
    RowError,
    find_columns,
    fold,
    is_empty,
    is_list,
    matches,
    name_some,
    read_label_numbers,
    whole,
)
from aefs_rec.features.encoder import Dialect, Recipe
from aefs_rec.features.multi_value import BRACKETED, join_lists, list_lengths, read_lists
from aefs_rec.features.schema import MAX_FIELDS, MAX_LIST_LENGTH, MAX_TABLE_ROWS
from aefs_rec.features.vocabulary import hash_tokens

# 1,5 or 1,234.5 or 1 234: numbers in some locales, and lists or codes in others.
_GROUPED = r"[+-]?(\d+,\d+|\d{1,3}([,.'\x{2019} \x{202f}]\d{3})+([.,]\d+)?)"


@dataclass
class Evidence:
    """The sorts of value met in a column, with an example of each."""

    name: str
    sorts: dict[str, str] = dataclasses.field(default_factory=dict)

    @property
    def kind(self) -> Kind:
        sorts = self.sorts.keys()
        if "list" in sorts or sorts == {"bracketed"}:
            return "multi"
        if sorts & {"text", "decorated", "bracketed", "grouped"}:
            return "sparse"
        if "fraction" in sorts:
            return "dense"
        # Whole floats beside integers, or under an id's name, are ids that a null made floats.
        named_id = re.search(r"(^|_)(id|uid|user|item)$", fold(self.name)) or self.name[-2:] == "Id"
        return "dense" if sorts - {"1e5"} == {"whole float"} and not named_id else "sparse"

    @property
    def remark(self) -> str | None:
        """Why the column's kind may surprise."""
        if self.kind == "sparse" and self.sorts.keys() & {"fraction", "decorated"}:
            cause = self.sorts.get("text") or self.sorts.get("decorated")
            return cause and f"{self.name!r} has decimals but is sparse, because it holds {cause!r}"
        if self.kind == "dense" and "fraction" not in self.sorts:
            return f"{self.name!r} is dense but holds whole numbers only; ids should be sparse"
        return None

    @property
    def doubt(self) -> str | None:
        """Why the column's kind cannot be told."""
        if "nested" in self.sorts:
            return f"holds {self.sorts['nested']}, which is neither a value nor a list of values"
        if "grouped" in self.sorts and not self.sorts.keys() & {"text", "bracketed"}:
            return (
                f"holds {self.sorts['grouped']!r}, which may be a number or text. Set "
                'data.decimal = "," for decimal commas, or remove the thousands separators, '
                "or give the field's kind in the config"
            )
        return None


def is_unnamed(name: str) -> bool:
    """Whether a column is an index that pandas or R saved, or a trailing separator's."""
    return not name.strip() or name.startswith(("__index_level_", "Unnamed: "))


def survey_table(table: pa.Table, typed: bool, decimal: str, skip: Sequence[str]) -> list[Evidence]:
    """`typed` says that the file stores types, so that its text is not read as numbers."""
    skipped = {fold(name) for name in skip}
    if table.num_columns > MAX_FIELDS + len(skipped):
        raise UserError(
            f"{table.num_columns:,} columns are over the limit of {MAX_FIELDS:,} fields."
        )
    return [
        Evidence(name.strip(), _sorts(name, column, typed, decimal))
        for name, column in zip(table.column_names, table.columns, strict=True)
        if fold(name) not in skipped
    ]


def merge_evidence(surveys: Iterable[list[Evidence]]) -> list[Evidence]:
    """Evidence for every column of any table, in the order of first appearance."""
    merged: dict[str, Evidence] = {}
    for survey in surveys:
        earlier = {fold(name): evidence for name, evidence in merged.items()}
        for column in survey:
            known = merged.get(column.name) or earlier.get(fold(column.name))
            if known:
                known.sorts = column.sorts | known.sorts
            else:
                merged[column.name] = column
    return list(merged.values())


def _sorts(name: str, column: pa.ChunkedArray, typed: bool, decimal: str) -> dict[str, str]:
    type = column.type
    if is_list(type) and not pa.types.is_nested(type.value_type):
        return {"list": ""}
    if pa.types.is_nested(type):
        return {"nested": str(type)}
    if pa.types.is_floating(type):
        numbers = column.cast(pa.float64()).to_numpy()
        return {"fraction" if (numbers > np.floor(numbers)).any() else "whole float": ""}
    if pa.types.is_integer(type) or pa.types.is_decimal(type):
        return {"fraction" if getattr(type, "scale", 0) > 0 else "integer": ""}
    if typed:
        return {} if pa.types.is_null(type) else {"text": ""}

    def marked(pattern: str) -> str:
        return pattern.replace(r"\.", decimal) if decimal == "," else pattern

    sorts: dict[str, str] = {}
    text = Cells.of(name, column).text()
    for sort, pattern in (
        ("missing", NO_NUMBER),
        ("text", r"[+-]?(0\d+|\d{17,})"),  # As numbers, these ids would lose digits.
        ("integer", r"[+-]?\d+"),
        ("1e5", r"\d+e\d+"),  # A float or a hexadecimal id: the other values decide.
        ("whole float", marked(r"[+-]?(\d+\.0*|\d(\.\d+)?e\+\d+)")),
        ("fraction", marked(NUMBER)),
        ("grouped", _GROUPED),
        ("bracketed", BRACKETED),
        ("decorated", r"[(\p{Sc}-]* ?\d+\.\d+ ?([)%\p{Sc}-]|\pL{1,3})?"),  # $1.50, 2.5 kg
        ("text", ".*"),
    ):
        found = matches(text, pattern)
        if found.any() and sort != "missing":
            sorts.setdefault(sort, text[int(found.argmax())].as_py()[:40])
        if found.all():
            break
        text = text.filter(~found)
    return sorts


DEFAULT_MIN_COUNT = 2
"""Above 1, so that some training rows reach the unknown row and train it."""


def with_format_defaults(config: DataConfig) -> DataConfig:
    """Fill in what the format implies, and refuse settings that no file could satisfy."""
    if raw := RAW_FORMATS.get(config.format):
        own_label = fold(config.label or raw.label) == fold(raw.label)
        if own_label and config.label_threshold is None:
            config = replace(config, label_threshold=raw.label_threshold)
        config = replace(
            config,
            label=config.label or raw.label,
            user=config.user or raw.user,
            min_count=config.min_count or raw.min_count,
        )
    if config.label_threshold is not None and not math.isfinite(config.label_threshold):
        raise UserError("data.label_threshold is not a finite number.")
    if config.separator and set(config.separator) & set('"\r\n'):
        raise UserError("data.separator cannot hold a quote or a line break.")
    try:
        codecs.lookup(config.encoding)
        "".encode(config.encoding)
    except LookupError:
        raise UserError(f"data.encoding: {config.encoding!r} is not a text encoding.") from None
    return replace(config, min_count=config.min_count or DEFAULT_MIN_COUNT)


def open_source(config: DataConfig, location: str | None) -> Source:
    if not location:
        raise UserError("Set data.path to a file, folder or glob.")
    separator = "\t" if config.separator == r"\t" else config.separator  # As shells pass a tab.
    source = Source.at(location, Dialect(config.format, separator, config.encoding, config.decimal))
    if not config.label:
        raise UserError(f"Set data.label to the name of the label column of {location}.")
    return source


def survey_columns(
    config: DataConfig, source: Source, table: pa.Table, file: File
) -> list[Evidence]:
    """Evidence on the columns of `table` that may be fields."""
    not_fields = _not_fields(config)
    find_columns(table.column_names, [*not_fields, *filter(None, [config.user])])
    typed = source.format_of(file) == "parquet"
    return survey_table(table, typed, config.decimal, not_fields)


def assumed_field(column: Evidence, config: DataConfig) -> FieldConfig:
    if fold(column.name) == fold(config.user or ""):
        return FieldConfig(column.name, "sparse", "user")
    return FieldConfig(column.name, column.kind)


def make_recipe(config: DataConfig, source: Source) -> tuple[Recipe, list[str]]:
    """The recipe, and what was assumed for it. Reads the source if the fields are not known."""
    assumptions: list[str] = []
    raw = RAW_FORMATS.get(config.format)
    if config.fields:
        fields = [field for field in config.fields if not _named(field, config.ignore)]
    elif raw:
        try:
            find_columns(list({*raw.columns, *(field.name for field in raw.fields)}), config.ignore)
        except UserError as error:
            raise UserError(f"data.ignore: the {config.format} format has {error}") from None
        fields = [field for field in raw.fields if not _named(field, _not_fields(config))]
    else:
        fields, assumptions = _infer_fields(config, source)
    for field in fields:
        _check_field(field, config)
    fields = [_with_table_defaults(field, fields, config) for field in fields]
    _check_together(fields, source)
    dialect = replace(source.dialect, format=config.format or source.format_of(source.files[0]))
    recipe = Recipe(
        tuple(fields),
        str(config.label),
        config.label_threshold,
        config.weight,
        config.user,
        config.time,
        dialect,
    )
    return recipe, assumptions


def _not_fields(config: DataConfig) -> tuple[str, ...]:
    return tuple(filter(None, (config.label, config.weight, config.time, *config.ignore)))


def _named(field: FieldConfig, names: tuple[str, ...]) -> bool:
    return fold(field.name) in map(fold, names)


def _infer_fields(config: DataConfig, source: Source) -> tuple[list[FieldConfig], list[str]]:
    def survey(table: pa.Table, file: File) -> list[Evidence]:
        # Labels are checked now, so that a large file is not read to its end in vain.
        Recipe((), str(config.label), config.label_threshold, dialect=source.dialect).clean(
            table, "evaluate"
        )
        return survey_columns(config, source, table, file)

    columns = merge_evidence(source.map(survey, labelled=True))
    named = [column for column in columns if not is_unnamed(column.name)]
    for column in named:
        if column.doubt:
            raise UserError(
                f"{source.location}: column {column.name!r} {column.doubt}. "
                "To leave it out, add it to data.ignore."
            )
    fields = [assumed_field(column, config) for column in named]
    lines = [
        f"Assumed {words}: {name_some(names, 40)}"
        for kind, words in (("sparse", "sparse"), ("dense", "dense"), ("multi", "multi-valued"))
        if (names := [field.name for field in fields if field.kind == kind])
    ]
    if len(named) < len(columns):
        lines.append("Left out the columns without a name, such as a saved row index")
    remarks = [column.remark for column in named if column.remark]
    return fields, lines + remarks[:5] + [f"and {len(remarks) - 5} more"] * (len(remarks) > 5)


def _check_field(field: FieldConfig, config: DataConfig) -> None:
    multi, tokens = field.kind == "multi", field.has_tokens
    for setting, applies, where in (
        ("transform", field.kind == "dense", 'kind = "dense"'),
        ("buckets", field.transform == "quantiles", 'transform = "quantiles"'),
        *((name, multi, 'kind = "multi"') for name in ("combiner", "separator", "max_length")),
        ("padding", multi, 'kind = "multi"'),
        *(
            (name, tokens, "a sparse or multi field")
            for name in ("table", "min_count", "hash_rows")
        ),
    ):
        if getattr(field, setting) is not None and not applies:
            raise UserError(f"Field {field.name!r}: {setting} needs {where}.")
    if len(field.columns) > 1 and not multi:
        raise UserError(f'Field {field.name!r}: several columns need kind = "multi".')
    if (field.max_length or 0) > MAX_LIST_LENGTH:
        raise UserError(f"Field {field.name!r}: max_length is at most {MAX_LIST_LENGTH:,}.")
    if fold(str(config.label)) in map(fold, field.sources):
        raise UserError(f"Field {field.name!r} reads the label column {config.label!r}.")


def _with_table_defaults(
    field: FieldConfig, fields: list[FieldConfig], config: DataConfig
) -> FieldConfig:
    """A table's settings may be on any of the fields that share it."""
    sharing = [other for other in fields if other.table_name == field.table_name]
    if not field.has_tokens:
        if len(sharing) > 1:
            raise UserError(f"The table of the dense field {field.name!r} cannot be shared.")
        return field
    settings = {}
    for setting in ("min_count", "hash_rows"):
        values = {getattr(other, setting) for other in sharing} - {None}
        if len(values) > 1:
            raise UserError(f"The fields of table {field.table_name!r} differ in {setting}.")
        settings[setting] = values.pop() if values else getattr(config, setting)
    return replace(field, **settings)


def _check_together(fields: list[FieldConfig], source: Source) -> None:
    if not fields:
        raise UserError(f"{source.location}: no column is left to be a field.")
    if len(fields) > MAX_FIELDS:
        raise UserError(f"{len(fields):,} fields are over the limit of {MAX_FIELDS:,}.")
    name, count = Counter(field.name for field in fields).most_common(1)[0]
    if count > 1:
        raise UserError(f"{count} fields are named {name!r}.")
    hashed = sum({field.table_name: field.hash_rows or 0 for field in fields}.values())
    if hashed > MAX_TABLE_ROWS:
        raise UserError(f"hash_rows add up to {hashed:,}, over the limit of {MAX_TABLE_ROWS:,}.")


KEPT_VALUES = 2**14
"""With fewer distinct values the figures are exact. With more, they are good to about 1%."""


@dataclass(frozen=True)
class Tally:
    keys: NDArray[np.uint64]
    """Hashes, ascending."""
    counts: NDArray[np.int64]
    total: int
    """Cells, of any value."""

    @classmethod
    def of(cls, tokens: pa.Array, indices: NDArray[np.integer]) -> Self:
        counts = np.bincount(indices, minlength=len(tokens))
        return cls._lowest(hash_tokens(tokens)[counts > 0], counts[counts > 0], len(indices))

    def __add__(self, other: Self) -> Self:
        stop = np.searchsorted(other.keys, self.keys[-1], "right") if self._is_full else None
        return self._lowest(
            np.concatenate([self.keys, other.keys[:stop]]),
            np.concatenate([self.counts, other.counts[:stop]]),
            self.total + other.total,
        )

    @classmethod
    def _lowest(cls, keys: NDArray[np.uint64], counts: NDArray, total: int) -> Self:
        keys, places = np.unique(keys, return_inverse=True)
        summed = np.bincount(places, counts)
        return cls(keys[:KEPT_VALUES].copy(), summed[:KEPT_VALUES].astype(np.int64), total)

    @property
    def _is_full(self) -> bool:
        return len(self.keys) == KEPT_VALUES

    @property
    def _share(self) -> float:
        """Of all distinct values, those that are kept."""
        return float(self.keys[-1]) / 2**64 if self._is_full else 1.0

    @property
    def distinct(self) -> float:
        return min(len(self.keys) / self._share, self.total)

    def describe(self, min_count: int) -> str:
        """A value is unknown if a vocabulary fitted on all the other cells would not have it."""
        unknown = self.counts[self.counts <= min_count].sum() / self._share / max(self.total, 1)
        rounded = float(f"{self.distinct:.2g}")
        distinct = f"About {rounded:,.0f}" if self._is_full else f"{len(self.keys):,}"
        return f"{distinct} distinct values; about {min(unknown, 1):.1%} unknown."


_SAMPLE_CELLS = 10_000_000
_MIN_CLASS_ROWS = 10
"""With fewer rows of a class, a column can match the label by chance."""


@dataclass(frozen=True)
class Sample:
    columns: dict[str, pa.Array]
    """Text; a list is joined by bars."""
    labels: NDArray[np.float64]
    """As the file has them, before any threshold."""
    tallies: dict[str, Tally]
    """Of all rows, not only of the sample."""

    @classmethod
    def draw(
        cls, source: Source, rows: int, label: str, names: Sequence[str], tallied: Collection[str]
    ) -> Self:
        """All rows of a small source, and an even share of each part of a large one."""
        share = _SAMPLE_CELLS / (rows * (len(names) + 1))

        def draw_from(table: pa.Table, _: File) -> "Sample":
            at = find_columns(table.column_names, [label, *names])
            cells = Cells.of(label, table[at[label]])
            labels = read_label_numbers(cells, source.dialect.decimal)[cells.indices]
            chosen = np.random.default_rng(len(table)).random(len(table)) < share
            columns, tallies = {}, {}
            for name in names:
                column = table[at[name]]
                if is_list(column.type):
                    columns[name] = _text(name, column).filter(chosen)
                    continue
                cells = Cells.of(name, column)
                columns[name] = _text(name, cells.values.take(cells.indices[chosen]))
                if name in tallied:
                    tallies[name] = Tally.of(cells.text(), cells.indices)
            return cls(columns, labels[chosen], tallies)

        parts = []
        tallies: dict[str, Tally] = {}
        for part in source.map(draw_from, labelled=True):
            for name in tallied:
                own = part.tallies.pop(name)
                tallies[name] = tallies[name] + own if name in tallies else own
            parts.append(part)
        columns = {name: pa.concat_arrays([part.columns[name] for part in parts]) for name in names}
        return cls(columns, np.concatenate([part.labels for part in parts]), tallies)


def _text(name: str, column: pa.Array | pa.ChunkedArray) -> pa.Array:
    if not is_list(column.type):
        cells = Cells.of(name, column)
        return cells.text().cast(pa.large_string()).take(cells.indices)
    return join_lists(whole(column), _text(name, pc.list_flatten(column)))


def auc_of_numbers(numbers: NDArray[np.float64], positive: NDArray[np.bool_]) -> float:
    """How well the numbers rank the labels, in the better direction."""
    positives, negatives = int(positive.sum()), int((~positive).sum())
    if min(positives, negatives) < _MIN_CLASS_ROWS:
        return 0.5
    _, level, counts = np.unique(numbers, return_inverse=True, return_counts=True)
    ranks = (np.cumsum(counts) - (counts - 1) / 2)[level]
    auc = (ranks[positive].sum() - positives * (positives + 1) / 2) / positives / negatives
    return float(max(auc, 1 - auc))


def auc_of_tokens(codes: NDArray[np.int32], positive: NDArray[np.bool_]) -> float:
    """How well each token's positive rate in one half of the rows ranks the other half."""
    fitted = np.random.default_rng(0).random(len(codes)) < 0.5
    size = int(codes.max()) + 1
    hits = np.bincount(codes[fitted], positive[fitted], size) + positive.mean()
    rates = hits / (np.bincount(codes[fitted], minlength=size) + 1)
    return auc_of_numbers(rates[codes[~fitted]], positive[~fitted])


def find_lists(fields: list[FieldConfig], columns: dict[str, pa.Array]) -> list[FieldConfig]:
    """`fields`, with delimited text and groups of slot columns turned into lists."""
    groups: dict[str, list[str]] = defaultdict(list)
    for field in fields:
        if field.kind == "sparse" and (slot := re.fullmatch(r"(?s)(.*?\D)[ _]?\d+", field.name)):
            groups[slot[1].rstrip(" _")].append(field.name)
    replaced: dict[str, FieldConfig] = {}
    for stem, names in groups.items():
        if stem and stem not in columns and len(names) > 1:
            padding = _padding([columns[name] for name in names])
            if padding is not None:
                group = FieldConfig(stem, "multi", columns=tuple(names), padding=padding or None)
                replaced |= dict.fromkeys(names, group)
    for field in fields:
        if field.kind == "sparse" and (separator := _separator(columns[field.name])):
            replaced.setdefault(field.name, FieldConfig(field.name, "multi", separator=separator))
    return list(dict.fromkeys(replaced.get(field.name, field) for field in fields))


def _padding(slots: list[pa.Array]) -> str | None:
    """The value that fills the slots from the right, if they hold the same sort of values."""
    counts = slots[-1].value_counts()
    padding = counts.field("values")[int(counts.field("counts").to_numpy().argmax())]
    padded = np.array([pc.equal(slot, padding).to_numpy(zero_copy_only=False) for slot in slots])
    trailing = (padded[:-1] <= padded[1:]).all() and padded[0].sum() < padded[-1].sum()
    second = slots[1].filter(~padded[1])
    alike = len(second) and pc.mean(pc.is_in(second, slots[0])).as_py() > 0.5
    return padding.as_py() if trailing and alike else None


def _separator(text: pa.Array) -> str | None:
    cells = text.filter(~is_empty(text)).unique()
    for separator in "|;,":
        if not len(cells) or pc.mean(pc.match_substring(cells, separator)).as_py() < 0.05:
            continue
        # Commas and semicolons also occur in names, whose parts are not fewer than they are.
        parts = pc.utf8_trim_whitespace(pc.split_pattern(cells, separator).flatten()).unique()
        if separator == "|" or len(parts) < len(cells) or matches(parts, r"\d*").all():
            return separator
    return None


_LEAK_AUC = 0.99
_SUSPECT_AUC = 0.9
_ROW_ID_SHARE = 0.95
_ROW_ID_MIN_ROWS = 20
_ISO_TIME = r"\d{4}-\d\d-\d\d[ T]\d\d:\d\d.*"
_UNIX_TIME = r"\d{9,10}(\d{3})*"
_FRACTION = r"-?\d+\.\d{5,}(e-\d+)?"
_TIME_NAME = r"time|(^|_)(ts|at|date)$"


@dataclass
class _Finding:
    field: FieldConfig
    description: str = ""
    objection: str | None = None
    """Why the column should be left out."""


def draft_config(config: DataConfig) -> str:
    """TOML for `config`, with a field for each useful column and a reason for each other one."""
    full = with_format_defaults(config)
    source = open_source(full, full.path)
    known = config.format in RAW_FORMATS
    left_out: dict[str, str] = {}
    remarks: dict[str, str] = {}
    if known:
        rows = sum(source.map(lambda table, _: len(table), labelled=True))
        fields = _format_fields(full, source)
    else:
        rows, columns, left_out = _survey(full, source)
        fields = [assumed_field(column, full) for column in columns]
        remarks = {column.name: column.remark for column in columns if column.remark}
    names = [field.name for field in fields]
    sparse = [field.name for field in fields if field.kind == "sparse"]
    sample = Sample.draw(source, rows, str(full.label), names, sparse)
    threshold, label_note = _label_rule(full, sample.labels)
    positive = sample.labels > (threshold or 0)
    if not known:
        fields = [_with_side(field) for field in find_lists(fields, sample.columns)]
    findings = [_examine(field, sample, positive, full) for field in fields]
    if not known:
        left_out |= {f.field.name: f.objection for f in findings if f.objection}
        findings = [finding for finding in findings if not finding.objection]
    if not findings:
        reasons = "; ".join(f"{name!r} {reason}" for name, reason in list(left_out.items())[:10])
        raise UserError(f"{source.location}: no column can be a field. {reasons}")

    users = [f.field.name for f in findings if fold(f.field.name) in USER_NAMES]
    drafted = replace(config, label_threshold=threshold, user=full.user or next(iter(users), None))
    lines = [f"# {rows:,} rows, {positive.mean():.1%} positive."]
    if len(positive) < rows:
        lines.append(f"# The figures of numbers and lists are from {len(positive):,} of the rows.")
    lines += [*label_note, "[data]"]
    defaults = msgspec.structs.asdict(DataConfig())
    settings = msgspec.structs.asdict(replace(drafted, fields=(), min_count=full.min_count))
    lines.append(_toml({key: value for key, value in settings.items() if value != defaults[key]}))
    if left_out:
        lines += ["", "# Left out. To use one, add a [[data.fields]] entry for it."]
        lines += [f"#   {name!r} {reason}" for name, reason in left_out.items()]
    for finding in findings:
        entry = {"name": finding.field.name, "kind": finding.field.kind}
        lines += ["", f"# {finding.description}"]
        if finding.field.name in remarks and finding.field.kind != "multi":
            lines.append(f"# {remarks[finding.field.name]}.")
        lines.append("[[data.fields]]")
        lines.append(_toml(entry | msgspec.to_builtins(finding.field)))
    return "\n".join(lines) + "\n"


def _toml(settings: dict) -> str:
    return tomli_w.dumps(settings).rstrip("\n")


def _format_fields(config: DataConfig, source: Source) -> list[FieldConfig]:
    fields = make_recipe(config, source)[0].fields
    return [replace(field, min_count=None, hash_rows=None) for field in fields]


def _survey(config: DataConfig, source: Source) -> tuple[int, list[Evidence], dict[str, str]]:
    def survey(table: pa.Table, file: File) -> tuple[int, list[Evidence]]:
        return len(table), survey_columns(config, source, table, file)

    counts, surveys = zip(*source.map(survey, labelled=True), strict=True)
    usable, left_out = [], dict.fromkeys(config.ignore, "is in data.ignore")
    for column in merge_evidence(surveys):
        if is_unnamed(column.name):
            left_out[column.name] = "has no name of its own: a saved row index"
        elif column.doubt:
            left_out[column.name] = column.doubt
        else:
            usable.append(column)
    return sum(counts), usable, left_out


def _label_rule(config: DataConfig, labels: NDArray[np.float64]) -> tuple[float | None, list[str]]:
    """The threshold, and a comment if it is a guess."""
    values, counts = np.unique(labels, return_counts=True)
    threshold = config.label_threshold
    if len(np.unique(values if threshold is None else values > threshold)) < 2:
        raise UserError(f"{config.path}: column {config.label!r} has one class only.")
    if threshold is not None or values.tolist() in ([0, 1], [-1, 1]):
        return threshold, []
    # Counts are positive above zero; ratings and the like are cut where the classes are most even.
    even = values[np.abs(np.cumsum(counts)[:-1] / len(labels) - 0.5).argmin()]
    threshold = 0.0 if values[0] == 0 and counts[0] > len(labels) / 2 else float(even)
    span = f"from {values[0]:g} to {values[-1]:g}"
    return threshold, [f"# The labels run {span}, so label_threshold is a guess: check it."]


def _with_side(field: FieldConfig) -> FieldConfig:
    name = fold(field.name)
    if name in USER_NAMES or name.startswith("user_"):
        return replace(field, side="user")
    return replace(field, side="item") if name in ITEM_NAMES or name.startswith("item_") else field


def _examine(
    field: FieldConfig, sample: Sample, positive: NDArray[np.bool_], config: DataConfig
) -> _Finding:
    columns = [sample.columns[name] for name in field.sources]
    min_count = config.min_count or 1
    if field.kind == "multi":
        finding = _examine_list(field, columns, min_count)
        if len(columns) > 1:
            return finding
    cells = Cells.of(field.name, columns[0])
    codes, auc = cells.indices, 0.5
    try:
        numbers = cells.numbers(config.decimal)[codes]
        auc = auc_of_numbers(numbers, positive)
    except RowError:
        numbers = np.full(len(codes), np.nan)
    if field.kind == "dense":
        present = numbers[~np.isnan(numbers)]
        span = f"From {present.min():g} to {present.max():g}" if len(present) else "Numbers"
        finding = _Finding(field, f"{span}; {1 - len(present) / len(codes):.1%} missing.")
    elif field.kind == "sparse":
        try:
            cells.tokens()
        except RowError:
            return _Finding(field, "Ids saved as floats.", "holds ids that were rounded to floats")
        finding = _Finding(field, sample.tallies[field.name].describe(min_count))

    tally = sample.tallies[field.name] if field.kind == "sparse" else None
    auc = max(auc, auc_of_tokens(codes, positive))
    if (tally.distinct if tally else len(cells.values)) == 1:
        finding.objection = "is constant"
    elif auc >= _LEAK_AUC:
        finding.objection = f"gives the label away: alone, it reaches an AUC of {auc:.3f}"
    elif tally and _holds_times(cells):
        finding.objection = "holds times, which later rows will not repeat. It can be data.time"
    elif tally and tally.distinct >= max(_ROW_ID_SHARE * tally.total, _ROW_ID_MIN_ROWS):
        finding.objection = (
            'differs in nearly every row, like a row id. An amount can have kind = "dense"'
        )
    elif auc >= _SUSPECT_AUC:
        finding.description += f" Alone, it reaches an AUC of {auc:.3f}: is it known in advance?"
    return finding


def _holds_times(cells: Cells) -> bool:
    """Unix times look like ids, so they must be named as times too."""
    unix = _UNIX_TIME if re.search(_TIME_NAME, fold(cells.name)) else ""
    return len(cells.values) > 1 and bool(matches(cells.values, f"{_ISO_TIME}|{unix}|").all())


def _examine_list(field: FieldConfig, columns: list[pa.Array], min_count: int) -> _Finding:
    lists = read_lists(replace(field, max_length=field.max_length or MAX_LIST_LENGTH), columns)
    lengths = list_lengths(lists)
    if lengths.max() == MAX_LIST_LENGTH:
        field = replace(field, max_length=MAX_LIST_LENGTH)
    tokens = lists.values.dictionary
    tally = Tally.of(tokens, lists.values.indices.to_numpy())
    sizes = f"{lengths.mean():.1f} values a row, {lengths.max()} at most."
    finding = _Finding(field, f"{sizes} {tally.describe(min_count)}")
    if len(tokens) and matches(tokens, _FRACTION).mean() > 0.5:
        finding.objection = "holds vectors of decimals, and a list's values are read as ids"
    return finding
