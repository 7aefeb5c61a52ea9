"""Raw rows to ids: the recipe, and the encoder that applies it."""

import dataclasses
from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Sequence
from copy import copy
from functools import cache
from itertools import accumulate
from pathlib import Path
from statistics import NormalDist
from typing import Any, Literal, Self

import msgspec
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from msgspec import Struct
from msgspec.structs import astuple, replace
from numpy.typing import NDArray

from aefs_rec.config.data import FieldConfig, Format, Transform, with_parallel_lists
from aefs_rec.errors import UserError
from aefs_rec.features.block import Block, assemble, interleave
from aefs_rec.features.cells import AS_WRITTEN, Cells, Spelling, is_empty, shown_decimal_mark, whole
from aefs_rec.features.multi_value import (
    fixed_lists,
    floats_of,
    keep_values,
    list_lengths,
    list_places,
    newest_values,
    read_lists,
    read_sequences,
    read_vectors,
)
from aefs_rec.features.schema import MAX_FIELDS, MAX_TABLE_ROWS, Field, Layout, Schema, find_columns
from aefs_rec.features.vocabulary import (
    PIECE_TOKENS,
    Hashed,
    StoredVocabulary,
    Vocabulary,
    hash_tokens,
    write_tokens,
)

Purpose = Literal["train", "evaluate", "predict"]


class Dialect(Struct, frozen=True):
    """How the files are written."""

    format: Format | None = None
    separator: str | None = None
    encoding: str = "utf-8"
    decimal: str | None = None
    columns: tuple[str, ...] = ()


