"""Starting from an earlier run's best model, on data whose ids have other rows."""

import logging

import numpy as np
import torch
import torch.distributed as dist
from numpy.typing import NDArray
from torch import Tensor
from torch.distributed._shard.sharded_tensor import ShardedTensor

from aefs_rec.config.run import Config
from aefs_rec.distributed.world import World
from aefs_rec.embedding.layout import RowLayout
from aefs_rec.errors import UserError
from aefs_rec.features.encoder import Encoder
from aefs_rec.features.schema import Schema
from aefs_rec.training import checkpoint
from aefs_rec.training.checkpoint import Checkpoints, best_model
from aefs_rec.training.pipeline import Pipeline
from aefs_rec.training.run_folder import RunFolder, differences

logger = logging.getLogger(__name__)

MAY_CHANGE = {"dropout", "warmup_steps", "pretrain_epochs"}
"""Settings under [model] in which a warm start may differ from the earlier run."""


def check_warm_start(config: Config, schema: Schema, earlier: RunFolder, world: World) -> None:
    best_model(earlier, world)
    changed = differences(earlier.config(), config, "model")
    lines = [line for key, line in changed.items() if key not in MAY_CHANGE]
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
    models, best = best_model(earlier, world)
    models.check(best)
    with models.reading(best) as path:
        checkpoint.read(path, pipeline.method.state_dict(), "dense.")
    moves = Moves(earlier.encoder(), encoder)
    for name, table in checkpoint.flatten(tables.state(), "tables.").items():
        kept = _carry_over(models, best, name, table, moves, world)
    # Without its squared gradients, a well-trained row would take the large steps of a new one.
    checkpoints = Checkpoints(earlier.checkpoints, world, earlier.identity())
    last = checkpoints.latest()
    if last is not None and earlier.config().train.table_optimizer == settings.table_optimizer:
        checkpoints.check(last)
        for name, table in checkpoint.flatten(tables.optimizer_state(), "table_optimizer.").items():
            if isinstance(table, ShardedTensor):
                _carry_over(checkpoints, last, name, table, moves, world)
    logger.info(
        f"Warm start from step {best:,} of {earlier.path}: {kept:,} of its "
        f"{moves.before.schema.total_rows:,} rows kept, {encoder.schema.total_rows - kept:,} added."
    )


class Moves:
    """Where the rows of one encoder are in another, with all tables laid end to end."""

    def __init__(self, before: Encoder, now: Encoder) -> None:
        self.before, self._now = before, now

    def __call__(self, ids: NDArray[np.int64]) -> NDArray[np.int64]:
        """-1 for a row that has no place."""
        moved, first_before, first_now = np.full(len(ids), -1), 0, 0
        for table, rows in self.before.schema.tables.items():
            inside = np.flatnonzero((ids >= first_before) & (ids < first_before + rows))
            found = self._in_table(table, ids[inside] - first_before)
            moved[inside] = np.where(found < 0, -1, found + first_now)
            first_before += rows
            first_now += self._now.schema.tables[table]
        return moved

    def _in_table(self, table: str, rows: NDArray[np.int64]) -> NDArray[np.int64]:
        before, now = (one.vocabularies.get(table) for one in (self.before, self._now))
        if before is None or now is None:
            same = _meaning(self.before, table) == _meaning(self._now, table)
            return rows if same else np.full_like(rows, -1)
        moved, known = rows.copy(), rows > 0  # the unknown row stays first
        found = now.ids(before.tokens.take(rows[known] - 1))
        moved[known] = np.where(found > 0, found, -1)
        return moved


def _meaning(encoder: Encoder, table: str) -> object:
    """What decides the rows of a hashed or dense field's table."""
    names = [field.name for field in encoder.recipe.fields if field.table_name == table]
    transforms = [encoder.transforms[name] for name in names if name in encoder.transforms]
    kinds = [(one.transform, one.knots if one.bucketed else ()) for one in transforms]
    return encoder.schema.tables[table], table in encoder.vocabularies, kinds


def _carry_over(
    source: Checkpoints, step: int, name: str, table: ShardedTensor, moves: Moves, world: World
) -> int:
    """Ranks take turns to read pieces, and send each row to its owner. Returns the rows moved."""
    with source.reading(step) as path:
        (rows_before, *widths), pieces = checkpoint.stored_pieces(path, name)
    before, now = RowLayout.of(rows_before), RowLayout.of(table.size(0))
    first, shard = checkpoint.local_rows(table)
    starts, moved = world.gather(first), 0
    for turn in range(0, len(pieces), world.size):
        values, ids = torch.empty(0, *widths), np.empty(0, np.int64)
        with source.reading(step) as path:
            for piece in pieces[turn + world.rank :][:1]:
                values = checkpoint.read_piece(path, name, piece)
                ids = moves(before.ids_at(piece.offsets[0], len(values)))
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
