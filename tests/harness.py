"""Runs test code on real ranks, and commands in real processes, always with a time-out."""

import gc
import multiprocessing
import os
import pickle
import runpy
import subprocess
import sys
import tempfile
import time
import uuid
from contextlib import contextmanager, suppress
from multiprocessing.connection import wait
from pathlib import Path

import psutil
import pytest
import torch

ROOT = Path(__file__).parents[1]
DEVICE = os.environ.get("AEFS_TEST_DEVICE", "cpu")
RANKS = 2

_context = multiprocessing.get_context("forkserver")
if DEVICE == "cpu":
    os.environ["CUDA_VISIBLE_DEVICES"] = ""  # or commands would choose this host's GPUs
    os.environ["TRITON_INTERPRET"] = "1"
    # This saves each rank several seconds. FBGEMM's import starts CUDA, which survives no fork.
    _context.set_forkserver_preload(["aefs_rec.training.job"])
else:
    _context.set_forkserver_preload(["torch", "sympy", "pyarrow.parquet", "pytest"])


class _Process(_context.Process):
    def run(self):
        gc.freeze()  # or each model's gc.collect() would walk through all that was imported
        super().run()


def on_ranks(size, function, *arguments, timeout=180, device=DEVICE):
    """Call `function(world, *arguments)` on each of `size` ranks; returns their results."""
    with tempfile.TemporaryDirectory() as folder:
        ranks = [
            _Process(target=_rank, args=(folder, rank, size, function, arguments, device))
            for rank in range(size)
        ]
        _run_all(ranks, timeout)
        assert [rank.exitcode for rank in ranks] == [0] * size
        return [pickle.loads(Path(folder, str(rank)).read_bytes()) for rank in range(size)]


def _share_a_gpu(rank, size):
    """With too few GPUs, each rank takes the first. NCCL allows that of ranks on different hosts,
    so it is told that they are, and connects them over loopback."""
    from aefs_rec.distributed import world

    if DEVICE == "cuda" and size > torch.cuda.device_count():
        os.environ |= {
            "NCCL_HOSTID": f"rank-{rank}",
            "NCCL_IB_DISABLE": "1",
            "LOCAL_WORLD_SIZE": "1",
        }
        usable = world._usable_gpus
        world._usable_gpus = lambda wanted: ((f"rank-{rank}",) if usable(wanted)[0] else (), 0)


def _rank(folder, rank, size, function, arguments, device):
    from aefs_rec.distributed.world import join_world

    _share_a_gpu(rank, size)
    with join_world(device, 120, f"file://{folder}/store?rank={rank}&world_size={size}") as world:
        Path(folder, str(rank)).write_bytes(pickle.dumps(function(world, *arguments)))


def apart(function, *arguments, timeout=180):
    """Call `function` in a process of its own, which has joined no job."""
    process = _Process(target=function, args=arguments)
    _run_all([process], timeout)
    assert process.exitcode == 0


def aefs(*arguments, timeout=180, cwd=None):
    """Run the `aefs` command in a process of its own."""
    arguments = [str(argument) for argument in arguments]
    with tempfile.TemporaryDirectory() as folder:
        process = _Process(target=_command, args=(folder, arguments, cwd))
        _run_all([process], timeout)
        out, err = (Path(folder, name).read_text() for name in ("out", "err"))
    return subprocess.CompletedProcess(arguments, process.exitcode, out, err)


def _command(folder, arguments, cwd=None):
    for name, stream in (("out", 1), ("err", 2)):
        os.dup2(os.open(Path(folder, name), os.O_WRONLY | os.O_CREAT), stream)
    os.chdir(cwd or folder)
    sys.argv = ["aefs", *arguments]
    runpy.run_module("aefs_rec", run_name="__main__")


class Job:
    """An `aefs` command on ranks with no launcher, so that nothing but they can end the job.

    `sabotage(rank)` runs first in each. Leaving the `with` block kills those that remain.
    """

    def __init__(self, size, *arguments, sabotage=None):
        self._folder = tempfile.TemporaryDirectory()
        shared = (Path(self._folder.name), size, [str(one) for one in arguments], sabotage)
        self.ranks = [_Process(target=_job, args=(rank, *shared)) for rank in range(size)]

    def __enter__(self):
        for rank in self.ranks:
            rank.start()
        return self

    def __exit__(self, *error):
        for rank in self.ranks:
            rank.kill()
        for rank in self.ranks:
            rank.join()
        self._folder.cleanup()

    def wait(self, ranks=None, timeout=180):
        """The exit codes of these ranks, or of all."""
        chosen = [self.ranks[rank] for rank in ranks or range(len(self.ranks))]
        until(lambda: not any(rank.is_alive() for rank in chosen), timeout)
        return [rank.exitcode for rank in chosen]

    def log(self, rank=0, stream="err"):
        file = Path(self._folder.name, str(rank), stream)
        return file.read_text() if file.exists() else ""


def _job(rank, folder, size, arguments, sabotage):
    from aefs_rec.distributed.rendezvous import STORE_VARIABLE

    os.environ |= {"RANK": str(rank), "WORLD_SIZE": str(size), STORE_VARIABLE: f"{folder}/store"}
    (folder / str(rank)).mkdir()
    _share_a_gpu(rank, size)
    if sabotage:
        sabotage(rank)
    _command(folder / str(rank), arguments)


def until(condition, timeout=180, pause=0.005):
    """Wait for `condition()` to hold."""
    deadline = time.monotonic() + timeout
    while not condition():
        assert time.monotonic() < deadline, f"still waiting after {timeout} s"
        time.sleep(pause)


def _run_all(processes, timeout):
    """Until all have ended, one has failed, or the time is up."""
    deadline = time.monotonic() + timeout
    try:
        for process in processes:
            process.start()
        while running := [process.sentinel for process in processes if process.is_alive()]:
            assert wait(running, deadline - time.monotonic()), f"still running after {timeout} s"
            if any(process.exitcode for process in processes):
                break
    finally:
        for process in processes:
            if process.is_alive():
                process.kill()
                process.join()


def launch(*command, timeout=400):
    """Run an installed program, such as torchx, from the project's root."""
    return subprocess.run(
        ["timeout", str(timeout), *map(str, command)],  # SIGTERM lets a launcher end its ranks
        cwd=ROOT,
        env=_environment(),
        capture_output=True,
        text=True,
    )


@contextmanager
def launched(*command, log):
    """`launch` in the background. Leaving the block kills whatever it started."""
    mark = uuid.uuid4().hex

    def processes():
        everyone = psutil.process_iter(["environ"])
        return [one for one in everyone if (one.info["environ"] or {}).get("AEFS_TEST_JOB") == mark]

    with log.open("w") as output:
        process = subprocess.Popen(
            [str(word) for word in command],
            cwd=ROOT,
            env=_environment() | {"AEFS_TEST_JOB": mark},
            stdout=output,
            stderr=output,
        )
    try:
        yield process, processes
    finally:
        for leftover in processes():
            with suppress(psutil.NoSuchProcess):
                leftover.kill()
        process.wait()


def system(command):
    subprocess.run(command.split(), check=True, timeout=30)


@contextmanager
def made(command, undo):
    try:
        system(command)
    except (OSError, subprocess.CalledProcessError):
        pytest.skip(f"`{command}` needs privileges")
    try:
        yield
    finally:
        system(undo)


def _environment():
    """As a user has it, who names no network interface."""
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    kept = {name: value for name, value in os.environ.items() if "SOCKET_IFNAME" not in name}
    return kept | {"PATH": path}
