"""Whole jobs under TorchX: what they listen on, restarts, and what they leave behind."""

import signal
from contextlib import suppress

import psutil
import pytest

from tests.harness import launch, launched, until
from tests.runs import metrics, saved_steps, train_flags

pytestmark = pytest.mark.faults

ENDLESS = ("--train.epochs", 10_000, "--train.checkpoint-every", 10**9)


def torchx(shape, *flags, retries=0):
    component = ("dist.ddp", "-j", shape, "--max_retries", retries)
    return ("torchx", "run", *component, "aefs_rec/train.py", *flags)


def listening(processes):
    addresses = set()
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            sockets = process.net_connections()
            addresses |= {one.laddr.ip for one in sockets if one.status == psutil.CONN_LISTEN}
    return addresses


def rank_process(processes, rank):
    (found,) = (one for one in processes if one.info["environ"].get("RANK") == str(rank))
    return found


def test_two_local_jobs_keep_apart_on_loopback_and_end_with_their_launchers(log, tmp_path):
    one, two = tmp_path / "one", tmp_path / "two"
    with (
        launched(*torchx("2x1", *train_flags(log, one, *ENDLESS)), log=tmp_path / "1") as first,
        launched(*torchx("1x2", *train_flags(log, two, *ENDLESS)), log=tmp_path / "2") as second,
    ):
        until(lambda: saved_steps(one, "models") and saved_steps(two, "models"))
        for (launcher, processes), end in ((first, signal.SIGHUP), (second, signal.SIGTERM)):
            assert listening(processes()) == {"127.0.0.1"}
            launcher.send_signal(end)
            until(lambda processes=processes: not processes(), 30)
    assert saved_steps(one) and saved_steps(two)  # only a stop saves these runs


def test_a_restart_resumes_by_itself(log, tmp_path):
    run, output = tmp_path / "run", tmp_path / "log"
    command = torchx("2x1", *train_flags(log, run, "--train.epochs", 8), retries=1)
    with launched(*command, log=output) as (launcher, processes):
        until(lambda: saved_steps(run))
        rank_process(processes(), 1).kill()
        assert launcher.wait(180) == 0, output.read_text()
        assert not processes()
    assert "Resuming" in output.read_text()
    assert metrics(run)["steps"] == 200


@pytest.mark.parametrize("shape", ["1x2", "2x1"])
def test_a_mistake_gives_one_message_and_no_traceback_and_is_not_retried(shape):
    flags = ("--data.path", "nowhere.csv", "--data.label", "click")
    done = launch(*torchx(shape, *flags, retries=3))
    assert done.returncode == 1
    assert shape != "1x2" or done.stderr.count("aefs: ") == 1
    assert 1 <= done.stderr.count("nowhere.csv: no such") <= int(shape[0]), done.stderr
    assert "Traceback" not in done.stderr
