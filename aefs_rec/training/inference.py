"""Scoring new files with the best model of a run."""

from collections.abc import Iterable, Iterator
from contextlib import closing, contextmanager
from pathlib import Path

import numpy as np

from aefs_rec.features.block import Block
from aefs_rec.measure.quality import Quality
from aefs_rec.measure.selection import Selection
from aefs_rec.parallel.allocator import keep_freed_memory
from aefs_rec.parallel.world import World, join_world
from aefs_rec.selection.method import Clock
from aefs_rec.serving.scorer import SCORING_ROWS, Scores
from aefs_rec.training.evaluation import evaluate
from aefs_rec.training.loop import model_state
from aefs_rec.training.pipeline import Pipeline
from aefs_rec.training.run_folder import RunFolder
from aefs_rec.training.snapshots import best_model


class TrainedRun:
    """A run's best model, sharded over this job's ranks. Every method is collective."""

    def __init__(self, folder: RunFolder, world: World) -> None:
        # Scoring needs no optimizer state, and SGD has none. It is in float32, as a bundle's is.
        scoring = {"table_optimizer": "sgd", "precision": "float32", "wire_precision": "float32"}
        config = folder.config().updated({"train": scoring})
        models, step = best_model(folder, world)
        self.encoder = folder.encoder()
        self.pipeline = Pipeline(self.encoder.schema, config, world)
        self.pipeline.method.clock = Clock(seed=config.train.seed)
        models.load(step, model_state(self.pipeline))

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
def open_run(path: Path) -> Iterator[TrainedRun]:
    keep_freed_memory()
    with join_world() as world, closing(TrainedRun(RunFolder(path), world)) as run:
        yield run
