"""Getting distinct ids to the ranks that own their rows, and the rows back.

TorchRec's own exchange sends a vector for every bag, empty or not. This one sends a row for
every distinct id that is needed, and nothing else.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import torch
import torch.distributed as dist
from numpy.typing import NDArray
from torch import Tensor

from aefs_rec.embedding.incidence import count_by_group, offsets_of, positions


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
    """What this rank asked of each owner, and what each rank asked of this one."""

    local_rows: Tensor
    """Rows of this rank's shard that were asked for, by asking rank."""
    received: list[int]
    sent: list[int]
    by_owner: Tensor | None
    """This rank's ids in the order in which they were sent. None on a single rank."""
    by_id: Tensor | None
    """The inverse of `by_owner`."""


class Router:
    """Every method is collective: all ranks call them in the same order."""

    def __init__(self, loader_group: dist.ProcessGroup, rows: int, shard_starts: list[int]) -> None:
        self._loader_group, self._rows = loader_group, rows
        self._rank, self._size = loader_group.rank(), loader_group.size()
        self._stride = scattering_stride(rows)
        self._starts = np.array(shard_starts)
        self.bytes_sent = 0
        """To other ranks, from the main thread."""

    def request(self, ids: NDArray[np.int64]) -> tuple[Request, int]:
        """Send ids to their owners, from the loader's thread; also returns the bytes sent."""
        stored = ids * self._stride % self._rows
        if self._size == 1:
            return Request(torch.from_numpy(stored), [len(ids)], [len(ids)], None, None), 0
        owners = (self._starts.searchsorted(stored, side="right") - 1).astype(np.uint16)
        by_owner = torch.from_numpy(owners.argsort(kind="stable"))
        outgoing = torch.from_numpy((stored - self._starts[owners]).astype(np.int32))[by_owner]
        sent = torch.from_numpy(np.bincount(owners, minlength=self._size))
        received = torch.empty_like(sent)
        dist.all_to_all_single(received, sent, group=self._loader_group)
        sizes = received.tolist(), sent.tolist()
        rows = outgoing.new_empty(sum(sizes[0]))
        dist.all_to_all_single(rows, outgoing, *sizes, group=self._loader_group)
        size = 4 * (len(ids) - sizes[1][self._rank]) + 8 * (self._size - 1)
        return Request(rows.long(), *sizes, by_owner, _inverse(by_owner)), size

    def narrow(self, request: Request, needed: Tensor) -> Request:
        """The request for the ids in a mask. Owners hold the ids already, so only it travels."""
        if request.by_owner is None:
            rows = request.local_rows.index_select(0, positions(needed))
            return Request(rows, [len(rows)], [len(rows)], None, None)
        outgoing = needed.index_select(0, request.by_owner)
        incoming = self._exchange(outgoing.view(torch.uint8), request.sent, request.received)
        kept = request.by_owner.index_select(0, positions(outgoing))
        by_owner = offsets_of(needed).index_select(0, kept).long()
        sent, by_id = count_by_group(outgoing, request.sent), _inverse(by_owner)
        asked = incoming().view(torch.bool)
        rows = request.local_rows.index_select(0, positions(asked))
        return Request(rows, count_by_group(asked, request.received), sent, by_owner, by_id)

    def answer(self, request: Request, rows: Tensor) -> Callable[[], Tensor]:
        """Start sending this shard's rows. The result waits for this rank's, in its ids' order."""
        if (by_id := request.by_id) is None:
            return lambda: rows
        arrival = self._exchange(rows, request.received, request.sent)
        return lambda: arrival().index_select(0, by_id)

    def give_back(self, request: Request, gradients: Tensor) -> Callable[[], Tensor]:
        """The reverse of `answer`."""
        if request.by_owner is None:
            return lambda: gradients
        outgoing = gradients.index_select(0, request.by_owner)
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


def _inverse(order: Tensor) -> Tensor:
    return torch.empty_like(order).scatter_(0, order, torch.arange(len(order), device=order.device))
