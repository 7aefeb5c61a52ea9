"""A commented config, drafted from the data."""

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
from aefs_rec.data.sample import Sample, auc_of_numbers, auc_of_tokens, token_codes, unknown_rate
from aefs_rec.data.settings import (
    assumed_field,
    make_recipe,
    open_source,
    survey_columns,
    with_format_defaults,
)
from aefs_rec.data.source import Source
from aefs_rec.data.survey import Evidence, is_unnamed, merge_evidence
from aefs_rec.errors import UserError
from aefs_rec.features.cells import Cells, RowError
from aefs_rec.features.columns import ITEM_NAMES, USER_NAMES, fold
from aefs_rec.features.limits import MAX_LIST_LENGTH
from aefs_rec.features.multi_value import list_lengths, read_lists

_LEAK_AUC = 0.99
_SUSPECT_AUC = 0.9
_ROW_ID_SHARE = 0.95
_ROW_ID_MIN_ROWS = 20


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
    known = bool(config.fields) or config.format in RAW_FORMATS
    left_out: dict[str, str] = {}
    if known:
        rows = sum(source.map(lambda table, _: len(table), labelled=True))
        fields = list(config.fields or _format_fields(full, source))
    else:
        rows, fields, left_out = _survey(full, source)
    names = list(dict.fromkeys(name for field in fields for name in field.sources))
    sample = Sample.draw(source, rows, str(full.label), names)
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
    sampled = "" if len(positive) == rows else f"; figures are from a sample of {len(positive):,}"
    lines = [f"# {rows:,} rows, {positive.mean():.1%} positive{sampled}.", *label_note, "[data]"]
    defaults = msgspec.structs.asdict(DataConfig())
    settings = msgspec.structs.asdict(replace(drafted, fields=(), min_count=full.min_count))
    lines += _toml({key: value for key, value in settings.items() if value != defaults[key]})
    if left_out:
        lines += ["", "# Left out. To use one, add a [[data.fields]] entry for it."]
        lines += [f"#   {name!r} {reason}" for name, reason in left_out.items()]
    for finding in findings:
        entry = {"name": finding.field.name, "kind": finding.field.kind}
        lines += ["", f"# {finding.description}", "[[data.fields]]"]
        lines += _toml(entry | msgspec.to_builtins(finding.field))
    return "\n".join(lines) + "\n"


def _toml(settings: dict) -> list[str]:
    return [tomli_w.dumps(settings).rstrip("\n")]


def _format_fields(config: DataConfig, source: Source) -> list[FieldConfig]:
    fields = make_recipe(config, source)[0].fields
    return [replace(field, min_count=None, hash_rows=None) for field in fields]


def _survey(config: DataConfig, source: Source) -> tuple[int, list[FieldConfig], dict[str, str]]:
    def survey(table: pa.Table, file: File) -> tuple[int, list[Evidence]]:
        return len(table), survey_columns(config, source, table, file)

    counts, surveys = zip(*source.map(survey, labelled=True), strict=True)
    fields, left_out = [], dict.fromkeys(config.ignore, "is in data.ignore")
    for column in merge_evidence(surveys):
        if is_unnamed(column.name):
            left_out[column.name] = "has no name of its own: a saved row index"
        elif column.doubt:
            left_out[column.name] = column.doubt
        else:
            fields.append(assumed_field(column, config))
    return sum(counts), fields, left_out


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
    min_count = field.min_count or config.min_count or 1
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
            codes = token_codes(cells.spread(cells.tokens()))
        except RowError:
            return _Finding(field, "Ids saved as floats.", "holds ids that were rounded to floats")
        finding = _Finding(field, _describe_tokens(codes, min_count))

    distinct = np.count_nonzero(np.bincount(codes))
    auc = max(auc, auc_of_tokens(codes, positive))
    if distinct == 1:
        finding.objection = "is constant"
    elif auc >= _LEAK_AUC:
        finding.objection = f"gives the label away: alone, it reaches an AUC of {auc:.3f}"
    elif field.kind == "sparse" and distinct >= max(_ROW_ID_SHARE * len(codes), _ROW_ID_MIN_ROWS):
        finding.objection = (
            "differs in nearly every row, like a row id. "
            'A time can be data.time; an amount can have kind = "dense"'
        )
    elif auc >= _SUSPECT_AUC:
        finding.description += f" Alone, it reaches an AUC of {auc:.3f}: is it known in advance?"
    return finding


def _examine_list(field: FieldConfig, columns: list[pa.Array], min_count: int) -> _Finding:
    lists = read_lists(replace(field, max_length=field.max_length or MAX_LIST_LENGTH), columns)
    lengths = list_lengths(lists)
    if lengths.max() == MAX_LIST_LENGTH:
        field = replace(field, max_length=MAX_LIST_LENGTH)
    tokens = _describe_tokens(token_codes(lists.values), min_count)
    return _Finding(field, f"{lengths.mean():.1f} values a row, {lengths.max()} at most. {tokens}")


def _describe_tokens(codes: NDArray[np.int32], min_count: int) -> str:
    distinct = np.count_nonzero(np.bincount(codes))
    return f"{distinct:,} distinct values; about {unknown_rate(codes, min_count):.1%} unknown."
