"""A block of encoded rows with its duplicate ids removed, as tensors."""

from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from aefs_rec.embedding.incidence import Incidence
from aefs_rec.embedding.lookup import Lookup
from aefs_rec.features.block import Block
from aefs_rec.features.schema import Schema

Keys = NDArray[np.int64]


@dataclass(frozen=True)
class Batch:
    lookup: Lookup
    """All fields of all samples."""
    list_lengths: Tensor
    """[samples, list fields]"""
    digests: Tensor
    """[samples]: a hash of each sample's ids, from which its random choices are drawn."""
    labels: Tensor | None
    weights: Tensor | None

    def __len__(self) -> int:
        return len(self.digests)


class Batcher:
    """Makes the batches of one schema."""

    def __init__(self, schema: Schema) -> None:
        self._sparse = schema.count("sparse")
        self._singles = len(schema) - schema.count("multi")
        # Keys tell fields apart even where they share a table, so that rows group by field.
        self._first_keys = np.cumsum([0, *(field.rows for field in schema.fields)])
        self._key_to_row = np.array(schema.first_rows) - self._first_keys[:-1]
        self._multipliers = np.cumprod(np.full(self._singles, 0x5851F42D4C957F2D))

    def __call__(self, block: Block) -> tuple[Batch, Keys]:
        """The batch, and its distinct ids as rows of all tables laid end to end."""
        samples, list_fields = block.list_lengths.shape
        singles, first_keys = self._singles, self._first_keys
        keys = block.ids + first_keys[:singles]
        digests = keys @ self._multipliers
        if list_fields:
            sums = first_keys[singles] + np.arange(list_fields * samples)
            keys = np.hstack([keys, sums.reshape(list_fields, samples).T])
            ends = np.append(0, block.list_lengths.sum(1).cumsum())
            digests += np.diff(np.append(0, block.list_ids.cumsum(dtype=np.int64))[ends])
        slots, distinct = Incidence.of(keys.ravel())
        pooling = None
        if list_fields:
            pooling, distinct = self._pooling(block, distinct[: -list_fields * samples or None])
        field_rows = np.diff(distinct.searchsorted(first_keys)).tolist()
        slot_rows = field_rows[:singles] + [samples] * list_fields
        lookup = Lookup(slots, slot_rows, pooling, field_rows, self._slot_weights(block))
        batch = Batch(
            lookup,
            torch.tensor(block.list_lengths),
            torch.from_numpy(digests),
            None if block.labels is None else torch.tensor(block.labels),
            None if block.weights is None else torch.tensor(block.weights),
        )
        return batch, distinct + np.repeat(self._key_to_row, field_rows)

    def _pooling(self, block: Block, single_keys: Keys) -> tuple[Incidence, Keys]:
        """A sum for each distinct single id, and then for each list, field by field."""
        by_sample = block.list_lengths
        lengths = by_sample.T.ravel()
        keys = np.repeat(self._first_keys[self._singles : -1], by_sample.sum(0))
        keys += block.list_ids.take(block.by_field())
        ones = np.ones(len(single_keys), dtype=np.int32)
        return Incidence.of(np.append(single_keys, keys), np.append(ones, lengths))

    def _slot_weights(self, block: Block) -> Tensor | None:
        if not block.values.shape[1] and not block.list_scales.shape[1]:
            return None
        ones = np.ones((len(block), self._sparse), dtype=np.float32)
        return torch.from_numpy(np.hstack([ones, block.values, block.list_scales]).ravel())
