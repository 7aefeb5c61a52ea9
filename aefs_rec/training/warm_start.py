"""Starting from an earlier run's best model, on data whose ids have other rows."""

import logging
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from msgspec.structs import replace
from numpy.typing import NDArray
from torch import Tensor
from torchrec.distributed.types import ShardedTensor

from aefs_rec.backbones.attention import module_name
from aefs_rec.config.run import Config
from aefs_rec.data.prepared import Prepared
from aefs_rec.distributed.admission import TINY
from aefs_rec.distributed.store import TableStore, TrainerStore
from aefs_rec.distributed.world import World
from aefs_rec.embedding.layout import RowLayout
from aefs_rec.errors import UserError
from aefs_rec.features.encoder import Encoder
from aefs_rec.features.schema import name_some
from aefs_rec.selection import build_method
from aefs_rec.selection.base import Method
from aefs_rec.storage import scratch_beside, writing
from aefs_rec.training.checkpoint import Checkpoint, flatten, local_rows
from aefs_rec.training.lineage import Lineage
from aefs_rec.training.pipeline import Pipeline
from aefs_rec.training.run_folder import RunFolder, changes
from aefs_rec.training.stored_tables import WIDE, StoredTable

logger = logging.getLogger(__name__)

Ids = NDArray[np.int64]
Move = Callable[[Ids], Ids]
MAY_CHANGE = {
    "dropout",
    "warmup_steps",
    "pretrain_epochs",
    "pinned",
    "memory",
    "wide_share",
    "task_weights",
    "history_top",
    "narrow_only",
}
"""Settings under [model] in which a warm start may differ from the earlier run."""


def check_warm_start(config: Config, data: Prepared, earlier: RunFolder, world: World) -> None:
    world.on_first(earlier.best_model)
    lines = changes(earlier.config().settings(), config.settings(), "model", MAY_CHANGE)
    if lines:
        raise UserError(f"Cannot warm-start from {earlier.path}: {'; '.join(lines)}.")
    fields = _Fields(earlier.encoder(), data.encoder, config)
    if "valid" in data.reused and fields.earlier_method.selector is not None:
        raise UserError(f"{config.model.method} learns from validation rows: set data.valid_share.")


def warm_start(pipeline: Pipeline, encoder: Encoder, earlier: RunFolder, run: RunFolder) -> None:
    """No rank holds more than a piece of the earlier tables."""
    world, tables, settings = pipeline.world, pipeline.tables, pipeline.config.train
    best, before = world.on_first(earlier.best_model), earlier.encoder()
    lineage = Lineage.of(run)
    if lineage and lineage.ancestors[-1].data_fingerprint != earlier.identity().data_fingerprint:
        raise UserError(f"{earlier.path} is not the run that this one began from.")
    fields = _Fields(before, encoder, pipeline.config)
    weights = fields.as_stored(earlier.config().model.dropout)
    world.on_each(lambda: best.read(weights, "dense."))
    fields.carry_weights(pipeline.method)
    _clear_new_tables(tables, before, encoder)
    last, stored = world.on_first(earlier.last_checkpoint), earlier.config().train
    if last:
        world.on_each(lambda: _carry_moments(last, fields, pipeline, stored.batch_size))
    parts = [(best, flatten(tables.state(), "tables."))]
    # Without its squared gradients, a well-trained row would take the large steps of a new one.
    if last and stored.table_optimizer == settings.table_optimizer:
        parts.append((last, flatten(tables.optimizer_state(), "table_optimizer.")))
    with _moved_ids(before, encoder, world, run.path) as move:
        kept = _carry_tables(partial(_carry_over, move, tables, world), tables, parts)
    added = [one.name for one in encoder.schema.fields if one.added]
    removed = [name for name in before.schema.names if name not in encoder.schema.names]
    logger.info(
        f"Warm start from step {best.step:,} of {earlier.path}: {kept:,} of its "
        f"{before.schema.total_rows:,} rows kept, {encoder.schema.total_rows - kept:,} added."
        + f" New fields: {name_some(added)}." * bool(added)
        + f" Removed fields: {name_some(removed)}." * bool(removed)
    )


