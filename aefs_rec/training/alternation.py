"""Training a method's selector on validation rows, between the steps that train the rest."""

from collections.abc import Callable, Iterator
from typing import Any

from msgspec.structs import replace

from aefs_rec.embedding.batch import Batch
from aefs_rec.embedding.vectors import Vectors
from aefs_rec.features.block import Block
from aefs_rec.parallel.dense import DenseOptimizer
from aefs_rec.selection.method import Choice, summed_log_loss
from aefs_rec.training.pipeline import Pipeline

INTERVAL = 10


class Alternation:
    """After each tenth step, the selector alone takes an Adam step on the next validation batch."""

    def __init__(self, pipeline: Pipeline, blocks_from: Callable[[int], Iterator[Block]]) -> None:
        """`blocks_from(n)` cycles through the validation batches, starting at the nth."""
        self._pipeline, self._blocks_from = pipeline, blocks_from
        self._batches: Iterator[tuple[Batch, Vectors]] | None = None
        selector, settings = pipeline.method.selector, replace(pipeline.config.train, averaging=0.0)
        self._weights = [] if selector is None else list(selector.parameters())
        self._optimizer = (
            None if selector is None else DenseOptimizer(selector, settings, pipeline.world)
        )

    def state(self) -> dict[str, Any]:
        return {"selector_optimizer": self._optimizer.state()} if self._optimizer else {}

    def after_step(self) -> None:
        method = self._pipeline.method
        turns, since = divmod(method.clock.step - method.warmup_steps, INTERVAL)
        if self._optimizer is None or turns < 1 or since:
            return
        if self._batches is None:
            self._batches = self._pipeline.vectors(self._blocks_from(turns - 1))
        batch, main = next(self._batches)
        logits, _ = method(batch, Choice(None), main, None)
        for weight in self._weights:
            weight.grad = None  # what the training batches left
        loss = summed_log_loss(logits, batch)
        loss.backward(inputs=self._weights)
        self._optimizer.reduce(loss.detach().view(1))
        self._optimizer.step(turns)
