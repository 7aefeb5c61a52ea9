"""Bytes at the collectives, beside a stock `EmbeddingBagCollection` on the same batches."""

from contextlib import closing
from itertools import islice

import pytest

from aefs_rec.training.trainer import training_blocks
from benchmarks.stock import Stock
from benchmarks.traffic import metered
from benchmarks.workloads import WORKLOADS, Workload
from tests.harness import DEVICE, on_ranks
from tests.stepping import make_pipeline

STEPS = 8
pytestmark = pytest.mark.skipif(DEVICE != "cpu", reason="on GPUs stock uses other collectives too")


def bytes_per_step(world, workload, data, schema):
    config = workload.config("aefs", world.size, {"pipeline": "off"})
    config = config.updated({"model": {"warmup_steps": 4}})
    with closing(make_pipeline(world, schema, config)) as pipeline, metered() as ours:
        steps = list(pipeline.train(islice(training_blocks(data, pipeline, 0), STEPS)))
    stock = Stock(schema, config, world, workload.list_lengths)
    stock = stock.train(training_blocks(data, pipeline, 0))
    next(stock)  # fills its pipeline
    with metered() as theirs:
        next(stock)
    return sum(ours) / STEPS, sum(theirs), sum(step.bytes_sent for step in steps) / STEPS


def test_a_step_on_criteo_shaped_batches_sends_at_most_a_fifth_of_stocks_bytes():
    data, schema = WORKLOADS["paper"].data(4096 * STEPS)
    ranks = on_ranks(2, bytes_per_step, WORKLOADS["paper"], data, schema)
    ours, theirs, reported = zip(*ranks, strict=True)
    # Each rank sends half of its 2,048 x 39 vectors forward and back, and half of its ids.
    assert 2048 * 39 * 32 * 4 * 2 < sum(theirs) < 22e6
    assert 0 < sum(ours) <= sum(theirs) / 5
    assert reported[0] == sum(ours)


def test_long_lists_of_uniform_ids_send_less_than_stock():
    lists = Workload((20_000,) * 4, 64, (8,), (30, 10, 5, 20), budget=0.5, skew=0, batch_size=128)
    ranks = on_ranks(2, bytes_per_step, lists, *lists.data(256 * STEPS))
    ours, theirs, reported = zip(*ranks, strict=True)
    assert 0 < sum(ours) <= sum(theirs)
    assert reported[0] == sum(ours)