def _carry_tables(
    carry: Callable[..., int], tables: TrainerStore, parts: list[tuple[Checkpoint, dict[str, Any]]]
) -> int:
    """`parts` are the best model with the weights, and any checkpoint with their optimizer's."""
    best, _ = parts[0]
    kept = 0
    for name in reversed(tables.widths):  # the auxiliary table says which ids get main rows
        if name == "main" and tables.admission:
            had = torch.full((tables.own_places,), float(not best.holds(WIDE)))
            if best.holds(WIDE):
                carry(StoredTable(best, WIDE), had.unsqueeze(1), "wide")
            tables.admit(had * tables.squares("aux").cpu().clamp(min=TINY))
        for source, state in parts:
            for key, table in state.items():
                if key.split(".")[1] == name and isinstance(table, ShardedTensor):
                    moved = carry(StoredTable(source, key), local_rows(table)[1], name)
                    kept = max(kept, moved)
    return kept


class _Fields:
    """Moves the network's tensors from the earlier fields to the present ones.

    An axis runs over the fields if it grows when a model is built with one more of them.
    """

    def __init__(self, before: Encoder, now: Encoder, config: Config) -> None:
        model, fields = replace(config.model, pinned=()), before.schema.fields
        self._schema, self.earlier_method = before.schema, build_method(before.schema, model, 0)
        names = before.schema.names
        self._sources = [-1 if one.added else names.index(one.name) for one in now.schema.fields]
        self._silenced = [f.added and now.shares_table(before, f.table) for f in now.schema.fields]
        self._added = {module_name(one) for one in now.schema.fields if one.added}
        self._axes: dict[str, list[tuple[int, int]]] = defaultdict(list)
        if self._sources == [*range(len(fields))]:
            return
        own = self.earlier_method.state_dict()
        larger = build_method(
            replace(before.schema, fields=(*fields, fields[-1])), model, 0
        ).state_dict()
        # MvFS lays its views end to end, each with all fields.
        regular = own.keys() == larger.keys() and "mvfs" not in (model.method, model.controller)
        for name in own if regular else ():
            for axis, (size, more) in enumerate(
                zip(own[name].shape, larger[name].shape, strict=True)
            ):
                if each := more - size:
                    self._axes[name].append((axis, each))
                    regular &= size == each * len(fields)
        if not regular:
            raise UserError(
                "This model's weights are not laid out by field, so its fields cannot change."
            )

    def as_stored(self, dropout: float) -> dict[str, Tensor]:
        """`earlier_method`'s tensors, by the names that they had under the earlier dropout.

        Layers are named by their position, and one that drops nothing is left out.
        """
        method = self.earlier_method
        names = build_method(self._schema, replace(method.config, dropout=dropout), 0).state_dict()
        return dict(zip(names, method.state_dict().values(), strict=False))

    def moved(self, name: str, old: Tensor | None, fresh: Tensor) -> Tensor:
        """The earlier tensor, with `fresh` values for the added fields."""
        if old is None or self._added.intersection(name.split(".")):
            return fresh.cpu()
        for axis, each in self._axes[name]:
            sources = torch.tensor(self._sources).clamp(min=0)
            old = (
                old.unflatten(axis, (-1, each)).index_select(axis, sources).flatten(axis, axis + 1)
            )
        return old.where(~self._mask(name, old, [at < 0 for at in self._sources]), fresh.cpu())

    def carry_weights(self, method: Method) -> None:
        """An added field's rows start at zero. If they are another field's too, its weights do."""
        old, learned = self.earlier_method.state_dict(), dict(method.named_parameters())
        for name, tensor in method.state_dict().items():
            moved = self.moved(name, old.get(name), tensor)
            silenced = self._mask(name, moved, self._silenced) & (name in learned)
            tensor.copy_(moved.masked_fill(silenced, 0))

    def _mask(self, name: str, like: Tensor, fields: list[bool]) -> Tensor:
        mask = torch.zeros_like(like, dtype=torch.bool)
        for axis, each in self._axes[name]:
            mask.movedim(axis, 0)[torch.tensor(fields).repeat_interleave(each)] = True
        return mask


