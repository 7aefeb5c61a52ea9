"""The rows of a history's items, behind the two products that attention needs."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from aefs_rec.embedding.inverse_index import bag_sums

NARROW = 16
"""Up to this width, rows are held column by column, so that a CPU vectorises over the items."""


@dataclass(frozen=True)
class Items:
    rows: Tensor
    """[samples, items, width]"""

    def dot(self, query: Tensor) -> Tensor:
        """[samples, items], from [samples, width]."""
        if self.rows.shape[2] <= NARROW:
            return (self.rows * query.unsqueeze(1)).sum(2)
        return query.unsqueeze(1).bmm(self.rows.mT).squeeze(1)

    def sum(self, weights: Tensor) -> Tensor:
        """[samples, width], from [samples, items]."""
        if self.rows.shape[2] <= NARROW:
            return (self.rows * weights.unsqueeze(2)).sum(1)
        return weights.unsqueeze(1).bmm(self.rows).squeeze(1)


class Rows:
    """A lookup's [bags, width], read by [samples, items] bags. The bag -1 is a row of zeros."""

    def __init__(self, bags: Tensor) -> None:
        self._bags, self._width = bags, bags.shape[1]
        if not torch.compiler.is_exporting():
            self._padded = (
                F.pad(bags.T, (1, 0)) if self._width <= NARROW else F.pad(bags, (0, 0, 1, 0))
            )

    def at(self, index: Tensor) -> Tensor:
        """[samples, items, width]"""
        if torch.compiler.is_exporting():  # a graph's tables end in a row of zeros
            return self._bags[index]
        flat, width = (index + 1).flatten(), self._width
        if width > NARROW:
            return self._padded.index_select(0, flat).view(*index.shape, width)
        columns = self._padded.gather(1, flat.expand(width, -1))
        return columns.view(width, *index.shape).permute(1, 2, 0)

    def items(self, index: Tensor) -> Items:
        if not (self._width > NARROW and index.is_cpu and self._bags.requires_grad):
            return Items(self.at(index))
        with torch.no_grad():
            rows = self.at(index)
        flat = index.numpy().ravel()
        # Sorting keys with their positions packed in is several times as fast as an argsort.
        held = np.flatnonzero(flat >= 0)
        entries = np.sort(flat[held] << 32 | held) & 0xFFFFFFFF
        offsets = np.append(0, np.bincount(flat[held], minlength=len(self._bags)).cumsum())
        by_bag = map(torch.from_numpy, (entries, entries // index.shape[1], offsets))
        return _DistinctItems(rows, self._bags, *by_bag)


@dataclass(frozen=True)
class _DistinctItems(Items):
    """Gives the bags their gradient as weighted sums, with no tensor of one for each item."""

    bags: Tensor
    entries: Tensor
    samples: Tensor
    """Both in the order of their bags: each item's place in [samples * items], and its sample."""
    offsets: Tensor

    def dot(self, query: Tensor) -> Tensor:
        return _BagGradient.apply(super().dot(query), self.bags, self, None, query.detach())

    def sum(self, weights: Tensor) -> Tensor:
        return _BagGradient.apply(super().sum(weights), self.bags, self, weights.detach(), None)


class _BagGradient(torch.autograd.Function):
    """Passes a product through. Its gradient stands for whichever of its operands is None."""

    @staticmethod
    def forward(
        ctx: Any, product: Tensor, bags: Tensor, items: _DistinctItems, *operands: Tensor | None
    ) -> Tensor:
        ctx.items, ctx.operands = items, operands
        return product.view_as(product)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        weights, vectors = (gradient if one is None else one for one in ctx.operands)
        items = ctx.items
        of_bags = bag_sums(
            vectors.contiguous(), items.samples, items.offsets, weights.take(items.entries)
        )
        return gradient, of_bags, None, None, None
