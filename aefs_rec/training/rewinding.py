"""OptFS's stages: a search over values, then retraining from the search's early weights."""

import torch
from torch import Tensor

from aefs_rec.config.run import Config
from aefs_rec.data.prepared import Prepared
from aefs_rec.errors import UserError
from aefs_rec.features.schema import Schema
from aefs_rec.parallel.routing import scattering_stride
from aefs_rec.parallel.world import World
from aefs_rec.selection.optfs import OPEN_GATE, SEARCH_EPOCHS, OptFSRetraining, OptFSSearch
from aefs_rec.training import shard_files
from aefs_rec.training.pipeline import Pipeline
from aefs_rec.training.run_folder import RunFolder
from aefs_rec.training.snapshots import Snapshots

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
    checkpoints = Snapshots(run.checkpoints, world)
    if (step := checkpoints.latest()) is None:
        raise UserError(f"Retraining needs the search's last checkpoint, in {run.checkpoints}.")
    with checkpoints.reading(step) as path:
        for prefix, state in parts.items():
            shard_files.read(path, state, prefix)
