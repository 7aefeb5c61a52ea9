"""A bag's ids lie on several ranks. Each sums its part, and the asking rank sums the parts."""

from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from aefs_rec.embedding.incidence import bag_sums, offsets_of, positions, repeated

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
