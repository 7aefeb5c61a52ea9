"""The users and items of the training rows, with their features and who saw what.

They are collected from clean batches. Prepared rows will not do: they are shuffled, and rare or
hashed ids have lost their names.
"""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, Self

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from msgspec.structs import replace
from numpy.typing import NDArray
from safetensors.numpy import load_file, save_file

from aefs_rec.config.data import FieldConfig, Side
from aefs_rec.errors import UserError
from aefs_rec.features.block import FEATURES, Block, assemble, concatenate
from aefs_rec.features.cells import is_empty, whole
from aefs_rec.features.encoder import Encoder, Recipe
from aefs_rec.features.schema import ITEM_NAMES, USER_NAMES, Schema, fold
from aefs_rec.features.vocabulary import Calendar, Keys, Vocabulary, hash_floats, hash_tokens, mix

CATALOGUE, CATALOGUE_IDS = "catalogue.safetensors", ("users.parquet", "items.parquet")
STEADY = 0.1
"""An item's field changes at most this often within an item, relative to between items."""


@dataclass(frozen=True)
class Entities:
    column: str
    """Of the log, which holds their ids."""
    ids: pa.Array
    """As tokens, in the order of their hashes."""
    features: Block
    """One row for each id, of this side's fields only."""
    days: NDArray[np.float32]
    """On which each was last seen."""

    def __len__(self) -> int:
        return len(self.ids)

    @cached_property
    def _vocabulary(self) -> Vocabulary:
        return Vocabulary(self.ids)

    @property
    def keys(self) -> Keys:
        return self._vocabulary.keys[:-1]

    def find(self, keys: Keys) -> NDArray[np.int64]:
        """The places of the ids that have these hashes, and -1 for an unknown one."""
        return self._vocabulary.find(keys).astype(np.int64) - 1


@dataclass(frozen=True)
class Catalogue:
    of_item: NDArray[np.bool_]
    """For each of the model's fields, whether it is stored with the items or with the users."""
    users: Entities
    items: Entities
    seen: NDArray[np.int32]
    """Places in `items`, user by user, and ascending for each."""
    seen_offsets: NDArray[np.int64]

    def seen_by(self, user: int) -> NDArray[np.int32]:
        first, last = self.seen_offsets[user : user + 2] if user >= 0 else (0, 0)
        return self.seen[first:last]

    def save(self, folder: Path) -> None:
        arrays = {"of_item": self.of_item, "seen": self.seen, "seen_offsets": self.seen_offsets}
        for side, file in zip(("users", "items"), CATALOGUE_IDS, strict=True):
            entities = getattr(self, side)
            table = pa.table({"id": entities.ids}, metadata={"column": entities.column})
            pq.write_table(table, folder / file, use_dictionary=False)
            for name, array in entities.features.arrays().items():
                arrays[f"{side}.{name}"] = np.ascontiguousarray(array)
            arrays[f"{side}.days"] = entities.days
        save_file(arrays, folder / CATALOGUE)

    @classmethod
    def load(cls, read: Callable[[str, Callable], Any], encoder: Encoder) -> Self:
        """`read(name, reader)` applies a reader to the path of the file that has this name."""
        arrays, columns = read(CATALOGUE, load_file), ("user", "item")
        with suppress(UserError):  # Older files do not name their columns.
            columns = id_columns(encoder, None, None)

        def entities(side: str, file: str, column: str) -> Entities:
            with read(file, pq.ParquetFile) as parquet:
                table = parquet.read(use_threads=False)
            column = (table.schema.metadata or {}).get(b"column", b"").decode() or column
            features = Block(**{name: arrays.get(f"{side}.{name}") for name in FEATURES})
            days = arrays.get(f"{side}.days", np.zeros(len(table), np.float32))
            return Entities(column, whole(table["id"]), features, days)

        users, items = map(entities, ("users", "items"), CATALOGUE_IDS, columns)
        return cls(arrays["of_item"], users, items, arrays["seen"], arrays["seen_offsets"])


