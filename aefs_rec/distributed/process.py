"""What belongs to a whole process: its signals, its allocator and its cores."""

import ctypes
import os
import platform
import signal
import socket
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import TYPE_CHECKING

TERMINATED = 128 + signal.SIGTERM
"""The exit code after SIGTERM. It is not 0, so that a scheduler runs the job again."""


@contextmanager
def on_sigterm(action: Callable[[], None]) -> Iterator[None]:
    """Within this, SIGTERM calls `action`. Python lets only the main thread arrange that."""
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    before = signal.signal(signal.SIGTERM, lambda *_: action())
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, signal.SIG_DFL if before is None else before)


def terminate_with_parent() -> None:
    """Launchers give their children sessions of their own, so a killed launcher orphans them."""
    parent = os.getppid()

    def watch() -> None:
        while os.getppid() == parent:
            time.sleep(0.5)
        os.kill(os.getpid(), signal.SIGTERM)

    threading.Thread(target=watch, name="aefs-parent", daemon=True).start()


_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3


def keep_freed_memory() -> None:
    """By default glibc returns large blocks to the kernel, and each step faults them in anew."""
    if platform.libc_ver()[0] == "glibc":
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(_M_MMAP_THRESHOLD, 1 << 28)
        mallopt(_M_TRIM_THRESHOLD, 1 << 30)


if TYPE_CHECKING:
    from aefs_rec.distributed.world import World


@contextmanager
def own_cores(world: "World") -> Iterator[None]:
    """Within this, each CPU rank runs on its share of the cores. Collective.

    gloo's polling thread spins until the thread that it has pre-empted runs again, which on a busy
    core makes a collective take several times as long. As a batch thread it waits its turn.
    """
    cores = sorted(os.sched_getaffinity(0))
    places = world.gather((socket.gethostname(), cores))
    sharing = [rank for rank, place in enumerate(places) if place == places[world.rank]]
    if world.device.type != "cpu" or not 1 < len(sharing) <= len(cores):
        yield
        return
    position = sharing.index(world.rank)
    start, stop = (len(cores) * edge // len(sharing) for edge in (position, position + 1))
    _place_threads(cores[start:stop], os.SCHED_BATCH)
    try:
        yield
    finally:
        _place_threads(cores, os.sched_getscheduler(0))


def _place_threads(cores: list[int], polling_policy: int) -> None:
    for thread in Path("/proc/self/task").iterdir():
        with suppress(OSError):  # it has ended, or a sandbox forbids this: only speed is lost
            os.sched_setaffinity(int(thread.name), cores)
            if (thread / "comm").read_text() == "gloo_tcp_loop\n":
                os.sched_setscheduler(int(thread.name), polling_policy, os.sched_param(0))
