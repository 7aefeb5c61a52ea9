"""Getting bags of ids to the ranks that own their rows, and the sums back.

TorchRec's own exchange sends a vector for every sample and field, empty or not. Here an owner
sends one for each needed bag of which it holds a part, and nothing else.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import torch
import torch.distributed as dist
from numpy.typing import NDArray
from torch import Tensor

from aefs_rec.embedding.inverse_index import bag_sums, offsets_of, positions, repeated, sum_by_group


def scattering_stride(rows: int) -> int:
    """Id i is stored in row i * stride % rows. Stored models depend on this rule.

    A golden-ratio stride spreads any run of ids evenly, so each field's frequent ids fall on all
    ranks alike, while the table stays one tensor that any number of ranks can cut into ranges.
    """
    stride = (math.isqrt(5 * rows * rows) - rows) // 2
    while math.gcd(stride, rows) != 1:
        stride += 1
    return stride


@dataclass(frozen=True)
class Request:
    owned: "Owned"
    asked: "Asked | None"
    """None on a single rank, where each bag is one part."""
    received: list[int]
    sent: list[int]
    """Parts, from and to each rank."""


class Router:
    """Every method is collective: all ranks call them in the same order."""

    def __init__(self, loader_group: dist.ProcessGroup, rows: int, shard_rows: int) -> None:
        self._loader_group, self._rows, self._shard_rows = loader_group, rows, shard_rows
        self._rank, self.size = loader_group.rank(), loader_group.size()
        self._stride = scattering_stride(rows)
        self.bytes_sent = 0
        """To other ranks, from the main thread."""

    def request(self, ids: NDArray[np.int64], sizes: Tensor | None) -> tuple[Request, int]:
        """Send bags of `sizes` ids, or of one, to their owners; also returns the bytes sent.

        This alone is called from the loader's thread.
        """
        stored = ids * self._stride
        stored -= stored // self._rows * self._rows  # NumPy vectorises division, but not remainders
        if self.size == 1:
            owned = Owned(torch.from_numpy(stored), sizes)
            return Request(owned, None, [len(owned)], [len(owned)]), 0
        outgoing, asked, sent = split(stored.astype(np.int32), sizes, self._shard_rows, self.size)
        received = torch.empty_like(sent)
        dist.all_to_all_single(received, sent, group=self._loader_group)
        (ids_in, parts_in), (ids_out, parts_out) = received.T.tolist(), sent.T.tolist()
        incoming = outgoing.new_empty(sum(ids_in))
        dist.all_to_all_single(incoming, outgoing, ids_in, ids_out, group=self._loader_group)
        owned = Owned.of(incoming.numpy(), sum(parts_in))
        size = 4 * (len(ids) - ids_out[self._rank]) + sent[1:].nbytes
        return Request(owned, asked, parts_in, parts_out), size

    def narrow(self, request: Request, needed: Tensor) -> Request:
        """The request for the bags in a mask. Owners hold the ids already, so only it travels."""
        if request.asked is None:
            owned = request.owned.keep(needed)
            return Request(owned, None, [len(owned)], [len(owned)])
        outgoing = needed.index_select(0, request.asked.bag)
        incoming = self._exchange(outgoing.view(torch.uint8), request.sent, request.received)
        asked, sent = request.asked.keep(needed, outgoing), sum_by_group(outgoing, request.sent)
        wanted = incoming().view(torch.bool)
        received = sum_by_group(wanted, request.received)
        return Request(request.owned.keep(wanted), asked, received, sent)

    def answer(self, request: Request, sums: Tensor) -> Callable[[], Tensor]:
        """Start sending the owned parts' sums. The result waits for this rank's bags' sums."""
        if (asked := request.asked) is None:
            return lambda: sums
        arrival = self._exchange(sums, request.received, request.sent)
        return lambda: asked.assemble(arrival().float())

    def give_back(self, request: Request, gradients: Tensor) -> Callable[[], Tensor]:
        """The reverse of `answer`."""
        if request.asked is None:
            return lambda: gradients
        outgoing = gradients.index_select(0, request.asked.bag)
        return self._exchange(outgoing, request.sent, request.received)

    def _exchange(self, values: Tensor, out: list[int], back: list[int]) -> Callable[[], Tensor]:
        incoming = values.new_empty(sum(back), *values.shape[1:])
        work = dist.all_to_all_single(incoming, values, back, out, async_op=True)
        row_bytes = values.element_size() * math.prod(values.shape[1:])
        self.bytes_sent += row_bytes * (sum(out) - out[self._rank])

        def arrival() -> Tensor:
            work.wait()
            return incoming

        return arrival


PART_START = np.int32(-(2**31))
"""On the wire, this bit marks the first id of a part."""


@dataclass(frozen=True)
class Owned:
    """What this rank is to sum: of each bag that any rank needs, the part that it holds."""

    rows: Tensor
    """Rows of this rank's shard, by asking rank."""
    sizes: Tensor | None
    """The rows in each part. None is one each."""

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
        rows = positions(repeated(parts, self.sizes, len(self.rows)))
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
    stored: NDArray[np.int32], sizes: Tensor | None, shard_rows: int, ranks: int
) -> tuple[Tensor, Asked, Tensor]:
    """The marked ids by owner, their parts, and [owners, 2] numbers of ids and of parts."""
    owners = (stored // shard_rows).astype(np.min_scalar_type(ranks))
    order = owners.argsort(kind="stable")
    id_bounds = owners.searchsorted(np.arange(ranks + 1, dtype=owners.dtype), sorter=order)
    outgoing = (stored - owners * np.int32(shard_rows)).take(order)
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
