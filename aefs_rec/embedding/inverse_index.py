"""Which distinct rows each slot holds, on CPU: a sparse matrix, stored by slot and by row."""

from dataclasses import dataclass, replace
from itertools import accumulate
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from torch import Tensor


def positions(mask: Tensor) -> Tensor:
    """Where a flat mask is true. NumPy takes a fraction of torch's time."""
    return torch.from_numpy(np.flatnonzero(mask.numpy()))


def repeated(values: Tensor, counts: Tensor) -> Tensor:
    return torch.from_numpy(values.numpy().repeat(counts.numpy()))


def offsets_of(lengths: Tensor) -> Tensor:
    """0, then the running total."""
    return torch.constant_pad_nd(lengths.cumsum(0, dtype=torch.int32), (1, 0))


def sum_by_group(counts: Tensor, sizes: list[int]) -> list[int]:
    """The total of each consecutive group of counts, or of a mask."""
    bounds = torch.tensor([0, *accumulate(sizes)])
    return offsets_of(counts).index_select(0, bounds).diff().tolist()


@dataclass(frozen=True)
class InverseIndex:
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
    def of_columns(cls, keys: NDArray) -> tuple["InverseIndex", NDArray[np.int64], list[int]]:
        """A slot for each of [samples, fields] keys, with duplicates removed from each column.

        Also returns the distinct keys, ascending within each column, and each column's number.
        """
        samples, fields = keys.shape
        row, order, row_offsets, distinct = _distinct(keys)
        slots = np.arange(keys.size + 1, dtype=np.int32)
        tensors = _as_indexes(row, slots[:-1], slots, order, row_offsets)
        counts = np.diff(row_offsets.searchsorted(np.arange(fields + 1) * samples))
        return cls(True, *tensors), distinct, counts.tolist()

    @classmethod
    def of_lists(cls, keys: NDArray, lengths: NDArray) -> tuple["InverseIndex", NDArray[np.int64]]:
        """A slot for each `lengths` consecutive keys. Also returns the distinct keys, ascending."""
        row, order, row_offsets, distinct = _distinct(keys[:, None])
        slot = np.repeat(np.arange(len(lengths), dtype=np.int32), lengths)
        slot_offsets = np.append(0, lengths.cumsum())
        tensors = _as_indexes(row, slot, slot_offsets, slot.take(order), row_offsets)
        return cls(False, *tensors), distinct

    def keep(self, slots: Tensor, rows: Tensor | None = None) -> tuple["InverseIndex", Tensor]:
        """Empty the slots outside a mask, and drop the rows that no slot holds any more, and any
        outside the mask `rows`. Also returns the mask of the rows that stay."""
        stays = slots if self.full else slots.index_select(0, self.slot)
        stays_by_row = slots.index_select(0, self.slot_by_row)
        if rows is not None:
            stays = stays & rows.index_select(0, self.row)
            stays_by_row &= repeated(rows, self.row_offsets.diff())
        kept, before = positions(stays), offsets_of(stays)
        row_lengths = offsets_of(stays_by_row).index_select(0, self.row_offsets).diff()
        used = row_lengths > 0
        return InverseIndex(
            full=False,
            row=offsets_of(used).index_select(0, self.row.index_select(0, kept)),
            slot=self.slot.index_select(0, kept),
            slot_offsets=before if self.full else before.index_select(0, self.slot_offsets),
            slot_by_row=self.slot_by_row.index_select(0, positions(stays_by_row)),
            row_offsets=offsets_of(row_lengths.index_select(0, positions(used))),
        ), used

    def renumber(self, slots: Tensor) -> "InverseIndex":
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
            # NumPy copies narrow rows three times as fast.
            sums = torch.from_numpy(rows.detach().numpy().take(self.row.numpy(), axis=0))
        else:
            sums = bag_sums(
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


def _distinct(keys: NDArray) -> tuple[NDArray, NDArray, NDArray, NDArray[np.int64]]:
    """Numbers the distinct keys of each column in turn.

    Returns each key's number, the order that sorts them by it, where each number starts in that
    order, and the distinct keys.
    """
    order, starts, distinct = runs_of(keys)
    numbers = np.empty(keys.size, dtype=np.int32)
    numbers[order] = np.repeat(np.arange(len(distinct), dtype=np.int32), np.diff(starts))
    return numbers, order, starts, distinct


def runs_of(keys: NDArray) -> tuple[NDArray, NDArray, NDArray[np.int64]]:
    """The order that sorts each column in turn, where each run of equals starts, and its key."""
    entries, columns = keys.shape
    # Sorting keys with their positions packed in is several times as fast as an argsort.
    bits = max(entries - 1, 0).bit_length()
    dtype = np.uint32 if int(keys.max(initial=0)) << bits < 2**32 else np.uint64
    packed: NDArray = keys.T.astype(dtype, order="C")
    packed <<= bits
    packed |= np.arange(entries, dtype=dtype)
    packed.sort()
    order = (packed & ((1 << bits) - 1)).astype(np.int64)
    order *= columns
    order += np.arange(columns)[:, None]
    packed >>= bits
    ascending, is_first = packed.ravel(), np.ones(keys.size + 1, dtype=bool)
    np.not_equal(ascending[1:], ascending[:-1], out=is_first[1 : keys.size])
    is_first[:: max(entries, 1)] = True
    starts = np.flatnonzero(is_first)
    return order.ravel(), starts, ascending[starts[:-1]].astype(np.int64)


def _as_indexes(*arrays: NDArray) -> list[Tensor]:
    return [torch.from_numpy(array.astype(np.int32, copy=False)) for array in arrays]


def bag_sums(
    source: Tensor, index: Tensor, offsets: Tensor, weights: Tensor | None = None
) -> Tensor:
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
        ctx: Any, sums: Tensor, rows: Tensor, by: InverseIndex, weights: Tensor | None, group: int
    ) -> Tensor:
        ctx.by, ctx.group = by, group
        ctx.weights = None if weights is None else weights.detach()
        ctx.mark_dirty(sums)
        return sums

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, Tensor, None, None, None]:
        slots = ctx.by.slot_by_row
        gradient = gradient.contiguous()
        of_rows = bag_sums(
            gradient,
            # NumPy's integer division is vectorised, and ten times as fast.
            slots if ctx.group == 1 else torch.from_numpy(slots.numpy() // ctx.group),
            ctx.by.row_offsets,
            None if ctx.weights is None else ctx.weights.index_select(0, slots),
        )
        return gradient, of_rows, None, None, None
