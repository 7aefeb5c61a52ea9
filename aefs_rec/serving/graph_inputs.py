"""Encoded rows as the rectangular arrays that an ONNX model takes."""

import numpy as np
from numpy.typing import NDArray

from aefs_rec.embedding.batch import Batcher
from aefs_rec.features.block import Block
from aefs_rec.features.schema import Schema


def graph_inputs(schema: Schema, block: Block) -> dict[str, NDArray]:
    """Ids count over all fields' tables end to end. Lists are padded with -1."""
    (rows, singles), lengths = block.ids.shape, block.list_lengths
    first_rows = np.array(schema.first_rows)
    ones = np.ones((rows, schema.count("sparse")), np.float32)
    inputs = {
        "factors": np.hstack([ones, block.values, block.list_scales]),
        "digests": Batcher(schema)(block)[0].digests.numpy(),
    }
    if singles:
        inputs["ids"] = block.ids + first_rows[:singles]
    if lengths.shape[1]:
        held = np.arange(lengths.max(initial=1)) < lengths[:, :, None]
        padded = np.zeros(held.shape, np.int64)
        padded[held] = block.list_ids
        inputs["list_ids"] = np.where(held, padded + first_rows[singles:, None], -1)
    return inputs
