"""The driver of `make gpu-check`, and stock's placement on GPUs. None of it needs a GPU."""

import json
import time

import psutil
import pytest
from torchrec.distributed.embeddingbag import EmbeddingBagCollectionSharder
from torchrec.distributed.planner import Topology

from aefs_rec.config.training import TrainConfig
from benchmarks import gpu_check, stock
from benchmarks.gpu_check import Flags, Stage
from benchmarks.speed_report import ratios
from tests.harness import ROOT, until
from tests.reference import MIXED

HANGS = """
import pathlib, subprocess, time
def test_it():
    rank = subprocess.Popen(["sleep", "60"], start_new_session=True)
    pathlib.Path(__file__).with_name("pid").write_text(str(rank.pid))
    time.sleep(60)
"""


@pytest.fixture
def check(tmp_path, monkeypatch):
    """Runs one stage of tests for each text. Returns the verdict and the stages' results."""

    def run(*texts, seconds=120):
        stages = []
        for number, text in enumerate(texts):
            (file := tmp_path / f"test_{number}.py").write_text(text)
            stages.append(Stage(str(number), 0.5, (str(file),)))
        monkeypatch.setattr(gpu_check, "STAGES", stages)
        monkeypatch.setattr(gpu_check, "find_spec", lambda name: None)
        passed = gpu_check.check(Flags(tmp_path / "out", seconds, rehearse=True))
        return passed, json.loads((tmp_path / "out/summary.json").read_text())["stages"]

    return run


def test_the_tests_that_it_names_exist():
    assert all((ROOT / path).exists() for stage in gpu_check.STAGES for path in stage.tests)


def test_a_failed_test_fails_the_check_but_later_stages_run(check, tmp_path):
    passed, stages = check("def test_it(): assert 1 == 2", "def test_it(): pass")
    assert not passed
    assert [(one["status"], one["passed"]) for one in stages.values()] == [
        ("failed", 0),
        ("passed", 1),
    ]
    assert "assert 1 == 2" in (tmp_path / "out/log.txt").read_text()
    assert check("def test_it(): pass")[0]


def test_a_stage_in_which_every_test_skips_does_not_pass(check):
    assert not check("import pytest\ndef test_it(): pytest.skip()")[0]


def test_a_hung_stage_is_ended_with_its_ranks_and_leaves_time_for_the_next(check, tmp_path):
    start = time.monotonic()
    passed, stages = check(HANGS, "def test_it(): pass", seconds=20)
    assert time.monotonic() - start < 22
    assert not passed
    assert [one["status"] for one in stages.values()] == ["out of time", "passed"]
    rank = int((tmp_path / "pid").read_text())
    until(lambda: not is_running(rank), 5)


def is_running(pid):
    try:
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


@pytest.mark.parametrize(
    ("memory", "cached", "kernels"),
    [
        ("device", False, {"fused", "dense"}),
        ("host", False, {"fused_uvm"}),
        ("host", True, {"fused_uvm_caching"}),
    ],
)
@pytest.mark.parametrize("ranks", [1, 2])
def test_stocks_tables_are_where_ours_are(memory, cached, kernels, ranks):
    train, tables = TrainConfig(batch_size=64, table_memory=memory), stock.collection(MIXED, 8)
    sharders = [EmbeddingBagCollectionSharder()]
    plan = stock.plan(tables, sharders, Topology(ranks, "cuda"), train, {}, cached)
    assert {table.compute_kernel for table in plan.get_plan_for_module("").values()} <= kernels


def test_a_speed_up_is_over_stocks_faster_kernel():
    results = {
        name: {"step_seconds": [seconds], "samples_per_second": 1 / seconds}
        for name, seconds in {"stock": 8, "stock-cached": 4, "aefs": 2}.items()
    }
    assert ratios(results, "aefs", "stock") == [2]
