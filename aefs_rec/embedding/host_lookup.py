"""The lookup for CPUs: exact sizes, and vectors that are held once for each distinct row."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from operator import add

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from torch import Tensor

from aefs_rec.embedding.all_to_all import Request, Router
from aefs_rec.embedding.inverse_index import InverseIndex, positions, repeated, sum_by_group
from aefs_rec.embedding.lookup import Batcher, staying
from aefs_rec.embedding.vectors import DistinctVectors
from aefs_rec.features.block import Block
from aefs_rec.features.schema import Schema


@dataclass(frozen=True)
class HostLookup:
    """Maps a batch's bags, grouped by field, to its [samples, fields] slots.

    Short lists are summed here. Each sum then stands in its slot like any other distinct row.
    A sequence's slot is an empty list. Its distinct ids are further bags, after all the fields'.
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
    histories: Sequence[Tensor] = ()
    history_bags: Sequence[int] = ()
    """If there are sequences: each field's number of those further bags."""
    capacity = math.inf

    @property
    def bag_count(self) -> int:
        return sum(self.field_bags) + sum(self.history_bags)

    @property
    def ids(self) -> NDArray[np.int64]:
        assert self.bag_ids is not None
        return self.bag_ids

    @cached_property
    def field_rows(self) -> list[int]:
        """For each field, the rows that the tables read."""
        sizes = self.bag_sizes
        rows = self.field_bags if sizes is None else sum_by_group(sizes, self.field_bags)
        return [*map(add, rows, self.history_bags)] if self.histories else rows

    @property
    def id_count(self) -> int:
        """Ids before duplicates were removed."""
        short = 0 if self.pooling is None else len(self.pooling.row) - sum(self.slot_rows)
        items = sum(np.count_nonzero(history.numpy() >= 0) for history in self.histories)
        return len(self.slots.row) + short + sum(self.field_rows) - self.bag_count + int(items)

    def keep(
        self, mask: Tensor, wide: Tensor | None = None, histories: Sequence[Tensor] = ()
    ) -> "HostLookup":
        slots, needed = self.slots.keep(mask.flatten())
        slot_rows = field_bags = sum_by_group(needed, self.slot_rows)
        pooling, sizes, ids, request = self.pooling, self.bag_sizes, None, None
        if pooling is not None:
            sums = needed
            held = None if wide is None else wide[: sum(self.field_bags)] > 0
            pooling, needed = pooling.keep(sums, held)
            pooling, field_bags = pooling.renumber(sums), sum_by_group(needed, self.field_bags)
        history_bags = self.history_bags
        if histories:
            stays, numbers = staying(self.bag_count, [positions(needed), *histories], wide)
            histories = [torch.from_numpy(numbers.take(one.numpy())) for one in histories]
            first, needed = len(needed), torch.from_numpy(stays)
            history_bags = sum_by_group(needed[first:], [*history_bags])
        if self.request is None:
            ids = self.ids[(needed if sizes is None else repeated(needed, sizes)).numpy()]
        else:
            request = self.request.keep(needed)
            if sizes is not None and wide is not None:  # the owners leave the others out
                sizes = wide.int()
        if sizes is not None:
            sizes = sizes.index_select(0, positions(needed))
        routed = ids, request, histories, history_bags
        return HostLookup(slots, slot_rows, pooling, field_bags, sizes, self.factors, *routed)

    def embed(self, bags: Tensor) -> DistinctVectors:
        bags = bags[: sum(self.field_bags)] if self.histories else bags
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
        return best, torch.ones_like(best, dtype=torch.int32) if sizes is None else sizes[
            : len(best)
        ]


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
        groups = [[schema.fields.index(f) - self.singles for f in g] for g in schema.parallel_lists]
        self._parallel = {at: group for group in groups for at in group}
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
        if self.sequences:
            lookup = self._with_histories(self._with_lists(lookup, self.only_pooled(block)), block)
        elif list_fields:
            lookup = self._with_lists(lookup, block)
        if self._router is None:
            return lookup
        return replace(lookup, request=self._router.request(lookup.ids, lookup.bag_sizes))

    def _with_histories(self, lookup: HostLookup, block: Block) -> HostLookup:
        longest = block.list_lengths.max(0, initial=1)
        most = [min(length, longest[self._parallel[at]].max()) for at, length, _ in self.sequences]
        ids, histories, counts = [lookup.ids], [], [0] * len(self.first_ids)
        for (at, _, _), own in zip(self.sequences, self.history_ids(block, most), strict=True):
            field = self.singles + at
            distinct, bags = _numbered(own, self.table_rows[field], lookup.bag_count + sum(counts))
            ids.append(distinct + self.first_ids[field])
            histories.append(torch.from_numpy(bags))
            counts[field] = len(distinct)
        sizes = (
            None if lookup.bag_sizes is None else F.pad(lookup.bag_sizes, (0, sum(counts)), value=1)
        )
        lookup = replace(lookup, bag_ids=np.concatenate(ids), bag_sizes=sizes)
        return replace(lookup, histories=histories, history_bags=counts)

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


def _numbered(ids: NDArray[np.int32], rows: int, first: int) -> tuple[NDArray, NDArray[np.int64]]:
    """The distinct ids of a table of so many `rows`, and each one's number. -1 stays -1."""
    if rows > 16 * ids.size:
        distinct, numbers = np.unique(np.append(-1, ids), return_inverse=True)
        return distinct[1:], np.where(ids < 0, -1, numbers[1:].reshape(ids.shape) + (first - 1))
    # Marking them takes a quarter of a sort's time.
    seen, numbers, indexes = (
        np.zeros(rows + 1, bool),
        np.empty(rows + 1, np.int64),
        ids.astype(np.intp),
    )
    seen[indexes] = True
    distinct = np.flatnonzero(seen[:-1])
    numbers[distinct], numbers[-1] = np.arange(first, first + len(distinct)), -1
    return distinct, numbers.take(indexes)
