"""A 64-bit hash of text that never changes: saved models depend on every bit of it."""

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from aefs_rec.features.block import ranges

_G, _FIRST, _SECOND = 0x9E3779B97F4A7C15, 0xBF58476D1CE4E5B9, 0x94D049BB133111EB
_ALL_BITS = 2**64 - 1
GOLDEN = np.uint64(_G)
LOW_BYTES = np.array([2 ** (8 * count) - 1 for count in range(9)], np.uint64)
"""Masks that keep the first 0 to 8 bytes of a word."""


def words_at_each_byte(data: bytes) -> NDArray[np.uint64]:
    """The 8 bytes from each offset, up to and including the end, as one little-endian integer."""
    return np.ndarray(len(data) + 1, "<u8", data + bytes(8), strides=(1,))


def mix(words: NDArray) -> NDArray:
    """SplitMix64's finaliser, a bijection on uint64."""
    words = words ^ (words >> 30)
    words *= np.uint64(_FIRST)
    words ^= words >> 27
    words *= np.uint64(_SECOND)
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
    word_at = words_at_each_byte(data[offsets[0] : offsets[-1]].to_pybytes())

    if lengths.max() <= 8:
        sums = mix((word_at[starts] & LOW_BYTES[lengths]) + GOLDEN)
    else:
        counts = np.maximum((lengths + 7) // 8, 1)
        place = ranges(np.zeros_like(counts), counts)
        left = np.minimum(np.repeat(lengths, counts) - 8 * place, 8)
        words = word_at[np.repeat(starts, counts) + 8 * place] & LOW_BYTES[left]
        mixed = mix(words + (place + 1).astype(np.uint64) * GOLDEN)
        sums = np.add.reduceat(mixed, np.cumsum(counts) - counts)
    return mix(sums + lengths.astype(np.uint64) * GOLDEN)


def hash_token(token: str) -> int:
    """`hash_tokens` in plain Python, which is faster for a request's few tokens."""
    data = token.encode()
    total, place = len(data) * _G, _G
    for start in range(0, len(data) or 1, 8):
        total += _mix_one(int.from_bytes(data[start : start + 8], "little") + place)
        place += _G
    return _mix_one(total)


def _mix_one(word: int) -> int:
    word &= _ALL_BITS
    word = (word ^ word >> 30) * _FIRST & _ALL_BITS
    word = (word ^ word >> 27) * _SECOND & _ALL_BITS
    return word ^ word >> 31
