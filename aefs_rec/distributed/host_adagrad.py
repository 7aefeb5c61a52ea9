"""Row-wise Adagrad for narrow tables on CPUs, where FBGEMM's has a high cost for each row."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from aefs_rec.embedding.all_to_all import Owned
from aefs_rec.embedding.inverse_index import bag_sums, runs_of

WIDEST = 32
"""FBGEMM is as fast on wider rows."""
BLOCK_VALUES = 2**16
"""So many of a table's values stay in the cache while they are updated."""


@dataclass
class HostAdagrad:
    """It changes FBGEMM's own weights and state, in place."""

    table: Tensor
    squares: Tensor
    rate: float
    eps: float

    def step(self, owned: Owned, gradient: Tensor) -> None:
        """`gradient` is [parts, width]. A row that is in several takes one step, on their sum."""
        order, starts, rows = runs_of(owned.rows.numpy()[:, None])
        if owned.sizes is not None:
            order = np.arange(len(owned)).repeat(owned.sizes.numpy()).take(order)
        width, sums = self.table.shape[1], self.squares.numpy()
        # As single items, NumPy moves narrow rows several times as fast.
        whole_rows, each = self.table.numpy().view(f"V{4 * width}")[:, 0], BLOCK_VALUES // width
        for first in range(0, len(rows), each):
            some, bounds = rows[first : first + each], starts[first : first + each + 1]
            parts, offsets = order[bounds[0] : bounds[-1]], bounds - bounds[0]
            summed = bag_sums(gradient, torch.from_numpy(parts), torch.from_numpy(offsets))
            own = summed.numpy()
            sums[some] = new = sums.take(some) + np.einsum("ij,ij->i", own, own) / np.float32(width)
            values = whole_rows.take(some)
            factors = torch.from_numpy(-self.rate / (np.sqrt(new) + self.eps)).unsqueeze(1)
            torch.from_numpy(values.view(np.float32)).view_as(summed).addcmul_(summed, factors)
            whole_rows[some] = values
