"""`kernels` for GPUs. Neither makes a vector for each entry, and both pass over skipped slots."""

import triton
import triton.language as tl
from torch import Tensor

TILE = 1024
"""The numbers that a program holds at a time: many narrow rows, or a few wide ones."""
RUN = 16
"""A thread sums this many entries before it adds them to their cell, so that a frequent id costs
neither a long loop nor an atomic addition for each occurrence."""


def start() -> None:
    """Raises unless Triton can build and load a kernel."""
    triton.runtime.driver.active.get_current_target()


def _tile(width: int) -> tuple[int, int]:
    columns = min(triton.next_power_of_2(width), 128)
    return min(TILE // columns, 128), columns


def sum_by_slot(
    out: Tensor, bags: Tensor, cells: Tensor, list_offsets: Tensor | None, factors: Tensor | None
) -> None:
    samples, fields, width = out.shape
    if samples:
        lists = 0 if list_offsets is None else (len(list_offsets) - 1) // samples
        rows, columns = _tile(width)
        grid = triton.cdiv(samples, rows) * fields, triton.cdiv(width, columns)
        tensors = out, bags.contiguous(), cells, list_offsets, factors
        _sum_by_slot[grid](*tensors, samples, fields, lists, width, rows, columns)


def reduce_by_cell(
    out: Tensor, values: Tensor, cells: Tensor, slots: Tensor, factors: Tensor | None, maximum: bool
) -> None:
    count, width = values.shape
    if count:
        rows, columns = _tile(width)
        grid = triton.cdiv(len(cells), rows * RUN), triton.cdiv(width, columns)
        tensors = out, values.contiguous(), cells, slots, factors
        _reduce_by_cell[grid](*tensors, len(cells), count, maximum, width, rows, columns, RUN)


# Without these exemptions, each new size or alignment could be compiled for in the middle of a run.
@triton.jit(
    do_not_specialize=["samples", "fields", "lists"], do_not_specialize_on_alignment=["factors"]
)
def _sum_by_slot(
    out: tl.tensor, bags: tl.tensor, cells: tl.tensor, list_offsets: tl.tensor, factors: tl.tensor,
    samples: tl.int32, fields: tl.int32, lists: tl.int32,
    WIDTH: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
) -> None:  # fmt: skip
    # A program takes one field of some samples, whose lists are about equally long.
    field, singles = tl.program_id(0) % fields, fields - lists
    sample = (tl.program_id(0) // fields).to(tl.int64) * ROWS + tl.arange(0, ROWS)
    column = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    slot, real = sample * fields + field, sample < samples
    first, length = sample * singles + field, real.to(tl.int32)
    if list_offsets is not None:  # noqa: SIM102 (this one is decided when compiling)
        if field >= singles:
            bounds = list_offsets + sample * lists + (field - singles)
            first = tl.load(bounds, real, 0)
            length = (tl.load(bounds + 1, real, 0) - first).to(tl.int32)
            first += samples.to(tl.int64) * singles
    if factors is not None:
        factor = tl.load(factors + slot, real, 0.0)
        length = tl.where(factor != 0, length, 0)
    total = tl.zeros((ROWS, COLUMNS), tl.float32)
    longest, position = tl.max(length), 0
    while position < longest:
        for ahead in tl.static_range(2):  # two loads are then in flight
            cell = tl.load(cells + first + position + ahead, position + ahead < length, -1)[:, None]
            total += tl.load(bags + cell * WIDTH + column, (cell >= 0) & (column < WIDTH), 0.0)
        position += 2
    if factors is not None:
        total *= factor[:, None]
    tl.store(out + slot[:, None] * WIDTH + column, total, real[:, None] & (column < WIDTH))


@triton.jit(do_not_specialize=["entries", "count"], do_not_specialize_on_alignment=["factors"])
def _reduce_by_cell(
    out: tl.tensor, values: tl.tensor, cells: tl.tensor, slots: tl.tensor, factors: tl.tensor,
    entries: tl.int32, count: tl.int32, MAXIMUM: tl.constexpr,
    WIDTH: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr, RUN: tl.constexpr,
) -> None:  # fmt: skip
    first = (tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]) * RUN
    column = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    nothing: tl.constexpr = float("-inf") if MAXIMUM else 0.0
    total = tl.full((ROWS, COLUMNS), nothing, tl.float32)
    any_held = tl.zeros((ROWS, 1), tl.int1)
    cell = tl.load(cells + first, first < entries, -1)
    for position in range(RUN):
        entry = first + position
        slot = tl.load(slots + entry, entry < entries, count)
        following = tl.load(cells + entry + 1, (entry + 1 < entries) & (position + 1 < RUN), -1)
        held = (slot < count) & (cell >= 0)
        if factors is not None:
            factor = tl.load(factors + slot, held, 0.0)
            held &= factor != 0
        value = tl.load(values + slot * WIDTH + column, held & (column < WIDTH), nothing)
        if factors is not None:
            value *= factor
        any_held |= held
        ends = following != cell
        target, due = out + cell * WIDTH + column, ends & any_held & (column < WIDTH)
        if MAXIMUM:
            total = tl.maximum(total, value)
            tl.atomic_max(target, total, due, sem="relaxed")
        else:
            total += value
            tl.atomic_add(target, total, due, sem="relaxed")
        total, any_held, cell = tl.where(ends, nothing, total), any_held & ~ends, following
