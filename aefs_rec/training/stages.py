"""Methods that search and then retrain. The search is a run of its own, inside the final one."""

import logging
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import msgspec

from aefs_rec.config.run import Config
from aefs_rec.data.prepared import FieldSubset, Prepared
from aefs_rec.distributed.world import World
from aefs_rec.errors import UserError
from aefs_rec.metrics import measure_selection, paper_savings
from aefs_rec.selection import method_class
from aefs_rec.selection.base import Method, Outcome, Search, Validation
from aefs_rec.storage import write_whole
from aefs_rec.training.evaluate import TrainedRun
from aefs_rec.training.pipeline import Pipeline
from aefs_rec.training.run_folder import RunFolder

logger = logging.getLogger(__name__)

TrainOn = Callable[[World, Config, Prepared, Path], dict[str, Any]]


@dataclass
class FinishedSearch:
    """A `SearchRun`."""

    world: World
    data: Prepared
    folder: RunFolder
    train_on: TrainOn

    def __post_init__(self) -> None:
        self.schema = self.data.schema

    @property
    def config(self) -> Config:
        return self.folder.config()

    @contextmanager
    def best(self) -> Iterator[tuple[Method, Validation]]:
        world, train = self.world, self.config.train
        assert train.batch_size is not None
        share = {"rank": world.rank, "world_size": world.size, "shuffle_seed": train.seed}
        blocks = partial(self.data.batches, "valid", train.batch_size, **share)
        with closing(TrainedRun(self.folder, world)) as run:
            yield run.pipeline.method.eval(), lambda: run.pipeline.vectors(blocks())

    def repeat(self, name: str, config: Config) -> None:
        self.train_on(self.world, config, self.data, self.folder.path / name)

    def read_last(self, states: dict[str, Any], name: str = "") -> None:
        run = RunFolder(self.folder.path / name)
        if (last := self.world.on_first(run.last_checkpoint)) is None:
            raise UserError(f"Retraining needs the search's last checkpoint, in {run.checkpoints}.")
        for prefix, state in states.items():
            self.world.on_each(partial(last.read, state, prefix))


@dataclass(frozen=True)
class FinalStage:
    """How a run differs for having followed a search. Without an outcome, it does not."""

    search: FinishedSearch
    outcome: Outcome | None = None

    def data(self) -> Prepared:
        whole = self.search.data
        # Other data lacks the kept fields. The run folder will refuse it, naming the difference.
        if self.outcome is None or not set(self.outcome.kept) < set(whole.schema.names):
            return whole
        return FieldSubset(whole, self.outcome.kept)

    def start(self, pipeline: Pipeline) -> None:
        if self.outcome is not None:
            pipeline.method.take_over(self.search, pipeline.tables)

    def add_figures(self, metrics: dict[str, Any], pipeline: Pipeline) -> None:
        """The final model's own figures know nothing of the dropped fields."""
        if self.outcome is None:
            return
        names = self.search.schema.names
        selection = measure_selection(names, [int(name in self.outcome.kept) for name in names], 1)
        metrics["cost"] |= paper_savings(selection, pipeline.tables.widths)
        metrics |= msgspec.to_builtins({"selection": selection, "search": self.outcome})


def after_any_search(
    world: World, config: Config, data: Prepared, folder: RunFolder, train_on: TrainOn
) -> FinalStage:
    """Run or resume the method's search. Once retraining has begun, its outcome stands."""
    search = FinishedSearch(world, data, RunFolder(folder.search, folder.backbones), train_on)
    model, kind = config.model, method_class(config.model)
    if not issubclass(kind, Search):
        return FinalStage(search)
    if config.train.warm_start:
        raise UserError(f"{model.method} searches anew on each data set: it has no warm start.")
    if model.stage == "search":
        return FinalStage(search)
    file = folder.search / "outcome.json"
    if not world.on_first(folder.is_run):
        logger.info("Stage 1 of 2: the search.")
        own = kind.schedule(config.updated({"model": {"stage": "search"}}), data.rows["train"])
        metrics = train_on(world, own, data, folder.search)
        outcome = kind.conclude(search, metrics["samples"] / metrics["samples_per_second"])
        world.on_first(lambda: write_whole(file, msgspec.json.encode(outcome)))
        logger.info("Stage 2 of 2: retraining.")

    def read() -> Outcome | None:
        if file.exists():
            return msgspec.json.decode(file.read_bytes(), type=Outcome)
        if folder.config().model.method == model.method:
            raise UserError(f"{folder.path} cannot be resumed without {file}.")
        return None  # another method's run, which the folder refuses

    return FinalStage(search, world.on_first(read))
