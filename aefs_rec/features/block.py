"""Encoded rows: what the reader yields and a batch is made from."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray


@dataclass(frozen=True)
class Block:
    """`n` rows, possibly none. An id is a row of its own field's table, counted from 0."""

    ids: NDArray[np.int32]
    """[n, sparse + dense fields], in schema order."""
    values: NDArray[np.float32]
    """[n, dense fields]: the finite factor on each dense field's row."""
    list_lengths: NDArray[np.int32]
    """[n, multi-valued fields]"""
    list_ids: NDArray[np.int32]
    """[list_lengths.sum()]: row by row, and field by field within a row."""
    list_scales: NDArray[np.float32]
    """[n, multi-valued fields]: the combiner's factor on each list's sum."""
    labels: NDArray[np.float32] | None = None
    """[n], 0 or 1."""
    weights: NDArray[np.float32] | None = None
    """[n] sample weights."""
    users: NDArray[np.int64] | None = None
    """[n]: equal for the rows of one user, for per-user AUC."""

    def __len__(self) -> int:
        return len(self.ids)
