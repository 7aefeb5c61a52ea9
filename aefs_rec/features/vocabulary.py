"""Which row of a table a token gets. Row 0 is the unknown row.

The 64-bit hash of tokens never changes: saved models depend on every bit of it.
"""

from dataclasses import dataclass
from typing import NamedTuple, Self

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from aefs_rec.features.block import ranges

Keys = NDArray[np.uint64]
GOLDEN = np.uint64(0x9E3779B97F4A7C15)
_LOW_BYTES = np.array([2 ** (8 * count) - 1 for count in range(9)], np.uint64)
"""Masks that keep the first 0 to 8 bytes of a word."""


def mix(words: NDArray) -> NDArray:
    """SplitMix64's finaliser, a bijection on uint64."""
    words = words ^ (words >> 30)
    words *= np.uint64(0xBF58476D1CE4E5B9)
    words ^= words >> 27
    words *= np.uint64(0x94D049BB133111EB)
    words ^= words >> 31
    return words


def hash_tokens(tokens: pa.Array) -> NDArray[np.uint64]:
    """`mix(bytes * G + sum(mix(word[i] + (i + 1) * G)))` over each token's little-endian words.

    A sum, not a chain, so that tokens of any length take the same few array operations.
    """
    tokens = tokens.cast(pa.large_string())
    if not len(tokens):
        return np.zeros(0, np.uint64)
    _, offset_buffer, data = tokens.buffers()
    offsets = np.frombuffer(offset_buffer, np.int64, len(tokens) + 1, 8 * tokens.offset)
    starts, lengths = offsets[:-1] - offsets[0], np.diff(offsets)
    padded = data[offsets[0] : offsets[-1]].to_pybytes() + bytes(8)
    word_at = np.ndarray(len(padded) - 7, "<u8", padded, strides=(1,))  # The 8 bytes from each.

    if lengths.max() <= 8:
        sums = mix((word_at[starts] & _LOW_BYTES[lengths]) + GOLDEN)
    else:
        counts = np.maximum((lengths + 7) // 8, 1)
        place = ranges(np.zeros_like(counts), counts)
        left = np.minimum(np.repeat(lengths, counts) - 8 * place, 8)
        words = word_at[np.repeat(starts, counts) + 8 * place] & _LOW_BYTES[left]
        mixed = mix(words + (place + 1).astype(np.uint64) * GOLDEN)
        sums = np.add.reduceat(mixed, np.cumsum(counts) - counts)
    return mix(sums + lengths.astype(np.uint64) * GOLDEN)


def hash_floats(rows: NDArray[np.float32]) -> Keys:
    """Of each row of [rows, floats]."""
    multipliers = mix(np.arange(1, rows.shape[1] + 1, dtype=np.uint64))
    return mix(np.einsum("ij,j->i", rows.view(np.uint32), multipliers))


class Vocabulary:
    """`tokens[i]` has row `i + 1`. They are in the order of their hashes.

    Hashes are uniform, so a hash's top bits say where it is to within a few places. The order also
    spreads the common tokens evenly over the shards of a table.
    """

    def __init__(self, tokens: pa.Array) -> None:
        """A bundle's `tokens` are their own hashes, as uint64."""
        self.tokens = tokens
        self.rows = len(tokens) + 1
        keys = tokens.to_numpy() if pa.types.is_uint64(tokens.type) else hash_tokens(tokens)
        # The largest key comes last, to end every search.
        self.keys = np.append(keys, ~np.uint64(0))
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
    """Distinct tokens in the order of their hashes, and how often each occurred.

    Merging such sorted runs is five times as fast as Arrow's grouping.
    """

    tokens: pa.Array
    keys: NDArray[np.uint64]
    counts: NDArray[np.int64]

    @classmethod
    def of(cls, tokens: pa.Array, counts: NDArray[np.int64]) -> Self:
        tokens = tokens.filter(counts > 0).cast(pa.large_string())
        return cls.merge([cls(tokens, hash_tokens(tokens), counts[counts > 0])])

    @classmethod
    def merge(cls, parts: list[Self]) -> Self:
        keys = np.concatenate([part.keys for part in parts])
        order = np.argsort(keys, stable=len(parts) > 1)  # The stable sort merges sorted runs.
        firsts = np.flatnonzero(np.diff(keys := keys[order], prepend=~keys[:1]))
        tokens = pa.concat_arrays([part.tokens for part in parts]).take(order[firsts])
        counts = np.concatenate([part.counts for part in parts])[order]
        return cls(tokens, keys[firsts], np.add.reduceat(counts, firsts))


class Seen(NamedTuple):
    """A table's tokens over all days, with a row or still without, by their ascending hashes."""

    keys: Keys
    counts: NDArray[np.int32]
    """Up to the table's `min_count`."""
    days: NDArray[np.float32]
    """On which each was last counted."""


class Calendar(NamedTuple):
    today: float = 0.0
    forget_after: float = 0.0
    """0 is never."""

    def remembers(self, days: NDArray[np.float32]) -> NDArray[np.bool_]:
        return self.today - days < (self.forget_after or np.inf)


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

    def vocabulary(
        self, min_count: int, calendar: Calendar, kept: Vocabulary | None, before: Seen | None
    ) -> tuple[Vocabulary, Seen]:
        """The tokens that are frequent enough over all days, and those of `kept` still in use."""
        total = Counts.merge(self._parts)
        days = np.full(len(total.keys), calendar.today, np.float32)
        if kept is None:
            counts = np.minimum(total.counts, min_count).astype(np.int32)
            return Vocabulary(total.tokens.filter(counts == min_count)), Seen(
                total.keys, counts, days
            )
        own = kept.keys[:-1]
        before = before or Seen(
            own, np.zeros(len(own), np.int32), np.full(len(own), calendar.today)
        )
        keys, at = np.unique(np.append(before.keys, total.keys), return_inverse=True)
        old, new = np.split(at, [len(before.keys)])
        counts, last = np.zeros(len(keys), np.int64), np.empty(len(keys), np.float32)
        counts[old], last[old] = before.counts, before.days
        counts[new], last[new] = counts[new] + total.counts, days
        counts[has_row := keys.searchsorted(own)] = min_count
        counts, alive = np.minimum(counts, min_count).astype(np.int32), calendar.remembers(last)
        rows = Counts.of(kept.tokens, alive[has_row].astype(np.int64))
        added = Counts.of(total.tokens, (counts[new] == min_count).astype(np.int64))
        vocabulary = Vocabulary(Counts.merge([rows, added]).tokens)
        return vocabulary, Seen(keys[alive], counts[alive], last[alive])
