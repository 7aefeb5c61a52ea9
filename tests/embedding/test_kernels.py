"""Both forms of the device lookup's kernels against loops. Without a GPU, Triton interprets."""

from importlib.util import find_spec
from itertools import pairwise, product

import pytest
import torch
from torch.testing import assert_close

from tests.harness import DEVICE, apart

CELLS = 11


def cases():
    """Samples, single fields, list fields, width and factors, of which some are zero."""
    torch.manual_seed(0)
    shapes = [(0, 2, 1, 4), (1, 1, 0, 1), (37, 3, 0, 6), (21, 0, 2, 130), (70, 2, 2, 1)]
    for (samples, singles, lists, width), weighted in product(shapes, (False, True)):
        factors = torch.randn(samples * (singles + lists)).clamp(min=0) if weighted else None
        yield samples, singles, lists, width, factors


def run(kernel, out, *arguments):
    out = out.to(DEVICE)
    kernel(out, *(one.to(DEVICE) if torch.is_tensor(one) else one for one in arguments))
    return out.cpu()


def check_sum_by_slot(kernels):
    for samples, singles, lists, width, factors in cases():
        offsets = torch.cat([torch.zeros(1), torch.randint(6, (samples * lists,))]).long().cumsum(0)
        cells = torch.randint(-1, CELLS, (samples * singles + offsets[-1] + 3,))
        bags, expected = torch.randn(CELLS, width), torch.zeros(samples, singles + lists, width)
        vectors = bags[cells] * (cells >= 0)[:, None]
        for entry in range(samples * singles):
            expected[divmod(entry, singles)] = vectors[entry]
        for number, (start, stop) in enumerate(pairwise(offsets + samples * singles)):
            expected[number // lists, singles + number % lists] = vectors[start:stop].sum(0)
        if factors is not None:
            expected *= factors.view(samples, singles + lists, 1)
        arguments = bags, cells, offsets if lists else None, factors
        out = run(kernels.sum_by_slot, torch.full_like(expected, torch.nan), *arguments)
        assert_close(out, expected)


def check_reduce_by_cell(kernels):
    for samples, singles, lists, width, factors in cases():
        count = samples * (singles + lists)
        values, slots = torch.randn(count, width), torch.randint(count + 2, (2 * count + 1,))
        cells = (torch.rand(len(slots)) ** 4 * CELLS).long().sort().values  # the first is frequent
        cells[cells == 2] = -1
        real = (slots < count) & (cells >= 0)
        for maximum in (False, True) if factors is None else (False,):
            start = torch.full((CELLS + 1, width), -torch.inf if maximum else 0.0)
            expected = start.clone()
            for cell, slot in zip(cells[real], slots[real], strict=True):
                value = values[slot] * (1 if factors is None else factors[slot])
                expected[cell] = (torch.maximum if maximum else torch.add)(expected[cell], value)
            out = run(kernels.reduce_by_cell, start, values, cells, slots, factors, maximum)
            assert_close(out, expected, atol=1e-4, rtol=1e-5)


def check(form):
    if form == "triton":
        from aefs_rec.embedding import triton_kernels as kernels
    else:
        from aefs_rec.embedding import kernels

        kernels._triton_kernels = lambda: None
    check_sum_by_slot(kernels)
    check_reduce_by_cell(kernels)


@pytest.mark.parametrize("form", ["torch", "triton"])
def test_the_kernels_equal_loops(form):
    if form == "triton" and not find_spec("triton"):
        pytest.skip("Triton has no build for this platform")
    apart(check, form)
