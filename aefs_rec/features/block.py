"""Encoded rows: what the reader yields and a batch is made from."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, fields, replace
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from aefs_rec.features.schema import Schema


def ranges(starts: NDArray, lengths: NDArray) -> NDArray[np.int64]:
    """`arange(start, start + length)` for each pair, end to end."""
    ends = np.cumsum(lengths, dtype=np.int64)
    return np.repeat(starts - (ends - lengths), lengths) + np.arange(ends[-1] if len(ends) else 0)


def interleave(lists: list[NDArray[np.int32]], lengths: NDArray[np.int32]) -> NDArray[np.int32]:
    """From field by field to row by row."""
    if len(lists) == 1:
        return lists[0]
    starts = np.cumsum(lengths).reshape(lengths.shape) - lengths
    ids = np.empty(lengths.sum(), np.int32)
    for position, values in enumerate(lists):
        ids[ranges(starts[:, position], lengths[:, position])] = values
    return ids


@dataclass(frozen=True)
class Block:
    """`n` rows, possibly none. An id is a row of its own field's table, counted from 0."""

    ids: NDArray[np.int32]
    """[n, sparse + dense fields], in schema order."""
    values: NDArray[np.float32]
    """[n, dense fields]: the finite factor on each dense field's row."""
    list_lengths: NDArray[np.int32]
    """[n, multi-valued fields]"""
    list_ids: NDArray[np.int32]
    """[list_lengths.sum()]: row by row, and field by field within a row."""
    list_scales: NDArray[np.float32]
    """[n, multi-valued fields]: the combiner's factor on each list's sum."""
    labels: NDArray[np.float32] | None = None
    """[n], 0 or 1."""
    weights: NDArray[np.float32] | None = None
    """[n] sample weights."""
    users: NDArray[np.int64] | None = None
    """[n]: equal for the rows of one user, for per-user AUC."""
    vectors: NDArray[np.float32] | None = None
    """[n, floats]: the vector fields side by side, standardised, if there are any."""
    other_labels: NDArray[np.float32] | None = None
    """[n, tasks - 1]: those after the first, with NaN for a missing one."""

    def __len__(self) -> int:
        return len(self.ids)

    @property
    def row_size(self) -> int:
        """The ids that a row has beside its lists. Eight of a vector's floats count as one."""
        return self.ids.shape[1] + (0 if self.vectors is None else self.vectors.shape[1] // 8)

    @cached_property
    def list_offsets(self) -> NDArray[np.int64]:
        """[n + 1]: where each row's values start in `list_ids`."""
        return np.concatenate([[0], np.cumsum(self.list_lengths.sum(axis=1), dtype=np.int64)])

    def by_field(self) -> NDArray[np.int64]:
        """The positions in `list_ids`, field by field and then row by row."""
        lengths = self.list_lengths
        starts = lengths.cumsum().reshape(lengths.shape) - lengths
        return ranges(starts.T.ravel(), lengths.T.ravel())

    def slice(self, start: int, stop: int) -> "Block":
        """Rows `start` to `stop`, as views. Bounds past the end are cut, as in a Python slice."""
        start, stop, _ = slice(start, stop).indices(len(self))
        first, last = self.list_offsets[start], self.list_offsets[stop]
        return self._select(lambda array: array[start:stop], self.list_ids[first:last])

    def take(self, rows: NDArray[np.int64]) -> "Block":
        """A copy of the given rows, in the given order."""
        starts = self.list_offsets[rows]
        positions = ranges(starts, self.list_offsets[rows + 1] - starts)
        return self._select(lambda array: array.take(rows, axis=0), self.list_ids[positions])

    def _select(self, pick: Callable[[NDArray], NDArray], list_ids: NDArray[np.int32]) -> "Block":
        by_row = self.arrays().items()
        return Block(list_ids=list_ids, **{n: pick(one) for n, one in by_row if n != "list_ids"})

    def arrays(self) -> dict[str, NDArray]:
        """Those that it has."""
        return {name: one for name in _ARRAYS if (one := getattr(self, name)) is not None}

    def labelled_as(self, other: "Block") -> "Block":
        """These features, with all else that the other has of the same rows."""
        return replace(self, **{n: getattr(other, n) for n in _ARRAYS if n not in FEATURES})


_ARRAYS = [one.name for one in fields(Block)]
FEATURES = ("ids", "values", "list_lengths", "list_ids", "list_scales", "vectors")
"""The arrays of a block that a model reads."""


def occurrences(schema: Schema, block: Block) -> tuple[NDArray, NDArray, NDArray]:
    """Every id, counted over all tables end to end; its place in the flat [rows, fields]; and the
    factor of a list's combiner, or 1."""
    singles, lengths = block.ids.shape[1], block.list_lengths.ravel()
    grid = np.arange(len(block) * len(schema)).reshape(len(block), len(schema))
    slots = np.append(grid[:, :singles], grid[:, singles:].ravel().repeat(lengths))
    ids = np.append(block.ids, block.list_ids) + np.tile(schema.first_rows, len(block))[slots]
    return ids, slots, np.append(np.ones(block.ids.size), block.list_scales.ravel().repeat(lengths))


def assemble(schema: Schema, rows: int, parts: Iterable[tuple[Schema, Block]]) -> Block:
    """Each field from the last part that has it. A part of one row stands for all rows.

    A field that no part has is unknown: row 0, the factor 0, an empty list or zeros.
    """
    sparse, multi = schema.count("sparse"), schema.count("multi")
    singles = len(schema) - multi
    ids = np.zeros((rows, singles), np.int32)
    values = np.zeros((rows, singles - sparse), np.float32)
    lengths, scales = np.zeros((rows, multi), np.int32), np.ones((rows, multi), np.float32)
    lists = [np.zeros(0, np.int32)] * multi
    positions = {name: position for position, name in enumerate(schema.names)}
    spans = schema.vector_columns
    vectors = np.zeros((rows, schema.floats), np.float32) if spans else None
    for part, block in parts:
        if len(block) != rows:
            block = block.take(np.zeros(rows, np.int64))
        if vectors is not None and block.vectors is not None:
            for name, span in part.vector_columns.items():
                if name in spans:
                    vectors[:, spans[name]] = block.vectors[:, span]
        own_singles, counts = block.ids.shape[1], block.list_lengths
        starts = np.cumsum(counts).reshape(counts.shape) - counts
        for source, field in enumerate(part.fields):
            if (target := positions.get(field.name)) is None:
                continue
            if field.kind == "multi":
                source, target = source - own_singles, target - singles
                lengths[:, target] = counts[:, source]
                scales[:, target] = block.list_scales[:, source]
                lists[target] = block.list_ids[ranges(starts[:, source], counts[:, source])]
                continue
            ids[:, target] = block.ids[:, source]
            if field.kind == "dense":  # These come last, so they are counted from the end.
                values[:, target - singles] = block.values[:, source - own_singles]
    return Block(ids, values, lengths, interleave(lists, lengths), scales, vectors=vectors)


def concatenate(blocks: Sequence[Block]) -> Block:
    """With the labels, weights and users, where the first block has them."""
    names = blocks[0].arrays()
    return Block(**{n: np.concatenate([getattr(block, n) for block in blocks]) for n in names})
