"""The `[data]` section: where the rows are, and how columns become fields."""

import math
from collections import Counter
from collections.abc import Sequence
from typing import Annotated, Literal

from msgspec import Meta
from msgspec.structs import replace

from aefs_rec.config.section import Count, Positive, Section
from aefs_rec.errors import UserError

Format = Literal["criteo", "avazu", "kdd12", "movielens", "csv", "parquet", "jsonl"]
Kind = Literal["sparse", "dense", "multi", "sequence", "vector", "time"]
Side = Literal["user", "item", "context"]
Transform = Literal["rank", "standard", "log", "none", "quantiles", "log_squared"]
Combiner = Literal["sqrtn", "mean", "sum", "normal"]
DateOrder = Literal["dmy", "mdy"]
HashRows = Annotated[int, Meta(ge=2, lt=2**31)]
HeldOut = Annotated[float, Meta(ge=0, le=1)]
Text = Annotated[str, Meta(min_length=1)]
MAX_VECTOR_LENGTH, MAX_TASKS = 8192, 32


class FieldConfig(Section, frozen=True, omit_defaults=True):
    """One `[[data.fields]]` entry."""

    name: Text
    kind: Kind = "sparse"
    side: Side = "context"
    columns: tuple[str, ...] = ()
    """The column to read, if not `name`; or the slot columns of a multi-valued field."""
    table: Text | None = None
    """Fields that name the same table share its rows. Without it, `name`."""
    min_count: Positive | None = None
    """Overrides `data.min_count`."""
    hash_rows: HashRows | None = None
    """Hash the values into a table of this many rows, in place of a vocabulary."""
    transform: Transform | None = None
    """Of a dense field. Without it, `rank`."""
    buckets: Annotated[int, Meta(ge=2, le=10_000)] | None = None
    """Of the `quantiles` transform. Without it, 32."""
    combiner: Combiner | None = None
    """Of a multi-valued field. Without it, `sqrtn`."""
    separator: Text | None = None
    """Between the values of a list held as text. Without it, `|`."""
    max_length: Positive | None = None
    """Keep a list's first values only, or a sequence's newest. A sequence's default is 1,024."""
    padding: str | int | float | None = None
    """A value that stands for an empty slot of a list."""
    known_in_advance: bool = False
    """Keep the field even if it seems to give the label away."""
    length: Annotated[int, Meta(ge=1, le=MAX_VECTOR_LENGTH)] | None = None
    """The floats of a vector. Without it, as many as most training rows have."""
    zone: Text | None = None
    """In which a time's hour and weekday are told, such as Europe/Paris. Without it, UTC."""
    target: Text | None = None
    """The sparse field that attends to a sequence, and whose table the sequence shares."""
    parallel_to: Text | None = None
    """The sequence for each of whose items this one has a value, such as its category."""

    @property
    def sources(self) -> tuple[str, ...]:
        return self.columns or (self.name,)

    @property
    def table_name(self) -> str:
        return self.table or self.name

    @property
    def is_list(self) -> bool:
        return self.kind in ("multi", "sequence")

    @property
    def has_tokens(self) -> bool:
        """Whether the field's rows come from a vocabulary or a hash."""
        return self.kind == "sparse" or self.is_list or self.transform == "log_squared"

    @property
    def reading(self) -> str:
        """Equal for two settings of a field that clean its cells alike."""
        lists = self.separator, self.max_length, self.padding, self.combiner == "normal"
        own: dict[str, tuple] = {
            "multi": lists,
            "vector": (self.length,),
            "time": (self.zone or "UTC",),
        }
        own["sequence"] = *lists, self.parallel_to
        return repr((self.name, self.kind, self.has_tokens, *own.get(self.kind, ())))

    def check(self) -> None:
        multi = self.kind == "multi"
        for settings, applies, where in (
            ("transform", self.kind == "dense", 'kind = "dense"'),
            ("buckets", self.transform == "quantiles", 'transform = "quantiles"'),
            ("combiner", multi, 'kind = "multi"'),
            ("separator max_length padding", self.is_list, 'kind = "multi" or "sequence"'),
            ("target parallel_to", self.kind == "sequence", 'kind = "sequence"'),
            ("length", self.kind == "vector", 'kind = "vector"'),
            ("zone", self.kind == "time", 'kind = "time"'),
            ("table min_count hash_rows", self.has_tokens, "a field of ids"),
        ):
            for setting in settings.split():
                if getattr(self, setting) is not None and not applies:
                    raise UserError(f"Field {self.name!r}: {setting} needs {where}.")
        if self.kind == "sequence" and not (self.target or self.parallel_to):
            raise UserError(
                f"Field {self.name!r}: a sequence needs a target, the sparse field whose ids it "
                'holds, such as target = "item".'
            )
        if len(self.columns) > 1 and not self.is_list:
            raise UserError(f'Field {self.name!r}: several columns need kind = "multi".')


def _linked(field: FieldConfig, fields: list[FieldConfig]) -> FieldConfig:
    """A sequence with its target's table, and with the length of the one that it is parallel to."""

    def find(setting: str, wanted: str, candidates: list[FieldConfig]) -> FieldConfig:
        name = getattr(field, setting)
        if found := [one for one in candidates if one.name == name]:
            return found[0]
        raise UserError(
            f"Field {field.name!r}: its {setting} is {name!r}, but that is none of the model's "
            f"{wanted}: {', '.join(one.name for one in candidates[:20]) or 'it has none'}."
        )

    if field.target:
        table = find(
            "target", "sparse fields", [f for f in fields if f.kind == "sparse"]
        ).table_name
        if field.table not in (None, table):
            raise UserError(f"Field {field.name!r} has its target's table, not {field.table!r}.")
        field = replace(field, table=table)
    if field.parallel_to:
        leaders = [one for one in fields if one.kind == "sequence" and not one.parallel_to]
        most = find("parallel_to", "leading sequences", leaders).max_length
        if field.max_length not in (None, most):
            raise UserError(f"Field {field.name!r} has the max_length of {field.parallel_to!r}.")
        field = replace(field, max_length=most)
    return field


