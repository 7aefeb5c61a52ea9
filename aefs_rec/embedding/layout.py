"""Where an id's row is stored, and what it holds before training. Stored models depend on both."""

import math
from typing import Self, TypeVar

import numpy as np
import torch
from msgspec import Struct
from numpy.typing import NDArray
from torch import Tensor

from aefs_rec.config.training import TrainConfig
from aefs_rec.features.vocabulary import GOLDEN, mix

FEWEST_ROWS = 4096  # so that every rank owns some, however small the data
SMALL_INIT = 0.001
SET_PLACES, NO_WAY = 256, 255
"""Where ids compete for main rows, so many consecutive places form a set, and a byte for each says
which of the set's rows it holds."""
CHANGED = 255
"""The mark of a row that differs from every saved copy."""
Integers = TypeVar("Integers", NDArray[np.int64], Tensor)


class RowLayout(Struct, frozen=True):
    """All fields' tables lie end to end, and id i has the place i * stride % places.

    A golden-ratio stride spreads any run of ids evenly, so each field's frequent ids fall on all
    ranks alike, while the table stays one tensor that any number of ranks can cut into ranges.
    """

    places: int
    stride: int

    @classmethod
    def of(cls, ids: int) -> Self:
        places = max(ids, FEWEST_ROWS)
        stride = (math.isqrt(5 * places * places) - places) // 2
        while math.gcd(stride, places) != 1:
            stride += 1
        return cls(places, stride)

    def place_of(self, ids: Integers) -> Integers:
        return _remainder(ids * self.stride, self.places)

    def id_of(self, places: Integers) -> Integers:
        return _remainder(places * pow(self.stride, -1, self.places), self.places)

    def ids_at(self, first: int, count: int) -> NDArray[np.int64]:
        """Of consecutive places."""
        return self.id_of(np.arange(first, first + count))

    def place_after(self, first_places: Tensor, offsets: Tensor, out: Tensor) -> None:
        """The places of ids that count from those at `first_places`."""
        torch.remainder(first_places.add(offsets, alpha=self.stride), self.places, out=out)


def ways_for(share: float | None) -> int | None:
    """The main rows of each set, if only this share of the ids can have one."""
    return None if share is None or share == 1 else max(math.floor(share * SET_PLACES), 1)


def table_rows(name: str, places: int, ways: int | None) -> int:
    """With `ways`, the main table has that many rows for each set."""
    return -(-places // SET_PLACES) * ways if ways and name == "main" else places


def _remainder(values: Integers, divisor: int) -> Integers:
    values -= values // divisor * divisor  # NumPy vectorises division, but not remainders
    return values


class InitialRows(Struct, frozen=True):
    """Uniform within `bound`: SplitMix64 of the id, cut into 16-bit numbers.

    A row that training never changed can so be recognised, left out of a bundle, and made again.
    """

    key: int
    width: int
    bound: float

    def __call__(self, ids: NDArray[np.int64]) -> NDArray[np.float32]:
        if not self.bound:
            return np.zeros((len(ids), self.width), np.float32)
        words = -(-self.width // 4)
        places = (ids[:, None] * words + np.arange(words)).view(np.uint64)
        bits = mix(places * GOLDEN + mix(np.array([self.key], np.uint64)))
        rows = bits.view("<i2")[:, : self.width] + np.float32(0.5)
        rows *= np.float32(self.bound / 2**15)
        return rows


def initial_rows(
    layout: RowLayout, widths: dict[str, int], config: TrainConfig, ways: int | None = None
) -> dict[str, InitialRows]:
    def bound(name: str, width: int) -> float:
        if ways and name == "main":  # so that an id's score does not jump when it gains a row
            return 0.0
        return SMALL_INIT if config.table_init == "small" else (6 / (layout.places + width)) ** 0.5

    return {
        name: InitialRows(config.seed << 8 | table, width, bound(name, width))
        for table, (name, width) in enumerate(widths.items())
    }
