"""Getting bags of ids to the ranks that own their rows, and the sums back.

TorchRec's own exchange sends a vector for every sample and field, empty or not. Here an owner
sends one for each needed bag of which it holds a *part*, and nothing else. If rank 0 owns a and c,
and rank 1 owns b, the bag [a, b, c] has the parts [a, c] and [b]. The asking rank adds them up.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import torch
import torch.distributed as dist
from numpy.typing import NDArray
from torch import Tensor

from aefs_rec.embedding.inverse_index import (
    bag_sums,
    offsets_of,
    positions,
    repeated,
    sum_by_group,
)
from aefs_rec.embedding.layout import RowLayout

PART_START = np.int32(-(2**31))
"""On the wire, this bit marks the first id of a part."""


@dataclass(frozen=True)
class Owned:
    """What this rank is to sum: of each bag that any rank needs, the part that it holds."""

    rows: Tensor
    """Rows of this rank's shard, by asking rank."""
    sizes: Tensor | None
    """The rows in each part. None is one each."""
    known_offsets: Tensor | None = None

    @property
    def offsets(self) -> Tensor:
        """[parts + 1]: where each part starts in `rows`."""
        if self.known_offsets is not None:
            return self.known_offsets
        if self.sizes is None:
            return torch.arange(len(self.rows) + 1, device=self.rows.device)
        return offsets_of(self.sizes).long()

    @classmethod
    def of(cls, marked: NDArray[np.int32], parts: int) -> "Owned":
        """From the ids as `split` marks them."""
        rows = torch.from_numpy(marked & ~PART_START).long()
        if parts == len(marked):
            return cls(rows, None)
        return cls(rows, torch.from_numpy(np.diff(np.flatnonzero(marked < 0), append=len(marked))))

    def __len__(self) -> int:
        return len(self.rows if self.sizes is None else self.sizes)

    def keep(self, parts: Tensor) -> "Owned":
        kept = positions(parts)
        if self.sizes is None:
            return Owned(self.rows.index_select(0, kept), None)
        rows = positions(repeated(parts, self.sizes))
        return Owned(self.rows.index_select(0, rows), self.sizes.index_select(0, kept))


@dataclass(frozen=True)
class Asked:
    """The parts of this rank's bags, in the order in which their owners answer."""

    bag: Tensor
    """Each part's bag."""
    by_bag: Tensor
    """The parts, in the order of their bags."""
    counts: Tensor | None
    """The parts of each bag. None is one each."""

    def keep(self, bags: Tensor, parts: Tensor) -> "Asked":
        """`parts` is the mask of the parts of the bags in the mask `bags`."""
        kept = positions(bags)
        counts = None if self.counts is None else self.counts.index_select(0, kept)
        if counts is not None:
            kept = positions(parts.index_select(0, self.by_bag))
        return Asked(
            offsets_of(bags).index_select(0, self.bag.index_select(0, positions(parts))),
            offsets_of(parts).index_select(0, self.by_bag.index_select(0, kept)),
            counts,
        )

    def assemble(self, parts: Tensor) -> Tensor:
        if self.counts is None:
            return parts.index_select(0, self.by_bag)
        return bag_sums(parts, self.by_bag, offsets_of(self.counts))


