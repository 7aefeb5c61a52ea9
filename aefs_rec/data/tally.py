"""How many distinct values a column has, and how many are rare, in bounded memory.

A sample of rows cannot tell: in a small share of a large log, even a returning user is seen once.
A sample of values can, if each is counted in all rows. These are the values of the lowest hashes.
"""

from dataclasses import dataclass
from typing import Self

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from aefs_rec.features.hashing import hash_tokens

KEPT_VALUES = 2**14
"""With fewer distinct values the figures are exact. With more, they are good to about 1%."""


@dataclass(frozen=True)
class Tally:
    keys: NDArray[np.uint64]
    """Hashes, ascending."""
    counts: NDArray[np.int64]
    total: int
    """Cells, of any value."""

    @classmethod
    def of(cls, tokens: pa.Array, indices: NDArray[np.integer]) -> Self:
        counts = np.bincount(indices, minlength=len(tokens))
        return cls._lowest(hash_tokens(tokens)[counts > 0], counts[counts > 0], len(indices))

    def __add__(self, other: Self) -> Self:
        stop = np.searchsorted(other.keys, self.keys[-1], "right") if self._is_full else None
        return self._lowest(
            np.concatenate([self.keys, other.keys[:stop]]),
            np.concatenate([self.counts, other.counts[:stop]]),
            self.total + other.total,
        )

    @classmethod
    def _lowest(cls, keys: NDArray[np.uint64], counts: NDArray, total: int) -> Self:
        keys, places = np.unique(keys, return_inverse=True)
        summed = np.bincount(places, counts)
        return cls(keys[:KEPT_VALUES].copy(), summed[:KEPT_VALUES].astype(np.int64), total)

    @property
    def _is_full(self) -> bool:
        return len(self.keys) == KEPT_VALUES

    @property
    def _share(self) -> float:
        """Of all distinct values, those that are kept."""
        return float(self.keys[-1]) / 2**64 if self._is_full else 1.0

    @property
    def distinct(self) -> float:
        return min(len(self.keys) / self._share, self.total)

    def describe(self, min_count: int) -> str:
        """A value is unknown if a vocabulary fitted on all the other cells would not have it."""
        unknown = self.counts[self.counts <= min_count].sum() / self._share / max(self.total, 1)
        rounded = float(f"{self.distinct:.2g}")
        distinct = f"About {rounded:,.0f}" if self._is_full else f"{len(self.keys):,}"
        return f"{distinct} distinct values; about {min(unknown, 1):.1%} unknown."
