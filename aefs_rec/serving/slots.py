"""Two ways from a block's ids to its vectors: by distinct rows, or for a few samples directly."""

from collections.abc import Callable
from functools import cached_property
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from aefs_rec.embedding.batch import Batch, Batcher
from aefs_rec.embedding.vectors import DenseVectors, Vectors
from aefs_rec.features.block import Block

Need = tuple[NDArray[np.int64], Callable[[Tensor], Vectors]]
"""The ids that some slots need, and what makes the vectors from their rows."""


class DistinctSlots:
    """As in training."""

    def __init__(self, block: Block, batcher: Batcher) -> None:
        self.batch, self._ids = batcher(block)

    def need(self, mask: Tensor | None) -> Need:
        if mask is None:
            return self._ids, self.batch.lookup.embed
        lookup, needed = self.batch.lookup.keep(mask)
        return self._ids[needed.numpy()], lookup.embed


class PlainSlots:
    """A row for each slot, of a schema without lists. Few samples have few duplicates."""

    def __init__(self, block: Block, batcher: Batcher, first_rows: NDArray[np.int64]) -> None:
        self.batch: Any = _BatchOnDemand(block, batcher)
        self._ids, self._factors = block.ids + first_rows, block.values

    def need(self, mask: Tensor | None) -> Need:
        held = None if mask is None else mask.numpy()

        def embed(rows: Tensor) -> Vectors:
            vectors = np.zeros((*self._ids.shape, rows.shape[1]), np.float32)
            if held is None:
                vectors.reshape(rows.shape)[:] = rows.numpy()
            else:
                vectors[held] = rows.numpy()
            if dense_fields := self._factors.shape[1]:
                vectors[:, -dense_fields:] *= self._factors[:, :, None]
            return DenseVectors(torch.from_numpy(vectors))

        return self._ids.ravel() if held is None else self._ids[held], embed


class _BatchOnDemand:
    """Most methods never look at the batch when they score."""

    def __init__(self, block: Block, batcher: Batcher) -> None:
        self._block, self._batcher = block, batcher

    @cached_property
    def _batch(self) -> Batch:
        return self._batcher(self._block)[0]

    def __len__(self) -> int:
        return len(self._block)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._batch, name)
