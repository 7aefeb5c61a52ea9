"""Methods that search and then retrain. The search is a run of its own, inside the final one."""

import logging
from collections.abc import Callable
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import msgspec

from aefs_rec.config.run import Config
from aefs_rec.data.prepared import Prepared
from aefs_rec.data.subset import FieldSubset
from aefs_rec.errors import UserError
from aefs_rec.measure.selection import measure_selection, paper_savings
from aefs_rec.parallel.world import World
from aefs_rec.selection import SEARCHES
from aefs_rec.selection.optfs import OptFSSearch
from aefs_rec.selection.search import FieldSearch
from aefs_rec.training import rewinding
from aefs_rec.training.durable import write_whole
from aefs_rec.training.inference import TrainedRun
from aefs_rec.training.pipeline import Pipeline
from aefs_rec.training.run_folder import RunFolder

logger = logging.getLogger(__name__)

TrainOn = Callable[[World, Config, Prepared, Path], dict[str, Any]]


class Outcome(msgspec.Struct, omit_defaults=True):
    """What a search found."""

    seconds: float
    """In its training steps."""
    kept: list[str]
    importance: dict[str, float] = {}
    kept_values: float | None = None
    """The share of the tables' rows, where values were searched for."""


@dataclass(frozen=True)
class FinalStage:
    """How a run differs for having followed a search. Without an outcome, it does not."""

    whole: Prepared
    search: RunFolder
    outcome: Outcome | None = None

    def data(self) -> Prepared:
        # Other data lacks the kept fields. The run folder will refuse it, naming the difference.
        if self.outcome is None or not set(self.outcome.kept) < set(self.whole.schema.names):
            return self.whole
        return FieldSubset(self.whole, self.outcome.kept)

    def start(self, pipeline: Pipeline) -> None:
        if self.outcome is not None and self.outcome.kept_values is not None:
            rewinding.rewind(pipeline, self.search)

    def add_figures(self, metrics: dict[str, Any], pipeline: Pipeline) -> None:
        """The final model's own figures know nothing of the dropped fields."""
        if self.outcome is None:
            return
        names = self.whole.schema.names
        selection = measure_selection(names, [int(name in self.outcome.kept) for name in names], 1)
        metrics["cost"] |= paper_savings(selection, pipeline.tables.widths)
        metrics |= msgspec.to_builtins({"selection": selection, "search": self.outcome})


def after_any_search(
    world: World, config: Config, data: Prepared, folder: RunFolder, train_on: TrainOn
) -> FinalStage:
    """Run or resume the method's search. Once retraining has begun, its outcome stands."""
    search, model = RunFolder(folder.search), config.model
    if model.method not in SEARCHES:
        return FinalStage(data, search)
    if config.train.warm_start:
        raise UserError(f"{model.method} searches anew on each data set: it has no warm start.")
    if model.stage == "search":
        return FinalStage(data, search)
    file = search.path / "outcome.json"
    if not world.on_first(folder.is_run):
        world.on_first(folder.check_vacant)
        logger.info("Stage 1 of 2: the search.")
        outcome = _search(world, config, data, search, train_on)
        world.on_first(lambda: write_whole(file, msgspec.json.encode(outcome)))
        logger.info("Stage 2 of 2: retraining.")

    def read() -> Outcome | None:
        if file.exists():
            return msgspec.json.decode(file.read_bytes(), type=Outcome)
        if folder.config().model.method == model.method:
            raise UserError(f"{folder.path} cannot be resumed without {file}.")
        return None  # another method's run, which the folder refuses

    return FinalStage(data, search, world.on_first(read))


def _search(
    world: World, config: Config, data: Prepared, folder: RunFolder, train_on: TrainOn
) -> Outcome:
    epochs, names = config.model.search_epochs or config.train.epochs, data.schema.names
    config = config.updated({"model": {"stage": "search"}, "train": {"epochs": epochs}})
    by_value = SEARCHES[config.model.method] is OptFSSearch
    if by_value:
        config = rewinding.search_config(config, data)
    metrics = train_on(world, config, data, folder.path)
    seconds = metrics["samples"] / metrics["samples_per_second"]
    if by_value:
        if early := rewinding.early_config(config):
            train_on(world, early, data, folder.path / rewinding.EARLY)
        kept = rewinding.kept_values(folder, data.schema, world)
        return Outcome(seconds, names, kept_values=kept.float().mean().item())
    with closing(TrainedRun(folder, world)) as run:
        method, size = run.pipeline.method.eval(), config.train.batch_size
        assert isinstance(method, FieldSearch) and size is not None
        share = {"rank": world.rank, "world_size": world.size, "shuffle_seed": config.train.seed}
        importance = method.importance(
            lambda: run.pipeline.vectors(data.batches("valid", size, **share))
        )
    best = [names[field] for field in method.best_fields(importance)]
    return Outcome(seconds, best, dict(zip(names, importance.tolist(), strict=True)))
