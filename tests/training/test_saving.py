"""Saves in the background and of the changed rows alone, against whole ones made at once."""

import resource
import sys
import threading
import time
from functools import partial
from unittest.mock import patch

import numpy as np
import pytest
import torch

from aefs_rec.config.run import Config
from aefs_rec.distributed.store import TrainerStore
from aefs_rec.training import saving
from aefs_rec.training.checkpoint import CHANGES, Checkpoints, flatten, local_rows
from aefs_rec.training.job import load_data, train_on
from aefs_rec.training.replay import Replay
from benchmarks.simulated_gpu import simulate
from tests import runs
from tests.harness import DEVICE, on_ranks
from tests.runs import After, as_if_large, saved_steps, train

SHRINKS = ("--train.table-shrinkage", 0.5)


def last(run):
    return max((run / "checkpoints").glob("step-*"))


def large_until(stop, whole_until, rank):
    """Saves are whole up to the step `whole_until`, which makes one the base of the later ones."""
    as_if_large(rank)
    saving.MOST_CHANGED = 0.25 * (not whole_until)
    After(whole_until + 1, lambda: setattr(saving, "MOST_CHANGED", 0.25), rank)(rank)
    After(stop, runs.terminate, rank=0)(rank)


@pytest.mark.parametrize(
    ("flags", "whole_until"),
    [((*SHRINKS, "--model.wide-share", 4 / 256), 0), ((*SHRINKS, "--model.dim", 6), 20)],
)
def test_changed_rows_give_the_same_bits(log, tmp_path, flags, whole_until):
    run, plain = tmp_path / "run", tmp_path / "plain"
    train(2, log, plain, *flags)
    train(2, log, run, *flags, sabotage=partial(large_until, 32, whole_until), expect=143)
    train(2, log, run, *flags, sabotage=as_if_large)
    assert (last(run) / CHANGES).exists() and not (last(plain) / CHANGES).exists()
    assert (last(run) / "base.__1_0.distcp").exists() == bool(whole_until)
    runs.assert_same_outcome(run, plain)
    ours, theirs = (on_ranks(3, runs.scores, one, log / "test.parquet")[0] for one in (run, plain))
    np.testing.assert_array_equal(ours, theirs)


def check_each_save(rank):
    """Each is held back while training goes on, and must still hold the rows of its own step."""
    as_if_large(rank)
    save, write = saving.Saver.save, Checkpoints.save

    def checked(saver, series, step, state, notes, then, wait):
        shards = {name: local_rows(one) for name, one in flatten(state).items()}
        expected = {
            name: (first, rows.to("cpu", copy=True)) for name, (first, rows) in shards.items()
        }

        def compare():
            saved = series.saves.check(step)
            for name, (first, rows) in expected.items():
                assert torch.equal(saved.rows_of(name, range(first, first + len(rows))), rows), name
            print(bool(saved.changed), threading.current_thread().name, file=sys.stderr)
            then()

        saving.MOST_CHANGED = 0.25 * (step % 20 > 0)
        save(saver, series, step, state, notes, compare, wait)

    saving.Saver.save = checked
    Checkpoints.save = lambda *arguments: time.sleep(0.05) or write(*arguments)


def test_a_save_holds_its_own_step_while_training_goes_on(log, tmp_path):
    flags = ("--train.pipeline", "stale", "--data.hash-rows", 4000, "--model.wide-share", 1)
    lines = train(2, log, tmp_path / "a", *flags, sabotage=check_each_save).splitlines()
    assert {"True aefs-background", "False aefs-background"} < set(lines)
    flags += ("--train.save-memory", 0, "--train.epochs", 1)
    assert "background" not in train(1, log, tmp_path / "b", *flags, sabotage=check_each_save)


def save_from_replayed_steps(world, log, out):
    check_each_save(world.rank)
    data = {"path": str(log / "train.parquet"), "label": "click", "hash_rows": 4000}
    settings = {"batch_size": 20, "max_steps": 38, "checkpoint_every": 10, "cuda_graph": True}
    model = {"dim": 4, "hidden": [8], "wide_share": 0.05, "warmup_steps": 0}
    config = Config().updated({"data": data, "model": model, "train": settings})
    with patch.object(Replay, "__call__", autospec=True, side_effect=Replay.__call__) as replay:
        train_on(simulate(world), config, load_data(config.data), out)
    return replay.call_count


@pytest.mark.skipif(DEVICE != "cpu", reason="the GPU is simulated")
def test_steps_that_a_graph_replays_mark_their_rows(log, tmp_path):
    assert on_ranks(1, save_from_replayed_steps, log, tmp_path)[0] > 20
    assert (last(tmp_path) / CHANGES).exists()


def fail_in_the_background(rank):
    as_if_large(rank)
    After(19, partial(resource.setrlimit, resource.RLIMIT_FSIZE, (20_000, 20_000)))(rank)


def test_a_failed_write_in_the_background_ends_the_job(log, tmp_path):
    assert "Cannot write" in train(2, log, tmp_path, sabotage=fail_in_the_background, expect=1)
    assert saved_steps(tmp_path) == [10]
    assert "from step 10" in train(1, log, tmp_path, sabotage=never_initialise)


def never_initialise(rank):
    """Both our own initial rows and TorchRec's would show."""
    build = TrainerStore.__init__

    def build_and_look(store, *arguments):
        build(store, *arguments)
        assert not any(store._shard(name).any() for name in store.widths)

    TrainerStore.__init__ = build_and_look
