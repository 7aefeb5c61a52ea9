"""Named phases of a step: timed on the host, and labelled in a profiler's trace."""

import time
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext

import torch


class Phases:
    def __init__(self) -> None:
        self.seconds: dict[str, float] = defaultdict(float)

    @contextmanager
    def __call__(self, name: str) -> Iterator[None]:
        tracing = torch.autograd.profiler._is_profiler_enabled
        start = time.perf_counter()
        with torch.profiler.record_function(name) if tracing else nullcontext():
            yield
        self.seconds[name] += time.perf_counter() - start
