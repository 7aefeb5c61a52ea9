"""`static`: the same fields for every sample, ranked by what their main rows add."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from aefs_rec.config.model import ModelConfig
from aefs_rec.embedding.batch import Batch
from aefs_rec.embedding.vectors import Vectors
from aefs_rec.features.schema import Schema
from aefs_rec.ranks import sum_over_ranks
from aefs_rec.selection.at_random import AtRandom
from aefs_rec.selection.method import Choice

TINY = 1e-24
WARMUP_TEMPERATURE = 1.0


class Static(AtRandom):
    """Draws fields in proportion to their gain during a warm-up, and then keeps the best.

    A slot's gain is the squared derivative of the loss by a gate on its main row. Its mean is the
    Fisher information of that gate: twice what the log loss would rise by without the row, to
    second order. The first-order term averages to zero in a trained model.
    """

    mean_gain: Tensor

    def __init__(self, schema: Schema, config: ModelConfig, *, aux: bool = False) -> None:
        super().__init__(schema, config, aux=aux)
        self.register_buffer("mean_gain", torch.full((len(schema),), TINY))

    @property
    def warmup_steps(self) -> int:
        if self.config.warmup_steps is not None:
            return self.config.warmup_steps
        return min(self.clock.steps_per_epoch // 2, self.clock.total_steps // 4, 1000)

    @property
    def warming_up(self) -> bool:
        return self.training and self.clock.step < self.warmup_steps

    @property
    def measuring(self) -> bool:
        return self.warming_up

    def choose(self, batch: Batch, aux: Tensor | None) -> Choice:
        return Choice(self.draw(self.mean_gain.log().expand(len(batch), -1), batch, 0.0))

    def draw(self, worth: Tensor, batch: Batch, exploration: float) -> Tensor:
        """Training adds noise to the worth, so that fields which seem poor are measured too."""
        if self.probing:
            self.quota.calibrate(worth, batch, self.tracking_rate)
        temperature = WARMUP_TEMPERATURE if self.warming_up else exploration
        if self.training and temperature:
            worth = worth.add(self.gumbel(batch), alpha=temperature)
        return self.quota(worth, batch)

    def forward(
        self, batch: Batch, choice: Choice, main: Vectors, aux: Tensor | None
    ) -> tuple[Tensor, Tensor | None]:
        return super().forward(batch, choice, self.watched(main, choice), aux)

    def watched(self, main: Vectors, choice: Choice) -> Vectors:
        """The same vectors. When it is time to measure, their gradient comes to `learn`."""
        if not self.measuring:
            return main
        anchor = torch.zeros((), requires_grad=True) if choice.scores is None else choice.scores
        return main.scaled(_Gates.apply(anchor, choice.mask, partial(self.learn, choice)))

    def learn(self, choice: Choice, gains: Tensor) -> Tensor | None:
        """Take in the selected slots' gains; returns the gradient for the choice's scores."""
        assert choice.mask is not None
        total, slots = sum_over_ranks(torch.stack([gains.sum(0), choice.mask.sum(0)]))
        # A field that few samples selected says little, and moves its mean less.
        rate = self.tracking_rate * slots / (slots + 8)
        self.mean_gain.lerp_(total / slots.clamp(min=1) + TINY, rate)
        return None


class _Gates(torch.autograd.Function):
    """Open gates on the selected slots, which report their gains during the backward pass."""

    @staticmethod
    def forward(
        ctx: Any, scores: Tensor, mask: Tensor, learn: Callable[[Tensor], Tensor | None]
    ) -> Tensor:
        ctx.learn = learn
        return mask.float()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, None, None]:
        return ctx.learn(gradient.square()), None, None
