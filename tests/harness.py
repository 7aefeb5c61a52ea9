"""Runs test code on real ranks, and commands in real processes, always with a time-out."""

import multiprocessing
import os
import pickle
import runpy
import subprocess
import sys
import tempfile
import time
from multiprocessing.connection import wait
from pathlib import Path

ROOT = Path(__file__).parents[1]
DEVICE = os.environ.get("AEFS_TEST_DEVICE", "cpu")

# Forking from a process that has imported TorchRec saves each rank several seconds.
_context = multiprocessing.get_context("forkserver")
_context.set_forkserver_preload(["aefs_rec.training.job"])


def on_ranks(size, function, *arguments, timeout=180):
    """Call `function(world, *arguments)` on each of `size` ranks; returns their results."""
    if DEVICE == "cuda":
        import pytest
        import torch

        if size > torch.cuda.device_count():
            pytest.skip(f"needs {size} GPUs")
    with tempfile.TemporaryDirectory() as folder:
        ranks = [
            _context.Process(target=_rank, args=(folder, rank, size, function, arguments))
            for rank in range(size)
        ]
        _run_all(ranks, timeout)
        assert [rank.exitcode for rank in ranks] == [0] * size
        return [pickle.loads(Path(folder, str(rank)).read_bytes()) for rank in range(size)]


def _rank(folder, rank, size, function, arguments):
    from aefs_rec.parallel.world import join_world

    with join_world(DEVICE, 120, f"file://{folder}/store?rank={rank}&world_size={size}") as world:
        Path(folder, str(rank)).write_bytes(pickle.dumps(function(world, *arguments)))


def aefs(*arguments, timeout=180):
    """Run the `aefs` command in a process of its own."""
    arguments = [str(argument) for argument in arguments]
    with tempfile.TemporaryDirectory() as folder:
        process = _context.Process(target=_command, args=(folder, arguments))
        _run_all([process], timeout)
        out, err = (Path(folder, name).read_text() for name in ("out", "err"))
    return subprocess.CompletedProcess(arguments, process.exitcode, out, err)


def _command(folder, arguments):
    os.chdir(folder)
    for name, stream in (("out", 1), ("err", 2)):
        os.dup2(os.open(name, os.O_WRONLY | os.O_CREAT), stream)
    sys.argv = ["aefs", *arguments]
    runpy.run_module("aefs_rec", run_name="__main__")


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
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    return subprocess.run(
        ["timeout", str(timeout), *map(str, command)],  # SIGTERM lets a launcher end its ranks
        cwd=ROOT,
        env=os.environ | {"PATH": path},
        capture_output=True,
        text=True,
    )
