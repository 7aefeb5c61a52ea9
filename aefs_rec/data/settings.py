"""From the `[data]` section to a complete, checked recipe."""

import codecs
import math
from collections import Counter

import pyarrow as pa
from msgspec.structs import replace

from aefs_rec.config.data import DataConfig, FieldConfig
from aefs_rec.data.files import File
from aefs_rec.data.formats import RAW_FORMATS
from aefs_rec.data.source import Source
from aefs_rec.data.survey import Evidence, is_unnamed, merge_evidence, survey_table
from aefs_rec.errors import UserError
from aefs_rec.features.columns import find_columns, fold, name_some
from aefs_rec.features.limits import MAX_FIELDS, MAX_LIST_LENGTH, MAX_TABLE_ROWS
from aefs_rec.features.recipe import Dialect, Recipe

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
