"""SFS (after Wang et al., SIGIR 2023), as in the ERASE benchmark."""

from itertools import islice

from torch import Tensor

from aefs_rec.ranks import sum_over_ranks
from aefs_rec.selection.search import FieldSearch, Validation

BATCHES = 100


class SFSSearch(FieldSearch):
    def importance(self, validation: Validation) -> Tensor:
        """The size of the derivative of a batch's mean loss by a gate on the field, as a share."""
        total = self.prior.new_zeros(self.fields)
        for batch, main in islice(validation(), BATCHES):
            embeddings = main.dense()
            derivatives = (self.loss_gradient(batch, embeddings) * embeddings).sum((0, 2))
            rows = sum_over_ranks(total.new_full((1,), len(batch)))
            total += (sum_over_ranks(derivatives) / rows).abs()
        return total / total.sum().clamp(min=1e-30)
