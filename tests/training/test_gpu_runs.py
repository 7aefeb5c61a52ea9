"""Whole runs on GPUs: checkpoints from device and from host memory, and the tables' Adam."""

import pytest

from tests.harness import DEVICE
from tests.runs import After, metrics, terminate, train

pytestmark = pytest.mark.skipif(DEVICE != "cuda", reason="AEFS_TEST_DEVICE is not cuda")


@pytest.mark.parametrize(("memory", "optimizer"), [("device", "rowwise-adagrad"), ("host", "adam")])
def test_a_resumed_run_learns_as_a_whole_one_does(log, tmp_path, memory, optimizer):
    ranks, whole, resumed = 2, tmp_path / "a", tmp_path / "b"
    flags = ["--train.device", "cuda", "--train.table-memory", memory]
    flags += ["--train.table-optimizer", optimizer]
    train(ranks, log, whole, *flags)
    train(ranks, log, resumed, *flags, sabotage=After(12, terminate, rank=0), expect=143)
    assert "Resuming" in train(ranks, log, resumed, *flags)
    assert metrics(resumed)["device"] == "cuda"
    assert metrics(resumed)["test"]["auc"] > 0.7
    assert metrics(resumed)["test"] == pytest.approx(metrics(whole)["test"], abs=0.01)
