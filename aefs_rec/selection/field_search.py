"""Methods that rank the fields once, and then retrain on the best: their first stages."""

import math
from itertools import chain, islice, repeat

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from aefs_rec.config.model import ModelConfig
from aefs_rec.embedding.lookup import Batch
from aefs_rec.embedding.vectors import DenseVectors, Vectors
from aefs_rec.features.schema import Schema
from aefs_rec.ranks import sum_over_ranks
from aefs_rec.selection.base import (
    Choice,
    Outcome,
    Prediction,
    Search,
    SearchRun,
    Validation,
    refuse_budget,
)
from aefs_rec.selection.controls import uniform_noise
from aefs_rec.selection.top_k import TopK


class FieldSearch(Search):
    keeps_share, advice = True, "fixed fields"

    def __init__(self, schema: Schema, config: ModelConfig) -> None:
        super().__init__(schema, config)
        refuse_budget(config)
        self.fields = len(schema)
        self.quota = TopK(schema, config)

    def gates(self, batch: Batch) -> Tensor | None:
        """[fields] or [samples, fields]: a learned factor on each, if the method has them."""
        return None

    def forward(self, batch: Batch, choice: Choice, main: Vectors) -> Prediction:
        if (gates := self.gates(batch)) is not None:
            main = main.scaled(gates.expand(batch.digests.shape[0], -1))
        return self.predict([main]), None

    def importance(self, validation: Validation) -> Tensor:
        """[fields], from the trained model in evaluation mode. All ranks call it, and agree."""
        raise NotImplementedError

    @classmethod
    def conclude(cls, run: SearchRun, seconds: float) -> Outcome:
        names = run.schema.names
        with run.best() as (method, validation):
            importance = method.importance(validation)
        kept = {names[field] for field in method.best_fields(importance)}
        kept |= {sequence.target or sequence.name for sequence in run.schema.sequences}
        best = [name for name in names if name in kept]
        return Outcome(seconds, best, dict(zip(names, importance.tolist(), strict=True)))

    def best_fields(self, importance: Tensor) -> list[int]:
        ranked = (importance + self.quota.pins).argsort(descending=True, stable=True)
        return sorted(ranked[: self.quota.k].tolist())

    def row_losses(self, batch: Batch, embeddings: Tensor) -> Tensor:
        """[samples], from [samples, fields, width]."""
        assert batch.labels is not None
        logits = self.predict([DenseVectors(embeddings)])
        losses = F.binary_cross_entropy_with_logits(
            logits, batch.labels, batch.weights, reduction="none"
        )
        return losses if self.tasks == 1 else losses.sum(1)

    def loss_gradient(self, batch: Batch, embeddings: Tensor) -> Tensor:
        """Each sample's own: in evaluation mode, no sample's loss depends on another's vectors."""
        leaf = embeddings.detach().requires_grad_()
        return torch.autograd.grad(self.row_losses(batch, leaf).sum(), leaf)[0]

    def _uniform(self, batch: Batch, draw: int) -> Tensor:
        return uniform_noise(batch.digests, self.fields, self.clock.seed << 32 | draw)


class AutoFieldSearch(FieldSearch):
    """AutoField (Wang et al., WWW 2022): each field has a logit to keep it and one to drop it."""

    temperature: Tensor

    def __init__(self, schema: Schema, config: ModelConfig) -> None:
        super().__init__(schema, config)
        self.logits = nn.ParameterDict(
            {choice: torch.full((self.fields,), 0.5) for choice in ("keep", "drop")}
        )
        self.register_buffer("temperature", torch.ones(()))

    @property
    def selector(self) -> nn.Module:
        return self.logits

    def gates(self, batch: Batch) -> Tensor:
        """Each row draws its own. One draw a batch, as published, has the same mean gradient, but
        its noise takes thousands of the selector's steps to average out."""
        preference = self.logits["keep"] - self.logits["drop"]
        if self.training:
            self.temperature.fill_(max(0.01, 1 - 0.00005 * self.clock.step))
            # The difference of two Gumbel noises is the logit of a uniform one.
            preference = preference + self._uniform(batch, self.clock.step).logit()
        return (preference / self.temperature).sigmoid()

    def importance(self, validation: Validation) -> Tensor:
        return self.logits["keep"].detach()


POLICY_STEPS, POLICY_RATE = 100, 0.1


