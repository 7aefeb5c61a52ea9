"""Small inputs, and the slow, plain PyTorch that the fast paths are checked against."""

from dataclasses import replace

import numpy as np
import torch

from aefs_rec.features.block import Block
from aefs_rec.features.schema import Field, Schema

MIXED = Schema.of(
    [
        Field("country", "sparse", "country", 3),
        Field("user", "sparse", "user", 5000),
        Field("item", "sparse", "item", 40),
        Field("last_item", "sparse", "item", 40),
        Field("price", "dense", "price", 2),
        Field("history", "multi", "item", 40),
        Field("tags", "multi", "tags", 9),
    ]
)
SPARSE = Schema(MIXED.fields[:4])
# With lists of up to `LONGEST` ids, the owners sum "friends" for a few hundred rows.
LONG = Schema((*MIXED.fields[:5], Field("friends", "multi", "user", 5000), *MIXED.fields[5:]))
LONGEST = 11
RICH = Schema.of(
    [
        *LONG.fields,
        Field("look", "dense", "look", 2, length=5),
        Field("seen", "multi", "item", 40, length=8, target="item"),
        Field("met", "multi", "user", 5000, length=12, target="user"),
        Field("seen_in", "multi", "country", 3, length=8, target="country", leader="seen"),
        Field("seen_how", "multi", "seen_how", 4, length=8, leader="seen"),
    ],
    tasks=("click", "like", "buy"),
)


def random_block(schema, rows, seed, longest=4):
    generator = np.random.default_rng(seed)
    singles = [field for field in schema.fields if field.kind != "multi"]
    lists = schema.fields[len(singles) :]
    lengths = generator.integers(0, longest + 1, (rows, len(lists)), dtype=np.int32)
    for at, field in enumerate(lists):
        lengths[:, at] = lengths[:, [one.name for one in lists].index(field.leader or field.name)]
    list_ids = [
        generator.integers(field.rows)
        for row in lengths
        for field, length in zip(lists, row, strict=True)
        for _ in range(length)
    ]
    block = Block(
        ids=generator.integers(0, [f.rows for f in singles], (rows, len(singles)), dtype=np.int32),
        values=generator.standard_normal((rows, schema.count("dense")), dtype=np.float32),
        list_lengths=lengths,
        list_ids=np.array(list_ids, dtype=np.int32),
        list_scales=generator.random(lengths.shape, dtype=np.float32),
        labels=generator.integers(0, 2, rows).astype(np.float32),
    )
    if not schema.floats:
        return block
    vectors = generator.standard_normal((rows, schema.floats), dtype=np.float32)
    for name, span in schema.vector_columns.items():
        at = schema.names.index(name)
        block.values[:, at - schema.count("sparse")] = missing = block.ids[:, at] == 0
        vectors[missing, span] = 0
    others = generator.choice(np.float32([0, 1, np.nan]), (rows, len(schema.tasks) - 1))
    weights = generator.random(rows, np.float32) + 0.5
    return replace(block, vectors=vectors, other_labels=others, weights=weights)


def slots(schema, block):
    """(sample, field, rows of the joint table, factor) for every slot."""
    list_ids, sparse = iter(block.list_ids.tolist()), schema.count("sparse")
    singles = block.ids.shape[1]
    for sample in range(len(block)):
        for index, first in enumerate(schema.first_rows):
            if index < singles:
                ids = [int(block.ids[sample, index])]
                factor = 1.0 if index < sparse else block.values[sample, index - sparse]
            else:
                ids = [next(list_ids) for _ in range(block.list_lengths[sample, index - singles])]
                factor = block.list_scales[sample, index - singles]
            yield sample, index, [first + id for id in ids], float(factor)


def full_lookup(schema, block, table):
    """[samples, fields, width], from the whole table, one slot at a time."""
    counts = torch.zeros(len(block), len(schema), len(table), dtype=table.dtype)
    for sample, field, rows, factor in slots(schema, block):
        for row in rows:
            counts[sample, field, row] += factor
    return counts @ table


def selected_rows(schema, block, mask):
    return {
        row
        for sample, field, rows, _ in slots(schema, block)
        if mask[sample, field]
        for row in rows
    }
