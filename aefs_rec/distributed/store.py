"""The sharded main and auxiliary tables: fetch rows, then apply their gradients."""

from collections.abc import Callable, Iterator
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
from aefs_rec.distributed.all_to_all import Request, Router, scattering_stride
from aefs_rec.distributed.planner import TABLE, SelectiveSharder, meta_collections, plan_tables
from aefs_rec.distributed.world import World
from aefs_rec.embedding.inverse_index import offsets_of
from aefs_rec.features.initial_rows import InitialRows

SMALL_INIT = 0.001
INIT_BLOCK = 1 << 14
FEWEST_ROWS = 4096  # so that every rank owns some, however small the data


class ShardedRows:
    """One sharded collection for each width, all cut into the same ranges of rows."""

    def __init__(
        self,
        collections: Any,
        widths: dict[str, int],
        loader_group: dist.ProcessGroup,
        wire_dtype: torch.dtype = torch.float32,
    ) -> None:
        self._collections = collections
        self.widths, self.wire_dtype = widths, wire_dtype
        shards = self._collections["main"].module_sharding_plan[TABLE].sharding_spec.shards
        self.rows = sum(shard.shard_sizes[0] for shard in shards)
        self.first_row = shards[loader_group.rank()].shard_offsets[0]
        self.router = Router(loader_group, self.rows, shards[0].shard_sizes[0])

    def shard(self, name: str) -> Tensor:
        """This rank's rows of one table, in place."""
        return self._collections[name].embedding_bags[TABLE].weight.data

    def blocks(self, name: str) -> Iterator[tuple[NDArray[np.int64], Tensor]]:
        """This rank's rows, in place and a few at a time, with their ids."""
        inverse, first = pow(scattering_stride(self.rows), -1, self.rows), self.first_row
        for block in self.shard(name).split(INIT_BLOCK):
            yield np.arange(first, first + len(block)) * inverse % self.rows, block
            first += len(block)

    def write(self, name: str, first_id: int, column: int, values: Tensor) -> None:
        """Of the rows of consecutive ids, store those that this rank owns."""
        shard = self.shard(name)
        ids = torch.arange(first_id, first_id + len(values), device=shard.device)
        places = ids * scattering_stride(self.rows) % self.rows - self.first_row
        owned = (places >= 0) & (places < len(shard))
        shard[places[owned], column : column + values.shape[1]] = values[owned]

    def fetch(self, name: str, request: Request) -> "Fetch":
        """Read this shard's part of a request and start sending it. Collective."""
        rows, sizes, count = request.owned.rows, request.owned.sizes, len(request.owned)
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
        if count:
            (owned,) = collection.compute(collection.create_context(), KJTList([bags]))
        else:
            owned = self.shard(name)[:0]
        return Fetch(self, request, owned, self.widths[name])


class Tables(ShardedRows):
    """The trainer's own tables: planned, sharded and initialised."""

    def __init__(
        self, rows: int, widths: dict[str, int], config: TrainConfig, world: World
    ) -> None:
        rows = max(rows, FEWEST_ROWS)
        self.sharded = DistributedModelParallel(
            meta_collections(rows, widths),
            device=world.device,
            plan=plan_tables(rows, widths, config, world),
            sharders=[SelectiveSharder.of(config)],
            init_data_parallel=False,
        )
        wire_dtype = getattr(torch, config.wire_precision if world.size > 1 else "float32")
        super().__init__(self.sharded.module, widths, world.loader_group, wire_dtype)
        # A row's value follows from its id, and so not from the number of ranks.
        for name, initial in initial_rows(rows, widths, config).items():
            for ids, block in self.blocks(name):
                block.zero_()[:, : initial.width] = torch.from_numpy(initial(ids))

    def state(self) -> dict[str, Any]:
        """The weights, in place, as `torch.distributed.checkpoint` takes them."""
        return dict(self.sharded.state_dict())

    def optimizer_state(self) -> dict[str, Any]:
        return self.sharded.fused_optimizer.state_dict()["state"]


def initial_rows(rows: int, widths: dict[str, int], config: TrainConfig) -> dict[str, InitialRows]:
    def bound(width: int) -> float:
        return SMALL_INIT if config.table_init == "small" else (6 / (rows + width)) ** 0.5

    return {
        name: InitialRows(config.seed << 8 | table, width, bound(width))
        for table, (name, width) in enumerate(widths.items())
    }


class Fetch:
    """Rows on their way to this rank. Their table changes only when asked to."""

    def __init__(self, tables: ShardedRows, request: Request, owned: Tensor, width: int) -> None:
        self._tables, self._request, self._owned, self._width = tables, request, owned, width
        outgoing = owned.detach()[:, :width].to(tables.wire_dtype).contiguous()
        self._arrival = tables.router.answer(request, outgoing)

    def wait(self) -> Tensor:
        """One vector for each requested bag: a leaf, which needs a gradient if any are recorded."""
        return self._arrival().float().requires_grad_(torch.is_grad_enabled())

    def send_gradient(self, gradient: Tensor) -> Callable[[], None]:
        """Start sending the rows' gradient. The result waits, and runs the fused optimizer."""
        tables, owned = self._tables, self._owned
        arrival = tables.router.give_back(self._request, gradient.to(tables.wire_dtype))

        def update() -> None:
            incoming = arrival().float()
            if padding := owned.shape[1] - self._width:
                incoming = F.pad(incoming, (0, padding))
            if len(owned):
                owned.backward(incoming.contiguous())

        return update