class AutoFSSSearch(FieldSearch):
    """Our design after the description of AutoFSS (Wei et al., WWW 2023), not its authors'.

    The description says only that subsets of the fields share one network, that training samples
    them evenly, and that reinforcement learning picks one. The sampler and the policy are ours.
    """

    def choose(self, batch: Batch, aux: Tensor | None) -> Choice:
        """Each sample trains the shared network on a subset of its own, all equally likely."""
        return Choice(self.quota(self._uniform(batch, self.training * self.clock.step), batch))

    def importance(self, validation: Validation) -> Tensor:
        """The logits of a policy that draws k fields, trained by REINFORCE on the row's loss."""
        logits = self.prior.new_zeros(self.fields, requires_grad=True)
        adam = torch.optim.Adam([logits], POLICY_RATE)
        batches = chain.from_iterable(one() for one in repeat(validation))
        for step, (batch, main) in enumerate(islice(batches, POLICY_STEPS)):
            embeddings = main.dense()
            # Each of a row's two draws is the other's baseline.
            (loss, chance), (other_loss, other_chance) = (
                self._draw(logits, batch, embeddings, 2 * step + draw) for draw in (0, 1)
            )
            surrogate = ((loss - other_loss) * (chance - other_chance)).sum()
            logits.grad = sum_over_ranks(torch.autograd.grad(surrogate, logits)[0])
            adam.step()
        return logits.detach()

    def _draw(
        self, logits: Tensor, batch: Batch, embeddings: Tensor, draw: int
    ) -> tuple[Tensor, Tensor]:
        """For each row, the loss on a drawn subset and the logarithm of the draw's chance."""
        with torch.no_grad():
            # Sorting by logit plus Gumbel noise draws fields one by one, without replacement.
            noisy = logits - self._uniform(batch, draw).log().neg().log()
            losses = self.row_losses(batch, embeddings * self.quota(noisy, batch).unsqueeze(2))
        last_first = logits[(noisy + self.quota.pins).argsort(1)]
        chances = (last_first - last_first.logcumsumexp(1))[:, -self.quota.k :]
        return losses, chances[:, : self.quota.k - self.quota.pinned].sum(1)


FIRST_EPSILON, DECAY, DECAY_INTERVAL = 0.1, 0.9978, 100
FIRST_STRENGTH = 0.2178
"""Its gate is 1. ERASE's 1 gives 3.39, which speeds up the tables as much: the gates of the fields
that learn fastest then close to undo that, and the ranking comes out reversed."""


class LPFSSearch(FieldSearch):
    """LPFS++ (Guo et al., 2022), as in the ERASE benchmark: a smoothed L0 gate on each field."""

    epsilon: Tensor

    def __init__(self, schema: Schema, config: ModelConfig) -> None:
        super().__init__(schema, config)
        self.strengths = nn.Parameter(torch.full((self.fields,), FIRST_STRENGTH))
        self.register_buffer("epsilon", torch.tensor(FIRST_EPSILON))

    def gates(self, batch: Batch) -> Tensor:
        x, epsilon = self.strengths, self.epsilon
        return x * x.abs() / (x.square() + epsilon) + 10 * epsilon.sqrt() * x.atan()

    def forward(self, batch: Batch, choice: Choice, main: Vectors) -> Prediction:
        if self.training:
            epoch, step = divmod(self.clock.step, self.clock.steps_per_epoch)
            decays = epoch * math.ceil(self.clock.steps_per_epoch / DECAY_INTERVAL)
            decays += step // DECAY_INTERVAL + 1
            self.epsilon.fill_(max(FIRST_EPSILON * DECAY**decays, 1e-30))
        return super().forward(batch, choice, main)

    @torch.no_grad()
    def after_update(self, learning_rate: float, applied: Tensor) -> None:
        shrinkage = self.config.lpfs_penalty * learning_rate
        self.strengths.copy_(F.softshrink(self.strengths, shrinkage).where(applied, self.strengths))

    def importance(self, validation: Validation) -> Tensor:
        return self.strengths.detach().abs()  # the gate is odd, and the network absorbs a sign


class SharkSearch(FieldSearch):
    """SHARK (Zhang et al., CIKM 2023), as in the ERASE benchmark."""

    def importance(self, validation: Validation) -> Tensor:
        """By how much a row's loss changes, to first order, if the field takes its mean vector."""
        total = self.prior.new_zeros(self.fields, self.config.dim).double()
        rows, changes = total.new_zeros(1), total.new_zeros(self.fields)
        for batch, main in validation():
            total += main.dense().double().sum(0)
            rows += len(batch)
        rows = sum_over_ranks(rows)
        mean = (sum_over_ranks(total) / rows).float()
        for batch, main in validation():
            embeddings = main.dense()
            gradient = self.loss_gradient(batch, embeddings)
            changes += (gradient * (mean - embeddings)).sum(2).abs().sum(0)
        return (sum_over_ranks(changes) / rows).float()


BATCHES = 100


class SFSSearch(FieldSearch):
    """SFS (after Wang et al., SIGIR 2023), as in the ERASE benchmark."""

    def importance(self, validation: Validation) -> Tensor:
        """The size of the derivative of a batch's mean loss by a gate on the field, as a share."""
        total = self.prior.new_zeros(self.fields)
        for batch, main in islice(validation(), BATCHES):
            embeddings = main.dense()
            derivatives = (self.loss_gradient(batch, embeddings) * embeddings).sum((0, 2))
            rows = sum_over_ranks(total.new_full((1,), len(batch)))
            total += (sum_over_ranks(derivatives) / rows).abs()
        return total / total.sum().clamp(min=1e-30)
