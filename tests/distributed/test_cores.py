import os

import pytest

from aefs_rec.distributed.process import own_cores
from tests.harness import on_ranks


def cores_within_and_after(world):
    with own_cores(world):
        within = os.sched_getaffinity(0)
    return within, os.sched_getaffinity(0), world.device.type


def test_cpu_ranks_divide_the_cores_and_give_them_back():
    cores = os.sched_getaffinity(0)
    (first, after, device), (second, _, _) = on_ranks(2, cores_within_and_after)
    if device != "cpu" or len(cores) < 2:
        pytest.skip("needs CPU ranks and two cores")
    assert first | second == cores == after
    assert not first & second
