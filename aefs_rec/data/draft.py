"""A commented config, drafted from the data."""

import re
from dataclasses import dataclass

import msgspec
import numpy as np
import pyarrow as pa
import tomli_w
from msgspec.structs import replace
from numpy.typing import NDArray

from aefs_rec.config.data import DataConfig, FieldConfig
from aefs_rec.data.files import File
from aefs_rec.data.find_lists import find_lists
from aefs_rec.data.formats import RAW_FORMATS
from aefs_rec.data.sample import Sample, auc_of_numbers, auc_of_tokens
from aefs_rec.data.settings import (
    assumed_field,
    make_recipe,
    open_source,
    survey_columns,
    with_format_defaults,
)
from aefs_rec.data.source import Source
from aefs_rec.data.survey import Evidence, is_unnamed, merge_evidence
from aefs_rec.data.tally import Tally
from aefs_rec.errors import UserError
from aefs_rec.features.cells import Cells, RowError, matches
from aefs_rec.features.columns import ITEM_NAMES, USER_NAMES, fold
from aefs_rec.features.limits import MAX_LIST_LENGTH
from aefs_rec.features.multi_value import list_lengths, read_lists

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
