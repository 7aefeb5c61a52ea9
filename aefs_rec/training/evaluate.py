"""Scoring rows on all ranks: with a model in training, or with a run's best."""

import logging
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import closing, contextmanager
from dataclasses import replace
from itertools import chain
from pathlib import Path
from typing import Self, TypeVar

import numpy as np

from aefs_rec.data.prepared import Prepared
from aefs_rec.distributed.world import World, join_world
from aefs_rec.features.block import Block, concatenate
from aefs_rec.features.schema import USER_NAMES, fold
from aefs_rec.health import Unknown, UnknownCounter, UsualUnknown
from aefs_rec.metrics import (
    Quality,
    ScoredRows,
    Selection,
    Shift,
    calibrating_shift,
    join,
    sample,
    user_imbalance,
    with_tasks,
)
from aefs_rec.serving.scorer import SCORING_ROWS, Scores, in_slices
from aefs_rec.training.pipeline import Pipeline
from aefs_rec.training.run_folder import RunFolder

logger = logging.getLogger(__name__)
T = TypeVar("T")


def _scored(
    pipeline: Pipeline, blocks: Iterator[Block], after_block: Callable[[], None]
) -> Iterator[ScoredRows]:
    """`blocks` are this rank's shares."""
    for scored in pipeline.score(blocks):
        scores = Scores.of(scored.logits, scored.choice.mask, scored.others)
        yield ScoredRows.of(scored.block, scores.logits, scores.mask, scores.others)
        after_block()


def measure_rows(
    pipeline: Pipeline,
    blocks: Iterator[Block],
    after_block: Callable[[], None],
    figures: Callable[[ScoredRows], T],
) -> T:
    """For `figures` that need all rows in order, which rank 0 then holds. All ranks get them."""
    parts = list(_scored(pipeline, blocks, after_block))
    gathered = zip(*pipeline.world.gather_on_first(parts), strict=True)
    return pipeline.world.on_first(lambda: figures(join(chain.from_iterable(gathered))))


def evaluate(
    pipeline: Pipeline, blocks: Iterator[Block], after_block: Callable[[], None] = lambda: None
) -> tuple[Quality, Selection]:
    rows, world = join(_scored(pipeline, blocks, after_block)), pipeline.world
    return rows.quality(world, pipeline.schema.tasks), rows.selection(pipeline.schema.names, world)


def validate(
    pipeline: Pipeline, blocks: Iterator[Block], after_block: Callable[[], None], imbalance: float
) -> tuple[Quality, Shift | None]:
    """Fits each task's shift to the rows, if it is to be calibrated, and then measures it."""
    rows, world = join(_scored(pipeline, blocks, after_block)), pipeline.world
    if not pipeline.config.train.calibrate:
        return rows.quality(world, pipeline.schema.tasks), None
    tasks, qualities, shifts = pipeline.schema.tasks or ("",), {}, {}
    for task, own in rows.by_task(tasks, world).items():
        held = pipeline.method.shift.view(-1)[tasks.index(task)]
        logits = own.logits - held.item()
        shifts[task] = shift = calibrating_shift(logits, own.labels, own.weights, imbalance, world)
        qualities[task] = replace(own, logits=logits + shift.applied).quality(world)
        if qualities[task].auc is None and task != tasks[0]:  # one class tells no shift
            shifts[task] = Shift(shift.fitted, shift.error, held.item())
            qualities[task] = own.quality(world)
        held.fill_(shifts[task].applied)
    return with_tasks(qualities), with_tasks(shifts)


def _sample_of(data: Prepared, split: str) -> Block:
    return concatenate(sample(data.batches(split, SCORING_ROWS, shuffle_seed=0)))


def held_out_unknown(
    data: Prepared, usual: dict[str, UsualUnknown]
) -> dict[str, dict[str, Unknown]]:
    """By split, and then by field."""
    return {
        split: UnknownCounter(data.encoder, [_sample_of(data, split)]).against(usual)
        for split in ("valid", "test")
    }


def validation_imbalance(data: Prepared) -> float:
    """`user_imbalance` of `data.user`, or else of a field that is named like a user's id."""
    valid, train = (_sample_of(data, split) for split in ("valid", "train"))
    if valid.users is not None and train.users is not None:
        return user_imbalance(valid.users, train.users)
    sparse = data.schema.names[: data.schema.count("sparse")]
    if (at := next((at for at, one in enumerate(sparse) if fold(one) in USER_NAMES), None)) is None:
        return 0.0
    ours, theirs = valid.ids[:, at], train.ids[:, at]
    if np.mean(ours == 0) - np.mean(theirs == 0) > 0.5:
        return 1.0  # Mostly new users, whom their ids cannot tell apart: they may be very few.
    # Rare users are many, though they share the unknown row.
    apart = (np.where(ids, ids, -np.arange(len(ids))) for ids in (ours, theirs))
    return user_imbalance(*apart)


class ShardedScorer:
    """A `Scorer` for a model whose tables are sharded. Every method is collective."""

    def __init__(self, pipeline: Pipeline) -> None:
        self.pipeline = pipeline

    def evaluate(self, blocks: Iterable[Block]) -> tuple[Quality, Selection]:
        """Every rank passes all the rows."""
        return evaluate(self.pipeline, self._shares(blocks))

    def score(self, block: Block) -> Scores:
        """Every rank passes all the rows, and gets all their logits."""
        world, own = self.pipeline.world, self._scores(self._shares([block]))
        parts = [part for scores in own for part in world.gather(scores)]
        return join(parts) if parts else Scores(np.empty(0, np.float32))

    def score_own(self, block: Block) -> Scores:
        """Each rank passes rows of its own, and gets their logits. Some rank must have a row."""
        firsts = range(0, max(self.pipeline.world.gather(len(block))), SCORING_ROWS)
        return join(self._scores(block.slice(first, first + SCORING_ROWS) for first in firsts))

    def _scores(self, blocks: Iterator[Block]) -> Iterator[Scores]:
        for scored in self.pipeline.score(blocks):
            yield Scores.of(scored.logits, scored.choice.mask, scored.others)

    def _shares(self, blocks: Iterable[Block]) -> Iterator[Block]:
        rank, size = self.pipeline.world.rank, self.pipeline.world.size
        for block in in_slices(blocks, SCORING_ROWS * size):
            yield block.slice(len(block) * rank // size, len(block) * (rank + 1) // size)


class TrainedRun(ShardedScorer):
    """A run's best model, sharded over this job's ranks."""

    def __init__(self, folder: RunFolder, world: World) -> None:
        # Scoring needs no optimizer state, and SGD has none. It is in float32, as a bundle's is.
        scoring = {
            "table_optimizer": "sgd",
            "table_shrinkage": None,
            "precision": "float32",
            "wire_precision": "float32",
        }
        config = folder.config().updated({"train": scoring})
        best = world.on_first(folder.best_model)
        self.encoder, self.unknown = folder.encoder(), folder.identity().unknown
        super().__init__(Pipeline(self.encoder.schema, config, world, blank=True))
        world.on_each(lambda: best.read(self.pipeline.model_state()))

    @property
    def scorer(self) -> Self:
        """It scores for itself, where a `Predictor` has a `Scorer`."""
        return self

    def close(self) -> None:
        self.pipeline.close()


@contextmanager
def open_run(path: Path, backbones: Collection[str]) -> Iterator[TrainedRun]:
    folder = RunFolder(path, backbones)
    with join_world() as world, closing(TrainedRun(folder, world)) as run:
        for warning in folder.warnings():
            logger.warning("Warning: %s", warning)
        yield run
