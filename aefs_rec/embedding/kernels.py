"""The device lookup's two passes over its entries, as torch ops. GPUs run them in Triton.

Entries are in *slot order*: the single ids sample by sample, then the lists sample by sample, and
then padding. A slot is a position in the flat [samples, fields]; padding has one beyond them.
An entry whose cell is -1 is left out.
"""

import logging
from collections.abc import Callable
from functools import cache, partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

logger = logging.getLogger(__name__)


def _sum_by_slot(
    out: Tensor, bags: Tensor, cells: Tensor, list_offsets: Tensor | None, factors: Tensor | None
) -> None:
    """Sets `out`, [samples, fields, width], to the sum of each slot's bags times its factor.

    `cells` is each entry's bag. `list_offsets` counts from the first entry of the first list.
    """
    samples, fields, width = out.shape
    if not samples:
        return
    singles = fields if list_offsets is None else fields - (len(list_offsets) - 1) // samples
    bags, cells = F.pad(bags, (0, 0, 1, 0)), cells + 1
    of_singles, of_lists = cells[: samples * singles], cells[samples * singles :]
    out[:, :singles] = bags.index_select(0, of_singles).view(samples, singles, width)
    if list_offsets is not None:  # the last sum is the padding's
        sums = F.embedding_bag(of_lists, bags, list_offsets, mode="sum")
        out[:, singles:] = sums[:-1].view(samples, -1, width)
    if factors is not None:
        out *= factors.view(samples, fields, 1)


def _reduce_by_cell(
    out: Tensor, values: Tensor, cells: Tensor, slots: Tensor, factors: Tensor | None, maximum: bool
) -> None:
    """Adds each entry's row of `values`, [slots, width], times its slot's factor, to its cell's row
    of `out`, or keeps the `maximum` there. It is fastest if equal cells lie together."""
    if factors is not None:
        values = values * factors.unsqueeze(1)
    padded = F.pad(values, (0, 0, 0, 1), value=-torch.inf if maximum else 0.0)
    parts = padded.index_select(0, slots.clamp(max=len(values)).where(cells >= 0, len(values)))
    cells = cells.clamp(min=0)
    if maximum:
        out.scatter_reduce_(0, cells.unsqueeze(1).expand_as(parts), parts, "amax")
    else:
        out.index_add_(0, cells, parts)


@cache
def _triton_kernels() -> Any:
    try:
        from aefs_rec.embedding import triton_kernels

        triton_kernels.start()
    except Exception as error:  # Triton builds its launcher with whatever C compiler it finds
        logger.warning("Triton does not work here, so lookups are slower: %s", error)
        return None
    return triton_kernels


def _on_gpu(plain: Callable[..., None], name: str, *arguments: Any) -> None:
    getattr(_triton_kernels(), name, plain)(*arguments)


_library = torch.library.Library("aefs", "DEF")


def _define(plain: Callable[..., None]) -> Callable[..., None]:
    name = plain.__name__.lstrip("_")
    _library.define(torch.library.infer_schema(plain, mutates_args=["out"], op_name=name))
    _library.impl(name, plain, "CompositeExplicitAutograd")
    _library.impl(name, partial(_on_gpu, plain, name), "CUDA")
    return getattr(torch.ops.aefs, name).default


sum_by_slot, reduce_by_cell = _define(_sum_by_slot), _define(_reduce_by_cell)
