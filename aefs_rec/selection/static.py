"""`static`: the same fields for every sample, ranked by what their main rows add."""

import torch
from torch import Tensor

from aefs_rec.config.model import ModelConfig
from aefs_rec.embedding.batch import Batch
from aefs_rec.embedding.vectors import Vectors
from aefs_rec.features.schema import Schema
from aefs_rec.ranks import sum_over_ranks
from aefs_rec.selection.at_random import AtRandom
from aefs_rec.selection.method import Choice

TINY = 1e-12


class Static(AtRandom):
    """Selects at random during a warm-up, measures each field's gain, and then keeps the best.

    A slot's gain is how much the log loss would rise without its main row, to second order:
    p (1 - p) d^2 / 2, where d is the derivative of the logit by a gate on that row. The first-order
    term averages to zero in a trained model, so it would add only noise.
    """

    mean_gain: Tensor

    def __init__(self, schema: Schema, config: ModelConfig, *, aux: bool = False) -> None:
        super().__init__(schema, config, aux=aux)
        self.register_buffer("mean_gain", torch.full((len(schema),), TINY))

    @property
    def warmup_steps(self) -> int:
        if self.config.warmup_steps is not None:
            return self.config.warmup_steps
        return min(self.clock.steps_per_epoch // 4, self.clock.total_steps // 4, 1000)

    @property
    def warming_up(self) -> bool:
        return self.training and self.clock.step < self.warmup_steps

    @property
    def probing(self) -> bool:
        return self.warming_up

    def choose(self, batch: Batch, aux: Tensor | None) -> Choice:
        worth = self.mean_gain.log().expand(len(batch), -1)
        if self.probing:
            self.quota.calibrate(worth, batch, self.tracking_rate)
        return Choice(self.quota(self.gumbel(batch) if self.warming_up else worth, batch))

    def forward(
        self, batch: Batch, choice: Choice, main: Vectors, aux: Tensor | None
    ) -> tuple[Tensor, Tensor | None]:
        if not self.probing:
            return super().forward(batch, choice, main, aux)
        assert choice.mask is not None and batch.labels is not None
        gates = choice.mask.float().requires_grad_()
        logits, _ = super().forward(batch, choice, main.scaled(gates), aux)
        rate = logits.detach().sigmoid()
        # The sign drops out when squared; without it batch normalisation would cancel the sum.
        root = (0.5 * rate * (1 - rate)).sqrt() * (2 * batch.labels - 1)
        (slopes,) = torch.autograd.grad(logits, gates, root, retain_graph=True)
        return logits, self.learn(slopes.square(), choice)

    def learn(self, gains: Tensor, choice: Choice) -> Tensor | None:
        """Take in the selected slots' gains, [samples, fields]; returns any loss for that."""
        assert choice.mask is not None
        total, slots = sum_over_ranks(torch.stack([gains.sum(0), choice.mask.sum(0)]))
        # A field that few samples selected says little, and moves its mean less.
        rate = self.tracking_rate * slots / (slots + 8)
        self.mean_gain.lerp_(total / slots.clamp(min=1) + TINY, rate)
        return None
