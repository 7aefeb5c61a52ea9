"""Encoded rows on disk: fixed-size records in one file, the lists' ids in a second.

Reads are explicit, not mapped, so that a process's memory does not grow as it passes over the data.
"""

import os
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from aefs_rec.errors import UserError
from aefs_rec.features.block import Block
from aefs_rec.features.encoder import Encoder


def record_type(encoder: Encoder) -> np.dtype:
    """One row: the arrays of a `Block`, and where its lists start in the second file."""
    count = encoder.schema.count
    sparse, dense, multi = count("sparse"), count("dense"), count("multi")
    parts: list[tuple] = [
        ("ids", "<i4", (sparse + dense,)),
        ("values", "<f4", (dense,)),
        ("list_lengths", "<i4", (multi,)),
        ("list_scales", "<f4", (multi,)),
        ("labels", "<f4"),
    ]
    parts += [("weights", "<f4")] if encoder.recipe.weight else []
    parts += [("users", "<i8")] if encoder.recipe.user else []
    parts += [("list_start", "<i8")] if multi else []
    return np.dtype(parts)


class RowStore:
    def __init__(self, stem: Path, record: np.dtype) -> None:
        self.record = record
        self.paths = stem.with_suffix(".rows"), stem.with_suffix(".lists")
        self._arrays = [name for name in record.names or () if name != "list_start"]
        self._has_lists = "list_start" in (record.names or ())

    def append(self, block: Block) -> tuple[NDArray, NDArray]:
        """Returns what was written to each file."""
        records = np.empty(len(block), self.record)
        for name in self._arrays:
            records[name] = getattr(block, name)
        with self.paths[0].open("ab") as rows, self.paths[1].open("ab") as lists:
            if self._has_lists:
                records["list_start"] = lists.tell() // 4 + block.list_offsets[:-1]
            written = records.view(np.uint8), block.list_ids.view(np.uint8)
            rows.write(written[0].data)
            lists.write(written[1].data)
        return written

    def read(self, starts: NDArray[np.int64], lengths: NDArray[np.int64]) -> Block:
        """The given runs of rows, none of them empty, end to end."""
        records = _read_runs(self.paths[0], self.record, starts, lengths)
        arrays = {name: records[name].copy() for name in self._arrays}
        list_ids = np.zeros(0, np.int32)
        if self._has_lists and len(records):
            firsts = np.cumsum(lengths) - lengths
            counts = np.add.reduceat(arrays["list_lengths"].sum(axis=1), firsts)
            list_ids = _read_runs(
                self.paths[1], list_ids.dtype, records["list_start"][firsts], counts
            )
        return Block(list_ids=list_ids, **arrays)

    def delete(self) -> None:
        for path in self.paths:
            path.unlink()


def _read_runs(path: Path, item: np.dtype, starts: NDArray, lengths: NDArray) -> NDArray:
    result = np.empty(lengths.sum(), item)
    target, done = result.view(np.uint8).data, 0
    offsets, sizes = (starts * item.itemsize).tolist(), (lengths * item.itemsize).tolist()
    try:
        with path.open("rb", buffering=0) as file:
            descriptor = file.fileno()
            for offset, size in zip(offsets, sizes, strict=True):
                if os.preadv(descriptor, [target[done : done + size]], offset) != size:
                    raise OSError("it is too short")
                done += size
    except OSError as error:
        raise UserError(f"The prepared data in {path} is damaged ({error}). Run again.") from error
    return result
