"""The lookup for GPUs: one upload, one sort, fixed shapes and no waits. It runs on CPU as well.

A bag is a distinct id here, and an *entry* is one occurrence of an id. A rank asks each owner for
the same number of bags. If two owners hold the places 0-9 and 10-19, and the capacity is 4, the
entries (12, 3, 3, 7) ask for the *grid* [[3, 7, 9, 9], [12, 19, 19, 19]], and are in its *cells*
(4, 0, 0, 1). An owner's last place pads its line, which keeps the grid sorted.
"""

import math
import threading
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cache
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor

from aefs_rec.embedding.all_to_all import Owned, Request, Router
from aefs_rec.embedding.kernels import reduce_by_cell, sum_by_slot
from aefs_rec.embedding.lookup import Batch, Batcher
from aefs_rec.embedding.vectors import DenseVectors, constant
from aefs_rec.features.block import Block
from aefs_rec.features.schema import Schema

SHRINK_INTERVAL = 256


def with_room(count: int) -> int:
    """More than batches are likely to exceed `count` by, and one of few round numbers."""
    size = count + count // 32 + 4 * math.isqrt(count) + 8
    unit = 1 << max(size.bit_length() - 5, 0)
    return -(-size // unit) * unit


class Capacity:
    """Room for a number that varies. That of a grid's lines is the same on all ranks, which all
    tell it the same."""

    def __init__(self) -> None:
        self.size, self.known = 0, False
        self._recent: list[int] = []

    def fit(self, demand: Callable[[], Tensor], group: dist.ProcessGroup | None) -> int:
        """Unless it is known, this measures it, and waits."""
        if not self.known:
            most = demand().max()
            dist.all_reduce(most, dist.ReduceOp.MAX, group)
            self.size, self.known = max(with_room(int(most)), self.size), True
        return self.size

    def observe(self, demand: int) -> None:
        """Follow what a step needed: up at once, and down slowly."""
        self._recent.append(demand)
        if demand + 2 * math.isqrt(demand) >= self.size:
            self.size = max(self.size, with_room(demand))
        if len(self._recent) == SHRINK_INTERVAL:
            enough, self._recent = with_room(max(self._recent)), []
            self.size = enough if enough < 0.85 * self.size else self.size


@dataclass(frozen=True)
class DeviceLookup:
    """Its entries are in slot order for the forward pass, and sorted by place for the backward.

    They end in padding, whose place and slot are beyond all.
    """

    batcher: "DeviceBatcher"
    samples: int
    list_offsets: Tensor | None
    """[samples * list fields + 1]"""
    sorted_slots: Tensor
    cells: Tensor
    sorted_cells: Tensor
    """All three [entries]. The cell -1 is left out."""
    factors: Tensor | None
    """[samples * fields]. A skipped slot's factor is zero, and its entries' cells are any."""
    id_count: Tensor
    """[1]: before duplicates were removed."""
    request: Request
    grid: Tensor
    """[owners * capacity + 1], flat, and ending in a place beyond all."""
    demand: Tensor
    """[owners]: the bags wanted of each. Unless all are below the capacity, some are missing."""
    histories: Sequence[Tensor] = ()

    @property
    def capacity(self) -> int:
        return self.request.sent[0]

    @property
    def ids(self) -> Tensor:
        ids = self.request.router.layout.id_of(self.grid[:-1].long())
        return ids.clamp_(max=self.batcher.ids - 1)  # padding may lie beyond a small model's

    def keep(
        self, mask: Tensor, wide: Tensor | None = None, histories: Sequence[Tensor] = ()
    ) -> "DeviceLookup":
        chosen = mask.float().reshape(-1)
        needed = self.by_cell(chosen.new_zeros(len(self.grid), 1), chosen.unsqueeze(1))[:, 0]
        for history in histories:
            needed.index_add_(0, history.clamp(min=0).flatten(), (history >= 0).flatten().float())
        narrow = None if wide is None or self.list_offsets is None else wide == 0
        if narrow is not None:
            needed[:-1].masked_fill_(narrow, 0)
        room = self.batcher.main_capacity or self.capacity
        request, grid, demand = self.batcher.ask(self.grid, needed, room)
        moved = _cells(grid, self.grid[:-1])
        if narrow is not None:
            moved.masked_fill_(narrow, -1)
        cells = moved.index_select(0, self.cells), moved.index_select(0, self.sorted_cells)
        entries = self.samples, self.list_offsets, self.sorted_slots, *cells
        factors = chosen if self.factors is None else chosen * self.factors
        kept = [moved.take(one.clamp(min=0)).masked_fill_(one < 0, -1) for one in histories]
        routed = request, grid, demand, kept
        return DeviceLookup(self.batcher, *entries, factors, needed.sum(0, True), *routed)

    def embed(self, bags: Tensor) -> DenseVectors:
        return DenseVectors(_Embed.apply(bags, self))

    def by_cell(
        self, out: Tensor, values: Tensor, factors: Tensor | None = None, maximum: bool = False
    ) -> Tensor:
        """From [slots, width] into [cells, width]."""
        reduce_by_cell(out, values, self.sorted_cells, self.sorted_slots, factors, maximum)
        return out

    def rows_by_field(self) -> Tensor:
        fields, slots, cells = self.batcher.fields, self.sorted_slots, len(self.grid)
        field = (slots % fields).masked_fill_(slots >= self.samples * fields, fields)
        pairs = self.sorted_cells.add(field, alpha=cells).sort().values
        distinct = F.pad((pairs[1:] != pairs[:-1]).cumsum(0), (1, 0))
        bounds = torch.searchsorted(pairs, _counting(fields + 1, pairs.device) * cells)
        return distinct[bounds].diff()

    def bag_costs(self, values: Tensor) -> tuple[Tensor, Tensor]:
        best = values.new_full((len(self.grid) - 1, 1), -math.inf)
        held = _counting(self.capacity, values.device) < self.demand.unsqueeze(1)
        if self.histories:  # what only they need is outside the budget
            values = values.clamp(min=-1e30)
            for at, _, _ in self.batcher.sequences:
                values[:, self.batcher.singles + at].fill_(-math.inf)
        best = self.by_cell(best, values.reshape(-1, 1), maximum=True)[:, 0]
        return best, held.view(-1) & (best > -math.inf) if self.histories else held.view(-1)

    def tally(self) -> list[Tensor]:
        router, owners = self.request.router, len(self.demand)
        before, after = (
            constant(torch.zeros, n * owners, self.demand.device)
            for n in (router.rank, owners - router.rank - 1)
        )
        return [self.id_count, before, self.demand, after]


def _cells(grid: Tensor, places: Tensor) -> Tensor:
    """Short of the last cell, so that even what overflowed finds one."""
    return torch.searchsorted(grid[:-2], places)


class _Embed(torch.autograd.Function):
    """`embedding_bag`, whose own gradient would sort the entries again for each table."""

    @staticmethod
    def forward(ctx: Any, bags: Tensor, lookup: DeviceLookup) -> Tensor:
        ctx.lookup = lookup
        sums = bags.new_empty(lookup.samples, lookup.batcher.fields, bags.shape[1])
        sum_by_slot(sums, bags.detach(), lookup.cells, lookup.list_offsets, lookup.factors)
        return sums

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        lookup = ctx.lookup
        of_bags = gradient.new_zeros(len(lookup.grid) - 1, gradient.shape[2])
        return lookup.by_cell(of_bags, gradient.flatten(0, 1), lookup.factors), None


@dataclass(frozen=True)
class Packed:
    """A block as one buffer of 32-bit words, for one copy to the device."""

    words: Tensor
    sizes: list[int]
    samples: int

    @classmethod
    def of(cls, integers: list[Any], floats: list[Any], samples: int, pinned: bool) -> "Packed":
        """Each section is a list of arrays, which are laid end to end."""
        sections = [[np.asarray(part) for part in section] for section in integers + floats]
        sizes = [sum(part.size for part in section) for section in sections]
        words = torch.empty(sum(sizes), dtype=torch.int32, pin_memory=pinned)
        rest = words.numpy()
        for number, section in enumerate(sections):
            for part in section:
                target = rest[: part.size].view(np.int32 if number < len(integers) else np.float32)
                target.reshape(part.shape)[...], rest = part, rest[part.size :]
        return cls(words, sizes, samples)

    def to(self, device: torch.device) -> "Packed":
        return replace(self, words=self.words.to(device, non_blocking=True))


class DeviceBatcher(Batcher):
    """`pack` needs only the host, and may run on any threads. `route` is collective."""

    def __init__(self, schema: Schema, router: Router, device: torch.device, exact: bool) -> None:
        """An `exact` one never overflows. It measures each batch as it routes it, and gives the
        chosen slots the room of all."""
        super().__init__(schema)
        self.fields, self.ids = len(schema), schema.total_rows
        self._router, self._device, self._floats = router, device, schema.floats
        self.all_capacity, self.main_capacity, self._list_room = (
            None if exact else Capacity() for _ in range(3)
        )
        self._packing = threading.Lock()
        places = router.layout.places
        starts = (torch.arange(router.size + 1) * router.shard_rows).clamp(max=places)
        lasts = F.pad(starts[1:] - 1, (0, 1), value=places)
        self._bounds, self._lasts = starts.int().to(device), lasts.int().unsqueeze(1).to(device)
        self._starts = starts[:-1].unsqueeze(1).to(device)
        first_places = torch.from_numpy(router.layout.place_of(self.first_ids))
        self._first_places = first_places[: self.singles].to(device)
        self._lists_first_places = first_places[self.singles :]
        self._slot_order = cache(self._slots_in_order)

    def __call__(self, block: Block) -> Batch:
        return self.route(self.pack(block).to(self._device))

    def pack(self, block: Block) -> Packed:
        padding, lengths = 0, []
        if self.singles < self.fields:
            lengths = [np.zeros(1), block.list_lengths]
            if self._list_room is not None:
                with self._packing:
                    self._list_room.observe(len(block.list_ids))
                    padding = self._list_room.size - len(block.list_ids)
        ids = [block.ids, block.list_ids, np.zeros(padding + 1, np.int32)]
        integers = [[self.digests(block).view(np.int32)], ids, lengths]
        factors = [self.factors(block)] if self.sparse < self.fields else []
        by_row = ([] if one is None else [one] for one in (*self.targets(block), block.vectors))
        floats = [factors, [block.ids.size + len(block.list_ids)], *by_row]
        return Packed.of(integers, floats, len(block), pinned=self._device.type == "cuda")

    def route(self, packed: Packed) -> Batch:
        """Of words that are on the device."""
        digests, ids, lengths, *floats = packed.words.split_with_sizes(packed.sizes)
        factors, id_count, labels, weights, vectors = (part.view(torch.float32) for part in floats)
        samples, singles, layout = packed.samples, self.singles, self._router.layout
        places, shape = torch.full_like(ids, layout.places), (samples, singles)
        of_singles, of_lists = places[: samples * singles], places[samples * singles :]
        single_ids, list_ids = ids[: samples * singles], ids[samples * singles :]
        layout.place_after(self._first_places, single_ids.view(shape), of_singles.view(shape))
        offsets = slots = None
        if len(lengths):
            single_slots, list_slots, first_places = self._slot_order(1 << samples.bit_length())
            offsets, entry = lengths.cumsum(0), _counting(len(of_lists), self._device)
            lists = torch.searchsorted(offsets[1:], entry, right=True)
            layout.place_after(first_places.index_select(0, lists), list_ids, of_lists)
            of_lists.masked_fill_(entry >= offsets[-1], layout.places)
            slots = torch.cat([single_slots[: len(of_singles)], list_slots.index_select(0, lists)])
        # The one sort finds the duplicates, and groups by owner, since owners hold ranges.
        ascending, order = places.sort()
        request, grid, demand = self.ask(
            ascending, ascending[:-1] != ascending[1:], self.all_capacity or Capacity()
        )
        sorted_slots = order if slots is None else slots.index_select(0, order)
        cells, histories = _cells(grid, places), []
        entries = samples, offsets, sorted_slots, cells, _cells(grid, ascending)
        list_lengths = lengths[1:].view(samples, self.fields - singles)
        if self.sequences:
            known = cells[: len(of_singles)].masked_fill(single_ids == 0, -1).view(shape)
            histories = self.histories(known, cells[len(of_singles) :], list_lengths)
        routed = request, grid, demand, histories
        if self.tasks and len(labels) == samples * self.tasks:
            labels, weights = labels.view(samples, self.tasks), weights.view(samples, self.tasks)
        return Batch(
            DeviceLookup(self, *entries, factors if len(factors) else None, id_count, *routed),
            list_lengths,
            digests.view(torch.int64),
            labels if len(labels) == samples else None,
            weights if len(weights) else None,
            vectors=vectors.view(samples, self._floats) if self._floats else None,
        )

    def ask(
        self, places: Tensor, wanted: Tensor, room: Capacity | int
    ) -> tuple[Request, Tensor, Tensor]:
        """Send the `wanted` of ascending `places` to their owners; also the grid and the demand."""
        router = self._router

        def by_owner(spare: int) -> tuple[Tensor, Tensor, Tensor]:
            # The last place is beyond all, and fills what the wanted ones leave.
            kept = places[wanted.nonzero_static(size=len(places) + spare, fill_value=-1)[:, 0]]
            bounds = torch.searchsorted(kept, self._bounds)
            demand = bounds.new_empty(router.size, dtype=torch.float32)
            return kept, bounds, torch.sub(bounds[1:], bounds[:-1], out=demand)

        size = room if isinstance(room, int) else room.fit(lambda: by_owner(0)[2], router.group)
        kept, bounds, demand = by_owner(size)
        grid = torch.minimum(kept.unfold(0, size, 1)[bounds], self._lasts)
        sizes = [size] * router.size
        rows = router.exchange((grid[:-1] - self._starts).view(-1), sizes, sizes)()
        owned = Owned(rows, None, _counting(len(rows) + 1, self._device))
        request = Request(router, owned, None, sizes, sizes, padded=True)
        return request, grid.view(-1)[: len(rows) + 1], demand

    def _slots_in_order(self, samples: int) -> list[Tensor]:
        """Those of the single ids, those of the lists, and each list's first place."""
        slots = torch.arange(samples * self.fields).view(samples, self.fields)
        first_places = self._lists_first_places.repeat(samples)
        parts = slots[:, : self.singles], slots[:, self.singles :], first_places
        return [part.flatten().to(self._device) for part in parts]


def _counting(count: int, device: torch.device) -> Tensor:
    """`arange(count)` without a launch."""
    return constant(torch.arange, 1 << count.bit_length(), device)[:count]
