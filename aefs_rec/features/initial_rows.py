"""A row's value before training, as a function of its id. Bundles depend on every bit of it.

A row that training never changed can so be recognised, left out of a bundle, and made again.
"""

import numpy as np
from msgspec import Struct
from numpy.typing import NDArray

from aefs_rec.features.vocabulary import GOLDEN, mix


class InitialRows(Struct, frozen=True):
    """Uniform within `bound`: SplitMix64 at the row's place, cut into 16-bit numbers."""

    key: int
    width: int
    bound: float

    def __call__(self, ids: NDArray[np.int64]) -> NDArray[np.float32]:
        words = -(-self.width // 4)
        places = (ids[:, None] * words + np.arange(words)).view(np.uint64)
        bits = mix(places * GOLDEN + mix(np.array([self.key], np.uint64)))
        rows = bits.view("<i2")[:, : self.width] + np.float32(0.5)
        rows *= np.float32(self.bound / 2**15)
        return rows
