"""AEFS in the place of an `EmbeddingBagCollection`, for models that have their own trainer."""

from collections import deque
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from functools import cached_property, partial
from typing import Any, TypeVar, cast

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed._shard.sharded_tensor import ShardedTensor
from torchrec import DataType, EmbeddingBagConfig, KeyedJaggedTensor, KeyedTensor, PoolingType

from aefs_rec.backbones.layers import Parts
from aefs_rec.config.run import Config
from aefs_rec.distributed.planner import JointTable, meta_collections
from aefs_rec.distributed.store import Fetch, TableStore
from aefs_rec.embedding.device_lookup import DeviceBatcher
from aefs_rec.embedding.host_lookup import HostBatcher
from aefs_rec.embedding.layout import RowLayout
from aefs_rec.embedding.lookup import Batcher
from aefs_rec.features.block import Block, ranges
from aefs_rec.features.schema import MAX_TABLE_ROWS, Field, Schema
from aefs_rec.model import Model
from aefs_rec.selection.aefs import Adaptive
from aefs_rec.selection.base import Clock
from aefs_rec.training.loader import Loaded, Loader


def same_features(one: KeyedJaggedTensor, other: KeyedJaggedTensor) -> bool:
    """On whatever devices."""
    return one is other or (
        one.keys() == other.keys()
        and one.values().cpu().equal(other.values().cpu())
        and one.lengths().cpu().equal(other.lengths().cpu())
    )


class KeyedInput:
    def __init__(
        self, tables: Sequence[EmbeddingBagConfig], single_valued: Collection[str]
    ) -> None:
        owners = [(name, table) for table in tables for name in table.feature_names or [table.name]]
        names = [name for name, _ in owners]
        if len({table.embedding_dim for table in tables}) != 1:
            raise ValueError("All tables need the same embedding_dim; keep the others apart.")
        if len(set(names)) != len(names) or len({table.name for table in tables}) != len(tables):
            raise ValueError("Each table and each feature may be named only once.")
        if unknown := set(single_valued) - set(names):
            raise ValueError(f"single_valued names no feature of these tables: {sorted(unknown)}.")
        self.schema = Schema.of(
            [
                Field(
                    name, "sparse" if name in single_valued else "multi", t.name, t.num_embeddings
                )
                for name, t in owners
            ]
        )
        if self.schema.total_rows > MAX_TABLE_ROWS:
            raise ValueError(f"The tables may have up to {MAX_TABLE_ROWS:,} rows together.")
        self._singles = self.schema.count("sparse")
        means = {name for name, table in owners if table.pooling == PoolingType.MEAN}
        self._means = np.array([name in means for name in self.schema.names[self._singles :]], bool)

    def __call__(self, features: KeyedJaggedTensor) -> Block:
        if features.weights_or_none() is not None or features.variable_stride_per_key():
            raise ValueError("Weighted features and variable batch sizes are not supported.")
        if missing := set(self.schema.names) - set(features.keys()):
            raise ValueError(f"The input lacks these features: {sorted(missing)}.")
        samples, singles = features.stride(), self._singles
        values = features.values().cpu().numpy()
        order = [features.keys().index(name) for name in self.schema.names]
        all_lengths = features.lengths().cpu().numpy().reshape(len(features.keys()), samples)
        starts = (all_lengths.cumsum().reshape(all_lengths.shape) - all_lengths)[order]
        lengths = all_lengths[order]
        for index, field in enumerate(self.schema.fields):
            if index < singles and (lengths[index] != 1).any():
                raise ValueError(f"{field.name} is single_valued, but a sample has not one id.")
            first = starts[index, 0] if samples else 0
            ids = values[first : first + lengths[index].sum()]
            # Here a stray id would read another table's row.
            if len(ids) and not 0 <= ids.min() <= ids.max() < field.rows:
                raise ValueError(f"{field.name} has an id outside its {field.rows:,} rows.")
        list_lengths = lengths[singles:].T.astype(np.int32, order="C")
        source = ranges(starts[singles:].T.ravel(), list_lengths.ravel())
        return Block(
            ids=values[starts[:singles].T].astype(np.int32, order="C"),
            values=np.empty((samples, 0), np.float32),
            list_lengths=list_lengths,
            list_ids=values[source].astype(np.int32),
            list_scales=np.where(self._means, 1 / list_lengths.clip(min=1), 1).astype(np.float32),
        )


