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

from aefs_rec.embedding.incidence import sum_by_group
from aefs_rec.parallel.parts import Asked, Owned, split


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
    owned: Owned
    asked: Asked | None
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
