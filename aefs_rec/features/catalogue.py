"""The users and items of the training rows, with their features and who saw what.

They are collected from clean batches. Prepared rows will not do: they are shuffled, and rare or
hashed ids have lost their names.
"""

from collections.abc import Callable, Iterable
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
from aefs_rec.features.vocabulary import Vocabulary, hash_tokens, mix

Keys = NDArray[np.uint64]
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
            for name in FEATURES:
                arrays[f"{side}.{name}"] = np.ascontiguousarray(getattr(entities.features, name))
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
            features = Block(*(arrays[f"{side}.{name}"] for name in FEATURES))
            return Entities(column, whole(table["id"]), features)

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


def id_keys(batch: pa.RecordBatch) -> list[Keys]:
    """The hashes of each row's user and item, in a batch `with_ids`."""
    return [hash_tokens(one.dictionary)[one.indices.to_numpy()] for one in batch.columns[-2:]]


@dataclass(frozen=True)
class _Last:
    """The last row of each user or item so far, in the order of the ids' hashes."""

    keys: Keys
    times: NDArray[np.float64]
    ids: pa.Array
    features: Block

    @classmethod
    def of(cls, keys: Keys, times: NDArray[np.float64], ids: pa.Array, features: Block) -> Self:
        order = np.lexsort((times, keys))  # Stable: of equal times, the later row wins.
        last = order[np.append(np.diff(keys[order]) != 0, True)]
        tokens = ids.take(last).cast(pa.large_string())
        return cls(keys[last], times[last], tokens, features.take(last))

    @classmethod
    def merge(cls, parts: list[Self]) -> Self:
        return cls.of(
            np.concatenate([part.keys for part in parts]),
            np.concatenate([part.times for part in parts]),
            pa.concat_arrays([part.ids for part in parts]),
            concatenate([part.features for part in parts]),
        )


def collect(
    batches: Iterable[pa.RecordBatch], encoder: Encoder, columns: tuple[str, str]
) -> Catalogue:
    """From the training rows in the files' order, `with_ids`. Rows need an item to count."""
    schema, of_item, pairs = encoder.schema, None, []
    sides: tuple[list[_Last], ...] = ([], [])
    for batch in batches:
        items = batch.columns[-1]
        if not len(batch := batch.filter(~is_empty(items.dictionary)[items.indices.to_numpy()])):
            continue
        block, keys = encoder.encode_clean(batch), id_keys(batch)
        if of_item is None:
            of_item = _item_fields(encoder, block, keys[1], columns)
        times = batch["time"].to_numpy() if "time" in batch.column_names else np.zeros(len(batch))
        for parts, own_keys, own_ids, own in zip(
            sides, keys, batch.columns[-2:], (~of_item, of_item), strict=True
        ):
            features = assemble(schema.subset(own), len(block), [(schema, block)])
            parts.append(_Last.of(own_keys, times, own_ids, features))
            if sum(len(part.keys) for part in parts[1:]) > len(parts[0].keys):
                parts[:] = [_Last.merge(parts)]
        pairs.append(keys)
    if of_item is None:
        raise UserError(f"The column {columns[1]!r} is empty, so there are no items.")

    users, items = (
        Entities(column, last.ids, last.features)
        for column, last in zip(columns, map(_Last.merge, sides), strict=True)
    )
    codes = np.empty(end := sum(len(pair[0]) for pair in pairs), np.int64)
    while pairs:
        user, item = pairs.pop()
        part = users.find(user) * len(items) + items.find(item)
        codes[end - len(part) : end], end = part, end - len(part)
    codes.sort()
    codes = codes[np.append(True, codes[1:] != codes[:-1])]
    offsets = codes.searchsorted(np.arange(len(users) + 1) * len(items))
    codes %= len(items)
    return Catalogue(of_item, users, items, codes.astype(np.int32), offsets)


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
    totals = np.append(np.uint64(0), mix(block.list_ids.astype(np.uint64)).cumsum())
    sums = np.diff(totals[np.append(0, block.list_lengths.cumsum())])
    return np.hstack([singles, sums.reshape(block.list_lengths.shape)])
