"""The sharded main and auxiliary tables: fetch rows, then apply their gradients."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
import torch.nn.functional as F
from numpy.typing import NDArray
from torch import Tensor
from torchrec import KeyedJaggedTensor
from torchrec.distributed import DistributedModelParallel
from torchrec.distributed.embedding_types import KJTList

from aefs_rec.config.training import TrainConfig
from aefs_rec.distributed.planner import TABLE, SelectiveSharder, meta_collections, plan_tables
from aefs_rec.distributed.world import World
from aefs_rec.embedding.all_to_all import Owned, Request, Router
from aefs_rec.embedding.inverse_index import offsets_of
from aefs_rec.embedding.layout import RowLayout, initial_rows

BLOCK_ROWS = 1 << 14
"""Passes over a whole table take this many rows at a time."""


class TableStore:
    """One sharded collection for each width, all cut into the same ranges of places."""

    def __init__(
        self,
        collections: Any,
        widths: dict[str, int],
        loader_group: dist.ProcessGroup,
        wire_dtype: torch.dtype = torch.float32,
    ) -> None:
        self._collections, self.widths, self.wire_dtype = collections, widths, wire_dtype
        shards = collections["main"].module_sharding_plan[TABLE].sharding_spec.shards
        self.layout = RowLayout.of(sum(shard.shard_sizes[0] for shard in shards))
        self._first_place = shards[loader_group.rank()].shard_offsets[0]
        self.router = Router(loader_group, self.layout, shards[0].shard_sizes[0])

    @property
    def device(self) -> torch.device:
        return self._shard("main").device

    def __call__(self, name: str, lookup: Any) -> "Fetch":
        """Read this shard's parts of a lookup's bags, and start sending them. Collective."""
        return Fetch(self, name, lookup.request)

    def rewrite(self, name: str, change: Callable[[NDArray[np.int64], Tensor], Tensor]) -> None:
        """Replace this rank's rows, a few at a time, by `change(ids, [rows, width])`."""
        first, width = self._first_place, self.widths[name]
        for block in self._shard(name).split(BLOCK_ROWS):
            block[:, :width] = change(self.layout.ids_at(first, len(block)), block[:, :width])
            block[:, width:] = 0
            first += len(block)

    def write(self, name: str, first_id: int, column: int, values: Tensor) -> None:
        """Of the rows of consecutive ids, store those that this rank owns."""
        shard = self._shard(name)
        ids = torch.arange(first_id, first_id + len(values), device=shard.device)
        places = self.layout.place_of(ids) - self._first_place
        owned = (places >= 0) & (places < len(shard))
        shard[places[owned], column : column + values.shape[1]] = values[owned]

    def read(self, name: str, owned: Owned) -> Tensor:
        """[parts, stored width]. Its backward pass runs the fused optimizer."""
        rows, count = owned.rows, len(owned)
        if not count:
            return self._shard(name)[:0]
        sizes = owned.sizes
        offsets = (
            torch.arange(count + 1, device=rows.device) if sizes is None else offsets_of(sizes)
        )
        bags = KeyedJaggedTensor(
            [TABLE],
            rows,
            offsets=offsets.long(),
            stride=count,
            length_per_key=[len(rows)],
            offset_per_key=[0, len(rows)],
        )
        collection = self._collections[name]
        return collection.compute(collection.create_context(), KJTList([bags]))[0]

    def _shard(self, name: str) -> Tensor:
        return self._collections[name].embedding_bags[TABLE].weight.data


class TrainerStore(TableStore):
    """The trainer's own tables: planned, sharded and initialised."""

    def __init__(self, ids: int, widths: dict[str, int], config: TrainConfig, world: World) -> None:
        places = RowLayout.of(ids).places
        self.sharded = DistributedModelParallel(
            meta_collections(places, widths),
            device=world.device,
            plan=plan_tables(places, widths, config, world),
            sharders=[SelectiveSharder.of(config)],
            init_data_parallel=False,
        )
        wire_dtype = getattr(torch, config.wire_precision if world.size > 1 else "float32")
        super().__init__(self.sharded.module, widths, world.loader_group, wire_dtype)
        # A row's value follows from its id, and so not from the number of ranks.
        for name, initial in initial_rows(self.layout, widths, config).items():
            self.rewrite(name, lambda ids, _: torch.from_numpy(initial(ids)))  # noqa: B023

    def state(self) -> dict[str, Any]:
        """The weights, in place, as `torch.distributed.checkpoint` takes them."""
        return dict(self.sharded.state_dict())

    def optimizer_state(self) -> dict[str, Any]:
        return self.sharded.fused_optimizer.state_dict()["state"]


class Fetch:
    """Rows on their way to this rank. Their table changes only when asked to."""

    rows: Tensor
    """[bags, width], once they have arrived: a leaf, with a gradient if any are recorded."""

    def __init__(self, store: TableStore, name: str, request: Request) -> None:
        self._store, self._request, self._width = store, request, store.widths[name]
        self._owned = store.read(name, request.owned)
        outgoing = self._owned.detach()[:, : self._width].to(store.wire_dtype).contiguous()
        self._arrival = request.answer(outgoing)

    def __call__(self) -> Tensor:
        self.rows = self._arrival().requires_grad_(torch.is_grad_enabled())
        return self.rows

    def send_gradient(self, gradient: Tensor) -> Callable[[], None]:
        """Start sending the rows' gradient. The result waits, and runs the fused optimizer."""
        arrival, owned = self._request.give_back(gradient.to(self._store.wire_dtype)), self._owned

        def update() -> None:
            incoming = arrival().float()
            if padding := owned.shape[1] - self._width:
                incoming = F.pad(incoming, (0, padding))
            if len(owned):
                owned.backward(incoming.contiguous())

        return update
