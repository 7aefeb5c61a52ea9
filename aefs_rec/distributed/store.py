"""The sharded main and auxiliary tables: fetch rows, then apply their gradients."""

from collections.abc import Callable
from functools import partial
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
from torchrec.distributed.types import Shard, ShardedTensor, ShardedTensorMetadata, TensorProperties

from aefs_rec.config.training import TrainConfig
from aefs_rec.distributed.admission import TINY, Admission
from aefs_rec.distributed.planner import (
    TABLE,
    SelectiveSharder,
    meta_collections,
    plan_tables,
    shards_of,
)
from aefs_rec.distributed.world import World
from aefs_rec.embedding.all_to_all import Owned, Request, Router
from aefs_rec.embedding.inverse_index import bag_sums
from aefs_rec.embedding.layout import SET_PLACES, RowLayout, initial_rows

BLOCK_ROWS = 1 << 14
"""Passes over a whole table take this many rows at a time."""
FILL_ROWS = 1 << 20
WAYS = "ways"


class TableStore:
    """One sharded collection for each width, all cut into the same ranges of places."""

    def __init__(
        self,
        collections: Any,
        widths: dict[str, int],
        loader_group: dist.ProcessGroup,
        wire_dtype: torch.dtype = torch.float32,
        ignores_zeros: bool = False,
    ) -> None:
        """`ignores_zeros` is whether the optimizer leaves a row alone if its gradient is zero."""
        self._ignores_zeros = ignores_zeros
        self._collections, self.widths, self.wire_dtype = collections, widths, wire_dtype
        self.admission: Admission | None = None
        full = collections["aux" if "aux" in collections else "main"]
        shards = full.module_sharding_plan[TABLE].sharding_spec.shards
        self.layout = RowLayout.of(sum(shard.shard_sizes[0] for shard in shards))
        own = shards[loader_group.rank()]
        self.first_place, self.own_places = own.shard_offsets[0], own.shard_sizes[0]
        self.router = Router(loader_group, self.layout, shards[0].shard_sizes[0])
        self.device = self._shard("main").device
        self.zero = torch.zeros((), device=self.device)

    def __call__(self, name: str, lookup: Any) -> Any:
        """Read this shard's parts of a lookup's bags, and start sending them. Collective."""
        if name == "wide":
            assert self.admission is not None
            counts = self.admission.count(lookup.request.owned)
            return lookup.request.answer(counts.to(self.wire_dtype))
        return Fetch(self, name, lookup.request)

    def rewrite(self, name: str, change: Callable[[NDArray[np.int64], Tensor], Tensor]) -> None:
        """Replace this rank's rows, a few at a time, by `change(ids, [rows, width])`."""
        first, width = self.first_place, self.widths[name]
        for block in self._shard(name).split(BLOCK_ROWS):
            block[:, :width] = change(self.layout.ids_at(first, len(block)), block[:, :width])
            block[:, width:] = 0
            first += len(block)

    def write(self, name: str, first_id: int, column: int, values: Tensor) -> None:
        """Of the rows of consecutive ids, store those that this rank owns."""
        shard, (rows, owned) = self._shard(name), self._own_rows(first_id, len(values))
        shard[rows, column : column + values.shape[1]] = values[owned].to(shard.dtype)

    def initialise(self, name: str, ids: range, fill: Callable[[Tensor], object]) -> None:
        """Have `fill` set, in place, this rank's rows of `ids`."""
        shard, width = self._shard(name), self.widths[name]
        for first in ids[::FILL_ROWS]:
            rows, _ = self._own_rows(first, min(FILL_ROWS, ids.stop - first))
            if len(rows):
                fill(values := torch.empty(len(rows), width, device=shard.device))
                shard[rows, :width] = values.to(shard.dtype)

    def _own_rows(self, first_id: int, count: int) -> tuple[Tensor, Tensor]:
        """Of consecutive ids: the rows in this rank's shard, and the mask of those with one."""
        rows = self.layout.place_of(torch.arange(first_id, first_id + count)) - self.first_place
        owned = (rows >= 0) & (rows < self.own_places)
        return rows[owned], owned

    def read(self, name: str, request: Request) -> tuple[Tensor, Callable[[Tensor], None]]:
        """[parts, stored width], and what runs the fused optimizer on their gradient."""
        owned, shard = request.owned, self._shard(name)
        if name == "main" and self.admission is not None:
            owned = self.admission.main_rows(owned)
        if not len(owned.rows) or not len(shard):
            return shard.new_zeros(len(owned), shard.shape[1]), lambda gradient: None
        if torch.is_grad_enabled() and (self._ignores_zeros or not request.padded):
            sums = self._look_up(name, owned)
            return sums.detach(), partial(sums.backward, retain_graph=True)

        def update_without_padding(gradient: Tensor) -> None:
            (real,) = ((owned.rows < len(shard) - 1) | gradient.any(1)).nonzero(as_tuple=True)
            if len(real):
                self._look_up(name, Owned(owned.rows[real], None)).backward(gradient[real])

        # Past FBGEMM, whose Adam counts each lookup as a step.
        return bag_sums(shard, owned.rows, owned.offsets), update_without_padding

    def _look_up(self, name: str, owned: Owned) -> Tensor:
        rows, count = owned.rows, len(owned)
        bags = KeyedJaggedTensor(
            [TABLE],
            rows,
            offsets=owned.offsets,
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

    def __init__(
        self,
        ids: int,
        widths: dict[str, int],
        config: TrainConfig,
        world: World,
        ways: int | None = None,
    ) -> None:
        places = RowLayout.of(ids).places
        self.sharded = DistributedModelParallel(
            meta_collections(places, widths, ways),
            device=world.device,
            plan=plan_tables(places, widths, config, world, ways),
            sharders=[SelectiveSharder.of(config)],
            init_data_parallel=False,
        )
        wire_dtype = getattr(torch, config.wire_precision if world.size > 1 else "float32")
        ignores_zeros = config.table_optimizer != "adam"
        super().__init__(self.sharded.module, widths, world.loader_group, wire_dtype, ignores_zeros)
        # A row's value follows from its id, and so not from the number of ranks.
        for name, initial in initial_rows(self.layout, widths, config, ways).items():
            if initial.bound:
                self.rewrite(name, lambda ids, _: torch.from_numpy(initial(ids)))  # noqa: B023
            else:
                self._shard(name).zero_()
        self._ways_state: dict[str, Any] = {}
        self._fades_state: dict[str, Any] = {}
        if ways:
            self.admission = Admission(len(self._shard("main")) // ways, ways, world.device)
            self._ways_state = {WAYS: _by_set(self.admission.way_of, places, world)}
            self._fades_state = {"fades": _by_set(self.admission.fades, places, world)}

    def state(self) -> dict[str, Any]:
        """The weights, in place, as `torch.distributed.checkpoint` takes them."""
        return dict(self.sharded.state_dict()) | self._ways_state

    def optimizer_state(self) -> dict[str, Any]:
        return self.sharded.fused_optimizer.state_dict()["state"] | self._fades_state

    def review(self, halted: Tensor, merit: Tensor | None = None) -> None:
        """Give the main rows to the ids whose auxiliary rows have had the most gradient."""
        assert self.admission is not None
        merit = self._squares("aux") if merit is None else merit
        self.admission.review(merit, self._shard("main"), self._squares("main"), halted)

    def admit(self, wanted: Tensor) -> None:
        """The first review, among those of this rank's places for which `wanted` is 1."""
        merit = self._squares("aux").clamp(min=TINY)
        self.review(self.zero, merit * wanted.to(merit.device))

    def _squares(self, name: str) -> Tensor:
        """Row-wise Adagrad's sums of squared gradients, in place."""
        state = self.optimizer_state()[f"{name}.embedding_bags.{TABLE}.weight"]
        return state[f"{TABLE}.momentum1"].local_shards()[0].tensor

    def set_rate(self, rate: float) -> None:
        for group in self.sharded.fused_optimizer.param_groups:
            group["lr"] = rate
        self.sharded.fused_optimizer.step()  # which only hands the rate to FBGEMM

    def shrink(self, name: str, strength: float, eps: float) -> None:
        """Row-wise Adagrad's step on an L2 penalty, decoupled from its rate.

        A row is multiplied by exp(-strength / (the root of its squared gradients + eps)), so rare
        ids lose most. Rows that never had a gradient stay as they began: bundles leave those out.
        """
        blocks = self._shard(name).split(FILL_ROWS), self._squares(name).split(FILL_ROWS)
        for block, squares in zip(*blocks, strict=True):
            factors = (-strength / (squares.sqrt() + eps)).exp().where(squares > 0, 1.0)
            # Factors near zero would leave subnormal numbers, on which CPUs are very slow.
            block.mul_(factors.where(factors > 1e-3, 0.0)[:, None].to(block.device))


def _by_set(own: Tensor, places: int, world: World) -> ShardedTensor:
    """All ranks' [sets, columns], as a checkpoint takes them."""
    size = torch.Size([-(-places // SET_PLACES), own.shape[1]])
    shards = shards_of(size[0], size[1], 1, world.gather(world.device))
    return ShardedTensor._init_from_local_shards_and_global_metadata(
        [Shard(own, shards[world.rank])],
        ShardedTensorMetadata(shards, size, TensorProperties(dtype=own.dtype)),
    )


class Fetch:
    """Rows on their way to this rank. Their table changes only when asked to."""

    rows: Tensor
    """[bags, width], once they have arrived: a leaf, with a gradient if any are recorded."""

    def __init__(self, store: TableStore, name: str, request: Request) -> None:
        self._store, self._request, self._width = store, request, store.widths[name]
        sums, self._apply = store.read(name, request)
        self._padding = sums.shape[1] - self._width
        outgoing = sums[:, : self._width].to(store.wire_dtype).contiguous()
        self._arrival = request.answer(outgoing)

    def __call__(self) -> Tensor:
        self.rows = self._arrival().requires_grad_(torch.is_grad_enabled())
        return self.rows

    def send_gradient(self, gradient: Tensor) -> Callable[[Tensor | None], None]:
        """Start sending the rows' gradient. The result waits, and runs the fused optimizer.

        Given a verdict that is false, it does so on zeros.
        """
        arrival = self._request.give_back(gradient.to(self._store.wire_dtype))

        def update(applied: Tensor | None) -> None:
            incoming = arrival().float()
            if applied is not None:
                incoming = incoming.where(applied, self._store.zero)
            padded = F.pad(incoming, (0, self._padding)) if self._padding else incoming
            self._apply(padded.contiguous())

        return update
