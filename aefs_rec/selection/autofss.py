"""Our own design after the description of AutoFSS (Wei et al., WWW 2023), not its authors' method.

The description says only that subsets of the fields share one network, that training samples them
evenly, and that reinforcement learning picks one. The sampler, policy and settings are ours.
"""

from itertools import chain, islice, repeat

import torch
from torch import Tensor

from aefs_rec.embedding.batch import Batch
from aefs_rec.ranks import sum_over_ranks
from aefs_rec.selection.method import Choice
from aefs_rec.selection.noise import uniform_noise
from aefs_rec.selection.search import FieldSearch, Validation

POLICY_STEPS, POLICY_RATE = 100, 0.1


class AutoFSSSearch(FieldSearch):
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
        return losses, chances[:, : self.quota.k - len(set(self.config.pinned))].sum(1)

    def _uniform(self, batch: Batch, draw: int) -> Tensor:
        return uniform_noise(batch.digests, self.fields, self.clock.seed << 32 | draw)