class Recipe(Struct, frozen=True):
    """What is known before anything is fitted, and the cleaning that follows from it.

    A clean batch has one column for each field, named by its position: tokens as a dictionary
    array, numbers as float64, times as their hours of the week, lists as lists of tokens, and
    vectors as lists of a fixed size. Then come those of `label`, `other_labels`, `weight`, `user`
    and `time` that apply.
    """

    fields: tuple[FieldConfig, ...]
    label: str
    label_threshold: float | None = None
    weight: str | None = None
    user: str | None = None
    time: str | None = None
    dialect: Dialect = Dialect()
    positive: str | None = None
    spellings: dict[str, Spelling] = {}
    """By column. A column without one is read as written, as all were in format version 1."""
    negatives: int | None = None
    """If they are sampled, `label` may be empty: every row is then positive."""
    other_labels: tuple[str, ...] = ()

    @property
    def tasks(self) -> tuple[str, ...]:
        """All labels, if there are several."""
        return (self.label, *self.other_labels) if self.other_labels else ()

    @property
    def columns(self) -> list[str]:
        return [self.label, *(name for field in self.fields for name in field.sources)]

    @property
    def min_counts(self) -> dict[str, int]:
        """Of the tables that have a vocabulary."""
        counted = (one for one in self.fields if one.has_tokens and not one.hash_rows)
        return {one.table_name: one.min_count or 1 for one in counted}

    def find(self, names: Sequence[str], purpose: Purpose) -> dict[str, int]:
        """The positions of the columns that `purpose` reads."""
        required, optional = {
            "train": ([self.label, self.weight, self.user, self.time, *self.other_labels], []),
            # Weights often undo a sampling of the training rows only.
            "evaluate": ([self.label, self.user], [self.weight, *self.other_labels]),
            "predict": ([], []),
        }[purpose]
        required += self.columns[1:]
        return find_columns(names, [n for n in required if n], [n for n in optional if n])

    def clean(self, table: pa.Table, purpose: Purpose) -> pa.RecordBatch:
        columns = {name: table[at] for name, at in self.find(table.column_names, purpose).items()}
        decimal = self.dialect.decimal

        @cache
        def cells(name: str) -> Cells:
            return Cells.of(name, columns[name], self.spellings.get(name, AS_WRITTEN))

        shown = shown_decimal_mark(cells(f.sources[0]) for f in self.fields if f.kind == "dense")
        clean: dict[str, np.ndarray | pa.Array] = {}
        if purpose != "predict":
            ones = np.ones(len(table), np.int8)
            clean["label"] = self._labels(cells(self.label)) if self.label else ones
            if self.other_labels:
                others = np.full((len(table), len(self.other_labels)), np.nan, np.float32)
                for at, name in enumerate(self.other_labels):
                    if name in columns:
                        others[:, at] = cells(name).other_labels(decimal)[cells(name).indices]
                clean["other_labels"] = fixed_lists(others)
            if self.weight in columns:
                weights = cells(self.weight).numbers(decimal, shown)
                outside = ~((weights >= 0) & (weights <= 1e12))
                cells(self.weight).refuse(outside, "but a weight is from 0 to 1e12.")
                clean["weight"] = weights[cells(self.weight).indices].astype(np.float32)
            elif self.weight:
                clean["weight"] = np.ones(len(table), np.float32)
            if self.user:
                users = cells(self.user)
                clean["user"] = hash_tokens(users.tokens()).view(np.int64)[users.indices]
        if purpose == "train" and self.time:  # A row without a time counts as the earliest.
            times = np.nan_to_num(cells(self.time).times(decimal), nan=-np.inf)
            clean["time"] = times[cells(self.time).indices]
        sequences = self._sequences(columns)
        for position, field in enumerate(self.fields):
            if field.kind == "multi":
                own_columns = [columns[name] for name in field.sources]
                column = read_lists(field, own_columns, self._marks(field))
            elif field.kind == "sequence":
                column = sequences[field.name]
            elif field.kind == "vector":
                column = read_vectors(field, whole(columns[field.sources[0]]))
            elif field.kind == "time":
                own = cells(field.sources[0])
                column = own.hours_of_week(field.zone or "UTC", decimal)[own.indices]
            elif field.kind == "sparse":
                column = (own := cells(field.sources[0])).spread(own.tokens())
            else:
                numbers = (own := cells(field.sources[0])).numbers(decimal, shown)
                bucketed = field.transform == "log_squared"
                column = (
                    own.spread(log_squared_tokens(numbers)) if bucketed else numbers[own.indices]
                )
            clean[str(position)] = column
        return pa.record_batch(clean)

    @property
    def sequence_columns(self) -> list[str]:
        return [name for one in self.fields if one.kind == "sequence" for name in one.sources]

    def sequences(self, table: pa.Table) -> dict[str, pa.LargeListArray]:
        """Each one's tokens, as the model gets them."""
        found = find_columns(table.column_names, self.sequence_columns)
        return self._sequences({name: table[at] for name, at in found.items()})

    def _sequences(self, columns: dict[str, pa.ChunkedArray]) -> dict[str, pa.LargeListArray]:
        found: dict[str, pa.LargeListArray] = {}
        for group in with_parallel_lists(self.fields):
            lists = read_sequences(group, columns, [*map(self._marks, group)])
            found |= {field.name: own for field, own in zip(group, lists, strict=True)}
        return found

    def _marks(self, field: FieldConfig) -> str:
        return self.spellings.get(field.sources[0], AS_WRITTEN).marks

    def _labels(self, cells: Cells) -> NDArray[np.int8]:
        """1 for a positive row. A negative one keeps its 0 or -1, so that a mix can be refused."""
        numbers = cells.label_numbers(self.positive, self.dialect.decimal)
        if self.label_threshold is not None:
            return (numbers > self.label_threshold).astype(np.int8)[cells.indices]
        cells.refuse(
            ~np.isin(numbers, (-1, 0, 1)),
            "but labels are 0/1, -1/1 or true/false. To count the numbers above some value "
            "as positive, set data.label_threshold.",
        )
        return numbers[cells.indices].astype(np.int8)


_HUGE = 1e100  # Its square still fits a float64.
_RANK_KNOTS = 256
_MAX_DEVIATIONS = 10.0
_MAX_UNSCALED = 1e6


