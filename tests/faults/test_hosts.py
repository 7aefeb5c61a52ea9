"""Faults of the hosts themselves: a cut link and a full disk. These need root."""

import os
import time
from contextlib import ExitStack, contextmanager
from functools import partial

import pytest

from tests.harness import launched, made, system, until
from tests.runs import After, metrics, saved_steps, train, train_flags

pytestmark = pytest.mark.faults

TIMEOUT = 10
ADDRESSES = ("192.0.2.1", "192.0.2.2")


@pytest.fixture
def hosts():
    """Two network namespaces, joined by one link and to nothing else."""
    names = [f"aefs-{os.getpid()}-{host}" for host in range(2)]
    with ExitStack() as stack:
        for name in names:
            stack.enter_context(made(f"ip netns add {name}", f"ip netns delete {name}"))
        system(f"ip -n {names[0]} link add wire type veth peer name wire netns {names[1]}")
        for name, address in zip(names, ADDRESSES, strict=True):
            system(f"ip -n {name} address add {address}/24 dev wire")
            system(f"ip -n {name} link set wire up")
            system(f"ip -n {name} link set lo up")
        yield names


@contextmanager
def job_on(hosts, folder, flags):
    """Each host has a launcher, and prepares the data in a cache of its own."""
    with ExitStack() as stack:
        jobs = []
        for host, name in enumerate(hosts):
            command = [
                *("ip", "netns", "exec", name, "env", f"XDG_CACHE_HOME={folder / name}"),
                *("python", "-m", "aefs_rec.launcher", "--nnodes", 2, "--rdzv-backend", "c10d"),
                *("--rdzv-endpoint", f"{ADDRESSES[0]}:29400", "--local-addr", ADDRESSES[host]),
                *("--rdzv-conf", f"is_host={host == 0}", "aefs_rec/train.py", *flags),
            ]
            jobs.append(stack.enter_context(launched(*command, log=folder / f"{host}.log")))
        yield jobs


def test_a_cut_link_ends_the_job_in_time_and_it_then_resumes(hosts, log, tmp_path):
    run = tmp_path / "run"
    flags = train_flags(log, run, "--train.epochs", 6, "--train.timeout", TIMEOUT)
    with job_on(hosts, tmp_path, flags) as jobs:
        until(lambda: saved_steps(run) or any(launcher.poll() for launcher, _ in jobs))
        assert saved_steps(run), (tmp_path / "0.log").read_text()
        system(f"ip -n {hosts[1]} link set wire down")
        cut = time.monotonic()
        until(lambda: not any(processes() for _, processes in jobs), TIMEOUT + 20)
        print(f"the last process ended {time.monotonic() - cut:.1f} s after the cut")
        assert all(launcher.wait() for launcher, _ in jobs)
    assert "No answer from rank 1" in (tmp_path / "0.log").read_text()
    assert "network is cut" in (tmp_path / "1.log").read_text()
    system(f"ip -n {hosts[1]} link set wire up")
    with job_on(hosts, tmp_path, flags) as jobs:
        assert [launcher.wait(180) for launcher, _ in jobs] == [0, 0]
    assert "Resuming" in (tmp_path / "0.log").read_text()
    assert (metrics(run)["world_size"], metrics(run)["steps"]) == (2, 150)


def fill(disk):
    free = os.statvfs(disk)
    (disk / "filler").write_bytes(bytes(free.f_bavail * free.f_frsize - 30_000))


def test_a_full_disk_leaves_the_last_checkpoint_whole(log, tmp_path):
    with made(f"mount -t tmpfs -o size=8m tmpfs {tmp_path}", f"umount {tmp_path}"):
        run = tmp_path / "run"
        message = train(2, log, run, sabotage=After(19, partial(fill, tmp_path)), expect=1)
        assert "the disk is full" in message
        (tmp_path / "filler").unlink()
        assert "from step 10" in train(2, log, run)
