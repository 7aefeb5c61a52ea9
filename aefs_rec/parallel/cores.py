"""Keeps CPU ranks that share a host out of each other's way."""

import os
import socket
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from aefs_rec.parallel.world import World


@contextmanager
def own_cores(world: World) -> Iterator[None]:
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