def log_squared_tokens(numbers: NDArray[np.float64]) -> pa.Array:
    """Criteo's customary buckets: floor(ln(v)^2) above 2, else v - 2; "" for a missing number."""
    finite = np.clip(np.nan_to_num(numbers), -(2.0**53), _HUGE)
    buckets = np.where(finite > 2, np.log(np.maximum(finite, 2)) ** 2, finite - 2)
    integers = pa.array(np.floor(buckets).astype(np.int64), mask=np.isnan(numbers))
    return integers.cast(pa.string()).fill_null("")


class FittedTransform(Struct, frozen=True):
    """A dense field's transform. Row 0 of its table stands for a missing number.

    A vector field has one too: its `knots` are each float's mean, and its `heights` their scales.
    """

    transform: Transform
    knots: tuple[float, ...] = ()
    """The edges of `quantiles`; for `rank` and `standard`, where the curve bends."""
    heights: tuple[float, ...] = ()
    """The curve at each knot. It is flat beyond the first and the last."""
    missing: float = 0.0
    """The factor on row 0: zero if training met no missing number, and so never fitted it."""

    @classmethod
    def fit(cls, field: FieldConfig, sample: NDArray[np.float64]) -> Self:
        transform = field.transform or "rank"
        finite = np.sort(np.clip(sample[np.isfinite(sample)], -_HUGE, _HUGE))
        if not len(finite):
            finite = np.zeros(1)
        knots = heights = np.zeros(0)
        if transform == "quantiles":
            buckets = field.buckets or 32
            knots = np.unique(finite[np.arange(1, buckets) * len(finite) // buckets])
            # A bucket starts at its edge. The smallest value needs none, but the next one
            # does if the smallest is common, as zero is in counts.
            above = finite[finite > finite[0]][:1]
            knots = np.unique([*knots[1:], *above]) if knots[0] == finite[0] else knots
        elif transform == "rank":
            knots = np.unique(finite[np.linspace(0, len(finite) - 1, _RANK_KNOTS).astype(int)])
            ranks = np.searchsorted(finite, knots) + np.searchsorted(finite, knots, "right")
            heights = np.array([NormalDist().inv_cdf(rank / 2 / len(finite)) for rank in ranks])
        elif transform == "standard":
            heights = np.array([-_MAX_DEVIATIONS, _MAX_DEVIATIONS])
            knots = finite.mean() + heights * (finite.std() or max(abs(finite[0]), 1.0))
        missing = float(np.isnan(sample).any())
        return cls(transform, tuple(knots.tolist()), tuple(heights.tolist()), missing)

    @classmethod
    def of_vectors(cls, moments: NDArray[np.float64]) -> Self:
        """From batches' `moments`. A float that never varied gets the scale zero."""
        missing, known, sums, squares = moments.sum(0)
        means, squares = sums / known.clip(1), squares / known.clip(1)
        variances = squares - means**2
        scales = np.where(variances > 1e-12 * squares, variances, np.inf) ** -0.5
        # Rounded, so that the order of the sums leaves no trace.
        knots, heights = np.array([means, scales.clip(max=1e30)], np.float32).tolist()
        return cls("standard", tuple(knots), tuple(heights), float(missing[0] > 0))

    def standardised(self, floats: NDArray[np.float32]) -> NDArray[np.float32]:
        """A missing vector becomes zeros."""
        with np.errstate(over="ignore", invalid="ignore"):
            floats = floats - np.array(self.knots, np.float32)
            floats *= np.array(self.heights, np.float32)
        floats[np.isnan(floats)] = 0
        return floats.clip(-_MAX_DEVIATIONS, _MAX_DEVIATIONS, out=floats)

    @property
    def bucketed(self) -> bool:
        return self.transform == "quantiles"

    @property
    def rows(self) -> int:
        return len(self.knots) + 2 if self.bucketed else 2

    def ids(self, numbers: NDArray[np.float64]) -> NDArray[np.int64]:
        rows = np.searchsorted(self.knots, numbers, "right") + 1 if self.bucketed else 1
        return np.where(np.isnan(numbers), 0, rows)

    def factors(self, numbers: NDArray[np.float64]) -> NDArray[np.float64]:
        bounded = np.clip(numbers, -_HUGE, _HUGE)
        if self.transform == "none":
            factors = np.clip(bounded, -_MAX_UNSCALED, _MAX_UNSCALED)
        elif self.transform == "log":
            factors = np.sign(bounded) * np.log1p(np.abs(bounded))
        else:
            factors = np.interp(bounded, self.knots, self.heights)
        return np.where(np.isnan(numbers), self.missing, np.nan_to_num(factors, posinf=0, neginf=0))


def moments(floats: NDArray[np.float32]) -> NDArray[np.float64]:
    """[1, 4, length]: the missing vectors, and the others' number, sum and sum of squares."""
    known = floats[~np.isnan(floats[:, 0])]
    counts = (np.full(floats.shape[1], n) for n in (len(floats) - len(known), len(known)))
    squares = np.einsum("ij,ij->j", known, known, dtype=np.float64)
    return np.stack([*counts, known.sum(0, np.float64), squares])[None]


FORMAT_VERSION = 3
"""Only an encoder with `Changes` needs it. Any other is written as version 2."""
_COMBINER_POWERS = {"sum": 0.0, "sqrtn": -0.5, "mean": -1.0}


def _list_scales(combiner: str | None, lengths: NDArray) -> NDArray:
    return np.maximum(lengths, 1) ** _COMBINER_POWERS[combiner or "sqrtn"]


class Changes(Struct, frozen=True):
    """What a model whose fields have changed needs, to score as it did: see `Schema`."""

    added: tuple[str, ...] = ()
    scaled_for: int | None = None


class _Version(msgspec.Struct):
    version: int


class _Saved(_Version):
    recipe: Recipe
    transforms: dict[str, FittedTransform]
    slots: dict[str, int]
    vocabulary_sizes: dict[str, int]
    """The tokens of these tables lie end to end in the Parquet file."""
    dropped_slots: list[str] = []
    changes: Changes | None = None


class Encoder:
    def __init__(
        self,
        recipe: Recipe,
        vocabularies: dict[str, Vocabulary],
        transforms: dict[str, FittedTransform],
        slots: dict[str, int],
        dropped_slots: Collection[str] = (),
        changes: Changes | None = None,
    ) -> None:
        """`vocabularies` is by table; `transforms` and `slots` are by field.

        `slots` are those of a `normal` list, or the most items of a sequence.
        """
        self.recipe = recipe
        self.vocabularies = vocabularies
        self.transforms = transforms
        self.slots = slots
        self.dropped_slots = sorted(dropped_slots)
        self.changes = changes
        added, scaled_for = astuple(changes or Changes())
        parts = [part for field in recipe.fields for part in self._parts(field)]
        parts = [replace(p, added=p.name in added) for p in parts if p.name not in dropped_slots]
        self.schema = Schema.of(parts, scaled_for, recipe.tasks)
        self._positions = {name: position for position, name in enumerate(self.schema.names)}
        _check_schema(self.schema)

    def only(self, names: Collection[str]) -> "Encoder":
        """For some of the schema's fields. It needs no other field's column or vocabulary."""
        parts = {field: {part.name for part in self._parts(field)} for field in self.recipe.fields}
        fields = tuple(field for field in parts if parts[field].intersection(names))
        used, tables = {field.name for field in fields}, {field.table_name for field in fields}
        return Encoder(
            replace(self.recipe, fields=fields),
            {name: one for name, one in self.vocabularies.items() if name in tables},
            {name: one for name, one in self.transforms.items() if name in used},
            {name: count for name, count in self.slots.items() if name in used},
            {name for field in fields for name in parts[field].difference(names)},
        )

    def of_fields(self, fields: Iterable[FieldConfig]) -> "Encoder":
        """`only`, by configured fields."""
        names = {part.name for field in fields for part in self._parts(field)}
        return self.only(names.difference(self.dropped_slots))

    def table(self, field: FieldConfig) -> Vocabulary | Hashed:
        return Hashed(field.hash_rows) if field.hash_rows else self.vocabularies[field.table_name]

    def shares_table(self, earlier: "Encoder", table: str) -> bool:
        """Whether both have the table, and its rows stand for the same kind of thing."""

        def meaning(encoder: Encoder) -> object:
            names = [field.name for field in encoder.recipe.fields if field.table_name == table]
            transforms = [encoder.transforms[name] for name in names if name in encoder.transforms]
            kinds = [(one.transform, one.knots if one.bucketed else ()) for one in transforms]
            floats = [one.length for one in encoder.schema.vectors if one.table == table]
            return table in encoder.vocabularies or (
                encoder.schema.tables.get(table),
                kinds,
                floats,
            )

        return table in self.schema.tables and meaning(self) == meaning(earlier)

    def shares_field(self, earlier: "Encoder", field: Field) -> bool:
        """Whether both have a field of this name and role."""
        if not all(field.name in one._positions for one in (self, earlier)):
            return False
        ours, theirs = (one.schema.fields[one._positions[field.name]] for one in (self, earlier))
        return ours.role == theirs.role and self.shares_table(earlier, field.table)

    def rows_from(self, earlier: "Encoder", table: str, rows: NDArray) -> NDArray[np.int64]:
        """Where these rows of an earlier encoder's table are in this one's; -1 for nowhere."""
        if not self.shares_table(earlier, table):
            return np.full(len(rows), -1)
        if table not in self.vocabularies:
            return rows
        found = self.vocabularies[table].find(earlier.vocabularies[table].keys[rows - 1])
        return np.where(rows == 0, 0, np.where(found, found, -1))

    def ids_from(self, earlier: "Encoder") -> Iterator[NDArray[np.int32]]:
        """`rows_from` for all its ids, in pieces, with both encoders' tables end to end."""
        starts = dict(
            zip(self.schema.tables, accumulate([0, *self.schema.tables.values()]), strict=False)
        )
        for table, size in earlier.schema.tables.items():
            shared = self.shares_table(earlier, table)
            if shared and table in self.vocabularies:
                yield np.array([starts[table]], np.int32)
                for rows in self.vocabularies[table].rows_of(earlier.vocabularies[table]):
                    yield np.where(rows > 0, rows + starts[table], -1)
                continue
            for first in range(0, size, PIECE_TOKENS):
                rows = np.arange(first, min(first + PIECE_TOKENS, size), dtype=np.int32)
                yield rows + starts[table] if shared else np.full_like(rows, -1)

    def indexed(self, stem: Path) -> "Encoder":
        """With its large stored vocabularies looked up in files, whose names start with `stem`."""
        encoder = copy(self)
        encoder.vocabularies = {
            name: one.indexed(stem.with_suffix(f".{at}"))
            if isinstance(one, StoredVocabulary)
            else one
            for at, (name, one) in enumerate(self.vocabularies.items())
        }
        return encoder

    def block_from(self, earlier: "Encoder", fields: Schema, block: Block) -> tuple[Schema, Block]:
        """Rows of some of an earlier encoder's fields, with this one's ids, or else unknown."""
        kept = fields.subset(self.shares_field(earlier, field) for field in fields.fields)
        block = assemble(kept, len(block), [(fields, block)])
        combiners = {one.name: one.combiner for one in self.recipe.fields}
        singles, lists = block.ids.shape[1], []
        values = np.split(block.list_ids[block.by_field()], block.list_lengths.sum(0).cumsum())
        for at, field in enumerate(kept.fields, -singles):
            found = self.rows_from(earlier, field.table, block.ids[:, at] if at < 0 else values[at])
            if at < 0:
                block.ids[:, at] = found.clip(0)
                continue
            known, counts = self._list(field.name, found.clip(0), block.list_lengths[:, at])
            lists.append(known.astype(np.int32))
            block.list_lengths[:, at] = counts
            block.list_scales[:, at] = _list_scales(combiners[field.name], counts)
        return kept, dataclasses.replace(block, list_ids=interleave(lists, block.list_lengths))

    def _parts(self, field: FieldConfig) -> list[Field]:
        """The model's fields for one configured field."""
        if field.kind == "time":  # Row 0 stands for a missing one.
            sizes = {f"{field.name}.hour": 25, f"{field.name}.weekday": 8}
            return [Field(name, "sparse", name, rows, field.side) for name, rows in sizes.items()]
        names = [field.name]
        kind: Layout = "multi" if field.is_list else "sparse"
        if field.combiner == "normal":
            kind, count = "sparse", self.slots[field.name]
            numbered = [f"{field.name}_{slot + 1}" for slot in range(count)]
            names = list(field.columns[:count]) if len(field.columns) > 1 else numbered
        if field.has_tokens:
            rows = self.table(field).rows
        else:
            transform = self.transforms[field.name]
            kind, rows = "sparse" if transform.bucketed else "dense", transform.rows
        alike = kind, field.table_name, rows, field.side
        length = self.slots[field.name] if field.kind == "sequence" else field.length or 0
        links: dict[str, Any] = {"target": field.target, "leader": field.parallel_to}
        return [Field(name, *alike, length=length, **links) for name in names]

    def encode(self, table: pa.Table, *, labelled: bool = False) -> Block:
        """Encode raw columns, found by name. Labels, weights and users only if `labelled`."""
        return self.encode_clean(self.recipe.clean(table, "evaluate" if labelled else "predict"))

    def encode_clean(self, batch: pa.RecordBatch) -> Block:
        """Encode what `recipe.clean` returned."""
        sparse, dense = self.schema.count("sparse"), self.schema.count("dense")
        ids = np.zeros((sparse + dense, len(batch)), np.int32)
        values = np.empty((len(batch), dense), np.float32)
        lengths = np.empty((len(batch), self.schema.count("multi")), np.int32)
        scales = np.empty(lengths.shape, np.float32)
        lists, vectors = [], []
        for position, field in enumerate(self.recipe.fields):
            column = batch[str(position)]
            if field.kind == "time":
                weekdays, hours = np.divmod(column.to_numpy(), 24)
                for part, counted in zip(self._parts(field), (hours, weekdays), strict=True):
                    if part.name in self._positions:
                        ids[self._positions[part.name]] = np.where(
                            np.isnan(counted), 0, counted + 1
                        )
                continue
            if field.combiner == "normal":
                slots = [self._positions.get(part.name, -1) for part in self._parts(field)]
                rows, places = list_places(list_lengths(column))
                targets = np.take([*slots, -1], places, mode="clip")
                fits = targets >= 0
                ids[targets[fits], rows[fits]] = self._list_ids(field, column)[fits]
                continue
            at = self._positions[field.name]
            if field.is_list:
                found = self._list_ids(field, column)
                known, counts = self._list(field.name, found, list_lengths(column))
                lists.append(known)
                lengths[:, at - len(ids)] = counts
                scales[:, at - len(ids)] = _list_scales(field.combiner, counts)
            elif field.kind == "vector":
                transform, floats = self.transforms[field.name], floats_of(column)
                ids[at] = ~np.isnan(floats[:, 0])
                values[:, at - sparse] = (1 - ids[at]) * transform.missing
                vectors.append(transform.standardised(floats))
            elif field.has_tokens:
                ids[at] = self.table(field).ids(column.dictionary).take(column.indices.to_numpy())
            else:
                transform, numbers = self.transforms[field.name], column.to_numpy()
                ids[at] = transform.ids(numbers)
                if not transform.bucketed:
                    values[:, at - sparse] = transform.factors(numbers)

        def optional(name: str) -> NDArray | None:
            return np.array(batch[name]) if name in batch.schema.names else None

        labels = optional("label")
        return Block(
            np.ascontiguousarray(ids.T),
            values,
            lengths,
            interleave(lists, lengths),
            scales,
            None if labels is None else (labels > 0).astype(np.float32),
            optional("weight"),
            optional("user"),
            np.hstack(vectors) if vectors else None,
            floats_of(batch["other_labels"]) if self.recipe.tasks and labels is not None else None,
        )

    def encode_from(self, recipe: Recipe, batch: pa.RecordBatch) -> Block:
        """Encode what another recipe has cleaned. A field that it lacks is unknown."""
        places = {field.reading: str(at) for at, field in enumerate(recipe.fields)}
        common = self.of_fields(field for field in self.recipe.fields if field.reading in places)
        columns = {name: batch[name] for name in batch.schema.names if not name.isdecimal()}
        columns |= {str(at): batch[places[f.reading]] for at, f in enumerate(common.recipe.fields)}
        block = common.encode_clean(pa.record_batch(columns))
        return assemble(self.schema, len(block), [(common.schema, block)]).labelled_as(block)

    def _list(self, name: str, ids: NDArray, lengths: NDArray) -> tuple[NDArray, NDArray]:
        """A sequence's newest ids, or another list's known ones; and their numbers."""
        if most := self.schema.fields[self._positions[name]].length:
            return newest_values(ids, lengths, most)
        return keep_values(ids > 0, ids, lengths)

    def _list_ids(self, field: FieldConfig, lists: pa.LargeListArray) -> NDArray[np.int32]:
        tokens, indices = lists.values.dictionary, lists.values.indices.to_numpy()
        return np.where(is_empty(tokens), 0, self.table(field).ids(tokens))[indices]

    def save(self, folder: Path | str, hashed: bool = False) -> None:
        """`hashed` stores the tokens' hashes in their place, which is all that scoring needs."""
        folder = Path(folder)
        folder.mkdir(parents=True, exist_ok=True)
        every, file = self.vocabularies.values(), folder / "vocabularies.parquet"
        if hashed:
            write_tokens(file, (one.keys[:-1] for one in every), pa.uint64())
        else:
            write_tokens(file, (part for one in every for part in one.pieces()), pa.large_string())
        sizes = {name: vocabulary.rows - 1 for name, vocabulary in self.vocabularies.items()}
        fitted = self.recipe, self.transforms, self.slots, sizes, self.dropped_slots, self.changes
        saved = _Saved(FORMAT_VERSION if self.changes else 2, *fitted)
        (folder / "encoder.json").write_bytes(msgspec.json.encode(saved))

    @classmethod
    def load(cls, folder: Path | str, lazily: bool = False) -> Self:
        """`lazily` leaves the vocabularies in the folder, until they are used."""
        try:
            text = (Path(folder) / "encoder.json").read_bytes()
            version = msgspec.json.decode(text, type=_Version).version
            if version > FORMAT_VERSION:
                raise ValueError(f"it has format {version}; this release reads {FORMAT_VERSION}")
            saved = msgspec.json.decode(text, type=_Saved)
            with pq.ParquetFile(path := Path(folder) / "vocabularies.parquet") as file:
                if file.metadata.num_rows != sum(saved.vocabulary_sizes.values()):
                    raise ValueError("its two files do not belong together")
                tokens = None if lazily else whole(file.read()["token"])
        except (OSError, ValueError, msgspec.MsgspecError) as error:
            raise UserError(f"Cannot load the encoder in {folder}: {error}") from error
        vocabularies = StoredVocabulary.all_in(path, saved.vocabulary_sizes)
        for name, size in saved.vocabulary_sizes.items():
            if tokens is not None:
                vocabularies[name], tokens = Vocabulary(tokens[:size]), tokens[size:]
        recipe = saved.recipe
        if version == 1 and recipe.dialect.decimal == ".":  # It was the default, not a choice.
            recipe = replace(recipe, dialect=replace(recipe.dialect, decimal=None))
        return cls(
            recipe, vocabularies, saved.transforms, saved.slots, saved.dropped_slots, saved.changes
        )


def _check_schema(schema: Schema) -> None:
    if len(schema) > MAX_FIELDS:
        raise UserError(
            f"{len(schema):,} fields are over the limit of {MAX_FIELDS:,}. "
            "Each slot of a `normal` list is a field: set its max_length."
        )
    name, count = Counter(schema.names).most_common(1)[0]
    if count > 1:
        raise UserError(
            f"A part of a time or of a `normal` list, and another field, are both named {name!r}."
        )
    if schema.total_rows > MAX_TABLE_ROWS:
        raise UserError(
            f"The tables have {schema.total_rows:,} rows in all, over the limit of "
            f"{MAX_TABLE_ROWS:,}. Raise data.min_count or lower hash_rows."
        )
