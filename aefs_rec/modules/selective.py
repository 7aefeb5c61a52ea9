"""AEFS in the place of an `EmbeddingBagCollection`."""

from collections import deque
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from functools import cached_property
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torchrec import EmbeddingBagConfig, KeyedJaggedTensor, KeyedTensor

from aefs_rec.config.run import Config
from aefs_rec.embedding.batch import Batcher
from aefs_rec.features.block import Block
from aefs_rec.measure.phases import Phases
from aefs_rec.modules.keyed import KeyedInput, same_features
from aefs_rec.modules.trained import weight_blocks
from aefs_rec.parallel.plan import JointTable, meta_collections
from aefs_rec.parallel.tables import FEWEST_ROWS, Fetch, ShardedRows
from aefs_rec.selection.adaptive import Adaptive
from aefs_rec.selection.method import Clock
from aefs_rec.training.loader import Loaded, Loader
from aefs_rec.training.selecting import select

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
        self.method = Adaptive(self._input.schema, config)
        rows = max(self._input.schema.total_rows, FEWEST_ROWS)
        self.tables = meta_collections(rows, self.method.table_widths)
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

        selected = select(loaded, self.method, self._rows, Phases())
        assert selected.aux is not None and selected.choice.mask is not None
        main = self._rows.fetch("main", selected.request)
        rows = main.wait()
        if torch.is_grad_enabled():
            _update_in_backward([(main, rows), *selected.fetched])
        wide = self.method.watched(selected.lookup.embed(rows), selected.choice).dense()
        names = self._input.schema.names
        self.selected = dict(zip(names, selected.choice.mask.unbind(1), strict=True))
        values = _AddNarrow.apply(wide, selected.aux, *self.method.parameters()).flatten(1)
        return KeyedTensor(names, [wide.shape[2]] * len(names), values)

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
        schema, rows, state = self._input.schema, self._rows, trained.state_dict()
        keys = {table: f"embedding_bags.{table}.weight" for table in schema.tables}
        for table, key in keys.items():
            wanted = (schema.tables[table], rows.widths["main"])
            if key not in state or state[key].size() != wanted:
                raise ValueError(f"The trained collection has no table {table} of shape {wanted}.")
        rows.shard("aux").zero_()
        first_id = 0
        for table, key in keys.items():
            for row, column, block in weight_blocks(state[key], rows.shard("main").device):
                rows.write("main", first_id + row, column, block)
            first_id += schema.tables[table]

    @cached_property
    def _rows(self) -> ShardedRows:
        if isinstance(self.tables["main"], JointTable):
            raise RuntimeError("Wrap the model in DistributedModelParallel with SelectiveSharder.")
        return ShardedRows(self.tables, self.method.table_widths, dist.new_group(backend="gloo"))

    @cached_property
    def _load(self) -> Loader:
        """One thread sends every batch's ids, so a validation may interrupt a prefetched epoch."""
        rows = self._rows
        batcher = Batcher(self._input.schema, rows.router.size)
        return Loader(batcher, rows.router, rows.shard("main").device, ahead=True)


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


def _update_in_backward(fetched: list[tuple[Fetch, Tensor]]) -> None:
    """As TorchRec does: the fused optimizers run during backward, on the mean over the ranks."""
    fetches, leaves = zip(*fetched, strict=True)

    def update(gradients: Sequence[Tensor | None]) -> None:
        handle.remove()  # the hook and the leaves hold each other
        arrivals = [
            fetch.send_gradient(gradient / dist.get_world_size())
            for fetch, gradient in zip(fetches, gradients, strict=True)
            if gradient is not None
        ]
        for arrival in arrivals:
            arrival()

    handle = torch.autograd.graph.register_multi_grad_hook(leaves, update)