BLOCK_ROWS = 1 << 16


def weight_blocks(weight: Tensor, device: torch.device) -> Iterator[tuple[int, int, Tensor]]:
    """The whole table on every rank, as (first row, first column, values). Collective."""
    if not isinstance(weight, ShardedTensor):
        for start in range(0, len(weight), BLOCK_ROWS):
            yield start, 0, weight[start : start + BLOCK_ROWS].to(device, torch.float32)
        return
    held = {tuple(shard.metadata.shard_offsets): shard.tensor for shard in weight.local_shards()}
    for shard in weight.metadata().shards_metadata:
        (row, column), (rows, width) = shard.shard_offsets, shard.shard_sizes
        for start in range(0, rows, BLOCK_ROWS):
            block = torch.empty(min(BLOCK_ROWS, rows - start), width, device=device)
            if (row, column) in held:
                block.copy_(held[row, column][start : start + BLOCK_ROWS])
            assert shard.placement is not None
            dist.broadcast(block, shard.placement.rank())
            yield row + start, column, block


T = TypeVar("T")


class SelectiveEmbeddingBagCollection(nn.Module):
    """Looks up each sample's most useful features in wide tables, and all in narrow ones.

    A feature's embedding is its wide row, or zero if it was skipped, with its narrow row added to
    the first columns. Shard it with `SelectiveSharder`. The controller learns from whatever loss
    is propagated back through the output, so there is no other loss to add.
    """

    steps: Tensor

    def __init__(
        self,
        tables: Sequence[EmbeddingBagConfig],
        *,
        keep: float = 0.5,
        budget: float | None = None,
        pinned: Collection[str] = (),
        single_valued: Collection[str] = (),
        aux_dim: int = 4,
        warmup_steps: int = 200,
    ) -> None:
        super().__init__()
        self._configs, self._input = list(tables), KeyedInput(tables, single_valued)
        dim = tables[0].embedding_dim
        if aux_dim > dim:
            raise ValueError(f"aux_dim is {aux_dim}, but the tables are only {dim} wide.")
        settings = {"keep": keep, "budget": budget, "pinned": list(pinned), "dim": dim}
        settings |= {"aux_dim": aux_dim, "warmup_steps": warmup_steps}
        config = Config().updated({"model": settings | {"backbone": "torch.nn:Identity"}}).model
        self.method = _Embeddings(self._input.schema, config)
        rows = RowLayout.of(self._input.schema.total_rows).places
        types = {table.data_type for table in tables}
        data_type = types.pop() if len(types) == 1 else DataType.FP32
        self.tables = meta_collections(rows, self.method.table_widths, data_type=data_type)
        cast(JointTable, self.tables["main"]).initialise = self._initialise
        self.register_buffer("steps", torch.zeros((), dtype=torch.int64))
        self.selected: dict[str, Tensor] = {}
        """For each feature, which samples of the last batch selected it."""
        self._ready: tuple[KeyedJaggedTensor, Loaded] | None = None

    def embedding_bag_configs(self) -> list[EmbeddingBagConfig]:
        return self._configs

    def forward(self, features: KeyedJaggedTensor) -> KeyedTensor:
        """Collective."""
        if self._ready is not None and same_features(self._ready[0], features):
            (_, loaded), self._ready = self._ready, None
        else:  # such as a validation in the middle of an epoch
            (loaded,) = self._load(iter([self._input(features)]))
        learning = self.training and torch.is_grad_enabled()
        self.method.train(learning)
        self.method.clock = Clock(step=int(self.steps))
        self.steps += learning

        embeddings, selected, main = Model(self.method, self._store)(loaded.batch)
        assert selected.aux_rows is not None and selected.choice.mask is not None
        if torch.is_grad_enabled():
            _update_in_backward(main)
            _update_in_backward(selected.aux_rows)
        names = self._input.schema.names
        self.selected = dict(zip(names, selected.choice.mask.unbind(1), strict=True))
        return KeyedTensor(names, [embeddings.shape[2]] * len(names), embeddings.flatten(1))

    def prefetch(
        self, batches: Iterable[T], features: Callable[[T], KeyedJaggedTensor]
    ) -> Iterator[T]:
        """Yield `batches`, having removed their duplicate ids and sent them ahead, on a thread.

        Every rank must take the same number of batches, and call the module on them alike.
        """
        waiting: deque[tuple[T, KeyedJaggedTensor]] = deque()

        def blocks() -> Iterator[Block]:
            for batch in batches:
                sparse = features(batch)
                waiting.append((batch, sparse))
                yield self._input(sparse)

        try:
            for loaded in self._load(blocks()):
                batch, sparse = waiting.popleft()
                self._ready = sparse, loaded
                yield batch
        finally:
            self._ready = None

    def start_from(self, trained: nn.Module) -> None:
        """Take a collection's weights as the wide rows, and clear the narrow ones.

        If `trained` is sharded, this is collective.
        """
        schema, rows, state = self._input.schema, self._store, trained.state_dict()
        keys = {table: f"embedding_bags.{table}.weight" for table in schema.tables}
        for table, key in keys.items():
            wanted = (schema.tables[table], rows.widths["main"])
            if key not in state or state[key].size() != wanted:
                raise ValueError(f"The trained collection has no table {table} of shape {wanted}.")
        rows.rewrite("aux", lambda _, narrow: torch.zeros_like(narrow))
        first_id = 0
        for table, key in keys.items():
            for row, column, block in weight_blocks(state[key], rows.device):
                rows.write("main", first_id + row, column, block)
            first_id += schema.tables[table]

    def _initialise(self, main: nn.Module, group: dist.ProcessGroup) -> None:
        """Each table's wide rows start as its config says."""
        store, first_id = TableStore({"main": main}, self.method.table_widths, group), 0
        fills = {table.name: table.init_fn for table in self._configs}
        for table, rows in self._input.schema.tables.items():
            store.initialise("main", range(first_id, first_id := first_id + rows), fills[table])

    @cached_property
    def _store(self) -> TableStore:
        if isinstance(self.tables["main"], JointTable):
            raise RuntimeError("Wrap the model in DistributedModelParallel with SelectiveSharder.")
        return TableStore(self.tables, self.method.table_widths, dist.new_group(backend="gloo"))

    @cached_property
    def _load(self) -> Callable[[Iterator[Block]], Iterator[Loaded]]:
        """One loader sends every batch's ids, so a validation may interrupt a prefetched epoch."""
        schema, router, device = self._input.schema, self._store.router, self._store.device
        batcher: Batcher = HostBatcher(schema, router.size, router)
        if device.type != "cpu":  # the user's loop could not redo a step that overflowed
            batcher = DeviceBatcher(schema, router, device, exact=True)
        return partial(Loader(device, ahead=True), batcher=batcher)


class _Embeddings(Adaptive):
    """The user's model is the backbone, so this stops at [samples, fields, width]."""

    def predict(self, parts: Parts) -> Tensor:
        return _AddNarrow.apply(*(part.dense() for part in parts), *self.parameters())


class _AddNarrow(torch.autograd.Function):
    """Adds the narrow vectors into the wide ones in place, which spares two copies of the output.

    It also gives the controller a zero gradient: DDP wants one at every step, and it learns at few.
    """

    @staticmethod
    def forward(ctx: Any, wide: Tensor, narrow: Tensor, *controller: Tensor) -> Tensor:
        ctx.width, ctx.controller = narrow.shape[2], controller
        total = wide.detach()
        total[:, :, : ctx.width] += narrow
        return total

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, ...]:
        return gradient, gradient[:, :, : ctx.width], *map(torch.zeros_like, ctx.controller)


def _update_in_backward(fetch: Fetch) -> None:
    """As TorchRec does: each backward pass runs the fused optimizer, on the mean over the ranks."""
    ranks = dist.get_world_size()
    fetch.rows.register_hook(lambda gradient: fetch.send_gradient(gradient / ranks)(None))
    del fetch.rows  # or the hook and the rows would keep each other alive
