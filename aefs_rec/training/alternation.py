"""Training a method's selector on validation rows, between the steps that train the rest."""

from collections.abc import Iterator
from itertools import chain, islice, repeat
from typing import Any

from msgspec.structs import replace

from aefs_rec.data.prepared import Prepared
from aefs_rec.embedding.batch import Batch
from aefs_rec.embedding.vectors import Vectors
from aefs_rec.features.block import Block
from aefs_rec.parallel.dense import DenseOptimizer
from aefs_rec.selection.method import Choice, summed_log_loss
from aefs_rec.training.pipeline import Pipeline

INTERVAL = 10


class Alternation:
    """After each tenth step, the selector alone takes an Adam step on the next validation batch.

    It gets half of the validation rows. It can memorise them, so the other half judges the model.
    """

    def __init__(self, pipeline: Pipeline, data: Prepared) -> None:
        self._pipeline, self._data = pipeline, data
        selector, settings = pipeline.method.selector, replace(pipeline.config.train, averaging=0.0)
        assert selector is not None and settings.batch_size is not None
        self._weights = list(selector.parameters())
        self.optimizer = DenseOptimizer(selector, settings, pipeline.world)
        half = data.rows["valid"] // 2
        self._size = min(settings.batch_size, half)
        self._own_batches = half // self._size
        self._batches: Iterator[tuple[Batch, Vectors]] | None = None

    def unseen_blocks(self) -> Iterator[Block]:
        return self._blocks(self._own_batches)

    def after_step(self) -> None:
        method = self._pipeline.method
        turns, since = divmod(method.clock.step - method.warmup_steps, INTERVAL)
        if turns < 1 or since:
            return
        if self._batches is None:
            firsts = chain([(turns - 1) % self._own_batches], repeat(0))
            passes = (islice(self._blocks(first), self._own_batches - first) for first in firsts)
            self._batches = self._pipeline.vectors(chain.from_iterable(passes))
        batch, main = next(self._batches)
        logits, _ = method(batch, Choice(None), main, None)
        for weight in self._weights:
            weight.grad = None  # what the training batches left
        loss = summed_log_loss(logits, batch)
        loss.backward(inputs=self._weights)
        self.optimizer.reduce(loss.detach().view(1))
        self.optimizer.step(turns)

    def _blocks(self, first: int) -> Iterator[Block]:
        """In one fixed shuffle, since a validation file may be sorted."""
        world = self._pipeline.world
        share: dict[str, Any] = {"rank": world.rank, "world_size": world.size, "shuffle_seed": 0}
        return self._data.batches("valid", self._size, start_row=first * self._size, **share)
