"""Whole steps as CUDA graphs: a step's launches take the host longer than its kernels take a GPU.

NCCL needs all ranks to capture, replay or launch a collective alike. So a rank whose batch does not
fit its graph still replays it, but halted. The verdict tells all ranks, and they redo that step.
"""

from collections import Counter
from collections.abc import Callable, Hashable
from dataclasses import dataclass, replace
from typing import Any

import torch

from aefs_rec.embedding.device_lookup import Packed
from aefs_rec.training.update import Figures

RUNS_BEFORE_CAPTURE = 2
"""A capture cannot upload what is made on first use."""
MISFIT_INTERVAL = 32
"""One misfit is an epoch's last batch. Two within this many steps mean an outdated graph."""


@dataclass(frozen=True)
class _Captured:
    graph: Any
    given: Packed
    stop: bool
    figures: Figures


class Replay:
    def __init__(self, device: torch.device, halt: Callable[[], None]) -> None:
        self._cuda, self._halt = torch.get_device_module(device), halt
        self.salt = torch.zeros((), dtype=torch.int64, device=device)
        """What a captured step reads in place of its clock."""
        self._settings: object = None
        self._captured: dict[Hashable, _Captured] = {}
        self._runs: Counter[Hashable] = Counter()
        self._since_misfit = MISFIT_INTERVAL

    def __call__(
        self,
        step: Callable[[Packed], Figures],
        packed: Packed,
        stop: bool,
        phase: Hashable,
        settings: object,
    ) -> Figures:
        """The last two are the same on all ranks, and are all else that `step` takes from the host.

        A phase may come again, and keeps its graph. Settings do not.
        """
        if settings != self._settings:
            self._settings = settings
            self.forget()
        self._since_misfit += 1
        captured = self._captured.get(phase)
        if captured is None or self._since_misfit == 1:
            figures = step(packed)
            self._runs[phase] += self._since_misfit > 1
            if captured is None and self._runs[phase] == RUNS_BEFORE_CAPTURE:
                self._captured[phase] = self._capture(step, packed, stop)
            return figures
        if (packed.sizes, stop) == (captured.given.sizes, captured.stop):
            captured.given.words.copy_(packed.words)
        else:
            self._halt()
        captured.graph.replay()
        return captured.figures

    def misfit(self) -> None:
        """Some rank's batch did not fit. The next step redoes it without a graph."""
        if self._since_misfit < MISFIT_INTERVAL:
            self.forget()
        self._since_misfit = 0

    def forget(self) -> None:
        self._captured.clear()
        self._runs.clear()

    def _capture(self, step: Callable[[Packed], Figures], packed: Packed, stop: bool) -> _Captured:
        graph, given = self._cuda.CUDAGraph(), replace(packed, words=packed.words.clone())
        # Graphs can share their memory, since a step's figures are copied before the next begins.
        pool = next((other.graph.pool() for other in self._captured.values()), None)
        # The loader's thread pins memory meanwhile.
        with self._cuda.graph(graph, pool=pool, capture_error_mode="thread_local"):
            return _Captured(graph, given, stop, step(given))
