"""One vector for each sample and field, behind the few operations that backbones need."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cache, cached_property
from itertools import accumulate
from typing import Any, Protocol

import torch
import torch.nn.functional as F
from torch import Tensor

from aefs_rec.embedding.inverse_index import InverseIndex

# Below this many samples, one product for all fields beats a product for each.
FEW_SAMPLES = 48
# Gathering and adding a value takes as long as about this many multiplications in a product.
GATHER_COST = 8


@cache
def constant(make: Callable[[int], Tensor], count: int, device: torch.device) -> Tensor:
    """`make(count)` without a launch. Copied from the host once, so any stream may read it."""
    with torch.inference_mode(False):
        return make(count).to(device)


class Vectors(Protocol):
    """Stands for a [samples, fields, width] tensor."""

    @property
    def fields(self) -> int: ...

    def linear(self, weight: Tensor, onto: Tensor) -> Tensor:
        """[samples, outputs]: the product with a [fields, width, outputs] weight, added `onto`."""

    def pair_products(self, scale: float, onto: Tensor) -> Tensor:
        """[samples]: `scale` times the dot products of all pairs of fields, added `onto`."""

    def dense(self) -> Tensor:
        """The tensor itself."""

    def scaled(self, gates: Tensor) -> "Vectors":
        """Each vector times its gate in [samples, fields]."""

    def filled(self, fields: Tensor, values: Tensor) -> "Vectors":
        """With [samples, len(fields), width] in these fields' slots. Either is zero in each."""


@dataclass(frozen=True)
class DenseVectors:
    """Vectors that are held as they are."""

    values: Tensor

    @property
    def fields(self) -> int:
        return self.values.shape[1]

    def linear(self, weight: Tensor, onto: Tensor) -> Tensor:
        return onto.addmm(self.values.flatten(1), weight.flatten(0, 1))

    def pair_products(self, scale: float, onto: Tensor) -> Tensor:
        return _PairProducts.apply(self.values, scale, onto.to(self.values.dtype))

    def dense(self) -> Tensor:
        return self.values

    def scaled(self, gates: Tensor) -> "DenseVectors":
        return DenseVectors(self.values * gates.unsqueeze(2))

    def filled(self, fields: Tensor, values: Tensor) -> "DenseVectors":
        return DenseVectors(self.values.index_add(1, fields, values))


class _PairProducts(torch.autograd.Function):
    """Half of each vector's product with the sum of the others, which is also its gradient."""

    @staticmethod
    def forward(ctx: Any, values: Tensor, scale: float, onto: Tensor) -> Tensor:
        others = values.sum(1, keepdim=True) - values
        ctx.save_for_backward(others)
        ctx.scale = scale
        left, right = values.flatten(1).unsqueeze(1), others.flatten(1).unsqueeze(2)
        # With `out`, autocast leaves it in float32.
        total = values.new_empty(values.shape[0], 1, 1)
        return torch.baddbmm(onto[:, None, None], left, right, alpha=scale / 2, out=total).view(-1)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, Tensor]:
        (others,), zero = ctx.saved_tensors, constant(torch.zeros, 1, gradient.device)
        return zero.addcmul(others, gradient[:, None, None], value=ctx.scale), None, gradient


@dataclass(frozen=True)
class DistinctVectors:
    """Vectors that are held once for each distinct row. A slot without a row is zero."""

    bags: Tensor
    """What the tables answered, grouped by field."""
    field_bags: list[int]
    pooling: InverseIndex | None
    """From the bags to the slots' rows, if those differ."""
    slot_rows: list[int]
    slots: InverseIndex
    weights: Tensor | None
    """[samples * fields]"""

    @property
    def fields(self) -> int:
        return len(self.slot_rows)

    @cached_property
    def rows(self) -> Tensor:
        return self.bags if self.pooling is None else self.pooling.sum(self.bags)

    @cached_property
    def sums(self) -> Tensor:
        """[samples, width]"""
        return self.slots.sum(self.rows, self.weights, self.fields)

    def linear(self, weight: Tensor, onto: Tensor) -> Tensor:
        if len(self.slots.slot_offsets) <= FEW_SAMPLES * self.fields:
            return DenseVectors(self.dense()).linear(weight, onto)
        # Lists of few distinct ids are cheaper to multiply before they are summed.
        spared = (sum(self.slot_rows) - len(self.bags)) * self.bags.shape[1]
        if self.pooling is not None and spared > GATHER_COST * len(self.pooling.row):
            projected = self.pooling.sum(project(self.bags, weight, self.field_bags))
        else:
            projected = project(self.rows, weight, self.slot_rows)
        return self.slots.sum(projected, self.weights, self.fields).add_(onto)

    def pair_products(self, scale: float, onto: Tensor) -> Tensor:
        squares = self.rows.square().sum(1, keepdim=True)
        weights = None if self.weights is None else self.weights.square()
        squares = self.slots.sum(squares, weights, self.fields).squeeze(1)
        return onto.add(self.sums.square().sum(1) - squares, alpha=scale / 2)

    def dense(self) -> Tensor:
        vectors = self.slots.sum(self.rows, self.weights)
        return vectors.view(-1, self.fields, self.bags.shape[1])

    def scaled(self, gates: Tensor) -> "DistinctVectors":
        gates = gates.flatten()
        return replace(self, weights=gates if self.weights is None else self.weights * gates)

    def filled(self, fields: Tensor, values: Tensor) -> "FilledVectors":
        return FilledVectors(self, fields, DenseVectors(values))


@dataclass(frozen=True)
class FilledVectors:
    """Distinct rows, and a few fields that have a vector for each sample."""

    distinct: DistinctVectors
    own_fields: Tensor
    own: DenseVectors

    @property
    def fields(self) -> int:
        return self.distinct.fields

    def linear(self, weight: Tensor, onto: Tensor) -> Tensor:
        own = self.own.linear(weight.index_select(0, self.own_fields), onto)
        return self.distinct.linear(weight, own)

    def pair_products(self, scale: float, onto: Tensor) -> Tensor:
        between = (self.distinct.sums * self.own.values.sum(1)).sum(1)
        within = self.own.pair_products(scale, self.distinct.pair_products(scale, onto))
        return within.add(between, alpha=scale)

    def dense(self) -> Tensor:
        return self.distinct.dense().index_add(1, self.own_fields, self.own.values)

    def scaled(self, gates: Tensor) -> "FilledVectors":
        own = self.own.scaled(gates.index_select(1, self.own_fields))
        return FilledVectors(self.distinct.scaled(gates), self.own_fields, own)

    def filled(self, fields: Tensor, values: Tensor) -> DenseVectors:
        return DenseVectors(self.dense()).filled(fields, values)


# A product of fewer multiplications than this is over before other threads have woken.
SMALL_PRODUCT = 1_000_000


def project(rows: Tensor, weight: Tensor, sizes: list[int]) -> Tensor:
    """`rows` is grouped by field, with `sizes` in each; `weight` is [fields, width, outputs]."""
    fields, width, outputs = weight.shape
    if not len(rows):  # the grouped product refuses the strides of NumPy's empty arrays
        return rows @ weight[0]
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
