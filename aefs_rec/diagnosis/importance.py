"""Permutation importance (Breiman, 2001): the loss that a field's absence adds.

A field is made absent by giving each row another row's value. Its unknown row would not do: where
every value was common, that row was never trained.
"""

from collections.abc import Callable, Collection

import numpy as np
from msgspec import Struct

from aefs_rec.features.block import Block, assemble, concatenate
from aefs_rec.features.schema import Schema
from aefs_rec.features.vocabulary import mix
from aefs_rec.metrics import auc, log_losses, mean_and_margin
from aefs_rec.serving.scorer import Scores

SAMPLE_IDS = 2**24
"""Rows with long lists make a smaller sample, of about this many ids."""


class RowSample:
    """A uniform sample of a stream's rows, however the stream is sorted or cut into blocks."""

    def __init__(self, rows: int) -> None:
        self._most, self._met, self._limit = rows, 0, ~np.uint64(0)
        self._keys = np.zeros(0, np.uint64)
        self._blocks: list[Block] = []

    def add(self, block: Block) -> Block:
        keys = mix(np.arange(self._met, self._met + len(block), dtype=np.uint64))
        self._met += len(block)
        ids = block.row_size + len(block.list_ids) / max(len(block), 1)
        self._most = min(self._most, max(int(SAMPLE_IDS / max(ids, 1)), 2))
        kept = np.flatnonzero(keys <= self._limit)
        self._keys = np.append(self._keys, keys[kept])
        self._blocks.append(block.take(kept))
        if len(self._keys) > 2 * self._most:
            self.rows()
            self._limit = self._keys[-1]
        return block

    def rows(self) -> Block:
        """In a random order."""
        order = self._keys.argsort()[: self._most]
        self._keys, self._blocks = self._keys[order], [concatenate(self._blocks).take(order)]
        return self._blocks[0]


class Absence(Struct, frozen=True):
    logloss: float
    """The rise in log loss."""
    margin: float
    """Half of its 95% interval, for other rows like these."""
    auc: float | None
    """The fall in AUC."""


class Permuter:
    """Scores labelled rows, which lie in a random order, with and without some fields."""

    def __init__(self, score: Callable[[Block], Scores], schema: Schema, rows: Block) -> None:
        self._score, self._schema, self._rows = score, schema, rows
        self._others = rows.take(np.roll(np.arange(len(rows)), 1))
        self._losses, self._auc = self._measure(rows)
        self.logloss = float(np.average(self._losses, weights=rows.weights))

    def without(self, names: Collection[str]) -> Absence:
        schema, rows = self._schema, self._rows
        absent = schema.subset([name in names for name in schema.names])
        swapped = assemble(absent, len(rows), [(schema, self._others)])
        losses, auc = self._measure(
            assemble(schema, len(rows), [(schema, rows), (absent, swapped)])
        )
        fall = None if auc is None or self._auc is None else self._auc - auc
        return Absence(*mean_and_margin(losses - self._losses, rows.weights), fall)

    def _measure(self, features: Block) -> tuple[np.ndarray, float | None]:
        logits, labels = self._score(features).logits, self._rows.labels
        assert labels is not None
        return log_losses(logits, labels), auc(logits, labels, self._rows.weights)
