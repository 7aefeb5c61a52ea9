"""The controls, `random` and `static`, and the early selection that AEFS shares with them."""

from collections.abc import Callable, Hashable
from functools import partial
from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from aefs_rec.backbones.layers import Parts
from aefs_rec.config.model import ModelConfig
from aefs_rec.embedding.lookup import Batch
from aefs_rec.embedding.vectors import DenseVectors, Vectors
from aefs_rec.features.schema import Schema
from aefs_rec.ranks import sum_over_ranks
from aefs_rec.selection.base import Advice, Choice, Method, Prediction
from aefs_rec.selection.top_k import top_k_rule

PATTERNS = 4096
_MULTIPLIER = 0x2545F4914F6CDD1D


def uniform_noise(digests: Tensor, fields: int, salt: int) -> Tensor:
    """[samples, fields] in (0, 1), a function of each sample's digest and the salt."""
    field_keys = _hash(torch.arange(1, fields + 1, device=digests.device), 0)
    bits = (_hash(digests, salt)[:, None] ^ field_keys).mul_(_MULTIPLIER).bitwise_right_shift_(41)
    return bits.float().add_(2**22 + 0.5).div_(2**23)


class GumbelNoise(nn.Module):
    """Each sample draws one of a few thousand fixed rows, which is cheaper than fresh noise."""

    patterns: Tensor

    def __init__(self, fields: int) -> None:
        super().__init__()
        uniform = uniform_noise(torch.arange(PATTERNS), fields, 0)
        self.register_buffer("patterns", -(-uniform.log()).log(), persistent=False)

    def forward(self, digests: Tensor, salt: int) -> Tensor:
        """[samples, fields]. Stored models depend on it."""
        return self.patterns.index_select(0, _hash(digests, salt) & (PATTERNS - 1))

    def quickly(self, digests: Tensor, odd_salt: int | Tensor) -> Tensor:
        """The same in a third of the launches, for a salt that is random itself."""
        return self.patterns[(digests * odd_salt) >> (65 - PATTERNS.bit_length())]


def _hash(values: Tensor, salt: int) -> Tensor:
    values = values + salt * _MULTIPLIER % 2**63
    for _ in range(2):
        values = values * _MULTIPLIER
        values = values ^ (values >> 29)
    return values


# Methods learn about the fields at every step at first, and then at one step in this many.
PROBE_INTERVAL = 16
EAGER_STEPS = 1000
DIRECT_WEIGHT = 0.3
# All fields chase the same error, so beyond this many they share that weight, or they overshoot.
FULL_DIRECT_FIELDS = 40
TINY = 1e-24


class EarlySelection(Method):
    """Chooses before the main lookup, within a quota. Skipped fields may keep a narrow row."""

    keeps_share = True
    direct: Tensor

    def __init__(self, schema: Schema, config: ModelConfig, *, aux: bool = False) -> None:
        super().__init__(schema, config, aux=aux or config.fill, fill=config.fill)
        self.noise = GumbelNoise(len(schema))
        self.quota = top_k_rule(schema, config)
        # Each task reads its own column of the narrow rows, while there are any left.
        columns = torch.eye(config.aux_dim)[:, torch.arange(self.tasks) % config.aux_dim]
        share = min(1, FULL_DIRECT_FIELDS / (schema.scaled_for or len(schema)))
        direct = (DIRECT_WEIGHT * share * columns).repeat(len(schema), 1).squeeze(1)
        self.register_buffer("direct", direct, persistent=False)

    def forward(self, batch: Batch, choice: Choice, main: Vectors) -> Prediction:
        fill = [DenseVectors(choice.aux)] if choice.aux is not None and self.config.fill else []
        return self.predict([main, *fill]), None

    def predict(self, parts: Parts) -> Tensor:
        if len(parts) == 1 or not self.config.adds_directly:
            return super().predict(parts)
        # A field with only its narrow row learns slowly through the backbone alone.
        add = torch.addmv if self.tasks == 1 else torch.addmm
        return add(super().predict(parts), parts[1].dense().flatten(1), self.direct)

    @property
    def probing(self) -> bool:
        step = self.clock.age
        eager = step < max(EAGER_STEPS, self.warmup_steps)
        return self.training and (eager or step % PROBE_INTERVAL == 0)

    @property
    def phase(self) -> Hashable:
        return self.probing and self.tracking_rate

    @property
    def tracking_rate(self) -> float:
        """How far running statistics move at a probe."""
        return max(0.1, 1 / (self.clock.age + 1))

    def gumbel(self, batch: Batch) -> Tensor:
        """[samples, fields] of noise: new at each training step, and fixed in scoring."""
        if self.training:
            return self.noise.quickly(batch.digests, self.clock.salt)
        return self.noise(batch.digests, self.clock.seed << 32)


