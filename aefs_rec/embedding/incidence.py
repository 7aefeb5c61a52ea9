"""Which distinct rows each slot holds: a sparse matrix, stored by slot and by row."""

from dataclasses import dataclass, replace
from itertools import accumulate
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from torch import Tensor


def positions(mask: Tensor) -> Tensor:
    """Where a flat mask is true."""
    if mask.is_cpu:  # NumPy takes a fraction of the time
        return torch.from_numpy(np.flatnonzero(mask.numpy()))
    return mask.nonzero().squeeze(1)


def offsets_of(lengths: Tensor) -> Tensor:
    """0, then the running total."""
    return F.pad(lengths.cumsum(0, dtype=torch.int32), (1, 0))


def count_by_group(mask: Tensor, sizes: list[int]) -> list[int]:
    """How often a flat mask is true in each of its consecutive groups."""
    bounds = torch.tensor([0, *accumulate(sizes)], device=mask.device)
    return offsets_of(mask).index_select(0, bounds).diff().tolist()


@dataclass(frozen=True)
class Incidence:
    """Entries that each put one distinct row into one slot.

    Holding both orders makes the backward pass the same fast kernel as the forward one, where
    PyTorch's own would sort the entries at every step.
    """

    full: bool
    """Whether every slot holds exactly one entry, which allows short cuts."""
    row: Tensor
    """Each entry's row, in slot order."""
    slot: Tensor
    """Each entry's slot, ascending."""
    slot_offsets: Tensor
    slot_by_row: Tensor
    """Each entry's slot, in row order."""
    row_offsets: Tensor

    @classmethod
    def of(
        cls, keys: NDArray[np.int64], lengths: NDArray[np.int32] | None = None
    ) -> tuple["Incidence", NDArray[np.int64]]:
        """Remove the duplicates from `keys`; also returns the distinct ones, ascending.

        Each slot holds `lengths` consecutive keys, or else one.
        """
        count = len(keys)
        entries = np.arange(count, dtype=np.int32)
        # Sorting keys with their positions packed in is several times as fast as an argsort.
        bits = count.bit_length()
        packed = keys << bits
        packed |= entries
        packed.sort()
        order = packed & ((1 << bits) - 1)
        packed >>= bits
        is_first = np.ones(count + 1, dtype=bool)
        np.not_equal(packed[1:], packed[:-1], out=is_first[1:count])
        row_offsets = np.flatnonzero(is_first)
        row = np.empty(count, dtype=np.int32)
        row[order] = np.repeat(entries[: len(row_offsets) - 1], np.diff(row_offsets))
        if lengths is None:
            slot, slot_by_row, slot_offsets = entries, order, np.arange(count + 1, dtype=np.int32)
        else:
            slot = np.repeat(np.arange(len(lengths), dtype=np.int32), lengths)
            slot_by_row, slot_offsets = slot.take(order), np.append(0, lengths.cumsum())
        arrays = (row, slot, slot_offsets, slot_by_row, row_offsets)
        tensors = (torch.from_numpy(array.astype(np.int32, copy=False)) for array in arrays)
        return cls(lengths is None, *tensors), packed.take(row_offsets[:-1])

    def keep(self, slots: Tensor) -> tuple["Incidence", Tensor]:
        """Empty the slots outside a mask, and drop the rows that no slot holds any more.

        Also returns the mask of the rows that stay.
        """
        kept = positions(slots if self.full else slots.index_select(0, self.slot))
        stays_by_row = slots.index_select(0, self.slot_by_row)
        row_lengths = offsets_of(stays_by_row).index_select(0, self.row_offsets).diff()
        used = row_lengths > 0
        return Incidence(
            full=False,
            row=offsets_of(used).index_select(0, self.row.index_select(0, kept)),
            slot=self.slot.index_select(0, kept),
            slot_offsets=offsets_of(slots if self.full else self.slot_offsets.diff() * slots),
            slot_by_row=self.slot_by_row.index_select(0, positions(stays_by_row)),
            row_offsets=offsets_of(row_lengths.index_select(0, positions(used))),
        ), used

    def renumber(self, slots: Tensor) -> "Incidence":
        """Remove the slots outside a mask, which must be empty."""
        number = offsets_of(slots)
        return replace(
            self,
            slot=number.index_select(0, self.slot),
            slot_offsets=offsets_of(self.slot_offsets.diff().index_select(0, positions(slots))),
            slot_by_row=number.index_select(0, self.slot_by_row),
        )

    def sum(self, rows: Tensor, weights: Tensor | None = None, group: int = 1) -> Tensor:
        """The sum of `rows` over each `group` consecutive slots, with a weight for each slot."""
        if self.full and group == 1 and weights is None:
            sums = rows.detach().index_select(0, self.row)
        else:
            sums = _bag_sums(
                rows.detach(),
                self.row,
                self.slot_offsets[::group].contiguous(),
                None if weights is None else weights.index_select(0, self.slot),
            )
        return _RowGradient.apply(sums, rows, self, weights, group) if rows.requires_grad else sums

    def row_maximum(self, values: Tensor) -> Tensor:
        """For each row, the greatest of its slots' values."""
        by_row = values.index_select(0, self.slot_by_row)
        return torch.segment_reduce(by_row, "max", offsets=self.row_offsets, unsafe=True)


def _quotient(values: Tensor, divisor: int) -> Tensor:
    # NumPy's integer division is vectorised, and ten times as fast.
    return torch.from_numpy(values.numpy() // divisor) if values.is_cpu else values // divisor


def _bag_sums(source: Tensor, index: Tensor, offsets: Tensor, weights: Tensor | None) -> Tensor:
    if len(index) == 0:  # stays in the graph, so that every rank runs the same backward pass
        zero = 0 if weights is None else weights.sum()
        return source.new_zeros(len(offsets) - 1, source.shape[1]) + zero
    return F.embedding_bag(
        index, source, offsets, mode="sum", per_sample_weights=weights, include_last_offset=True
    )


class _RowGradient(torch.autograd.Function):
    """Passes the sums through, and gives the rows their gradient by the transposed sum."""

    @staticmethod
    def forward(
        ctx: Any, sums: Tensor, rows: Tensor, by: Incidence, weights: Tensor | None, group: int
    ) -> Tensor:
        ctx.by, ctx.group = by, group
        ctx.weights = None if weights is None else weights.detach()
        ctx.mark_dirty(sums)
        return sums

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, Tensor, None, None, None]:
        slots = ctx.by.slot_by_row
        gradient = gradient.contiguous()
        of_rows = _bag_sums(
            gradient,
            slots if ctx.group == 1 else _quotient(slots, ctx.group),
            ctx.by.row_offsets,
            None if ctx.weights is None else ctx.weights.index_select(0, slots),
        )
        return gradient, of_rows, None, None, None
