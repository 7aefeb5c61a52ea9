"""Collecting the catalogue from the raw training rows.

The prepared rows will not do: they are shuffled, and rare or hashed ids have lost their names.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Self

import numpy as np
import pyarrow as pa
from msgspec.structs import replace
from numpy.typing import NDArray

from aefs_rec.config.data import DataConfig, FieldConfig, Side
from aefs_rec.data.prepare import training_batches
from aefs_rec.data.prepared import Prepared
from aefs_rec.errors import UserError
from aefs_rec.features.block import Block, assemble, concatenate
from aefs_rec.features.cells import is_empty
from aefs_rec.features.encoder import Encoder
from aefs_rec.features.schema import ITEM_NAMES, USER_NAMES, Schema, fold
from aefs_rec.features.vocabulary import hash_tokens, mix
from aefs_rec.serving.recommend import Catalogue, Entities, some_fields

Keys = NDArray[np.uint64]
STEADY = 0.1
"""An item's field changes at most this often within an item, relative to between items."""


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


@dataclass(frozen=True)
class _Last:
    """The last row of each user or item so far, in the order of the ids' hashes."""

    keys: Keys
    times: NDArray[np.float64]
    entities: Entities

    @classmethod
    def of(cls, keys: Keys, times: NDArray[np.float64], ids: pa.Array, features: Block) -> Self:
        order = np.lexsort((times, keys))  # Stable: of equal times, the later row wins.
        last = order[np.append(np.diff(keys[order]) != 0, True)]
        tokens = ids.take(last).cast(pa.large_string())
        return cls(keys[last], times[last], Entities(tokens, features.take(last)))

    @classmethod
    def merge(cls, parts: list[Self]) -> Self:
        return cls.of(
            np.concatenate([part.keys for part in parts]),
            np.concatenate([part.times for part in parts]),
            pa.concat_arrays([part.entities.ids for part in parts]),
            concatenate([part.entities.features for part in parts]),
        )


def collect(
    config: DataConfig, data: Prepared, encoder: Encoder, columns: tuple[str, str]
) -> Catalogue:
    """Rows without an item are passed over."""
    schema, of_item, pairs = encoder.schema, None, []
    sides: tuple[list[_Last], ...] = ([], [])
    for batch in _training_rows(config, data, encoder, columns):
        block = encoder.encode_clean(batch)
        ids = [batch[str(len(encoder.recipe.fields) + side)] for side in (0, 1)]
        keys = [hash_tokens(one.dictionary)[one.indices.to_numpy()] for one in ids]
        if of_item is None:
            of_item = _item_fields(encoder, block, keys[1], columns)
        times = batch["time"].to_numpy() if "time" in batch.column_names else np.zeros(len(batch))
        for parts, own_keys, own_ids, own in zip(
            sides, keys, ids, (~of_item, of_item), strict=True
        ):
            features = assemble(some_fields(schema, own), len(block), [(schema, block)])
            parts.append(_Last.of(own_keys, times, own_ids, features))
            if sum(len(part.keys) for part in parts[1:]) > len(parts[0].keys):
                parts[:] = [_Last.merge(parts)]
        pairs.append(keys)
    if of_item is None:
        raise UserError(f"The column {columns[1]!r} is empty, so there are no items.")

    users, items = map(_Last.merge, sides)
    codes, count = np.empty(sum(len(pair[0]) for pair in pairs), np.int64), len(items.keys)
    end = len(codes)
    while pairs:
        user, item = pairs.pop()
        part = users.keys.searchsorted(user) * count + items.keys.searchsorted(item)
        codes[end - len(part) : end], end = part, end - len(part)
    codes.sort()
    codes = codes[np.append(True, codes[1:] != codes[:-1])]
    offsets = codes.searchsorted(np.arange(len(users.keys) + 1) * count)
    codes %= count
    return Catalogue(of_item, users.entities, items.entities, codes.astype(np.int32), offsets)


def _training_rows(
    config: DataConfig, data: Prepared, encoder: Encoder, columns: tuple[str, str]
) -> Iterator[pa.RecordBatch]:
    """Clean batches in the files' order, with the user and the item as two more fields."""
    fields = (*encoder.recipe.fields, *map(FieldConfig, columns))
    for batch in training_batches(config, data, replace(encoder.recipe, fields=fields)):
        items = batch[str(len(fields) - 1)]
        named = ~is_empty(items.dictionary)[items.indices.to_numpy()]
        if named.any():
            yield batch.filter(named)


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
