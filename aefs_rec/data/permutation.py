"""A seeded shuffle of any size that is computed where it is needed, never stored."""

import numpy as np
from numpy.typing import NDArray

from aefs_rec.features.hashing import mix

_ROUNDS = 6


def permute(indices: NDArray[np.int64], size: int, seed: int) -> NDArray[np.int64]:
    """Where the shuffle of `range(size)` sends each of `indices`.

    Each round is a bijection on the next power of two. Results outside the range go round again.
    """
    bits = max((size - 1).bit_length(), 2)
    mask, shift = np.uint64(2**bits - 1), np.uint64((bits + 1) // 2)
    keys = mix(mix(np.array([seed % 2**64], np.uint64)) + np.arange(2 * _ROUNDS, dtype=np.uint64))
    result = indices.astype(np.uint64)
    outside = np.arange(len(result))
    while len(outside):
        moved = result[outside]
        for factor, offset in keys.reshape(-1, 2):
            moved = (moved * (factor | np.uint64(1)) + offset) & mask
            moved ^= moved >> shift
        result[outside] = moved
        outside = outside[moved >= size]
    return result.astype(np.int64)