def _trained(method: Method) -> dict[str, Tensor]:
    trained = set(method.trained_weights())
    return {name: one for name, one in method.named_parameters() if one in trained}


def _carry_moments(
    last: Checkpoint, fields: _Fields, pipeline: Pipeline, batch_size: int | None
) -> None:
    """The dense optimizer's. Gradients are sums of noise, whose square grows with the batch."""
    old = _trained(fields.earlier_method)
    state, sizes = pipeline.optimizer.state(), [one.numel() for one in old.values()]
    stored = {key: torch.empty(last.shape(f"dense_optimizer.{key}")) for key in state}
    last.read(stored, "dense_optimizer.")
    ratio = (pipeline.config.train.batch_size or 1) / (batch_size or 1)
    for key, scale in (("exp_avg", ratio**0.5), ("exp_avg_sq", ratio)):
        parts, pieces = [], zip(old.items(), stored[key].split(sizes), strict=True)
        earlier = {name: part.view_as(weight) for (name, weight), part in pieces}
        for name, weight in _trained(pipeline.method).items():
            # Adam's bias correction is over, so a second moment of zero would mean large steps.
            fresh = earlier.get(name, stored[key]).mean() * (key == "exp_avg_sq")
            parts.append(
                fields.moved(name, earlier.get(name), fresh.expand(weight.shape)).flatten()
            )
        state[key] = torch.cat(parts) * scale
    weights = [one.detach().flatten() for one in pipeline.method.trained_weights()]
    pipeline.optimizer.load(state | {"step": stored["step"], "average": torch.cat(weights)})


def _clear_new_tables(tables: TableStore, before: Encoder, now: Encoder) -> None:
    first, names = 0, ["aux"] if tables.admission else tables.widths  # earned rows start at zero
    for table, rows in now.schema.tables.items():
        for name in () if now.shares_table(before, table) else names:
            tables.initialise(name, range(first, first + rows), Tensor.zero_)
        first += rows


@contextmanager
def _moved_ids(before: Encoder, now: Encoder, world: World, run: Path) -> Iterator[Move]:
    """Where one encoder's ids are in another; -1 for nowhere. No rank loads a vocabulary for it."""

    def write() -> Path:
        path = stack.enter_context(scratch_beside(run / "ids")) / "ids"
        with writing(path), path.open("wb") as file:
            file.writelines(ids.data for ids in now.ids_from(before))
            file.write(np.int32(-1).tobytes())  # for the places that only pad a small table
        return path

    with ExitStack() as stack:
        path = world.on_first(write)
        yield lambda ids: np.memmap(path, np.int32, "r").take(ids, mode="clip").astype(np.int64)


def _carry_over(
    move: Move,
    tables: TableStore,
    world: World,
    source: StoredTable,
    shard: Tensor,
    name: str,
) -> int:
    """Ranks take turns to read blocks, and send each row to its owner. Returns the rows sent."""
    before, now, first = RowLayout.of(source.places), tables.layout, tables.first_place
    starts, moved = world.gather(first), 0

    def read(turn: int) -> tuple[Ids, Tensor]:
        if turn >= len(source.blocks):
            return np.empty(0, np.int64), torch.empty(0, *source.row_shape)
        places, values = source.read(source.blocks[turn])
        return move(before.id_of(places)), values

    for turn in range(0, len(source.blocks), world.size):
        ids, values = world.on_each(partial(read, turn + world.rank))
        kept = torch.from_numpy(ids >= 0)
        places, order = torch.from_numpy(now.place_of(ids))[kept].sort()
        sent = torch.searchsorted(places, torch.tensor([*starts, now.places])).diff()
        arrived = world.exchange(sent.numpy(), places.numpy(), values[kept][order].numpy())
        places, values = map(torch.from_numpy, arrived)
        moved += len(places)
        rows, values = tables.stored_rows(name, places - first, values)
        shard[rows.to(shard.device)] = values.to(shard.device)
    return sum(world.gather(moved))
