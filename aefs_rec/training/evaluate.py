"""Scoring rows on all ranks: with a model in training, or with a run's best."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import closing, contextmanager
from typing import Any

import numpy as np
import torch

from aefs_rec.distributed.world import World, join_world
from aefs_rec.features.block import Block
from aefs_rec.metrics import (
    Quality,
    Selection,
    calibrating_shift,
    measure_quality,
    measure_selection,
)
from aefs_rec.serving.scorer import SCORING_ROWS, Scores
from aefs_rec.training.checkpoint import best_model
from aefs_rec.training.pipeline import Pipeline
from aefs_rec.training.run_folder import RunFolder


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


class TrainedRun:
    """A run's best model, sharded over this job's ranks. Every method is collective."""

    def __init__(self, folder: RunFolder, world: World) -> None:
        # Scoring needs no optimizer state, and SGD has none. It is in float32, as a bundle's is.
        scoring = {"table_optimizer": "sgd", "precision": "float32", "wire_precision": "float32"}
        config = folder.config().updated({"train": scoring})
        models, step = best_model(folder, world)
        self.encoder = folder.encoder()
        self.pipeline = Pipeline(self.encoder.schema, config, world)
        models.load(step, self.pipeline.model_state())

    def close(self) -> None:
        self.pipeline.close()

    def evaluate(self, blocks: Iterable[Block]) -> tuple[Quality, Selection]:
        """Every rank passes all the rows."""
        return evaluate(self.pipeline, self._shares(blocks))

    def score(self, blocks: Iterable[Block]) -> Iterator[Scores]:
        """In the order of the rows, on rank 0. Other ranks get empty arrays."""
        for scored in self.pipeline.score(self._shares(blocks)):
            shares = self.pipeline.world.gather_on_first(scored.logits.cpu().numpy())
            yield Scores(np.concatenate(shares or [np.empty(0, np.float32)]))

    def _shares(self, blocks: Iterable[Block]) -> Iterator[Block]:
        rank, size = self.pipeline.world.rank, self.pipeline.world.size
        for block in blocks:
            for start in range(0, len(block), SCORING_ROWS * size):
                rows = min(SCORING_ROWS * size, len(block) - start)
                yield block.slice(start + rows * rank // size, start + rows * (rank + 1) // size)


@contextmanager
def open_run(folder: RunFolder) -> Iterator[TrainedRun]:
    with join_world() as world, closing(TrainedRun(folder, world)) as run:
        yield run
