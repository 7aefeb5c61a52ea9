"""Encoded rows on disk: uncompressed Arrow files, with a column for each array of a `Block`.

Training reads short runs of rows from all over them. It does so by the columns' byte offsets, since
a memory map would count every page that it had ever read as its own.
"""

import os
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path
from typing import Self

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from aefs_rec.data.sorting import write_batch
from aefs_rec.errors import UserError
from aefs_rec.features.block import Block, ranges
from aefs_rec.features.encoder import Encoder

_LISTS, _STARTS = "list_ids", "list_start"


def record_type(encoder: Encoder) -> np.dtype:
    """One row: the arrays of a `Block`, and where its lists start among those of all rows."""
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
    parts += [("vectors", "<f4", (encoder.schema.floats,))] if encoder.schema.floats else []
    others = len(encoder.recipe.other_labels)
    parts += [("other_labels", "<f4", (others,))] if others else []
    parts += [(_STARTS, "<i8")] if multi else []
    return np.dtype(parts)


def _arrays(record: np.dtype) -> list[str]:
    return [name for name in record.names or () if name != _STARTS]


def as_records(block: Block, record: np.dtype, list_ids_before: int) -> NDArray:
    """The form in which rows enter a fingerprint. Stored runs depend on every byte of it."""
    records = np.empty(len(block), record)
    for name in _arrays(record):
        records[name] = getattr(block, name)
    if _STARTS in (record.names or ()):
        records[_STARTS] = list_ids_before + block.list_offsets[:-1]
    return records


def to_arrow(block: Block, record: np.dtype) -> pa.RecordBatch:
    columns = {}
    for name in (name for name in _arrays(record) if 0 not in record[name].shape):
        flat = pa.array(np.asarray(getattr(block, name), record[name].base).ravel())
        shape = record[name].shape
        columns[name] = pa.FixedSizeListArray.from_arrays(flat, *shape) if shape else flat
    if _STARTS in (record.names or ()):
        columns[_LISTS] = pa.LargeListArray.from_arrays(block.list_offsets, block.list_ids)
    return pa.record_batch(columns)


@dataclass(frozen=True)
class RowFile:
    name: str
    rows: int
    list_ids: int
    offsets: dict[str, int]
    """Of each column's first value, in bytes."""

    @classmethod
    def write(cls, path: Path, batch: pa.RecordBatch, scratch: Path) -> Self:
        write_batch(path, batch, scratch)
        with pa.memory_map(str(path)) as file:
            first, stored = file.read_buffer(1).address, pa.ipc.open_file(file).get_batch(0)
        buffers = {name: stored[name].buffers()[-1] for name in stored.schema.names}
        ids = len(stored[_LISTS].values) if _LISTS in buffers else 0
        buffers |= {_STARTS: stored[_LISTS].buffers()[1]} if _LISTS in buffers else {}
        offsets = {name: one.address - first if one else 0 for name, one in buffers.items()}
        return cls(path.name, len(stored), ids, offsets)


class RowStore:
    """One split's files, end to end."""

    def __init__(self, stem: Path, record: np.dtype, files: Sequence[RowFile]) -> None:
        self.stem, self._record, self._files = stem, record, files
        self._firsts = np.cumsum([0, *(file.rows for file in files)])
        self._offsets = {
            name: np.array([file.offsets[name] for file in files]) for name in files[0].offsets
        }
        self.row_bytes = record.itemsize + 4 * sum(f.list_ids for f in files) / self._firsts[-1]

    def read(self, starts: NDArray[np.int64], lengths: NDArray[np.int64]) -> Block:
        """The given runs of rows, none of them empty, end to end."""
        firsts, record = self._firsts, self._record
        low, high = (firsts.searchsorted(at, "right") for at in (starts, starts + lengths - 1))
        files = ranges(low - 1, counts := high - low + 1)
        stops = np.minimum(np.repeat(starts + lengths, counts), firsts[files + 1])
        starts = np.maximum(np.repeat(starts, counts), firsts[files])
        starts, lengths = starts - firsts[files], stops - starts
        kinds, rows = {name: record[name] for name in _arrays(record)}, lengths.sum()
        arrays = {name: np.empty((rows, *one.shape), one.base) for name, one in kinds.items()}
        wanted = {name: (one, starts, lengths) for name, one in arrays.items() if one.size}
        list_ids = np.zeros(0, np.int32)
        if has_lists := _LISTS in self._offsets and len(files):
            wanted[_STARTS] = np.empty(len(files), np.int64), starts, np.ones_like(lengths)
        self._fill(files, wanted)
        if has_lists:
            counts = np.add.reduceat(arrays["list_lengths"].sum(1), lengths.cumsum() - lengths)
            list_ids = np.empty(counts.sum(), np.int32)
            self._fill(files, {_LISTS: (list_ids, wanted[_STARTS][0], counts)})
        return Block(list_ids=list_ids, **arrays)

    def _fill(self, files: NDArray, wanted: dict[str, tuple[NDArray, NDArray, NDArray]]) -> None:
        """Fills each column's array with runs from these files, each of which is opened once."""
        order, reads = files.argsort(kind="stable"), []
        for name, (array, starts, lengths) in wanted.items():
            each = array.strides[0]
            ends, offsets = lengths.cumsum() * each, self._offsets[name][files] + starts * each
            spans = np.array([offsets, ends - lengths * each, ends]).T[order].tolist()
            reads.append((array.reshape(-1).view(np.uint8).data, spans))
        numbers, edges = np.unique(files[order], return_index=True)
        for number, (first, last) in zip(numbers, pairwise([*edges, len(files)]), strict=True):
            path = self.stem.with_name(self._files[number].name)
            try:
                with path.open("rb", buffering=0) as file:
                    descriptor = file.fileno()
                    for target, spans in reads:
                        for offset, start, stop in spans[first:last]:
                            if os.preadv(descriptor, [target[start:stop]], offset) != stop - start:
                                raise OSError("it is too short")
            except OSError as error:
                damage = f"The prepared data in {path} is damaged ({error}). Run again."
                raise UserError(damage) from error
