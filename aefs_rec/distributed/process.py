"""Process-wide state: signals, the environment, loggers, the allocator and cores.

The context managers restore what they change. Only programs call the rest, never the library.
"""

import ctypes
import logging
import os
import platform
import signal
import socket
import threading
import time
import warnings
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import TYPE_CHECKING, TypeVar

if TYPE_CHECKING:
    from aefs_rec.distributed.world import World

T = TypeVar("T")
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3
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


@contextmanager
def default_environment(variables: dict[str, str]) -> Iterator[None]:
    """Within this, those of `variables` that were unset are set."""
    added = variables.keys() - os.environ.keys()
    os.environ.update({name: variables[name] for name in added})
    try:
        yield
    finally:
        for name in added:
            os.environ.pop(name, None)


@contextmanager
def keep_root_logger() -> Iterator[None]:
    """Stop FBGEMM's `logging.info` from configuring a root logger that has no handler yet.

    The caller's own `logging.basicConfig` would then do nothing.
    """
    if logging.root.handlers or (handler := logging.lastResort) is None:
        yield
        return
    logging.root.addHandler(handler)
    try:
        yield
    finally:
        logging.root.removeHandler(handler)


@contextmanager
def quiet_dependencies() -> Iterator[None]:
    """Within this, torch and TorchRec do not warn about things that a user cannot change."""
    with warnings.catch_warnings(), keep_root_logger(), ExitStack() as stack:
        warnings.filterwarnings("ignore", ".*ShardedTensor", FutureWarning)  # TorchRec's shards
        warnings.filterwarnings("ignore", "", UserWarning, "torchrec.distributed.types")  # in 1.6
        warnings.filterwarnings("ignore", ".*TBE B200 optimization")  # FBGEMM 1.6, on other GPUs
        # These warn about tools and tracing modes that are not in use.
        for name in ("torchrec.distributed.planner", "torch.fx._symbolic_trace"):
            stack.callback((logger := logging.getLogger(name)).setLevel, logger.level)
            logger.setLevel(logging.ERROR)
        yield


def in_background(action: Callable[[], T]) -> Future[T]:
    """On a thread of its own, which does not keep a failed job's process alive."""
    outcome: Future[T] = Future()

    def work() -> None:
        try:
            outcome.set_result(action())
        except Exception as error:
            outcome.set_exception(error)

    threading.Thread(target=work, name="aefs-background", daemon=True).start()
    return outcome


def terminate_with_parent() -> None:
    """Send this process SIGTERM when its parent dies: a killed launcher would orphan its ranks."""
    parent = os.getppid()

    def watch() -> None:
        while os.getppid() == parent:
            time.sleep(0.5)
        os.kill(os.getpid(), signal.SIGTERM)

    threading.Thread(target=watch, name="aefs-parent", daemon=True).start()


def keep_freed_memory() -> None:
    """Stop glibc from returning large blocks to the kernel, only to fault them in the next step."""
    if platform.libc_ver()[0] == "glibc":
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(_M_MMAP_THRESHOLD, 1 << 28)
        mallopt(_M_TRIM_THRESHOLD, 1 << 30)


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
