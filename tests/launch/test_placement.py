"""Devices for ranks, and memory for tables. None of it needs a GPU."""

import gc
import weakref
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

from aefs_rec.config.training import TrainConfig
from aefs_rec.distributed.planner import TABLE, Hardware, group_limits, plan_for, plan_tables
from aefs_rec.distributed.rendezvous import RankInfo
from aefs_rec.distributed.store import TrainerStore
from aefs_rec.distributed.world import choose_devices
from aefs_rec.errors import UserError
from tests.harness import on_ranks

GIB = 2**30
TWO_GPUS = Hardware(ranks=2, ranks_per_host=2, host_memory=100 * GIB, gpu_memory=16 * GIB)


def devices(*places):
    """Each place is a host, a letter for each GPU that the rank sees, and any current GPU."""
    ranks = [RankInfo(host, tuple(gpus), *current) for host, gpus, *current in places]
    return [device.index for device in choose_devices("auto", ranks)]


def test_ranks_stay_on_the_gpus_that_their_caller_chose():
    assert devices(("a", "PQRS", 2)) == [2]
    assert devices(("a", "PQRS", 3), ("a", "PQRS", 1)) == [3, 1]


def test_replicas_that_share_a_host_take_different_gpus():
    a, b = ("a", "PQRS"), ("b", "WXYZ")
    assert devices(a, a, b, b, a, a) == [0, 1, 0, 1, 2, 3]
    assert devices(*[("a", "PQ")] * 2, *[("a", "RS")] * 2) == [0, 1, 0, 1]


def test_too_few_gpus_are_refused():
    with pytest.raises(UserError, match=r"4 rank\(s\) share a, which has 2 GPU"):
        devices(*[("a", "PQ")] * 4)
    with pytest.raises(UserError, match="share b, which has 0 GPU"):
        devices(("a", "PQ"), ("b", ""))


def test_each_shard_is_planned_for_the_gpu_that_its_rank_took():
    ranks = [(100 * GIB, 16 * GIB, 2, torch.device("cuda", index)) for index in (0, 0, 1)]
    world = SimpleNamespace(
        size=3, local_size=2, ranks_on_host=2, device=torch.device("cpu"), gather=lambda _: ranks
    )
    table = plan_tables(9000, {"main": 4}, TrainConfig(), world).get_plan_for_module("main")[TABLE]
    placements = [str(shard.placement) for shard in table.sharding_spec.shards]
    assert placements == ["rank:0/cuda:0", "rank:1/cuda:0", "rank:2/cuda:1"]


def tables_outlive_their_model(world):
    gc.disable()
    earlier = weakref.ref(
        TrainerStore(9000, {"main": 4}, TrainConfig(), world).sharded.module["main"]
    )
    plan_tables(9000, {"main": 4}, TrainConfig(), world)
    return earlier() is not None


def test_an_earlier_models_tables_are_freed_before_the_next_are_planned():
    assert on_ranks(1, tables_outlive_their_model) == [False]


def kernels(rows, memory, optimizer="rowwise-adagrad", widths=(32, 4)):
    config = TrainConfig(table_memory=memory, table_optimizer=optimizer)
    plan = plan_for(rows, dict(zip(("main", "aux"), widths, strict=True)), config, TWO_GPUS)
    return [plan.get_plan_for_module(name)[TABLE].compute_kernel for name in ("main", "aux")]


def test_only_tables_that_do_not_fit_on_the_gpus_go_to_host_memory():
    assert kernels(10**6, "auto") == ["fused", "fused"]
    assert kernels(5 * 10**8, "auto") == ["fused_uvm", "fused"]
    assert kernels(10**6, "host") == ["fused_uvm", "fused_uvm"]


def test_the_optimizers_state_counts_where_it_is_kept():
    assert kernels(15 * 10**7, "auto", "sgd") == ["fused", "fused"]
    assert kernels(15 * 10**7, "auto", "adam") == ["fused_uvm", "fused"]
    assert kernels(16 * 10**8, "auto", "sgd", (8, 4)) == ["fused_uvm", "fused"]
    assert kernels(16 * 10**8, "auto", widths=(8, 4)) == ["fused_uvm", "fused_uvm"]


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