def split(
    places: NDArray[np.int32], sizes: Tensor | None, shard_rows: int, ranks: int
) -> tuple[Tensor, Asked, Tensor]:
    """The marked ids by owner, their parts, and [owners, 2] numbers of ids and of parts."""
    owners = (places // shard_rows).astype(np.min_scalar_type(ranks))
    order = owners.argsort(kind="stable")
    id_bounds = owners.searchsorted(np.arange(ranks + 1, dtype=owners.dtype), sorter=order)
    outgoing = (places - owners * np.int32(shard_rows)).take(order)
    bag: NDArray
    if sizes is None:
        outgoing |= PART_START
        bag, part_bounds, counts = order, id_bounds, None
        by_bag = np.empty_like(order)
        by_bag[order] = np.arange(len(order))
    else:
        bag_of_id = np.repeat(np.arange(len(sizes), dtype=np.int32), sizes.numpy()).take(order)
        is_start = np.ones(len(order) + 1, dtype=bool)
        np.not_equal(bag_of_id[1:], bag_of_id[:-1], out=is_start[1:-1])
        is_start[id_bounds] = True
        starts = np.flatnonzero(is_start[:-1])
        outgoing[starts] |= PART_START
        bag, part_bounds = bag_of_id.take(starts), starts.searchsorted(id_bounds)
        by_bag = bag.argsort(kind="stable")
        counts = torch.from_numpy(np.bincount(bag, minlength=len(sizes)))
    asked = Asked(torch.from_numpy(bag).int(), torch.from_numpy(by_bag).int(), counts)
    totals = np.stack([np.diff(id_bounds), np.diff(part_bounds)], 1)
    return torch.from_numpy(outgoing), asked, torch.from_numpy(totals)


@dataclass(frozen=True)
class Request:
    """Bags whose ids their owners hold. Every method is collective."""

    router: "Router"
    owned: Owned
    asked: Asked | None
    """None if each bag is one part, and they are in their owners' order already."""
    received: list[int]
    sent: list[int]
    """Parts, from and to each rank."""
    bytes_sent: int = 0
    """Of its ids, to other ranks, if they did not go by `Router.exchange`."""
    padded: bool = False
    """Whether the shard's last row fills what the asking ranks did not need."""

    def keep(self, needed: Tensor) -> "Request":
        """The request for the bags in a mask. Owners hold the ids already, so only it travels."""
        if self.asked is None:
            owned = self.owned.keep(needed)
            return Request(self.router, owned, None, [len(owned)], [len(owned)])
        outgoing = needed.index_select(0, self.asked.bag)
        incoming = self.router.exchange(outgoing.view(torch.uint8), self.sent, self.received)
        asked, sent = self.asked.keep(needed, outgoing), sum_by_group(outgoing, self.sent)
        wanted = incoming().view(torch.bool)
        received = sum_by_group(wanted, self.received)
        return Request(self.router, self.owned.keep(wanted), asked, received, sent)

    def answer(self, sums: Tensor) -> Callable[[], Tensor]:
        """Start sending the sums, [owned parts, width]. The result waits for [bags, width]."""
        arrival, asked = self.router.exchange(sums, self.received, self.sent), self.asked
        return lambda: arrival().float() if asked is None else asked.assemble(arrival().float())

    def give_back(self, gradients: Tensor) -> Callable[[], Tensor]:
        """The reverse of `answer`."""
        if self.asked is not None:
            gradients = gradients.index_select(0, self.asked.bag)
        return self.router.exchange(gradients, self.sent, self.received)


class Router:
    """Each rank owns a range of `shard_rows` places. All ranks make the same calls in one order."""

    def __init__(
        self,
        loader_group: dist.ProcessGroup,
        layout: RowLayout,
        shard_rows: int,
        group: dist.ProcessGroup | None = None,
    ) -> None:
        """The step's own exchanges go over `group`, or else the default one."""
        self.group = group
        self._loader_group, self.layout, self.shard_rows = loader_group, layout, shard_rows
        self.rank, self.size = loader_group.rank(), loader_group.size()
        self.bytes_sent = 0
        """To other ranks, by `exchange`."""

    def request(self, ids: NDArray[np.int64], sizes: Tensor | None) -> Request:
        """Send bags of `sizes` ids, or of one, to their owners. The loader's thread calls this."""
        places = self.layout.place_of(ids)
        if self.size == 1:
            owned = Owned(torch.from_numpy(places), sizes)
            return Request(self, owned, None, [len(owned)], [len(owned)])
        outgoing, asked, sent = split(places.astype(np.int32), sizes, self.shard_rows, self.size)
        received = torch.empty_like(sent)
        dist.all_to_all_single(received, sent, group=self._loader_group)
        (ids_in, parts_in), (ids_out, parts_out) = received.T.tolist(), sent.T.tolist()
        incoming = outgoing.new_empty(sum(ids_in))
        dist.all_to_all_single(incoming, outgoing, ids_in, ids_out, group=self._loader_group)
        owned = Owned.of(incoming.numpy(), sum(parts_in))
        size = 4 * (len(ids) - ids_out[self.rank]) + sent[1:].nbytes
        return Request(self, owned, asked, parts_in, parts_out, size)

    def exchange(self, values: Tensor, out: list[int], back: list[int]) -> Callable[[], Tensor]:
        """Start sending `out` values to each rank. The result waits for `back` from each."""
        if self.size == 1:
            return lambda: values
        incoming = values.new_empty(sum(back), *values.shape[1:])
        work = dist.all_to_all_single(incoming, values, back, out, self.group, async_op=True)
        row_bytes = values.element_size() * math.prod(values.shape[1:])
        self.bytes_sent += row_bytes * (sum(out) - out[self.rank])

        def arrival() -> Tensor:
            work.wait()
            return incoming

        return arrival
