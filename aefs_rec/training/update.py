"""The second half of a step: gradients, their exchange, the verdict on them, and the updates.

A step is not applied if its loss or a table's gradient is not finite, or if a lookup overflowed, on
any rank. With the device lookup that verdict stays on the device, where it zeroes the updates of
this step and of those that follow, until the host has read it.
"""

import math
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from functools import cache
from typing import Any

import numpy as np
import torch
from torch import Tensor

from aefs_rec.config.training import TrainConfig
from aefs_rec.distributed.dense_optimizer import DenseOptimizer, take_gradient
from aefs_rec.distributed.store import Fetch, TrainerStore
from aefs_rec.embedding.lookup import Batch
from aefs_rec.model import Model, Phases, Selected
from aefs_rec.selection.base import summed_log_loss
from aefs_rec.selection.top_k import FINITE


@dataclass(frozen=True)
class Step:
    """One training step, summed over the ranks."""

    loss: float
    samples: float
    main_ids: float
    main_rows: float
    all_rows: float
    """What `main_rows` would be without selection."""
    bytes_sent: float
    """Ids, rows and row gradients that went to another rank."""
    stop_requests: float


@dataclass(frozen=True)
class Figures:
    """A step's, summed over the ranks."""

    values: Tensor
    """Whether the step began halted; the samples, bytes and stop requests; the loss and each
    table gradient's norm; and the `tally` of the lookup of all slots and of the chosen ones."""
    tables: int
    capacities: tuple[float, float]

    @property
    def halted(self) -> bool:
        return bool(self.values[0])

    def read(self) -> tuple[Step, bool, list[int]]:
        """Once they are on the host: the step, whether it is finite, and each lookup's demand."""
        values = self.values.numpy()
        _, samples, sent, stops, *checked = values[: 5 + self.tables].tolist()
        tallies = values[5 + self.tables :].reshape(2, -1)
        all_rows, main_rows = tallies[:, 1:].sum(1, dtype=np.float64).tolist()
        step = Step(checked[0], samples, float(tallies[1, 0]), main_rows, all_rows, sent, stops)
        return step, math.isfinite(sum(checked)), tallies[:, 1:].max(1).astype(int).tolist()


def _first_loss(logits: Tensor, batch: Batch) -> Tensor:
    """The first task's, which is the one that is reported."""
    if logits.dim() == 1:
        return summed_log_loss(logits, batch)
    assert batch.labels is not None
    weights = None if batch.weights is None else batch.weights[:, 0]
    return summed_log_loss(logits[:, 0], replace(batch, labels=batch.labels[:, 0], weights=weights))


def _log_loss_gradient(logits: Tensor, batch: Batch) -> Tensor:
    assert batch.labels is not None
    errors = logits.sigmoid().sub_(batch.labels)
    return errors if batch.weights is None else errors.mul_(batch.weights)


class Update:
    def __init__(
        self,
        model: Model[Fetch],
        store: TrainerStore,
        optimizer: DenseOptimizer,
        config: TrainConfig,
        phases: Phases,
        late: bool,
    ) -> None:
        """Unless the verdict is read `late`, each step waits for it."""
        self._model, self._store, self._optimizer = model, store, optimizer
        self._config, self._phase, self._late = config, phases, late
        self._device = store.device
        self._halted = torch.zeros((), device=self._device)
        # With fixed shapes the same few come again and again, and a graph cannot upload.
        self._upload = cache(self._to_device) if late else self._to_device
        self._limits = cache(self._limits_for)
        self._spare_thread = ThreadPoolExecutor(1, "aefs-update")

    def close(self) -> None:
        self._spare_thread.shutdown()

    def halt(self) -> None:
        """No rank applies the next step, nor any until `resume`."""
        self._halted.fill_(1)

    def resume(self) -> None:
        self._halted.zero_()

    def average(self, step: int) -> None:
        """Apart from the rest of a step, since its rate changes at each and a graph's could not."""
        with self._phase("dense update"):
            self._optimizer.average(step, self._halted)

    def review(self) -> None:
        with self._phase("table update"):
            self._store.review(self._halted, self._store.squares("aux"))

    def __call__(self, selected: Selected[Fetch], main: Fetch, sent: int, stop: bool) -> Figures:
        """`sent` is the router's count of bytes before the step."""
        batch, method = selected.batch, self._model.method
        with self._phase("main lookup"):
            rows = main()
        logits, extra_loss = self._model.predict(selected, rows)
        with self._phase("backward"):
            loss = _first_loss(logits.detach(), batch)
            gradient = _log_loss_gradient(logits.detach(), batch)
            extra = [] if extra_loss is None else [extra_loss]
            torch.autograd.backward([logits, *extra], [gradient, *[None] * len(extra)])
        with self._phase("gradient exchange"):
            fetches = [main, *filter(None, [selected.aux_rows])]
            gradients = [take_gradient(fetch.rows) for fetch in fetches]
            updates = list(map(Fetch.send_gradient, fetches, gradients))
            sent = self._store.router.bytes_sent - sent + batch.lookup.request.bytes_sent
            checked = [loss, *(torch.linalg.vector_norm(one) for one in gradients)]
            lookups: tuple[Any, Any] = batch.lookup, selected.lookup
            pieces = [self._halted, self._upload(len(batch), sent, stop), *checked]
            values = self._optimizer.reduce([*pieces, *lookups[0].tally(), *lookups[1].tally()])
            figures = Figures(values, len(fetches), (lookups[0].capacity, lookups[1].capacity))
            limits = self._limits(len(values), figures.tables, figures.capacities)
            applied = (values <= limits).all()
        torch.logical_not(applied, out=self._halted)
        if not self._late and not applied:
            return figures
        with self._phase("dense update"):
            self._optimizer.step(self._halted if self._late else None)
            method.after_update(self._optimizer.rate, applied)
        with self._phase("table update"):
            self._update_tables(updates, applied if self._late else None)
        return figures

    def _to_device(self, *values: float) -> Tensor:
        return torch.tensor(values, dtype=torch.float32).to(self._device, non_blocking=True)

    def _limits_for(self, size: int, tables: int, capacities: tuple[float, float]) -> Tensor:
        """What no figure of a step that is applied exceeds."""
        demands = (size - 5 - tables) // 2 - 1
        tallies = ([FINITE, *[min(capacity - 1, FINITE)] * demands] for capacity in capacities)
        return self._to_device(0, *[FINITE] * (4 + tables), *next(tallies), *next(tallies))

    def _update_tables(self, updates: list[Callable], applied: Tensor | None) -> None:
        """FBGEMM's CPU optimizer gives a table one thread, so spare ones take the other table."""
        if len(updates) == 1 or self._device.type != "cpu" or torch.get_num_threads() == 1:
            for update in updates:
                update(applied)
            return
        others = self._spare_thread.map(lambda update: update(applied), updates[1:])
        updates[0](applied)
        list(others)
