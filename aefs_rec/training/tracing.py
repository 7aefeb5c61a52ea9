"""A `torch.profiler` trace of a few training steps."""

import logging
from collections.abc import Iterator
from itertools import islice
from pathlib import Path
from typing import TypeVar

from torch.profiler import profile

from aefs_rec.parallel.world import World
from aefs_rec.training.durable import writing

logger = logging.getLogger(__name__)
T = TypeVar("T")


def traced(steps: Iterator[T], count: int, run: Path, world: World) -> Iterator[T]:
    """Records `count` steps after the first, which is slow. A shorter run records what it has."""
    if count:
        yield from islice(steps, 1)
        path, profiler = run / f"trace-rank-{world.rank}.json", profile()
        try:
            with profiler:
                yield from islice(steps, count)
        finally:
            with writing(path):
                profiler.export_chrome_trace(str(path))
        logger.info("Wrote the trace %s.", path)
    yield from steps