def id_columns(encoder: Encoder, user: str | None, item: str | None) -> tuple[str, str]:
    """The user and item columns: as given, by their names, or each side's largest field."""

    def guess(side: Side, names: tuple[str, ...]) -> str | None:
        sparse = [field for field in encoder.recipe.fields if field.kind == "sparse"]
        named = [field for field in sparse if fold(field.name) in names]
        found = named or [field for field in sparse if field.side == side]
        return max(found, key=lambda field: encoder.table(field).rows).sources[0] if found else None

    user = user or encoder.recipe.user or guess("user", USER_NAMES)
    item = item or guess("item", ITEM_NAMES)
    if not (user and item):
        side = "item" if user else "user"
        raise UserError(
            f"No field is named like the {side}'s id. Name its column to `aefs export --catalogue` "
            f"with --{side}-column."
        )
    if fold(user) == fold(item):
        raise UserError(f"The column {user!r} cannot hold both the users and the items.")
    return user, item


def with_ids(recipe: Recipe, columns: tuple[str, str]) -> Recipe:
    """Its clean batches end with the user and the item, which an encoder passes over."""
    return replace(recipe, fields=(*recipe.fields, *map(FieldConfig, columns)))


def id_positions(recipe: Recipe, columns: tuple[str, str]) -> list[str] | None:
    """The names under which clean batches hold the user and the item, if both are fields."""
    sparse = {
        fold(field.sources[0]): str(at)
        for at, field in enumerate(recipe.fields)
        if field.kind == "sparse"
    }
    return [sparse[fold(one)] for one in columns] if {*map(fold, columns)} <= {*sparse} else None


def id_keys(ids: pa.DictionaryArray) -> Keys:
    return hash_tokens(ids.dictionary)[ids.indices.to_numpy()]


@dataclass(frozen=True)
class _Last:
    """The last row of each user or item so far, in the order of the ids' hashes."""

    keys: Keys
    times: NDArray[np.float64]
    days: NDArray[np.float32]
    ids: pa.Array
    features: Block

    def take(self, rows: NDArray[np.int64]) -> "_Last":
        ids, features = self.ids.take(rows).cast(pa.large_string()), self.features.take(rows)
        return _Last(self.keys[rows], self.times[rows], self.days[rows], ids, features)

    def distinct(self) -> "_Last":
        order = self.times.argsort(kind="stable")[::-1]  # Of equal times, the later row wins.
        return self.take(order[np.unique(self.keys[order], return_index=True)[1]])

    @classmethod
    def merge(cls, parts: list["_Last"]) -> "_Last":
        return cls(
            np.concatenate([part.keys for part in parts]),
            np.concatenate([part.times for part in parts]),
            np.concatenate([part.days for part in parts]),
            pa.concat_arrays([part.ids for part in parts]),
            concatenate([part.features for part in parts]),
        ).distinct()


