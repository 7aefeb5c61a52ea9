"""The lookup for CPUs: exact sizes, and vectors that are held once for each distinct row."""

import math
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from aefs_rec.embedding.all_to_all import Request, Router
from aefs_rec.embedding.inverse_index import InverseIndex, positions, repeated, sum_by_group
from aefs_rec.embedding.lookup import Batcher
from aefs_rec.embedding.vectors import DistinctVectors
from aefs_rec.features.block import Block
from aefs_rec.features.schema import Schema


@dataclass(frozen=True)
class HostLookup:
    """Maps a batch's bags, grouped by field, to its [samples, fields] slots.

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
    factors: Tensor | None
    """[samples * fields]: dense values and combiners."""
    bag_ids: NDArray[np.int64] | None
    """For tables in this process. Sharded ones have had their `request` instead."""
    request: Request | None = None
    capacity = math.inf

    @property
    def ids(self) -> NDArray[np.int64]:
        assert self.bag_ids is not None
        return self.bag_ids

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

    def keep(self, mask: Tensor, wide: Tensor | None = None) -> "HostLookup":
        slots, needed = self.slots.keep(mask.flatten())
        slot_rows = field_bags = sum_by_group(needed, self.slot_rows)
        pooling, sizes, ids, request = self.pooling, self.bag_sizes, None, None
        if pooling is not None:
            sums = needed
            pooling, needed = pooling.keep(sums, None if wide is None else wide > 0)
            pooling, field_bags = pooling.renumber(sums), sum_by_group(needed, self.field_bags)
        if self.request is None:
            ids = self.ids[(needed if sizes is None else repeated(needed, sizes)).numpy()]
        else:
            request = self.request.keep(needed)
            if sizes is not None and wide is not None:  # the owners leave the others out
                sizes = wide.int()
        if sizes is not None:
            sizes = sizes.index_select(0, positions(needed))
        return HostLookup(slots, slot_rows, pooling, field_bags, sizes, self.factors, ids, request)

    def embed(self, bags: Tensor) -> DistinctVectors:
        return DistinctVectors(
            bags, self.field_bags, self.pooling, self.slot_rows, self.slots, self.factors
        )

    def tally(self) -> list[Tensor]:
        return [torch.tensor([self.id_count, sum(self.field_rows)], dtype=torch.float32)]

    def rows_by_field(self) -> Tensor:
        return torch.tensor(self.field_rows)

    def bag_costs(self, values: Tensor) -> tuple[Tensor, Tensor]:
        best = self.slots.row_maximum(values.flatten())
        if self.pooling is not None:
            best = self.pooling.row_maximum(best)
        sizes = self.bag_sizes
        return best, torch.ones_like(best, dtype=torch.int32) if sizes is None else sizes


class HostBatcher(Batcher):
    """Removes each field's duplicate ids and, given a `router`, sends them to their owners.

    `owners` is the number of ranks that hold the tables. A list field is long, and left to them
    to sum, if its ids could be more vectors than a sum from each. Without `owners` none is.
    """

    def __init__(
        self, schema: Schema, owners: int | None = None, router: Router | None = None
    ) -> None:
        super().__init__(schema)
        self._router = router
        # A lone rank sends nothing, but lists of a few distinct ids are still quicker kept short.
        self._long_length = None if owners is None else max(owners, 2)

    def lookup(self, block: Block) -> HostLookup:
        (samples, list_fields), singles, keys = block.list_lengths.shape, self.singles, block.ids
        if list_fields:  # each list's sum is a distinct row
            numbers = np.arange(samples, dtype=np.int32)[:, None]
            keys = np.hstack([keys, numbers.repeat(list_fields, 1)])
        slots, distinct, slot_rows = InverseIndex.of_columns(keys)
        ids = np.repeat(self.first_ids[:singles], slot_rows[:singles])
        ids += distinct[: len(ids)]
        weighted = self.sparse < len(self.first_ids)
        factors = torch.from_numpy(self.factors(block).ravel()) if weighted else None
        lookup = HostLookup(slots, slot_rows, None, slot_rows, None, factors, ids)
        if list_fields:
            lookup = self._with_lists(lookup, block)
        if self._router is None:
            return lookup
        return replace(lookup, request=self._router.request(lookup.ids, lookup.bag_sizes))

    def _with_lists(self, lookup: HostLookup, block: Block) -> HostLookup:
        samples, singles, lengths = len(block), self.singles, block.list_lengths.T
        totals, single_ids = lengths.sum(1), lookup.ids
        lists = np.split(block.list_ids.take(block.by_field()), totals.cumsum()[:-1])
        most = np.inf if self._long_length is None else samples * self._long_length
        long = np.minimum(totals, self.table_rows[singles:]) > most
        pooling, bags, sizes = None, lookup.slot_rows[singles:], None
        if not long.all():
            # A single id is its own sum, and so is a long list, which its sample's number names.
            keys = [np.arange(len(single_ids))]
            first_keys = len(single_ids) + self.first_keys[singles:]
            for ids, is_long, first in zip(lists, long, first_keys[:-1], strict=True):
                keys.append((np.arange(samples) if is_long else ids) + first)
            counts = np.append(np.ones_like(single_ids), np.where(long[:, None], 1, lengths))
            pooling, distinct = InverseIndex.of_lists(np.concatenate(keys), counts)
            bounds = distinct.searchsorted(first_keys)
            bags = np.diff(bounds).tolist()
            for field in np.flatnonzero(~long):
                lists[field] = distinct[bounds[field] : bounds[field + 1]] - first_keys[field]
        field_bags = lookup.slot_rows[:singles] + bags
        if long.any():
            sizes = torch.ones(sum(field_bags), dtype=torch.int32)
            sizes.numpy()[len(single_ids) :][np.repeat(long, bags)] = lengths[long].ravel()
        lookup = replace(lookup, pooling=pooling, field_bags=field_bags, bag_sizes=sizes)
        list_ids = map(np.add, lists, self.first_ids[singles:])
        return replace(lookup, bag_ids=np.concatenate([single_ids, *list_ids]))
