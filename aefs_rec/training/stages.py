"""Methods that search and then retrain. The search is a run of its own, inside the final one."""

import logging
from collections.abc import Callable
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import msgspec
import torch
from torch import Tensor

from aefs_rec.config.run import Config
from aefs_rec.data.prepared import FieldSubset, Prepared
from aefs_rec.distributed.all_to_all import scattering_stride
from aefs_rec.distributed.world import World
from aefs_rec.errors import UserError
from aefs_rec.features.schema import Schema
from aefs_rec.metrics import measure_selection, paper_savings
from aefs_rec.selection import SEARCHES
from aefs_rec.selection.field_search import FieldSearch
from aefs_rec.selection.optfs import OPEN_GATE, SEARCH_EPOCHS, OptFSRetraining, OptFSSearch
from aefs_rec.storage import write_whole
from aefs_rec.training import checkpoint
from aefs_rec.training.checkpoint import Checkpoints
from aefs_rec.training.evaluate import TrainedRun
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
            rewind(pipeline, self.search)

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
    search, model = RunFolder(folder.search, folder.backbones), config.model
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
        config = search_config(config, data)
    metrics = train_on(world, config, data, folder.path)
    seconds = metrics["samples"] / metrics["samples_per_second"]
    if by_value:
        if early := early_config(config):
            train_on(world, early, data, folder.path / EARLY)
        kept = kept_values(folder, data.schema, world)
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


EARLY = "early"
"""The run, inside the search's, that repeats its first epochs and stops at the rewinding point."""
NATS_PER_VALUE = 0.4
"""The published penalty, 1e-8, times the training rows of Criteo."""


def search_config(config: Config, data: Prepared) -> Config:
    """The gates close on a schedule, so the search runs to its end; and they must not decay."""
    epochs, penalty = config.model.search_epochs or SEARCH_EPOCHS, config.model.optfs_penalty
    if penalty is None:
        penalty = NATS_PER_VALUE / data.rows["train"]
    schedule = {"epochs": epochs, "patience": 0, "validations_per_epoch": 1}
    return config.updated(
        {
            "model": {"search_epochs": epochs, "optfs_penalty": penalty},
            "train": schedule | {"weight_decay": 0.0},
        }
    )


def early_config(search: Config) -> Config | None:
    epochs = _early_epochs(search)
    return search.updated({"train": {"epochs": epochs}}) if epochs else None


def kept_values(search: RunFolder, schema: Schema, world: World) -> Tensor:
    method = OptFSSearch(schema, search.config().model)
    _read_last(search, world, {"dense.": method.state_dict()})
    return method.kept()


def rewind(pipeline: Pipeline, search: RunFolder) -> None:
    """Put the early weights into a new model, with the search's final gates folded in."""
    method, tables, world = pipeline.method, pipeline.tables, pipeline.world
    assert isinstance(method, OptFSRetraining)
    kept = kept_values(search, pipeline.schema, world)
    if _early_epochs(search.config()):
        weights = {"tables.": tables.state(), "dense.backbone.": method.backbone.state_dict()}
        _read_last(RunFolder(search.path / EARLY), world, weights)
    gates = torch.zeros(tables.rows)
    gates[torch.arange(len(kept)) * scattering_stride(tables.rows) % tables.rows] = OPEN_GATE * kept
    shard = tables.shard("main")
    shard *= gates[tables.first_row :][: len(shard), None].to(shard.device)
    method.kept = kept.to(world.device)


def _early_epochs(search: Config) -> int:
    return min(search.model.optfs_rewind_epoch, search.train.epochs - 1)


def _read_last(run: RunFolder, world: World, parts: dict[str, dict]) -> None:
    """From where the run ended, not from its best model."""
    checkpoints = Checkpoints(run.checkpoints, world, run.identity())
    if (step := checkpoints.latest()) is None:
        raise UserError(f"Retraining needs the search's last checkpoint, in {run.checkpoints}.")
    checkpoints.check(step)
    with checkpoints.reading(step) as path:
        for prefix, state in parts.items():
            checkpoint.read(path, state, prefix)
