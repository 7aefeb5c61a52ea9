"""SHARK (Zhang et al., CIKM 2023), as in the ERASE benchmark."""

from torch import Tensor

from aefs_rec.ranks import sum_over_ranks
from aefs_rec.selection.search import FieldSearch, Validation


class SharkSearch(FieldSearch):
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
