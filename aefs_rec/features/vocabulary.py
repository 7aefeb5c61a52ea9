"""Which row of a table a token gets. Row 0 is the unknown row."""

from dataclasses import dataclass
from typing import Self

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from aefs_rec.features.hashing import hash_tokens


class Vocabulary:
    """`tokens[i]` has row `i + 1`. They are in the order of their hashes.

    Hashes are uniform, so a hash's top bits say where it is to within a few places. The order also
    spreads the common tokens evenly over the shards of a table.
    """

    def __init__(self, tokens: pa.Array) -> None:
        self.tokens = tokens
        self.rows = len(tokens) + 1
        # The largest key comes last, to end every search.
        self.keys = np.append(hash_tokens(tokens), ~np.uint64(0))
        bits = self.rows.bit_length()
        self._shift = 64 - bits
        sizes = np.bincount((self.keys >> self._shift).view(np.int64), minlength=2**bits)
        self._firsts = (np.cumsum(sizes) - sizes).astype(np.int32)

    def ids(self, tokens: pa.Array) -> NDArray[np.int32]:
        return self.find(hash_tokens(tokens))

    def find_one(self, key: int) -> int:
        """`find` for one hash, without the fixed cost of array operations."""
        at = self._firsts.item(key >> self._shift)
        while (met := self.keys.item(at)) < key:
            at += 1
        return (at + 1) % self.rows if met == key else 0

    def find(self, keys: NDArray[np.uint64]) -> NDArray[np.int32]:
        """The rows of the tokens that have these hashes."""
        at = self._firsts.take((keys >> self._shift).view(np.int64))
        behind = np.flatnonzero(self.keys.take(at) < keys)
        while len(behind):
            at[behind] += 1
            behind = behind[self.keys.take(at[behind]) < keys[behind]]
        return (at + 1) % self.rows * (self.keys.take(at) == keys)


@dataclass(frozen=True)
class Hashed:
    """Every token gets one of the rows after the unknown row."""

    rows: int

    def ids(self, tokens: pa.Array) -> NDArray[np.int32]:
        return self.find(hash_tokens(tokens))

    def find_one(self, key: int) -> int:
        return key % (self.rows - 1) + 1

    def find(self, keys: NDArray[np.uint64]) -> NDArray[np.int32]:
        return (keys % np.uint64(self.rows - 1)).astype(np.int32) + 1


@dataclass(frozen=True)
class Counts:
    """Distinct tokens in the order of their hashes, and how often each occurred."""

    tokens: pa.Array
    keys: NDArray[np.uint64]
    counts: NDArray[np.int64]

    @classmethod
    def of(cls, tokens: pa.Array, counts: NDArray[np.int64]) -> Self:
        tokens = tokens.filter(counts > 0).cast(pa.large_string())
        return cls._summed(tokens, hash_tokens(tokens), counts[counts > 0], runs=False)

    @classmethod
    def merge(cls, parts: list[Self]) -> Self:
        return cls._summed(
            pa.concat_arrays([part.tokens for part in parts]),
            np.concatenate([part.keys for part in parts]),
            np.concatenate([part.counts for part in parts]),
            runs=True,
        )

    @classmethod
    def _summed(cls, tokens: pa.Array, keys: NDArray, counts: NDArray, runs: bool) -> Self:
        if not len(keys):
            return cls(tokens, keys, counts)
        order = np.argsort(keys, stable=runs)  # The stable sort merges sorted runs.
        keys = keys[order]
        firsts = np.flatnonzero(np.concatenate([[True], keys[1:] != keys[:-1]]))
        return cls(tokens.take(order[firsts]), keys[firsts], np.add.reduceat(counts[order], firsts))


class TokenCounter:
    """Adds up counts in time linear in the input and memory proportional to the distinct tokens."""

    def __init__(self) -> None:
        self._parts: list[Counts] = []
        self._unmerged = 0

    def add(self, counts: Counts) -> None:
        self._parts.append(counts)
        self._unmerged += len(counts.keys) + 64  # Small parts cost memory too.
        if self._unmerged > max(len(self._parts[0].keys), 2**16):
            self._parts, self._unmerged = [Counts.merge(self._parts)], 0

    def vocabulary(self, min_count: int, kept: Vocabulary | None = None) -> Vocabulary:
        """The tokens that are frequent enough, and all those of `kept`."""
        old = [Counts.of(kept.tokens, np.full(len(kept.tokens), min_count))] if kept else []
        total = Counts.merge(self._parts + old)
        return Vocabulary(total.tokens.filter(total.counts >= min_count))