def with_parallel_lists(fields: Sequence[FieldConfig]) -> list[list[FieldConfig]]:
    """Each sequence with those that are parallel to it, after it."""
    groups: dict[str, list[FieldConfig]] = {}
    for field in sorted(fields, key=lambda one: bool(one.parallel_to)):
        if field.kind == "sequence":
            groups.setdefault(field.parallel_to or field.name, []).append(field)
    return [*groups.values()]


class DataConfig(Section, frozen=True):
    """Input files and their encoding."""

    path: str | None = None
    """File, folder or glob. Without it, the built-in synthetic click log."""
    format: Format | None = None
    """CSV, Parquet and JSON lines follow from the extension."""
    label: str | tuple[str, ...] | None = None
    """Label column, unless the format is a public log's. Several are several tasks."""
    label_threshold: float | None = None
    """The first task's labels above it are positive. Without it, they are 0/1, -1/1 or booleans."""
    positive: Text | None = None
    """The label's value in the positive rows, for labels in words."""
    negatives: Annotated[int, Meta(ge=1, le=1000)] | None = None
    """For a log of positives only: sampled items for each row. It then needs no label."""
    weight: str | None = None
    """Column of sample weights."""
    user: str | None = None
    """Column of user ids, for per-user AUC."""
    time: str | None = None
    """The latest rows by this column are the test rows. Without it, the log's own time column."""
    split: Literal["auto", "random"] = "auto"
    """auto splits by time if there is a time column. random never does, whatever `time` says."""
    ignore: tuple[str, ...] = ()
    """Columns that are not fields."""
    valid_path: str | None = None
    """Validation rows. Without it, a share of the rows at `path`."""
    test_path: str | None = None
    """Test rows. Without it, a share of the rows at `path`."""
    valid_share: HeldOut = 0.1
    """Share of the rows held out for validation. A warm start may hold out none."""
    test_share: HeldOut = 0.1
    """Share of the rows held out for the test. A warm start may hold out none."""
    split_seed: Count = 0
    """Seed of the random split."""
    min_count: Positive | None = None
    """Rarer training values share the field's unknown row. Without it, the format's default."""
    forget_after: Count = 30
    """A warm start drops the ids that no training row has had for this many days. 0 never does."""
    count_held_out: bool = False
    """Count values in validation and test rows too, as the AEFS paper does. It leaks."""
    hash_rows: HashRows | None = None
    """Hash each field's values into this many rows, in place of vocabularies."""
    separator: Text | None = None
    """Between the cells of a text file. Without it: comma, tab, semicolon or bar."""
    columns: tuple[str, ...] = ()
    """The names of the columns of CSV files that have no header."""
    encoding: str = "utf-8"
    """Of the training files, if they are text."""
    decimal: Literal[".", ","] | None = None
    """Decimal mark, where the numbers themselves leave it open."""
    date_order: DateOrder | None = None
    """Of dates such as 01/02/2024, where the dates themselves leave it open."""
    cache: str | None = None
    """Folder for prepared data. Without it, aefs-rec in the user's cache folder."""
    fields: tuple[FieldConfig, ...] = ()
    """Without any, those that `aefs init` would draft."""

    @property
    def locations(self) -> list[str]:
        return [one for one in (self.path, self.valid_path, self.test_path) if one]

    @property
    def labels(self) -> list[str]:
        return [*filter(None, [self.label] if isinstance(self.label, str) else self.label or ())]

    @property
    def first_label(self) -> str:
        """Empty if there is none."""
        return next(iter(self.labels), "")

    def check(self) -> None:
        """Refuse settings that no file could satisfy."""
        if len(self.labels) > MAX_TASKS or len({*map(str.casefold, self.labels)}) < len(
            self.labels
        ):
            raise UserError(f"data.label takes up to {MAX_TASKS} columns, each of them once.")
        if not math.isfinite(self.label_threshold or 0):
            raise UserError("data.label_threshold is not a finite number.")
        if self.positive and self.label_threshold is not None:
            raise UserError("Set data.positive or data.label_threshold, not both.")
        if self.valid_share * (not self.valid_path) + self.test_share * (not self.test_path) >= 1:
            raise UserError("data.valid_share and data.test_share leave no rows to train on.")
        if self.separator and set(self.separator) & set('"\r\n'):
            raise UserError("data.separator cannot hold a quote or a line break.")
        for name, count in Counter(field.name for field in self.fields).items():
            if count > 1:
                raise UserError(f"{count} fields are named {name!r}.")
        for field in self.fields:
            field.check()

    def with_table_settings(self, fields: list[FieldConfig]) -> list[FieldConfig]:
        """A table's settings may be on any of the fields that share it, or else in this section."""
        result, fields = [], [_linked(field, fields) for field in fields]
        for field in fields:
            sharing = [other for other in fields if other.table_name == field.table_name]
            if not field.has_tokens and len(sharing) > 1:
                raise UserError(
                    f"The table of the {field.kind} field {field.name!r} cannot be shared."
                )
            for setting in ("min_count", "hash_rows") if field.has_tokens else ():
                values = {getattr(other, setting) for other in sharing} - {None}
                if len(values) > 1:
                    raise UserError(f"The fields of {field.table_name!r} differ in {setting}.")
                field = replace(field, **{setting: next(iter(values), getattr(self, setting))})
            result.append(field)
        return result
