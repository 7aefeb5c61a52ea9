"""Methods that search and then retrain. The search is a run of its own, inside the final one."""

import logging
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass, field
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
from aefs_rec.storage import write_json
from aefs_rec.training.evaluate import TrainedRun
from aefs_rec.training.run_folder import RunFolder

logger = logging.getLogger(__name__)

TrainOn = Callable[[World, Config, Prepared, Path], dict[str, Any]]


@dataclass
class FinishedSearch:
    """A `SearchRun`, and how the final run differs for having followed it."""

    world: World
    data: Prepared
    folder: RunFolder
    train_on: TrainOn
    outcome: Outcome = field(init=False)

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

    def kept_data(self) -> Prepared:
        # Other data lacks the kept fields. The run folder will refuse it, naming the difference.
        fewer = set(self.outcome.kept) < set(self.schema.names)
        return FieldSubset(self.data, self.outcome.kept) if fewer else self.data

    def add_figures(self, metrics: dict[str, Any], widths: dict[str, int]) -> None:
        """The final model's own figures know nothing of the dropped fields."""
        names = self.schema.names
        selection = measure_selection(names, [int(name in self.outcome.kept) for name in names], 1)
        metrics["cost"] |= paper_savings(selection, widths)
        metrics |= msgspec.to_builtins({"selection": selection, "search": self.outcome})


def run_any_search(
    world: World, config: Config, data: Prepared, folder: RunFolder, train_on: TrainOn
) -> FinishedSearch | None:
    """Run or resume the method's search. Once retraining has begun, its outcome stands."""
    model, kind, file = config.model, method_class(config.model), folder.search / "outcome.json"
    if not issubclass(kind, Search):
        return None
    if config.train.warm_start:
        raise UserError(f"{model.method} searches anew on each data set: it has no warm start.")
    if model.stage == "search":
        return None
    search = FinishedSearch(world, data, RunFolder(folder.search, folder.backbones), train_on)
    if not world.on_first(folder.is_run):
        logger.info("Stage 1 of 2: the search.")
        own = kind.schedule(config.updated({"model": {"stage": "search"}}), data.rows["train"])
        metrics = train_on(world, own, data, folder.search)
        outcome = kind.conclude(search, metrics["samples"] / metrics["samples_per_second"])
        world.on_first(lambda: write_json(file, outcome))
        logger.info("Stage 2 of 2: retraining.")
    elif not world.on_first(file.exists):
        if folder.config().model.method == model.method:
            raise UserError(f"{folder.path} cannot be resumed without {file}.")
        return None  # another method's run, which the folder refuses
    search.outcome = msgspec.json.decode(world.on_first(file.read_bytes), type=Outcome)
    return search
