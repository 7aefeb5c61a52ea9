"""A full shuffle of more rows than fit in memory: deal them into piles, then sort each pile."""

from collections.abc import Iterator
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from aefs_rec.data.store import RowStore
from aefs_rec.data.threads import map_in_order
from aefs_rec.features.block import Block

PILE_BYTES = 32 * 2**20


class Shuffler:
    """Rows go in with their distinct places in `range(rows)`, and come out in that order."""

    def __init__(self, folder: Path, record: np.dtype, rows: int, list_ids: int) -> None:
        self._folder, self._record = folder, record
        row_bytes = record.itemsize + 16 + 4 * list_ids // rows
        self._pile_rows = max(PILE_BYTES // row_bytes, 1)
        self._piles: set[int] = set()

    def add(self, block: Block, places: NDArray[np.int64]) -> None:
        """`places` must ascend."""
        piles, starts = np.unique(places // self._pile_rows, return_index=True)
        stops = np.append(starts, len(block))[1:]
        for pile, start, stop in zip(piles.tolist(), starts, stops, strict=True):
            store, places_path = self._files(pile)
            store.append(block.slice(start, stop))
            with places_path.open("ab") as file:
                file.write(places[start:stop].data)
            self._piles.add(pile)

    def drain(self) -> Iterator[Block]:
        return map_in_order(self._sorted, sorted(self._piles))

    def _files(self, pile: int) -> tuple[RowStore, Path]:
        stem = self._folder / f"pile-{pile}"
        return RowStore(stem, self._record), stem.with_suffix(".places")

    def _sorted(self, pile: int) -> Block:
        store, places_path = self._files(pile)
        places = np.fromfile(places_path, np.int64)
        block = store.read(np.array([0]), np.array([len(places)]))
        store.delete()
        return block.take(np.argsort(places))
