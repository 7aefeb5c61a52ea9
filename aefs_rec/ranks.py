"""The one thing that a model needs to know about ranks: how to add up over them."""

from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor


class _SumOverRanks(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, local: Tensor) -> Tensor:
        total = local.clone(memory_format=torch.contiguous_format)
        dist.all_reduce(total)
        return total

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Tensor:
        return _SumOverRanks.apply(gradient)


def sum_over_ranks(local: Tensor) -> Tensor:
    """Differentiable. Every rank must make the same calls in the same order."""
    if not dist.is_initialized() or dist.get_world_size() == 1:
        return local
    return _SumOverRanks.apply(local)
