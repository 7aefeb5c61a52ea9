"""Starting from an earlier run's best model, on data whose ids have other rows."""

import logging
from collections.abc import Callable
from functools import partial

import numpy as np
import torch
import torch.distributed as dist
from numpy.typing import NDArray
from torch import Tensor
from torchrec.distributed.types import ShardedTensor

from aefs_rec.config.run import Config
from aefs_rec.distributed.world import World
from aefs_rec.embedding.layout import RowLayout
from aefs_rec.errors import UserError
from aefs_rec.features.encoder import Encoder
from aefs_rec.features.schema import Schema
from aefs_rec.training.checkpoint import Checkpoint, flatten, local_rows
from aefs_rec.training.pipeline import Pipeline
from aefs_rec.training.run_folder import RunFolder, changes

logger = logging.getLogger(__name__)

Ids = NDArray[np.int64]
MAY_CHANGE = {"dropout", "warmup_steps", "pretrain_epochs"}
"""Settings under [model] in which a warm start may differ from the earlier run."""


def check_warm_start(config: Config, schema: Schema, earlier: RunFolder, world: World) -> None:
    world.on_first(earlier.best_model)
    lines = changes(earlier.config().settings(), config.settings(), "model", MAY_CHANGE)
    before, now = (
        [f"{field.name} ({field.kind}, table {field.table})" for field in one.fields]
        for one in (earlier.encoder().schema, schema)
    )
    if before != now:
        odd = ", ".join(sorted(set(before) ^ set(now)))
        lines.append(f"only one run has {odd}" if odd else "its fields were in another order")
    if lines:
        raise UserError(f"Cannot warm-start from {earlier.path}: {'; '.join(lines)}.")


def warm_start(pipeline: Pipeline, encoder: Encoder, earlier: RunFolder) -> None:
    """New ids keep their initial rows. No rank holds more than a piece of the earlier tables."""
    world, tables, settings = pipeline.world, pipeline.tables, pipeline.config.train
    best, before = world.on_first(earlier.best_model), earlier.encoder()
    world.on_each(lambda: best.read(pipeline.method.state_dict(), "dense."))
    move = partial(_moved_ids, before, encoder)
    for name, table in flatten(tables.state(), "tables.").items():
        kept = _carry_over(best, name, table, move, world)
    # Without its squared gradients, a well-trained row would take the large steps of a new one.
    same_optimizer = earlier.config().train.table_optimizer == settings.table_optimizer
    if same_optimizer and (last := world.on_first(earlier.last_checkpoint)):
        for name, table in flatten(tables.optimizer_state(), "table_optimizer.").items():
            if isinstance(table, ShardedTensor):
                _carry_over(last, name, table, move, world)
    logger.info(
        f"Warm start from step {best.step:,} of {earlier.path}: {kept:,} of its "
        f"{before.schema.total_rows:,} rows kept, {encoder.schema.total_rows - kept:,} added."
    )


def _moved_ids(before: Encoder, now: Encoder, ids: Ids) -> Ids:
    """Where rows of one encoder are in another, with all tables end to end; -1 for nowhere."""
    moved, first_before, first_now = np.full(len(ids), -1), 0, 0
    for table, size in before.schema.tables.items():
        inside = np.flatnonzero((ids >= first_before) & (ids < first_before + size))
        rows = ids[inside] - first_before
        if table in before.vocabularies and table in now.vocabularies:
            known = rows > 0  # the unknown row stays first
            tokens = before.vocabularies[table].tokens.take(rows[known] - 1)
            rows[known] = now.vocabularies[table].ids(tokens)
            moved[inside] = np.where(known & (rows == 0), -1, rows + first_now)
        elif _meaning(before, table) == _meaning(now, table):
            moved[inside] = rows + first_now
        first_before += size
        first_now += now.schema.tables[table]
    return moved


def _meaning(encoder: Encoder, table: str) -> object:
    """What decides the rows of a hashed or dense field's table."""
    names = [field.name for field in encoder.recipe.fields if field.table_name == table]
    transforms = [encoder.transforms[name] for name in names if name in encoder.transforms]
    kinds = [(one.transform, one.knots if one.bucketed else ()) for one in transforms]
    return encoder.schema.tables[table], table in encoder.vocabularies, kinds


def _carry_over(
    source: Checkpoint, name: str, table: ShardedTensor, move: Callable[[Ids], Ids], world: World
) -> int:
    """Ranks take turns to read pieces, and send each row to its owner. Returns the rows moved."""
    (rows_before, *widths), pieces = source.shape(name), source.pieces(name)
    before, now = RowLayout.of(rows_before), RowLayout.of(table.size(0))
    first, shard = local_rows(table)
    starts, moved = world.gather(first), 0

    def read(turn: int) -> tuple[Ids, Tensor]:
        if turn >= len(pieces):
            return np.empty(0, np.int64), torch.empty(0, *widths)
        values = source.rows(name, pieces[turn])
        return move(before.ids_at(pieces[turn].offsets[0], len(values))), values

    for turn in range(0, len(pieces), world.size):
        ids, values = world.on_each(partial(read, turn + world.rank))
        kept = torch.from_numpy(ids >= 0)
        places, order = torch.from_numpy(now.place_of(ids))[kept].sort()
        sent = torch.searchsorted(places, torch.tensor([*starts, now.places])).diff()
        places, values = _send(world, sent, places, values[kept][order])
        shard[(places - first).to(shard.device)] = values.to(shard.device)
        moved += len(places)
    return sum(world.gather(moved))


def _send(world: World, sent: Tensor, *columns: Tensor) -> list[Tensor]:
    received = torch.empty_like(sent)
    dist.all_to_all_single(received, sent, group=world.host_group)
    arrived = [column.new_empty(int(received.sum()), *column.shape[1:]) for column in columns]
    for target, column in zip(arrived, columns, strict=True):
        dist.all_to_all_single(target, column, received.tolist(), sent.tolist(), world.host_group)
    return arrived
