"""A fault on one rank ends the job on all, and says what it was."""

import math
import os
import resource
import sys
import time
from functools import partial

import msgspec
import pytest

from aefs_rec.distributed import rendezvous
from aefs_rec.errors import UserError
from aefs_rec.training import job as job_module
from aefs_rec.training import trainer
from tests import runs
from tests.harness import Job, until
from tests.runs import After, saved_steps, train, train_flags

TIMEOUT = 4


def crash():
    raise ValueError("a bug")


def complain():
    raise UserError("a bad file")


@pytest.mark.parametrize(
    ("fault", "cause", "codes"),
    [
        (runs.hang, "is stuck in hang (runs.py", [1, 1]),
        pytest.param(runs.freeze, "No answer from rank 1", [1], marks=pytest.mark.faults),
        pytest.param(crash, "failed: ValueError: a bug", [1, 1], marks=pytest.mark.faults),
        pytest.param(complain, "failed: a bad file", [2], marks=pytest.mark.faults),
    ],
)
def test_a_faulty_rank_is_named_in_time(log, tmp_path, fault, cause, codes):
    flags = train_flags(log, tmp_path, "--train.timeout", TIMEOUT)
    with Job(2, "train", *flags, sabotage=After(11, fault)) as job:
        until(lambda: saved_steps(tmp_path))
        assert job.wait(range(len(codes)), timeout=TIMEOUT + 10) == codes
        assert cause in job.log()
        assert "rank 1 on" in job.log()
        assert "Traceback" not in job.log()
    assert saved_steps(tmp_path) == [10]


def die_unnoticed(rank):
    """The other rank waits as in NCCL, where no error tells it that its peer is gone."""
    rendezvous.POLL_SECONDS, rendezvous.ANSWER_SECONDS = 0.02, 0.5
    After(11, runs.die if rank else runs.hang, rank)(rank)


def test_a_dead_rank_ends_the_job_even_if_no_collective_fails(log, tmp_path):
    with Job(2, "train", *train_flags(log, tmp_path), sabotage=die_unnoticed) as job:
        assert job.wait(timeout=120) == [1, -9]
        assert "No answer from rank 1" in job.log()


def start_rank_0_only(rank):
    rendezvous.MIN_RENDEZVOUS_SECONDS = 1
    if rank:
        sys.exit(1)


def test_a_rank_that_never_starts_is_named(log, tmp_path):
    message = train(2, log, tmp_path, "--train.timeout", 1, sabotage=start_rank_0_only, expect=1)
    assert "no word from rank 1" in message


def poison_step_20(rank):
    blocks = trainer.training_blocks

    def poisoned(*arguments):
        for step, block in enumerate(blocks(*arguments), 1):
            if (rank, step) == (1, 20):
                block.weights[0] = math.inf
            yield block

    trainer.training_blocks = poisoned


def test_a_loss_that_is_not_finite_on_one_rank_is_never_saved(log, tmp_path):
    run = tmp_path / "run"
    message = train(2, log, run, sabotage=poison_step_20, expect=2)
    assert "not finite at step 20" in message
    assert saved_steps(run) == [10]
    assert all(tensor.isfinite().all() for tensor in runs.stored(run).values())


def limit_files():
    resource.setrlimit(resource.RLIMIT_FSIZE, (20_000, 20_000))


def test_a_failed_write_leaves_the_last_checkpoint_whole(log, tmp_path):
    assert "Cannot write" in train(2, log, tmp_path, sabotage=After(19, limit_files), expect=1)
    assert not list(tmp_path.glob("**/*scratch-*"))
    assert "from step 10" in train(1, log, tmp_path)


def prepare_apart(caches, change, rank):
    os.environ["XDG_CACHE_HOME"] = str(caches / str(rank))
    load = job_module.load_data
    if rank == 1:
        job_module.load_data = lambda config, *rest: load(change(config), *rest)


def slowly(config):
    time.sleep(TIMEOUT + 1)
    return config


def with_other_rows(config):
    return msgspec.structs.replace(config, valid_path=config.test_path, test_path=config.valid_path)


@pytest.mark.faults
def test_hosts_may_prepare_their_own_data_for_longer_than_the_timeout(log, tmp_path):
    flags = (tmp_path / "run", "--train.timeout", TIMEOUT)
    train(2, log, *flags, sabotage=partial(prepare_apart, tmp_path, slowly))


def test_hosts_with_different_data_are_refused(log, tmp_path):
    sabotage = partial(prepare_apart, tmp_path, with_other_rows)
    assert "Rank 1 has other data" in train(2, log, tmp_path / "run", sabotage=sabotage, expect=2)


def test_a_run_folder_that_is_not_shared_is_refused(log):
    # Each rank of the harness works in a folder of its own.
    assert "all hosts share" in train(2, log, "run", expect=2)
