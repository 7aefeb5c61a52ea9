"""The one thing that a model needs to know about ranks: how to add up over them."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

_group: ContextVar[dist.ProcessGroup | None] = ContextVar("group", default=None)


@contextmanager
def among(group: dist.ProcessGroup | None) -> Iterator[None]:
    """Within this, and on this thread, the ranks are those of `group`, not all."""
    before = _group.set(group)
    try:
        yield
    finally:
        _group.reset(before)


class _SumOverRanks(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, local: Tensor) -> Tensor:
        total = local.clone(memory_format=torch.contiguous_format)
        dist.all_reduce(total, group=_group.get())
        return total

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Tensor:
        return _SumOverRanks.apply(gradient)


def sum_over_ranks(local: Tensor) -> Tensor:
    """Differentiable. Every rank must make the same calls in the same order."""
    if not dist.is_initialized() or dist.get_world_size(_group.get()) == 1:
        return local
    return _SumOverRanks.apply(local)
