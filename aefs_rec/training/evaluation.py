"""Scoring labelled rows on all ranks, and measuring the result exactly."""

from collections.abc import Iterator

import numpy as np
import torch

from aefs_rec.features.block import Block
from aefs_rec.measure.quality import Quality, measure_quality
from aefs_rec.measure.selection import Selection, measure_selection
from aefs_rec.training.pipeline import Pipeline

SCORING_ROWS = 8192
"""Rows that a rank scores at once."""


def evaluate(pipeline: Pipeline, blocks: Iterator[Block]) -> tuple[Quality, Selection]:
    """`blocks` are this rank's rows; the result covers all ranks' rows."""
    world, names = pipeline.world, pipeline.schema.names
    selected = torch.zeros(len(names), dtype=torch.int64, device=world.device)
    parts = []
    for scored in pipeline.score(blocks):
        block, mask = scored.block, scored.choice.mask
        columns = (scored.logits.cpu().numpy(), block.labels, block.weights, block.users)
        # Copies, since a view would keep the whole of what the reader read.
        parts.append([None if column is None else column.copy() for column in columns])
        selected += len(block) if mask is None else mask.sum(0)
    gathered = world.gather_on_first((parts, selected.tolist()))

    def measure() -> tuple[Quality, Selection]:
        by_column = zip(*(part for parts, _ in gathered for part in parts), strict=True)
        quality = measure_quality(
            *(None if pieces[0] is None else np.concatenate(pieces) for pieces in by_column)  # type: ignore[arg-type]
        )
        counts = np.sum([counts for _, counts in gathered], axis=0).tolist()
        return quality, measure_selection(names, counts, quality.rows)

    return world.on_first(measure)
