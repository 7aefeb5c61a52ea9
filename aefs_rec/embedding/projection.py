"""Each field's rows times that field's matrix, on CPU."""

from itertools import accumulate
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

# A product of fewer multiplications than this is over before other threads have woken.
SMALL_PRODUCT = 1_000_000


def project(rows: Tensor, weight: Tensor, sizes: list[int]) -> Tensor:
    """`rows` is grouped by field, with `sizes` in each; `weight` is [fields, width, outputs]."""
    fields, width, outputs = weight.shape
    if width % 4 or outputs % 4:  # the grouped product wants rows of whole 16 bytes
        rows, weight = F.pad(rows, (0, -width % 4)), F.pad(weight, (0, -outputs % 4, 0, -width % 4))
        return project(rows, weight, sizes)[:, :outputs].contiguous()
    ends = torch.tensor([*accumulate(sizes)], dtype=torch.int32)
    return _Project.apply(rows, weight, ends, len(rows) * width * outputs < SMALL_PRODUCT * fields)


class _Project(torch.autograd.Function):
    """PyTorch's own gradient, but with the same choice of threads."""

    @staticmethod
    def forward(ctx: Any, rows: Tensor, weight: Tensor, ends: Tensor, small: bool) -> Tensor:
        ctx.save_for_backward(rows, weight, ends)
        ctx.small = small
        return _products(rows, weight, ends, small)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, Tensor, None, None]:
        (rows, weight, ends), gradient = ctx.saved_tensors, gradient.contiguous()
        of_rows = _products(gradient, weight.mT, ends, ctx.small)
        return of_rows, _products(rows.T, gradient, ends, ctx.small), None, None


def _products(left: Tensor, right: Tensor, ends: Tensor, small: bool) -> Tensor:
    threads = torch.get_num_threads()
    torch.set_num_threads(1 if small else threads)
    try:
        return F.grouped_mm(left, right, offs=ends)
    finally:
        torch.set_num_threads(threads)
