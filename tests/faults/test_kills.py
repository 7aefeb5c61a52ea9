"""SIGKILL at random moments."""

import random
import time

import pytest

from aefs_rec.storage import SCRATCH
from tests import runs
from tests.harness import Job, until
from tests.runs import saved_steps, train, train_flags

pytestmark = pytest.mark.faults

KILLS = 20
SCRATCHES = f"*/{SCRATCH}*"
FLAGS = ("--model.dropout", 0.2, "--train.epochs", 14, "--train.checkpoint-every", 7)


def kill_once(log, run, moment, chance, sabotage):
    """Returns whether that left a checkpoint half written or half deleted."""
    goal, scratch = (
        max(saved_steps(run), default=0) + chance.randint(1, 21),
        set(run.glob(SCRATCHES)),
    )
    with Job(2, "train", *train_flags(log, run, *FLAGS), sabotage=sabotage) as job:
        if moment == "start":
            time.sleep(chance.uniform(0, 0.5))
        elif moment == "save":
            until(lambda: set(run.glob(SCRATCHES)) - scratch)
            time.sleep(chance.uniform(0, 0.01))
        else:
            until(lambda: saved_steps(run)[-1:] >= [goal])
            time.sleep(chance.uniform(0, 0.08))
        for rank in chance.sample(job.ranks, 2):
            assert rank.is_alive(), job.log()
            rank.kill()
    return bool(set(run.glob(SCRATCHES)) - scratch)


@pytest.mark.parametrize("sabotage", [None, runs.as_if_large])
def test_twenty_kills_do_not_change_a_bit(log, tmp_path, sabotage):
    run, seed = tmp_path / "killed", random.randrange(2**32)
    chance = random.Random(seed)
    moments = ["start", "save", "step", "save", "step"] * (KILLS // 5)
    within_saves = sum(kill_once(log, run, moment, chance, sabotage) for moment in moments)
    print(f"seed {seed}: {within_saves} kills within saves, up to step {saved_steps(run)}")
    assert within_saves >= 3
    assert "Resuming" in train(2, log, run, *FLAGS, sabotage=sabotage)
    train(2, log, tmp_path / "whole", *FLAGS)
    runs.assert_same_outcome(run, tmp_path / "whole")
    assert not list(run.glob(SCRATCHES))
