"""Devices for ranks, and memory for tables. None of it needs a GPU."""

from pathlib import Path

import pytest

from aefs_rec.config.training import TrainConfig
from aefs_rec.errors import UserError
from aefs_rec.parallel.meeting import Place
from aefs_rec.parallel.memory import group_limits
from aefs_rec.parallel.plan import TABLE, Hardware, plan_for
from aefs_rec.parallel.world import choose_device

GIB = 2**30
TWO_GPUS = Hardware(ranks=2, ranks_per_host=2, host_memory=100 * GIB, gpu_memory=16 * GIB)


def devices(places, gpus):
    places = [Place(host, visible, host, None) for host, visible in places]
    return [choose_device("auto", rank, places, gpus)[0].index for rank in range(len(places))]


def test_replicas_that_share_a_host_take_different_gpus():
    assert devices([("a", "")] * 2 + [("b", "")] * 2 + [("a", "")] * 2, 4) == [0, 1, 0, 1, 2, 3]
    assert devices([("a", "0,1")] * 2 + [("a", "2,3")] * 2, 2) == [0, 1, 0, 1]


def test_too_few_gpus_are_refused():
    with pytest.raises(UserError, match=r"4 rank\(s\) share a, which has 2 GPU"):
        devices([("a", "")] * 4, 2)


def kernels(rows, memory):
    plan = plan_for(rows, {"main": 32, "aux": 4}, TrainConfig(table_memory=memory), TWO_GPUS)
    return [plan.get_plan_for_module(name)[TABLE].compute_kernel for name in ("main", "aux")]


def test_only_tables_that_do_not_fit_on_the_gpus_go_to_host_memory():
    assert kernels(10**6, "auto") == ["fused", "fused"]
    assert kernels(5 * 10**8, "auto") == ["fused_uvm", "fused"]
    assert kernels(10**6, "host") == ["fused_uvm", "fused_uvm"]


def test_tables_that_fit_nowhere_are_refused():
    with pytest.raises(UserError, match=r"16\.0 GiB free on its GPU\."):
        kernels(5 * 10**8, "device")
    with pytest.raises(UserError, match=r"100\.0 GiB free in host memory"):
        kernels(2 * 10**9, "auto")


def test_a_limit_on_an_enclosing_group_counts(tmp_path):
    (tmp_path / "job/step").mkdir(parents=True)
    (tmp_path / "job/memory.max").write_text("4096\n")
    (tmp_path / "job/step/memory.max").write_text("max\n")
    assert group_limits(tmp_path, Path("job/step")) == [4096]
