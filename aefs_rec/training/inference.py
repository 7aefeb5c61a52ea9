"""Scoring new files with the best model of a run."""

from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from aefs_rec.config.data import Format
from aefs_rec.data.stream import encode_files
from aefs_rec.features.block import Block
from aefs_rec.measure.quality import Quality, sigmoid
from aefs_rec.measure.selection import Selection
from aefs_rec.parallel.allocator import keep_freed_memory
from aefs_rec.parallel.world import World, join_world
from aefs_rec.training.evaluation import SCORING_ROWS, evaluate
from aefs_rec.training.loop import model_state
from aefs_rec.training.pipeline import Pipeline
from aefs_rec.training.run_folder import RunFolder
from aefs_rec.training.snapshots import best_model


class TrainedRun:
    """A run's best model, sharded over this job's ranks. Every method is collective."""

    def __init__(self, folder: RunFolder, world: World) -> None:
        # Scoring needs no optimizer state, and SGD has none.
        config = folder.config().updated({"train": {"table_optimizer": "sgd"}})
        models, step = best_model(folder, world)
        self.encoder = folder.encoder()
        self.pipeline = Pipeline(self.encoder.schema, config, world)
        models.load(step, model_state(self.pipeline))

    def close(self) -> None:
        self.pipeline.close()

    def evaluate(self, path: str, format: Format | None = None) -> tuple[Quality, Selection]:
        return evaluate(self.pipeline, self._shares(path, format, labelled=True))

    def predict(self, path: str, format: Format | None = None) -> Iterator[NDArray[np.float64]]:
        """Click rates in the order of the rows, on rank 0. Other ranks get empty arrays."""
        for scored in self.pipeline.score(self._shares(path, format, labelled=False)):
            shares = self.pipeline.world.gather_on_first(scored.logits.cpu().numpy())
            yield sigmoid(np.concatenate(shares or [np.empty(0)]))

    def _shares(self, path: str, format: Format | None, labelled: bool) -> Iterator[Block]:
        rank, size = self.pipeline.world.rank, self.pipeline.world.size
        for block in encode_files(path, self.encoder, labelled=labelled, format=format):
            for start in range(0, len(block), SCORING_ROWS * size):
                rows = min(SCORING_ROWS * size, len(block) - start)
                yield block.slice(start + rows * rank // size, start + rows * (rank + 1) // size)


@contextmanager
def open_run(path: Path) -> Iterator[TrainedRun]:
    keep_freed_memory()
    with join_world() as world, closing(TrainedRun(RunFolder(path), world)) as run:
        yield run
