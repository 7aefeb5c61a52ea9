"""A checkpoint's tables by place, a block at a time, wherever their rows are stored."""

import math

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from aefs_rec.distributed.planner import TABLE
from aefs_rec.distributed.store import WAYS
from aefs_rec.embedding.layout import NO_WAY, SET_PLACES
from aefs_rec.training.checkpoint import PIECE_BYTES, Checkpoint

WIDE = f"tables.{WAYS}"
"""Read as a table, it has a 1 for each place that holds a main row."""


def weights_key(name: str) -> str:
    return WIDE if name == "wide" else f"tables.{name}.embedding_bags.{TABLE}.weight"


class StoredTable:
    """Weights, or a part of the optimizer's state."""

    def __init__(self, checkpoint: Checkpoint, key: str) -> None:
        self._checkpoint, self._key, self._ways = checkpoint, key, 0
        self.places, *widths = checkpoint.shape(key)
        self.row_shape = (1,) if key == WIDE else tuple(widths)
        self.blocks = checkpoint.pieces(key)
        """Of places or, where ids compete for the rows, of sets."""
        if checkpoint.holds(WIDE) and (key == WIDE or key.split(".")[1] == "main"):
            sets, self.places = checkpoint.shape(WIDE)[0], checkpoint.shape(weights_key("aux"))[0]
            self._ways = checkpoint.shape(weights_key("main"))[0] // sets
            each = max(PIECE_BYTES // (4 * self._ways * max(math.prod(self.row_shape), 32)), 1)
            self.blocks = [range(sets)[first : first + each] for first in range(0, sets, each)]

    def read(self, block: range) -> tuple[NDArray[np.int64], Tensor]:
        """The places that have a row, ascending, and their rows."""
        ways, rows_of = self._ways, self._checkpoint.rows_of
        if not ways:
            return np.arange(block.start, block.stop), rows_of(self._key, block)
        way_of = rows_of(WIDE, block).numpy().ravel()
        held = np.flatnonzero(way_of != NO_WAY)
        places = held + block.start * SET_PLACES
        if self._key == WIDE:
            return places, torch.ones(len(held), 1)
        rows = rows_of(self._key, range(block.start * ways, block.stop * ways))
        return places, rows[held // SET_PLACES * ways + way_of[held]]
