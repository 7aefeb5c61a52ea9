"""The tables of one width and type: their selection, their store and their updates."""

from collections.abc import Collection, Iterator
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from fbgemm_gpu.split_embedding_configs import EmbOptimType
from fbgemm_gpu.split_table_batched_embeddings_ops_training import (
    SplitTableBatchedEmbeddingBagsCodegen,
)
from torch import Tensor
from torch.distributed._shard.sharded_tensor import ShardedTensor
from torchrec import EmbeddingBagConfig
from torchrec.distributed import comm_ops

from aefs_rec.backbones.layers import Parts
from aefs_rec.config.run import Config
from aefs_rec.distributed.admission import is_review
from aefs_rec.distributed.planner import meta_collections
from aefs_rec.distributed.store import Fetch, TableStore
from aefs_rec.embedding.all_to_all import Router
from aefs_rec.embedding.device_lookup import DeviceBatcher
from aefs_rec.embedding.host_lookup import HostBatcher
from aefs_rec.embedding.layout import RowLayout
from aefs_rec.embedding.lookup import Batch, Batcher
from aefs_rec.features.schema import Schema
from aefs_rec.model import Model
from aefs_rec.module.inputs import Batchers, KeyedInput
from aefs_rec.ranks import among, sum_over_ranks
from aefs_rec.selection.aefs import Adaptive
from aefs_rec.selection.base import Choice, Clock

BLOCK_ROWS = 1 << 16
HEAD_START = 8.0
"""A trained row counts as read in so many steps, or the first ids to come would take it."""
STILL_AT_ZERO = (
    EmbOptimType.EXACT_SGD,
    EmbOptimType.EXACT_ADAGRAD,
    EmbOptimType.EXACT_ROWWISE_ADAGRAD,
)
"""Without weight decay, these leave a row alone if its gradient is zero."""


def weight_blocks(weight: Tensor, device: torch.device) -> Iterator[tuple[int, int, Tensor]]:
    """The whole table on every rank, as (first row, first column, values). Collective."""
    if not isinstance(weight, ShardedTensor):
        for start in range(0, len(weight), BLOCK_ROWS):
            yield start, 0, weight[start : start + BLOCK_ROWS].detach().to(device)
        return
    held = {tuple(shard.metadata.shard_offsets): shard.tensor for shard in weight.local_shards()}
    for shard in weight.metadata().shards_metadata:
        (row, column), (rows, width) = shard.shard_offsets, shard.shard_sizes
        for start in range(0, rows, BLOCK_ROWS):
            size = min(BLOCK_ROWS, rows - start), width
            block = torch.empty(size, dtype=weight.dtype, device=device)
            if (row, column) in held:
                block.copy_(held[row, column][start : start + BLOCK_ROWS].detach())
            assert shard.placement is not None
            dist.broadcast(block, shard.placement.rank(), weight._process_group)
            yield row + start, column, block


