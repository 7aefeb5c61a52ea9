"""Bytes at the collectives, beside a stock `EmbeddingBagCollection` on the same batches."""

from contextlib import closing
from itertools import islice

from aefs_rec.training.loop import training_blocks
from benchmarks.stock import Stock
from benchmarks.traffic import metered
from benchmarks.workloads import WORKLOADS
from tests.harness import on_ranks
from tests.stepping import make_pipeline

STEPS = 8


def bytes_per_step(world, data, schema):
    config = WORKLOADS["paper"].config("aefs", world.size, {"pipeline": "off"})
    config = config.updated({"model": {"warmup_steps": 4}})
    with closing(make_pipeline(world, schema, config)) as pipeline, metered() as ours:
        steps = list(pipeline.train(islice(training_blocks(data, pipeline, 0), STEPS)))
    stock = Stock(schema, config, world).train(training_blocks(data, pipeline, 0))
    next(stock)  # fills its pipeline
    with metered() as theirs:
        next(stock)
    return sum(ours) / STEPS, sum(theirs), sum(step.bytes_sent for step in steps) / STEPS


def test_a_step_on_criteo_shaped_batches_sends_at_most_a_fifth_of_stocks_bytes():
    data, schema = WORKLOADS["paper"].data(4096 * STEPS)
    ours, theirs, reported = zip(*on_ranks(2, bytes_per_step, data, schema), strict=True)
    # Each rank sends half of its 2,048 x 39 vectors forward and back, and half of its ids.
    assert 2048 * 39 * 32 * 4 * 2 < sum(theirs) < 22e6
    assert 0 < sum(ours) <= sum(theirs) / 5
    assert reported[0] == sum(ours)