class AtRandom(EarlySelection):
    """`random`: fields drawn at random for each sample."""

    def choose(self, batch: Batch, aux: Tensor | None) -> Choice:
        worth = self.gumbel(batch)
        if self.probing:
            self.quota.calibrate(worth, batch, self.tracking_rate)
        return Choice(self.quota(worth, batch), aux=aux)


class Static(EarlySelection):
    """`static`: the same fields for every sample, ranked by what their main rows add.

    Draws fields in proportion to their gain during a warm-up, and then keeps the best.

    A slot's gain is the squared derivative of the loss by a gate on its main row. Its mean is the
    Fisher information of that gate: twice what the log loss would rise by without the row, to
    second order. The first-order term averages to zero in a trained model.
    """

    advice: ClassVar[Advice] = "fixed fields"
    mean_gain: Tensor

    def __init__(self, schema: Schema, config: ModelConfig, *, aux: bool = False) -> None:
        super().__init__(schema, config, aux=aux)
        self.register_buffer("mean_gain", torch.full((len(schema),), TINY))
        self._has_grown = any(field.added for field in schema.fields)

    @property
    def warmup_steps(self) -> int:
        if self.clock.inherited:
            return 0
        if self.config.warmup_steps is not None:
            return self.config.warmup_steps
        return min(self.clock.steps_per_epoch // 2, self.clock.total_steps // 4, 1000)

    @property
    def warming_up(self) -> bool:
        return self.training and self.clock.step < self.warmup_steps

    @property
    def phase(self) -> Hashable:
        return super().phase, self.warming_up

    @property
    def measuring(self) -> bool:
        return self.warming_up or (self._has_grown and self.probing)

    def choose(self, batch: Batch, aux: Tensor | None) -> Choice:
        # Not len(batch), which would fix the number of samples in an exported graph.
        worth = self.mean_gain.log().expand(batch.digests.shape[0], -1)
        return Choice(self.draw(worth, batch), aux=aux)

    def fixed_choice(self) -> Tensor | None:
        # Under a budget, a slot's cost depends on its sample.
        return None if self.config.budget else self.quota.best(self.mean_gain.log()[None])[0]

    def draw(self, worth: Tensor, batch: Batch, exploration: float = 0.0) -> Tensor:
        """Training adds noise to the worth, so that fields which seem poor are measured too."""
        if self.probing:
            self.quota.calibrate(worth, batch, self.tracking_rate)
        temperature = 1.0 if self.warming_up else exploration
        if self.training and temperature:
            worth = worth.add(self.gumbel(batch), alpha=temperature)
        return self.quota(worth, batch)

    def forward(self, batch: Batch, choice: Choice, main: Vectors) -> Prediction:
        if self.measuring:  # the gradient of these gates comes to `learn`
            anchor = torch.zeros((), requires_grad=True) if choice.scores is None else choice.scores
            main = main.scaled(_Gates.apply(anchor, choice.mask, partial(self.learn, choice)))
        return super().forward(batch, choice, main)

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
