"""Scoring labelled rows on all ranks, and measuring the result exactly."""

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch

from aefs_rec.features.block import Block
from aefs_rec.measure.quality import Quality, calibrating_shift, measure_quality
from aefs_rec.measure.selection import Selection, measure_selection
from aefs_rec.training.pipeline import Pipeline


def evaluate(
    pipeline: Pipeline,
    blocks: Iterator[Block],
    calibrate: bool = False,
    after_block: Callable[[], None] = lambda: None,
) -> tuple[Quality, Selection]:
    """`blocks` are this rank's rows; the result covers all ranks' rows.

    With `calibrate`, the model's shift is first fitted to these rows.
    """
    world, names = pipeline.world, pipeline.schema.names
    selected = torch.zeros(len(names), dtype=torch.int64, device=world.device)
    parts = []
    for scored in pipeline.score(blocks):
        block, mask = scored.block, scored.choice.mask
        columns = (scored.logits.cpu().numpy(), block.labels, block.weights, block.users)
        # Copies, since a view would keep the whole of what the reader read.
        parts.append([None if column is None else column.copy() for column in columns])
        selected += len(block) if mask is None else mask.sum(0)
        after_block()
    gathered = world.gather_on_first((parts, selected.tolist()))

    def measure() -> tuple[Quality, Selection, float]:
        by_column = zip(*(part for parts, _ in gathered for part in parts), strict=True)
        joined: list[Any] = [None if one[0] is None else np.concatenate(one) for one in by_column]
        logits, labels, weights, users = joined
        shift = calibrating_shift(logits, labels, weights) if calibrate else 0.0
        quality = measure_quality(logits + shift, labels, weights, users)
        counts = np.sum([counts for _, counts in gathered], axis=0).tolist()
        return quality, measure_selection(names, counts, quality.rows), shift

    quality, selection, shift = world.on_first(measure)
    pipeline.method.shift += shift
    return quality, selection
