"""The recipe that a run chooses from a probe, and the schedules that follow it."""

import math
from contextlib import closing

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch

from aefs_rec.config.data import DataConfig
from aefs_rec.config.run import Config, load_config
from aefs_rec.training.job import load_data
from aefs_rec.training.recipe import adapt, probe
from benchmarks.simulated_gpu import simulate
from tests import runs
from tests.harness import aefs, on_ranks
from tests.reference import MIXED, random_block
from tests.stepping import make_pipeline, shares, small_config, weights, whole_table


def log_with_noise(folder, flipped):
    random = np.random.default_rng(0)
    user, item = random.integers(30, size=(2, 12_000))
    click = (user % 2 == 1) ^ (random.random(len(user)) < flipped)
    pq.write_table(pa.table({"click": click, "user": user, "item": item}), folder / "log.parquet")
    return DataConfig(path=str(folder / "log.parquet"), label="click")


def chosen(world, files, *settings):
    data = load_data(files)
    return [adapt(Config(files).updated(one), data, world).train for one in settings]


@pytest.mark.parametrize(("flipped", "rate"), [(0.05, 0.4), (0.4, 0.05)])
def test_the_rate_is_high_where_labels_are_certain(tmp_path, flipped, rate):
    other = {"model": {"method": "none", "backbone": "mlp"}, "train": {"seed": 5}}
    trains = on_ranks(1, chosen, log_with_noise(tmp_path, flipped), {}, other)[0]
    assert [train.table_learning_rate for train in trains] == [rate, rate]


def test_what_the_user_sets_stands(tmp_path):
    settings = {"table_learning_rate": 0.07}, {"table_shrinkage": 0.0, "metric": "logloss"}
    files = log_with_noise(tmp_path, 0.05)
    fixed, probed = on_ranks(1, chosen, files, *({"train": one} for one in settings))[0]
    assert (fixed.table_learning_rate, fixed.table_shrinkage, fixed.metric) == (0.07, None, "auc")
    assert (probed.table_shrinkage, probed.metric) == (0.0, "logloss")


def explained(world, files, simulated):
    data = world.patiently(lambda: load_data(files))
    return probe(Config(files), data, simulate(world) if simulated else world)


def test_the_probe_nears_the_truth_on_any_ranks_and_device(tmp_path):
    files = log_with_noise(tmp_path, 0.1)
    (alone,) = on_ranks(1, explained, files, False)
    assert alone == pytest.approx(1 + 0.1 * math.log2(0.1) + 0.9 * math.log2(0.9), abs=0.06)
    assert on_ranks(2, explained, files, True) == pytest.approx([alone] * 2, abs=1e-3)


def shrink_after_a_step(world):
    """From rows that began at `before`, one step's change gives away each one's gradient."""
    config = small_config({"method": "none"}, {"table_eps": 0.1, "table_learning_rate": 0.5})
    with closing(make_pipeline(world, MIXED, config)) as pipeline:
        before = whole_table(pipeline, "main")
        list(pipeline.train(shares(world, [random_block(MIXED, 8, 0)])))
        stepped = whole_table(pipeline, "main")
        pipeline.tables.shrink("main", 0.05, 0.1)
        return before, stepped, whole_table(pipeline, "main")


def test_shrinkage_spares_rows_with_large_gradients_and_rows_with_none():
    before, stepped, shrunk = on_ranks(2, shrink_after_a_step)[0]
    moved = (stepped - before).square().mean(1).sqrt() / 0.5  # root / (root + eps)
    factors = torch.where(moved > 0, (-0.05 * (1 - moved) / 0.1).exp(), 1.0)
    assert 0 < (moved > 0).sum() < len(moved)
    torch.testing.assert_close(shrunk, stepped * factors[:, None])


def halved_in_two_ways(world):
    results = []
    for rate, scale in ((0.1, 0.5), (0.05, 1.0)):
        rates = {"table_learning_rate": rate, "learning_rate": rate / 10}
        with closing(make_pipeline(world, MIXED, small_config(train=rates))) as pipeline:
            pipeline.scale_rates(scale)
            list(pipeline.train(random_block(MIXED, 8, seed) for seed in range(3)))
            results.append(weights(pipeline))
    return results


def test_scaled_rates_reach_both_optimizers():
    torch.testing.assert_close(*on_ranks(1, halved_in_two_ways)[0])


def test_a_run_resumes_its_schedule_exactly(log, tmp_path):
    flags = "--train.epochs", 3, "--train.table-shrinkage", 1, "--train.rate-decay", 0.5
    runs.train(1, log, tmp_path / "whole", *flags)
    stop = runs.After(runs.STEPS_PER_EPOCH + 7, runs.terminate, rank=0)
    runs.train(1, log, tmp_path / "cut", *flags, sabotage=stop, expect=143)
    runs.train(1, log, tmp_path / "cut", *flags)
    runs.assert_same_outcome(tmp_path / "cut", tmp_path / "whole")


def test_a_run_prints_and_stores_its_recipe_and_probes_only_once(tmp_path):
    flags = ["--data.path", log_with_noise(tmp_path, 0.05).path, "--data.label", "click"]
    flags += ["--out", tmp_path / "run", "--train.max-steps"]
    first, second = (aefs("train", *flags, steps) for steps in (3, 6))
    assert "--train.table-learning-rate 0.4" in first.stderr
    assert second.returncode == 0 and "Recipe" not in second.stderr
    assert load_config(tmp_path / "run/config.toml").train.table_learning_rate == 0.4
