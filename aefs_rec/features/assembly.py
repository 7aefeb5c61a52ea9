"""Blocks made from other blocks: their fields side by side, or their rows end to end."""

from collections.abc import Iterable, Sequence

import numpy as np

from aefs_rec.features.block import Block, interleave, ranges
from aefs_rec.features.schema import Schema

FEATURES = ("ids", "values", "list_lengths", "list_ids", "list_scales")
"""The arrays of a block that a model reads."""


def assemble(schema: Schema, rows: int, parts: Iterable[tuple[Schema, Block]]) -> Block:
    """Each field from the last part that has it. A part of one row stands for all rows.

    A field that no part has is unknown: row 0, the factor 0 or an empty list.
    """
    sparse, multi = schema.count("sparse"), schema.count("multi")
    singles = len(schema) - multi
    ids = np.zeros((rows, singles), np.int32)
    values = np.zeros((rows, singles - sparse), np.float32)
    lengths, scales = np.zeros((rows, multi), np.int32), np.ones((rows, multi), np.float32)
    lists = [np.zeros(0, np.int32)] * multi
    positions = {name: position for position, name in enumerate(schema.names)}
    for part, block in parts:
        if len(block) != rows:
            block = block.take(np.zeros(rows, np.int64))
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
    return Block(ids, values, lengths, interleave(lists, lengths), scales)


def concatenate(blocks: Sequence[Block]) -> Block:
    """Without labels, weights and users."""
    return Block(*(np.concatenate([getattr(block, name) for block in blocks]) for name in FEATURES))
