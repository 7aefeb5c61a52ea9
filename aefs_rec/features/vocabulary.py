"""Which row of a table a token gets. Row 0 is the unknown row.

The 64-bit hash of tokens never changes: saved models depend on every bit of it.
"""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate
from pathlib import Path
from typing import NamedTuple, Self

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from numpy.typing import NDArray

from aefs_rec.errors import UserError
from aefs_rec.features.block import ranges

Keys = NDArray[np.uint64]
GOLDEN = np.uint64(0x9E3779B97F4A7C15)
_LOW_BYTES = np.array([2 ** (8 * count) - 1 for count in range(9)], np.uint64)
"""Masks that keep the first 0 to 8 bytes of a word."""
_LAST = np.array([2**64 - 1], np.uint64)
"""The largest key comes after a vocabulary's own, to end every search."""
PIECE_TOKENS = 2**18
MAPPED_TOKENS = 2**16
"""A smaller vocabulary is not worth an index file."""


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
        self.tokens, self.rows = tokens, len(tokens) + 1
        self._shift = 64 - self.rows.bit_length()

    def pieces(self, span: slice = slice(None)) -> Iterator[pa.Array]:
        """Of the tokens."""
        yield self.tokens[span]

    def tokens_in(self, span: slice) -> pa.Array:
        return pa.concat_arrays([pa.array([], pa.large_string()), *self.pieces(span)])

    def key_pieces(self) -> Iterator[Keys]:
        for tokens in filter(len, self.pieces()):
            yield tokens.to_numpy() if pa.types.is_uint64(tokens.type) else hash_tokens(tokens)
        yield _LAST

    @cached_property
    def keys(self) -> Keys:
        return np.concatenate([*self.key_pieces()])

    @cached_property
    def _firsts(self) -> NDArray[np.int32]:
        """For each value of the top bits, the place of the first key that has it or a later one."""
        return np.concatenate([*self._first_pieces()])

    def _first_pieces(self) -> Iterator[NDArray[np.int32]]:
        values = 2 ** (64 - self._shift)
        for first in range(0, values, PIECE_TOKENS):
            tops = np.arange(first, min(first + PIECE_TOKENS, values), dtype=np.uint64)
            yield self.keys.searchsorted(tops << self._shift).astype(np.int32)

    def rows_of(self, other: "Vocabulary") -> Iterator[NDArray[np.int32]]:
        """`find` for all the other's tokens, with only a piece of each vocabulary in memory."""
        own, left = self.key_pieces(), other.rows - 1
        held, first = next(own), 0
        for keys in other.key_pieces():
            found = np.zeros(len(keys), np.int32)
            while True:
                hit = held.take(at := held.searchsorted(keys), mode="clip") == keys
                found[hit] = (first + at[hit] + 1) % self.rows
                if held[-1] >= keys[-1]:
                    break
                held, first = next(own), first + len(held)
            yield found[:left]
            left -= len(found)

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


class StoredVocabulary(Vocabulary):
    """Some rows of a Parquet file, which are read only if they are needed. Training needs none."""

    def __init__(self, file: Path, first: int, size: int, index: Path | None = None) -> None:
        self._place, self._index, self.rows = (file.absolute(), first, size), index, size + 1
        self._shift = 64 - self.rows.bit_length()

    def __reduce__(self) -> tuple:
        return type(self), (*self._place, self._index)

    @classmethod
    def all_in(cls, file: Path, sizes: dict[str, int]) -> dict[str, Vocabulary]:
        firsts = accumulate(sizes.values(), initial=0)
        return {name: cls(file, at, sizes[name]) for name, at in zip(sizes, firsts, strict=False)}

    def pieces(self, span: slice = slice(None)) -> Iterator[pa.Array]:
        path, first, size = self._place
        wanted, start = range(first, first + size)[span], 0
        try:
            with pq.ParquetFile(path) as file:
                for group in range(file.num_row_groups):
                    stop = start + file.metadata.row_group(group).num_rows
                    if max(start, wanted.start) < min(stop, wanted.stop):
                        tokens = file.read_row_group(group, use_threads=False)["token"]
                        yield from tokens[max(wanted.start - start, 0) : wanted.stop - start].chunks
                    start = stop
        except (OSError, pa.ArrowException) as error:
            raise UserError(f"Cannot read the vocabularies in {path}: {error}") from error

    @cached_property
    def tokens(self) -> pa.Array:
        return self.tokens_in(slice(None))

    @cached_property
    def keys(self) -> Keys:
        if self._index is None:
            return np.concatenate([*self.key_pieces()])
        return np.asarray(np.memmap(self._index, np.uint64, "r", shape=self.rows))

    @cached_property
    def _firsts(self) -> NDArray[np.int32]:
        if self._index is None:
            return np.concatenate([*self._first_pieces()])
        return np.asarray(np.memmap(self._index, np.int32, "r", 8 * self.rows))

    def indexed(self, index: Path) -> Self:
        """Writes what `find` needs to a file, whose pages a host's processes then share."""
        if self.rows < MAPPED_TOKENS:
            return self
        with index.open("wb") as file:
            file.writelines(keys.data for keys in self.key_pieces())
            file.flush()
            pieces = type(self)(*self._place, index)._first_pieces()
            file.writelines(firsts.data for firsts in pieces)
        return type(self)(*self._place, index)


def write_tokens(path: Path, pieces: Iterable[pa.Array | Keys], type: pa.DataType) -> None:
    with pq.ParquetWriter(path, pa.schema({"token": type}), use_dictionary=False) as writer:
        for tokens in filter(len, pieces):
            writer.write_table(pa.table({"token": tokens}, writer.schema), PIECE_TOKENS)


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


def admit(
    total: Counts,
    min_count: int,
    calendar: Calendar = Calendar(),  # noqa: B008
    kept: pa.Array | None = None,
    before: Seen | None = None,
) -> tuple[pa.Array, Seen]:
    """The tokens that are frequent enough over all days, and those of `kept` still in use."""
    days = np.full(len(total.keys), calendar.today, np.float32)
    if kept is None:
        counts = np.minimum(total.counts, min_count).astype(np.int32)
        return total.tokens.filter(counts == min_count), Seen(total.keys, counts, days)
    own = hash_tokens(kept)
    before = before or Seen(own, np.zeros(len(own), np.int32), np.full(len(own), calendar.today))
    keys, at = np.unique(np.append(before.keys, total.keys), return_inverse=True)
    old, new = np.split(at, [len(before.keys)])
    counts, last = np.zeros(len(keys), np.int64), np.empty(len(keys), np.float32)
    counts[old], last[old] = before.counts, before.days
    counts[new], last[new] = counts[new] + total.counts, days
    counts[has_row := keys.searchsorted(own)] = min_count
    counts, alive = np.minimum(counts, min_count).astype(np.int32), calendar.remembers(last)
    rows = Counts.of(kept, alive[has_row].astype(np.int64))
    added = Counts.of(total.tokens, (counts[new] == min_count).astype(np.int64))
    return Counts.merge([rows, added]).tokens, Seen(keys[alive], counts[alive], last[alive])
