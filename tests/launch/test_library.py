"""As a library, the package leaves its caller's process alone. The command tunes its own."""

import os
import pickle
import sys
from functools import partial
from pathlib import Path
from unittest.mock import patch

import pyarrow.parquet as pq
import pytest
import torch
import torch.distributed as dist

from aefs_rec import Predictor, UserError, load_config, train
from aefs_rec.training import job
from tests import runs
from tests.harness import DEVICE, RANKS, aefs, apart, launch, on_ranks
from tests.process_state import maps_large_blocks, process_state
from tests.runs import log as log


@pytest.fixture(scope="module")
def states(log, tmp_path_factory):
    folder = tmp_path_factory.mktemp("caller")
    done = launch(sys.executable, "-m", "tests.process_state", log / "train.parquet", folder)
    assert done.returncode == 0 and "Warning" not in done.stderr, done.stderr
    return pickle.loads((folder / "states").read_bytes())


@pytest.mark.parametrize("part", process_state())
def test_importing_training_and_scoring_change_nothing(states, part):
    for moment, state in states.items():
        assert state[part] == states["start"][part], moment


def test_train_is_the_function_even_after_its_script_is_imported():
    program = "import aefs_rec.train; from aefs_rec import train; assert callable(train)"
    done = launch(sys.executable, "-c", program)
    assert done.returncode == 0, done.stderr


def config(log, file="train.parquet", **settings):
    data = {"path": str(log / file), "label": "click"}
    return load_config().updated({"data": data, "train": {"max_steps": 4} | settings})


def assert_usable(world):
    count = torch.ones(1, device=world.device)
    dist.all_reduce(count)
    assert count.item() == world.size


def train_twice(world, log, out):
    assert_usable(world)
    before = process_state()
    with patch("os.sched_setaffinity", side_effect=AssertionError), torch.no_grad():
        results = [train(config(log), out / name) for name in "ab"]
    assert process_state() == before
    assert_usable(world)
    return [(one["world_size"], one["device"]) for one in results]


def test_train_uses_the_callers_group_and_frees_its_own(log, tmp_path):
    assert on_ranks(RANKS, train_twice, log, tmp_path) == [[(RANKS, DEVICE)] * 2] * RANKS


def make_mistakes(world, log, out):
    with pytest.raises(UserError, match="nowhere"):
        train(config(log, "nowhere.parquet"), out)
    assert_usable(world)
    with pytest.raises(UserError, match="need a process group with"):
        train(config(log, device="cuda" if DEVICE == "cpu" else "cpu"), out)
    assert_usable(world)
    load = job.load_data if world.rank else unreadable
    with patch.object(job, "load_data", load), pytest.raises(UserError, match="a bad file"):
        train(config(log), out)
    assert_usable(world)
    return train(config(log), out)["steps"]


def unreadable(*arguments):
    raise UserError("a bad file")


def test_the_callers_group_outlives_mistakes(log, tmp_path):
    assert on_ranks(RANKS, make_mistakes, log, tmp_path, timeout=90) == [4] * RANKS


def predict(bundle, file):
    return Predictor(bundle).predict(pq.read_table(file)).tolist()


def predict_on_the_first_rank(world, *arguments):
    scores = None if world.rank else predict(*arguments)
    assert_usable(world)
    return scores


def test_a_predictor_takes_no_part_in_the_callers_group(log, tmp_path):
    run, files = tmp_path / "run", (tmp_path / "bundle", log / "test.parquet")
    apart(train, config(log).updated({"model": {"batch_norm": True}}), run)
    assert aefs("export", run, "--out", files[0]).returncode == 0
    assert on_ranks(RANKS, predict_on_the_first_rank, *files)[0] == pytest.approx(predict(*files))


def note_tuning(file):
    Path(file).write_bytes(pickle.dumps((maps_large_blocks(), os.sched_getaffinity(0))))


def test_the_command_tunes_its_process(log, tmp_path):
    note = runs.After(1, partial(note_tuning, tmp_path / "note"))
    runs.train(2, log, tmp_path / "run", "--train.max-steps", 2, sabotage=note)
    untuned, cores = pickle.loads((tmp_path / "note").read_bytes())
    assert not untuned
    assert len(cores) == -(-len(os.sched_getaffinity(0)) // 2)