class Collector:
    """Makes a catalogue from training rows in the files' order, on top of an earlier one."""

    def __init__(
        self,
        encoder: Encoder,
        columns: tuple[str, str],
        calendar: Calendar = Calendar(),  # noqa: B008
        earlier: tuple[Catalogue, Encoder] | None = None,
    ) -> None:
        self._encoder, self._columns, self._calendar = encoder, columns, calendar
        self._earlier, self._of_item = earlier, np.zeros(0, bool)
        self._sides: tuple[list[_Last], ...] = ([], [])
        self._pairs: list[list[Keys]] = []

    def add(self, block: Block, ids: list[pa.Array], times: NDArray[np.float64] | None) -> None:
        """`ids` are each row's user and item, as clean columns. Rows need an item to count."""
        rows = np.flatnonzero(~is_empty(ids[1].dictionary)[ids[1].indices.to_numpy()])
        if not len(rows):
            return
        times = np.zeros(len(rows)) if times is None else times[rows]
        if len(rows) < len(block):
            block, ids = block.take(rows), [one.take(rows) for one in ids]
        keys, schema = [*map(id_keys, ids)], self._encoder.schema
        if not self._pairs:
            self._start(block, keys[1])
        days = np.full(len(block), self._calendar.today, np.float32)
        for side, parts in enumerate(self._sides):
            last = _Last(keys[side], times, days, ids[side], block).distinct()
            fields = schema.subset(self._of_item == side)
            features = assemble(fields, len(last.keys), [(schema, last.features)])
            parts.append(_Last(last.keys, last.times, last.days, last.ids, features))
            if sum(len(part.keys) for part in parts[1:]) > len(parts[0].keys):
                parts[:] = [_Last.merge(parts)]
        self._pairs.append(keys)

    def _start(self, block: Block, items: Keys) -> None:
        encoder, schema = self._encoder, self._encoder.schema
        self._of_item = _item_fields(encoder, block, items, self._columns)
        if not self._earlier:
            return
        catalogue, before = self._earlier
        was = dict(zip(before.schema.names, catalogue.of_item, strict=True))
        for at, field in enumerate(schema.fields):
            if field.side == "context" and not field.added:
                self._of_item[at] = was[field.name]
        for side, old in enumerate((catalogue.users, catalogue.items)):
            stored = before.schema.subset(catalogue.of_item == side)
            part = encoder.block_from(before, stored, old.features)
            features = assemble(schema.subset(self._of_item == side), len(old), [part])
            times = np.full(len(old), -np.inf)
            self._sides[side].append(_Last(old.keys, times, old.days, old.ids, features))
        users = catalogue.users.keys.repeat(np.diff(catalogue.seen_offsets))
        self._pairs.append([users, catalogue.items.keys[catalogue.seen]])

    def catalogue(self) -> Catalogue | None:
        """None if no row had an item. Call it once."""
        if not (pairs := self._pairs):
            return None
        sides = []
        for column, last in zip(self._columns, map(_Last.merge, self._sides), strict=True):
            last = last.take(np.flatnonzero(self._calendar.remembers(last.days)))
            sides.append(Entities(column, last.ids, last.features, last.days))
        users, items = sides
        codes = np.empty(end := sum(len(pair[0]) for pair in pairs), np.int64)
        while pairs:
            user, item = map(Entities.find, sides, pairs.pop())
            part = np.where(np.minimum(user, item) < 0, -1, user * len(items) + item)
            codes[end - len(part) : end], end = part, end - len(part)
        codes.sort()
        codes = codes[np.append(True, codes[1:] != codes[:-1]) & (codes >= 0)]
        offsets = codes.searchsorted(np.arange(len(users) + 1) * len(items))
        codes %= len(items)
        return Catalogue(self._of_item, users, items, codes.astype(np.int32), offsets)


def _item_fields(
    encoder: Encoder, block: Block, items: Keys, columns: tuple[str, str]
) -> NDArray[np.bool_]:
    """A field that has no side is the item's if these rows show that it goes with the item."""
    schema, order = encoder.schema, np.argsort(mix(np.arange(len(block), dtype=np.uint64)))
    values = _digests(schema, block)[order]
    anywhere = (values[1:] != values[:-1]).mean(0) if len(block) > 1 else 0
    by_item = items[order].argsort(kind="stable")
    values, same = values[by_item], np.diff(items[order][by_item]) == 0
    within = (values[1:] != values[:-1])[same].mean(0) if same.any() else np.ones(len(schema))
    sides = [field.side for field in schema.fields]
    for field in encoder.recipe.fields:
        for column, side in zip(columns, ("user", "item"), strict=True):
            if fold(field.sources[0]) == fold(column) and field.name in schema.names:
                sides[schema.names.index(field.name)] = side  # type: ignore[call-overload]
    return np.where(np.equal(sides, "context"), within < STEADY * anywhere, np.equal(sides, "item"))


def _digests(schema: Schema, block: Block) -> Keys:
    """[rows, fields]: equal where a field's values are."""
    singles = block.ids.astype(np.uint64)
    singles[:, schema.count("sparse") :] += block.values.view(np.uint32).astype(np.uint64) << 1
    if block.vectors is not None:
        for name, span in schema.vector_columns.items():
            singles[:, schema.names.index(name)] += hash_floats(block.vectors[:, span])
    totals = np.append(np.uint64(0), mix(block.list_ids.astype(np.uint64)).cumsum())
    sums = np.diff(totals[np.append(0, block.list_lengths.cumsum())])
    return np.hstack([singles, sums.reshape(block.list_lengths.shape)])
