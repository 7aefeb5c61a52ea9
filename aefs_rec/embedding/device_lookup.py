"""The lookup for GPUs: one upload, one sort, fixed shapes and no waits. It runs on CPU as well.

A bag is a distinct id here, and an *entry* is one occurrence of an id. A rank asks each owner for
the same number of bags. If two owners hold the places 0-9 and 10-19, and the capacity is 4, the
entries (12, 3, 3, 7) ask for the *grid* [[3, 7, 9, 9], [12, 19, 19, 19]], and are in its *cells*
(4, 0, 0, 1). An owner's last place pads its line, which keeps the grid sorted.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor

from aefs_rec.embedding.all_to_all import Owned, Request, Router
from aefs_rec.embedding.lookup import Batch, Batcher
from aefs_rec.embedding.vectors import DenseVectors, constant
from aefs_rec.features.block import Block
from aefs_rec.features.schema import Schema

LONGEST_RUN = 64
"""A kernel sums a run of entries serially, so a frequent id's, and padding, are cut to this."""
SHRINK_INTERVAL = 256


def with_room(count: int) -> int:
    """More than batches are likely to exceed `count` by, and one of few round numbers."""
    size = count + count // 32 + 4 * math.isqrt(count) + 8
    unit = 1 << max(size.bit_length() - 5, 0)
    return -(-size // unit) * unit


class Capacity:
    """The length of a grid's lines. It is the same on all ranks, which all tell it the same."""

    def __init__(self, exact: bool) -> None:
        """An `exact` one is measured for each batch, which waits, and never overflows."""
        self.size, self.known, self._exact = 0, False, exact
        self._recent: list[int] = []

    def fit(self, demand: Callable[[], Tensor]) -> int:
        if not self.known:
            most = demand().max()
            dist.all_reduce(most, dist.ReduceOp.MAX)
            self.size = max(with_room(int(most)), 0 if self._exact else self.size)
            self.known = not self._exact
        return self.size

    def observe(self, demand: int) -> None:
        """Follow the most that a step asked of an owner: up at once, and down slowly."""
        self._recent.append(demand)
        if demand + 2 * math.isqrt(demand) >= self.size:
            self.size = max(self.size, with_room(demand))
        if len(self._recent) == SHRINK_INTERVAL:
            enough, self._recent = with_room(max(self._recent)), []
            self.size = enough if enough < 0.85 * self.size else self.size


@dataclass(frozen=True)
class Lists:
    """The entries of a batch with lists, by slot for the forward pass and by id for the backward.

    Single ids come first, then the lists, and then padding that repeats the first entry.
    """

    padding: Tensor
    """[1]: how many entries are padding."""
    offsets: Tensor
    """Where the entries of each slot start, in that order, and those of each run of padding."""
    slots: Tensor
    """[entries]: positions in the flat [samples, fields]."""
    order: Tensor
    sorted_slots: Tensor
    """Both [entries], sorted by place."""
    run_offsets: Tensor
    run_places: Tensor
    """Both [runs]: the sorted entries, cut at each new place and after each `LONGEST_RUN`."""


@dataclass(frozen=True)
class DeviceLookup:
    batcher: "DeviceBatcher"
    samples: int
    places: Tensor
    factors: Tensor | None
    """Both [entries]. A skipped slot's factor is zero, and its cell is any."""
    lists: Lists | None
    id_count: Tensor
    """[1]: before duplicates were removed."""
    request: Request
    grid: Tensor
    """[owners * capacity + 1], flat, and ending in a place beyond all."""
    demand: Tensor
    """[owners]: the bags wanted of each. Unless all are below the capacity, some are missing."""
    cells: Tensor
    """[entries]"""

    @property
    def capacity(self) -> int:
        return self.request.sent[0]

    @property
    def ids(self) -> Tensor:
        ids = self.request.router.layout.id_of(self.grid[:-1].long())
        return ids.clamp_(max=self.batcher.ids - 1)  # padding may lie beyond a small model's

    def keep(self, mask: Tensor) -> "DeviceLookup":
        chosen = self._by_entry(mask.float())
        needed = chosen.new_zeros(len(self.grid)).index_add_(0, self.cells, chosen)
        id_count = chosen.sum(0, keepdim=True)
        if self.lists is not None:
            id_count.addcmul_(chosen[:1], self.lists.padding, value=-1)
        request, grid, demand = self.batcher.ask(self.grid, needed, self.batcher.main_capacity)
        factors = chosen if self.factors is None else chosen * self.factors
        routed = request, grid, demand, _cells(grid, self.places)
        return DeviceLookup(
            self.batcher, self.samples, self.places, factors, self.lists, id_count, *routed
        )

    def embed(self, bags: Tensor) -> DenseVectors:
        return DenseVectors(_Embed.apply(bags, self))

    def rows_by_field(self) -> Tensor:
        fields, cells = self.batcher.fields, self.cells
        slots = _counting(len(cells), cells.device) if self.lists is None else self.lists.slots
        pairs = (cells * fields + slots % fields).sort().values
        is_new = F.pad(pairs, (1, 0), value=-1).diff() > 0
        return pairs.new_zeros(fields).index_add_(0, pairs % fields, is_new.long())

    def bag_costs(self, values: Tensor) -> tuple[Tensor, Tensor]:
        best = values.new_full((len(self.grid) - 1,), -math.inf)
        best.scatter_reduce_(0, self.cells, self._by_entry(values), "amax")
        held = _counting(self.capacity, values.device) < self.demand.unsqueeze(1)
        return best, held.view(-1)

    def tally(self) -> list[Tensor]:
        router, owners = self.request.router, len(self.demand)
        before, after = (
            constant(torch.zeros, n * owners, self.demand.device)
            for n in (router.rank, owners - router.rank - 1)
        )
        return [self.id_count, before, self.demand, after]

    def _by_entry(self, values: Tensor) -> Tensor:
        flat = values.reshape(-1)
        return flat if self.lists is None else flat.index_select(0, self.lists.slots)


def _cells(grid: Tensor, places: Tensor) -> Tensor:
    """Short of the last cell, so that even what overflowed finds one."""
    return torch.searchsorted(grid[:-2], places)


class _Embed(torch.autograd.Function):
    """`embedding_bag`, whose own gradient would sort the entries again for each table."""

    @staticmethod
    def forward(ctx: Any, bags: Tensor, lookup: DeviceLookup) -> Tensor:
        ctx.lookup, lists, samples = lookup, lookup.lists, lookup.samples
        singles, fields, width = lookup.batcher.singles, lookup.batcher.fields, bags.shape[1]
        offsets = _counting(samples * fields, bags.device) if lists is None else lists.offsets
        sums = _bag_sums(bags.detach(), lookup.cells, offsets, lookup.factors)
        if lists is None:
            return sums.view(samples, fields, width)
        of_singles = sums[: samples * singles].view(samples, singles, width)
        of_lists = sums[samples * singles : samples * fields].view(samples, -1, width)
        return torch.cat([of_singles, of_lists], 1)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        lookup, lists, parts = ctx.lookup, ctx.lookup.lists, gradient.flatten(0, 1)
        cells, factors = lookup.cells, lookup.factors
        if lists is not None:  # a vector for each entry would be too large, so runs come first
            factors = factors.index_select(0, lists.order)
            cells = _cells(lookup.grid, lists.run_places)
            parts = _bag_sums(parts.contiguous(), lists.sorted_slots, lists.run_offsets, factors)
        elif factors is not None:
            parts = parts * factors.unsqueeze(1)
        of_bags = parts.new_zeros(len(lookup.grid) - 1, parts.shape[1])
        return of_bags.index_add_(0, cells, parts), None


def _bag_sums(source: Tensor, index: Tensor, offsets: Tensor, factors: Tensor | None) -> Tensor:
    return F.embedding_bag(index, source, offsets, mode="sum", per_sample_weights=factors)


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


class DeviceBatcher(Batcher):
    """`pack` needs only the host, and may run on any thread. `route` is collective."""

    def __init__(self, schema: Schema, router: Router, device: torch.device, exact: bool) -> None:
        super().__init__(schema)
        self.fields, self.ids = len(schema), schema.total_rows
        self.all_capacity, self.main_capacity = Capacity(exact), Capacity(exact)
        self._router, self._device, self._list_room = router, device, 0
        places = router.layout.places
        starts = (torch.arange(router.size + 1) * router.shard_rows).clamp(max=places)
        lasts = F.pad(starts[1:] - 1, (0, 1), value=places)
        self._bounds, self._lasts = starts.int().to(device), lasts.int().unsqueeze(1).to(device)
        self._starts = starts[:-1].unsqueeze(1).to(device)
        self._first_places = torch.from_numpy(router.layout.place_of(self.first_ids)).to(device)
        self._slot_order = lru_cache(2)(self._slots_in_entry_order)

    def __call__(self, block: Block) -> Batch:
        return self.route(self.pack(block))

    def pack(self, block: Block) -> Packed:
        samples, factors = len(block), [block.values, block.list_scales]
        ids: list[Any] = [block.ids]
        lengths: list[Any] = []
        padding = 0
        if samples and self.singles < self.fields:
            if not self._list_room // 2 <= len(block.list_ids) < self._list_room:
                self._list_room = with_room(len(block.list_ids))
            padding = self._list_room - len(block.list_ids)
            runs = (padding - np.arange(0, self._list_room, LONGEST_RUN)).clip(0, LONGEST_RUN)
            ids += [block.list_ids, np.full(padding, block.ids[0, 0] if self.singles else 0)]
            lengths = [[0], np.broadcast_to(np.int32(1), block.ids.shape), block.list_lengths, runs]
            factors = [
                *np.hsplit(self.factors(block), [self.singles]),
                np.zeros(len(runs), np.float32),
            ]
        elif self.sparse < self.fields:
            factors = [self.factors(block)]
        keys = [[-1], *ids, [self._router.layout.places]]  # one below all places, and one beyond
        counts = [[block.ids.size + len(block.list_ids), padding]]
        targets = ([] if column is None else [column] for column in (block.labels, block.weights))
        integers = [[self.digests(block).view(np.int32)], keys, lengths]
        floats = [factors, counts, *targets]
        return Packed.of(integers, floats, samples, pinned=self._device.type == "cuda")

    def route(self, packed: Packed) -> Batch:
        words, samples = packed.words.to(self._device, non_blocking=True), packed.samples
        digests, keys, lengths, *floats = words.split_with_sizes(packed.sizes)
        factors, counts, labels, weights = (part.view(torch.float32) for part in floats)
        places, singles, lists = keys[1:-1], self.singles, None
        if len(lengths):
            slots, firsts, cuts = self._slot_order(samples, len(lengths) - 1, len(places))
            owning = torch.repeat_interleave(lengths[1:], output_size=len(places))
            slots, firsts, factors = (x.index_select(0, owning) for x in (slots, firsts, factors))
            ids = places
        else:
            firsts, ids = self._first_places[:singles], places.view(samples, singles)
        self._router.layout.place_after(firsts, ids)  # ids become places where they lie
        # The one sort finds the duplicates, and groups by owner, since owners hold ranges.
        ascending, order = keys.sort()
        is_new, ascending = ascending[1:] != ascending[:-1], ascending[1:]
        request, grid, demand = self.ask(ascending, is_new, self.all_capacity)
        if len(lengths):
            most, order = len(grid) + len(places) // LONGEST_RUN, order[1:-1] - 1
            runs = (is_new[:-1] | cuts).nonzero_static(size=most, fill_value=len(places))[:, 0]
            by_id = order, slots.index_select(0, order), runs, ascending.index_select(0, runs)
            lists = Lists(counts[1:], lengths.cumsum(0)[:-1], slots, *by_id)
        entries = places, factors if len(factors) else None, lists, counts[:1]
        list_lengths = lengths[1 + samples * singles : 1 + samples * self.fields]
        return Batch(
            DeviceLookup(self, samples, *entries, request, grid, demand, _cells(grid, places)),
            list_lengths.view(samples, self.fields - singles),
            digests.view(torch.int64),
            labels if len(labels) == samples else None,
            weights if len(weights) else None,
        )

    def ask(
        self, places: Tensor, wanted: Tensor, capacity: Capacity
    ) -> tuple[Request, Tensor, Tensor]:
        """Send the `wanted` of ascending `places` to their owners; also the grid and the demand."""
        router = self._router

        def by_owner(room: int) -> tuple[Tensor, Tensor, Tensor]:
            # The last place is beyond all, and fills what the wanted ones leave.
            kept = places[wanted.nonzero_static(size=len(places) + room, fill_value=-1)[:, 0]]
            bounds = torch.searchsorted(kept, self._bounds)
            demand = bounds.new_empty(router.size, dtype=torch.float32)
            return kept, bounds, torch.sub(bounds[1:], bounds[:-1], out=demand)

        size = capacity.fit(lambda: by_owner(0)[2])
        kept, bounds, demand = by_owner(size)
        grid = torch.minimum(kept.unfold(0, size, 1)[bounds], self._lasts)
        sizes, before = [size] * router.size, router.bytes_sent
        rows = router.exchange((grid[:-1] - self._starts).view(-1), sizes, sizes)()
        owned = Owned(rows, None, _counting(len(rows) + 1, self._device))
        sent = router.bytes_sent - before
        request = Request(router, owned, None, sizes, sizes, sent, padded=True)
        return request, grid.view(-1)[: len(rows) + 1], demand

    def _slots_in_entry_order(self, samples: int, count: int, entries: int) -> tuple[Tensor, ...]:
        """For `count` slots and runs of padding: the slot, and its field's first place. And where
        the sorted entries are cut."""
        flat = torch.arange(samples * self.fields, device=self._device).view(samples, self.fields)
        parts = flat[:, : self.singles], flat[:, self.singles :]
        slots = F.pad(torch.cat([part.flatten() for part in parts]), (0, count - flat.numel()))
        cuts = torch.arange(entries, device=self._device) % LONGEST_RUN == 0
        return slots, self._first_places[slots % self.fields], cuts


def _counting(count: int, device: torch.device) -> Tensor:
    """`arange(count)` without a launch."""
    return constant(torch.arange, 1 << count.bit_length(), device)[:count]