class Group:
    """It is no module: the collection holds its `method` and its tables, by names of its own."""

    store: TableStore
    reads: Tensor | None = None
    """[sets, places]: the training steps that have read each id, which is what earns it a main row
    here, whatever the optimizer."""

    def __init__(
        self,
        outputs: dict[str, tuple[str, EmbeddingBagConfig]],
        single_valued: Collection[str],
        settings: dict[str, Any],
    ) -> None:
        self.input = KeyedInput(outputs, single_valued)
        self.configs = {table.name: table for _, table in outputs.values()}
        first, self.schema = next(iter(self.configs.values())), self.input.schema
        settings = settings | {
            "dim": first.embedding_dim,
            "aux_dim": min(settings["aux_dim"], first.embedding_dim),
            "pinned": [name for name, (f, _) in outputs.items() if f in settings["pinned"]],
            "backbone": "torch.nn:Identity",
        }
        with torch.random.fork_rng(devices=[]):  # the same controller on every rank
            torch.default_generator.manual_seed(0)
            self.method = Embeddings(self.schema, Config().updated({"model": settings}).model)
        places, widths = RowLayout.of(self.schema.total_rows).places, self.method.table_widths
        self.tables = meta_collections(places, widths, self.method.ways, data_type=first.data_type)

    def start(self, sharded: dict[str, Any], loader_group: Any, ranks: dist.ProcessGroup) -> None:
        """Once the tables are sharded. Each one's rows start as its config says."""
        kernels = (
            one
            for table in sharded.values()
            for lookup in table._lookups
            for one in lookup.modules()
            if isinstance(one, SplitTableBatchedEmbeddingBagsCodegen)
        )
        still = all(
            k.optimizer in STILL_AT_ZERO and not k.optimizer_args.weight_decay for k in kernels
        )
        ways, self.method.ranks = self.method.ways, ranks
        self.store = store = TableStore(
            sharded, self.method.table_widths, loader_group, torch.float32, still, ways, ranks
        )
        self.method.to(store.device)
        self.batchers = Batchers(self.schema, partial(_batcher, store.router, store.device))
        if store.admission:
            self.reads = torch.zeros_like(store.admission.way_of, dtype=torch.float32)
        for table, ids in self._ids().items():
            store.initialise("aux" if ways else "main", ids, self.configs[table].init_fn)

    def __call__(self, batch: Batch, step: int, learning: bool) -> tuple[Tensor, Tensor]:
        """The embeddings, [samples, fields, width], and the mask of the selected. Collective."""
        store, method = self.store, self.method
        method.train(learning)
        method.clock = Clock(step)
        if learning and self.reads is not None and is_review(step):
            store.review(store.zero, self.reads.view(-1))
        # The user's autocast would round the scores, and so make ties of them.
        with (
            among(method.ranks),
            torch.autocast("cpu", enabled=False),
            torch.autocast("cuda", enabled=False),
        ):
            embeddings, selected, main = Model(method, store)(batch)
        assert selected.aux_rows is not None and selected.choice.mask is not None
        if learning and self.reads is not None and store.own_places:
            self.reads.view(-1)[batch.lookup.request.owned.rows] += 1  # once, however often
        if torch.is_grad_enabled():
            _update_in_backward(main, store.router.size)
            _update_in_backward(selected.aux_rows, store.router.size)
        return embeddings, selected.choice.mask

    def start_from(self, weights: dict[str, Tensor]) -> None:
        """The narrow rows take the first columns, which a skipped feature so keeps."""
        store, narrow = self.store, self.method.config.aux_dim

        def blocks() -> Iterator[tuple[int, int, Tensor]]:
            for table, ids in self._ids().items():
                for row, column, block in weight_blocks(weights[table], store.device):
                    yield ids[row], column, block.float()

        if store.admission and self.reads is not None:
            # Rows that training has moved most are the longest.
            lengths = torch.zeros_like(self.reads).view(-1)
            for first, _, block in blocks():
                rows, owned = store.own_rows(first, len(block))
                lengths[rows] += block[owned].square().sum(1)
            store.admit(lengths)
            self.reads.copy_(HEAD_START * store.admission.holds())
        for first, column, block in blocks():
            if split := max(narrow - column, 0):
                store.write("aux", first, column, block[:, :split])
                block = torch.cat([torch.zeros_like(block[:, :split]), block[:, split:]], 1)
            store.write("main", first, column, block)

    def state(self) -> dict[str, ShardedTensor]:
        """Beside that of the tables and of the method."""
        if not hasattr(self, "store") or not (own := self.store.admission):
            return {}
        parts = {"ways": own.way_of, "fades": own.fades, "reads": self.reads}
        return {name: self.store.by_set(part) for name, part in parts.items() if part is not None}

    def _ids(self) -> dict[str, range]:
        fields = zip(self.schema.fields, self.schema.first_rows, strict=True)
        return {field.table: range(first, first + field.rows) for field, first in fields}


def _batcher(router: Router, device: torch.device, schema: Schema) -> Batcher:
    if device.type == "cpu":
        return HostBatcher(schema, router.size, router)
    return DeviceBatcher(schema, router, device, exact=True)  # a user's loop cannot redo a step


def _update_in_backward(fetch: Fetch, ranks: int) -> None:
    """As TorchRec does: each backward pass runs the fused optimizer, on the mean over the ranks."""
    divisor = ranks if comm_ops.get_gradient_division() else 1
    fetch.rows.register_hook(lambda gradient: fetch.send_gradient(gradient / divisor)(None))
    del fetch.rows  # or the hook and the rows would keep each other alive


class Embeddings(Adaptive):
    """The user's model is the backbone, so this stops at [samples, fields, width].

    The controller trains itself: its gradient has a scale of its own, and comes at few steps.
    """

    ranks: dist.ProcessGroup | None = None
    _optimizer: torch.optim.Optimizer | None = None

    def departures(self, aux: Tensor) -> Tensor:
        """Cut off from the controller, which may have learned again before the backward pass."""
        with torch.no_grad():
            return super().departures(aux).requires_grad_(self.measuring)

    def learn(self, choice: Choice, gains: Tensor) -> Tensor:
        assert choice.aux is not None
        weights = list(self.controller.parameters())
        self._optimizer = self._optimizer or torch.optim.Adam(weights)
        with among(self.ranks):
            of_scores = super().learn(choice, gains)
            with torch.enable_grad():
                own = torch.autograd.grad(super().departures(choice.aux), weights, of_scores)
            summed = sum_over_ranks(torch.cat([part.flatten() for part in own]))
        for weight, part in zip(weights, summed.split([w.numel() for w in weights]), strict=True):
            weight.grad = part.view_as(weight)
        self._optimizer.step()
        self._optimizer.zero_grad()
        return of_scores

    def predict(self, parts: Parts) -> Tensor:
        return _AddNarrow.apply(*(part.dense() for part in parts))


class _AddNarrow(torch.autograd.Function):
    """Adds the narrow vectors into the wide ones in place, which spares two copies of them."""

    @staticmethod
    def forward(ctx: Any, wide: Tensor, narrow: Tensor) -> Tensor:
        ctx.width, total = narrow.shape[2], wide.detach()
        total[:, :, : ctx.width] += narrow
        return total

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, Tensor]:
        return gradient, gradient[:, :, : ctx.width]
