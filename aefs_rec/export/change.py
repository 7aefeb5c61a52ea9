"""How a bundle's scores and selections differ from the trained model's."""

from collections.abc import Sequence

import numpy as np
from msgspec import Struct

from aefs_rec.features.block import Block
from aefs_rec.measure.quality import auc, sigmoid
from aefs_rec.serving.scorer import Scorer


class Change(Struct, frozen=True):
    rows: int
    trained_auc: float | None
    exported_auc: float | None
    largest_score_change: float
    flipped: float
    """The share of the selections that the bundle drops or, if they are more, that it adds."""


def measure_change(trained: Scorer, exported: Scorer, blocks: Sequence[Block]) -> Change:
    logits: list[list] = [[], []]
    selections = dropped = added = 0
    for pair in zip(trained.score(blocks, True), exported.score(blocks, True), strict=True):
        before, after = (np.isfinite(scores.weights) for scores in pair)  # type: ignore[arg-type]
        selections += int(before.sum())
        dropped += int((before & ~after).sum())
        added += int((after & ~before).sum())
        for side, scores in zip(logits, pair, strict=True):
            side.append(scores.logits)
    old, new = map(np.concatenate, logits)
    labels = np.concatenate([block.labels for block in blocks])
    weights = [block.weights for block in blocks if block.weights is not None]
    joined = np.concatenate(weights, dtype=np.float64) if weights else None
    return Change(
        len(labels),
        auc(old, labels, joined),
        auc(new, labels, joined),
        float(np.abs(sigmoid(old) - sigmoid(new)).max()),
        max(dropped, added) / max(selections, 1),
    )
