"""What a batch needs from the tables, and how the fetched rows become its vectors."""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from aefs_rec.embedding.inverse_index import InverseIndex, positions, sum_by_group
from aefs_rec.embedding.vectors import DistinctVectors
from aefs_rec.features.block import Block
from aefs_rec.features.schema import Schema


@dataclass(frozen=True)
class Lookup:
    """Maps a batch's bags, grouped by field, to its [samples, fields] slots.

    A bag is what the tables answer with one vector: a distinct id, or the whole of a long list.
    Short lists are summed here. Each sum then stands in its slot like any other distinct row.
    """

    slots: InverseIndex
    slot_rows: list[int]
    """For each field, its distinct ids or, for a list field, its sums."""
    pooling: InverseIndex | None
    """If there are short lists: from the bags to the slots' rows."""
    field_bags: list[int]
    bag_sizes: Tensor | None
    """If there are long lists: the ids in each bag."""
    weights: Tensor | None
    """[samples * fields]: dense values and combiners."""

    @cached_property
    def field_rows(self) -> list[int]:
        """For each field, the rows that the tables read."""
        sizes = self.bag_sizes
        return self.field_bags if sizes is None else sum_by_group(sizes, self.field_bags)

    @property
    def id_count(self) -> int:
        """Ids before duplicates were removed."""
        short = 0 if self.pooling is None else len(self.pooling.row) - sum(self.slot_rows)
        return len(self.slots.row) + short + sum(self.field_rows) - sum(self.field_bags)

    def keep(self, mask: Tensor) -> tuple["Lookup", Tensor]:
        """The lookup of the slots in a [samples, fields] mask, and the mask of its bags."""
        slots, needed = self.slots.keep(mask.flatten())
        slot_rows = field_bags = sum_by_group(needed, self.slot_rows)
        pooling, sizes = self.pooling, self.bag_sizes
        if pooling is not None:
            sums = needed
            pooling, needed = pooling.keep(sums)
            pooling, field_bags = pooling.renumber(sums), sum_by_group(needed, self.field_bags)
        if sizes is not None:
            sizes = sizes.index_select(0, positions(needed))
        return Lookup(slots, slot_rows, pooling, field_bags, sizes, self.weights), needed

    def embed(self, bags: Tensor) -> DistinctVectors:
        """`bags` has one vector for each bag."""
        return DistinctVectors(
            bags, self.field_bags, self.pooling, self.slot_rows, self.slots, self.weights
        )

    def bag_maximum(self, values: Tensor) -> Tensor:
        """For each bag, the greatest of the [samples, fields] values where it occurs."""
        maximum = self.slots.row_maximum(values.flatten())
        return maximum if self.pooling is None else self.pooling.row_maximum(maximum)


Keys = NDArray[np.int64]


@dataclass(frozen=True)
class Batch:
    lookup: Lookup
    """All fields of all samples."""
    list_lengths: Tensor
    """[samples, list fields]"""
    digests: Tensor
    """[samples]: a hash of each sample's ids, from which its random choices are drawn."""
    labels: Tensor | None
    weights: Tensor | None

    def __len__(self) -> int:
        return len(self.digests)


class Batcher:
    """Makes the batches of one schema.

    `owners` is the number of ranks that hold the tables. A list field is long, and left to them
    to sum, if its ids could be more vectors than a sum from each. Without `owners` none is.
    """

    def __init__(self, schema: Schema, owners: int | None = None) -> None:
        self._sparse = schema.count("sparse")
        # A lone rank sends nothing, but lists of a few distinct ids are still quicker kept short.
        self._long_length = None if owners is None else max(owners, 2)
        self._singles = len(schema) - schema.count("multi")
        self._table_rows = np.array([field.rows for field in schema.fields])
        self._first_rows = np.array(schema.first_rows)
        # Keys tell fields apart even where they share a table, so that rows group by field.
        self._first_keys = np.append(0, self._table_rows.cumsum())
        self._multipliers = np.cumprod(np.full(self._singles, 0x5851F42D4C957F2D))

    def __call__(self, block: Block) -> tuple[Batch, Keys]:
        """The batch, and the ids of its bags as rows of all tables laid end to end."""
        samples, list_fields = block.list_lengths.shape
        singles, keys = self._singles, block.ids
        digests = keys @ self._multipliers + (self._first_keys[:singles] @ self._multipliers)
        if list_fields:  # each list's sum is a distinct row
            numbers = np.arange(samples, dtype=np.int32)[:, None]
            keys = np.hstack([keys, numbers.repeat(list_fields, 1)])
        slots, distinct, slot_rows = InverseIndex.of_columns(keys)
        ids = np.repeat(self._first_rows[:singles], slot_rows[:singles])
        ids += distinct[: len(ids)]
        lookup = Lookup(slots, slot_rows, None, slot_rows, None, self._slot_weights(block))
        if list_fields:
            totals = np.append(0, block.list_ids.astype(np.int64).cumsum())
            digests += np.diff(totals[block.list_offsets])
            lookup, ids = self._with_lists(lookup, ids, block)
        batch = Batch(
            lookup,
            torch.tensor(block.list_lengths),
            torch.from_numpy(digests),
            None if block.labels is None else torch.tensor(block.labels),
            None if block.weights is None else torch.tensor(block.weights),
        )
        return batch, ids

    def _with_lists(self, lookup: Lookup, single_ids: Keys, block: Block) -> tuple[Lookup, Keys]:
        samples, singles, lengths = len(block), self._singles, block.list_lengths.T
        totals, first_rows = lengths.sum(1), self._first_rows[singles:]
        lists = np.split(block.list_ids.take(block.by_field()), totals.cumsum()[:-1])
        most = np.inf if self._long_length is None else samples * self._long_length
        long = np.minimum(totals, self._table_rows[singles:]) > most
        pooling, bags = None, lookup.slot_rows[singles:]
        if not long.all():
            # A single id is its own sum, and so is a long list, which its sample's number names.
            keys = [np.arange(len(single_ids))]
            first_keys = len(single_ids) + self._first_keys[singles:]
            for ids, is_long, first in zip(lists, long, first_keys[:-1], strict=True):
                keys.append((np.arange(samples) if is_long else ids) + first)
            counts = np.append(np.ones_like(single_ids), np.where(long[:, None], 1, lengths))
            pooling, distinct = InverseIndex.of_lists(np.concatenate(keys), counts)
            bounds = distinct.searchsorted(first_keys)
            bags = np.diff(bounds).tolist()
            for field in np.flatnonzero(~long):
                lists[field] = distinct[bounds[field] : bounds[field + 1]] - first_keys[field]
        lookup = replace(lookup, pooling=pooling, field_bags=lookup.slot_rows[:singles] + bags)
        if long.any():
            sizes = np.ones(sum(lookup.field_bags), np.int32)
            sizes[len(single_ids) :][np.repeat(long, bags)] = lengths[long].ravel()
            lookup = replace(lookup, bag_sizes=torch.from_numpy(sizes))
        return lookup, np.concatenate([single_ids, *map(np.add, lists, first_rows)])

    def _slot_weights(self, block: Block) -> Tensor | None:
        if not block.values.shape[1] and not block.list_scales.shape[1]:
            return None
        ones = np.ones((len(block), self._sparse), dtype=np.float32)
        return torch.from_numpy(np.hstack([ones, block.values, block.list_scales]).ravel())
