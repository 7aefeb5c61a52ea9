"""The sharded main and auxiliary tables: fetch rows, then apply their gradients."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
import torch.nn.functional as F
from numpy.typing import NDArray
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torchrec import KeyedJaggedTensor
from torchrec.distributed import DistributedModelParallel
from torchrec.distributed.embedding_types import KJTList
from torchrec.distributed.types import Shard, ShardedTensor, ShardedTensorMetadata, TensorProperties

from aefs_rec.config.training import TrainConfig
from aefs_rec.distributed.admission import Admission
from aefs_rec.distributed.host_adagrad import WIDEST, HostAdagrad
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
from aefs_rec.embedding.layout import CHANGED, NO_WAY, SET_PLACES, RowLayout, initial_rows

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
        ways: int | None = None,
        group: dist.ProcessGroup | None = None,
    ) -> None:
        """`ignores_zeros` is whether the optimizer leaves a row alone if its gradient is zero."""
        self._ignores_zeros = ignores_zeros
        self._collections, self.widths, self.wire_dtype = collections, widths, wire_dtype
        self.changed: dict[str, Tensor] = {}
        """If tracked, by table: a byte for each row, which any change sets to `CHANGED`."""
        self.is_initial = False
        """Whether the rows have their initial values, as long as no step has been taken."""
        full = collections["aux" if "aux" in collections else "main"]
        shards = full.module_sharding_plan[TABLE].sharding_spec.shards
        self.layout = RowLayout.of(sum(shard.shard_sizes[0] for shard in shards))
        own = shards[loader_group.rank()]
        self.first_place, self.own_places = own.shard_offsets[0], own.shard_sizes[0]
        self.router = Router(loader_group, self.layout, shards[0].shard_sizes[0], group)
        self._placements = [shard.placement for shard in shards]
        self.device = self._shard("main").device
        self.zero = torch.zeros((), device=self.device)
        self._on_host: dict[str, HostAdagrad] = {}
        self.admission: Admission | None = None
        if ways:
            main = self._shard("main").zero_()
            self.admission = Admission(len(main) // ways, ways, self.device)

    def __call__(self, name: str, lookup: Any) -> Any:
        """Read this shard's parts of a lookup's bags, and start sending them. Collective."""
        if name == "wide":
            assert self.admission is not None
            counts = self.admission.count(lookup.request.owned)
            return lookup.request.answer(counts.to(self.wire_dtype))
        return Fetch(self, name, lookup.request)

    def rewrite(self, name: str, change: Callable[[NDArray[np.int64], Tensor], Tensor]) -> None:
        """Replace this rank's rows, a few at a time, by `change(ids, [rows, width])`."""
        first, width, self.is_initial = self.first_place, self.widths[name], False
        for block in self._shard(name).split(BLOCK_ROWS):
            block[:, :width] = change(self.layout.ids_at(first, len(block)), block[:, :width])
            block[:, width:] = 0
            first += len(block)

    def write(self, name: str, first_id: int, column: int, values: Tensor) -> None:
        """Of the rows of consecutive ids, store those that this rank owns."""
        shard, (rows, owned) = self._shard(name), self.own_rows(first_id, len(values))
        rows, values = self.stored_rows(name, rows, values[owned])
        shard[rows, column : column + values.shape[1]] = values.to(shard.dtype)

    def stored_rows(self, name: str, rows: Tensor, values: Tensor) -> tuple[Tensor, Tensor]:
        """From this rank's places, on the host, to a table's rows, leaving out those without."""
        if name != "main" or self.admission is None:
            return rows, values
        own = Owned(rows.to(self.device), None)
        held = self.admission.count(own).cpu()[:, 0]
        return self.admission.main_rows(own).rows.cpu()[held], values[held]

    def initialise(self, name: str, ids: range, fill: Callable[[Tensor], object]) -> None:
        """Have `fill` set, in place, this rank's rows of `ids`."""
        shard, width = self._shard(name), self.widths[name]
        for first in ids[::FILL_ROWS]:
            rows, _ = self.own_rows(first, min(FILL_ROWS, ids.stop - first))
            if len(rows):
                fill(values := torch.empty(len(rows), width, device=shard.device))
                shard[rows, :width] = values.to(shard.dtype)

    def own_rows(self, first_id: int, count: int) -> tuple[Tensor, Tensor]:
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
        sums, update = self._read(name, owned, request.padded)

        def mark_and_update(gradient: Tensor) -> None:
            # Not when they are read: a save may come between the two.
            self.changed[name].index_fill_(0, owned.rows.long(), CHANGED)
            update(gradient)

        return sums, mark_and_update if name in self.changed else update

    def _read(
        self, name: str, owned: Owned, padded: bool
    ) -> tuple[Tensor, Callable[[Tensor], None]]:
        shard = self._shard(name)
        if (adagrad := self._on_host.get(name)) and not padded:
            return bag_sums(shard, owned.rows, owned.offsets), partial(adagrad.step, owned)
        if torch.is_grad_enabled() and (self._ignores_zeros or not padded):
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

    def review(self, halted: Tensor, merit: Tensor) -> None:
        """Give the main rows to those of this rank's places that have the most `merit`."""
        assert self.admission is not None
        self._mark_fading()  # some of these are now given up
        self.admission.review(merit, self._shard("main"), self._states("main"), halted)
        self._mark_fading()

    def _mark_fading(self) -> None:
        if self.admission is not None and (marks := self.changed.get("main")) is not None:
            marks.masked_fill_(self.admission.fades.view(-1) > 0, CHANGED)

    def admit(self, merit: Tensor) -> None:
        """Start afresh, with empty rows for the places that have the most."""
        assert self.admission is not None
        self.admission.way_of.fill_(NO_WAY)
        self.admission.fades.zero_()
        self._shard("main").zero_()
        self.review(self.zero, merit.to(self.device))

    def by_set(self, own: Tensor) -> ShardedTensor:
        """All ranks' [sets, columns], as a checkpoint takes them."""
        size = torch.Size([-(-self.layout.places // SET_PLACES), own.shape[1]])
        places = [f"rank:{one.rank()}/{own.device}" for one in self._placements]
        shards = shards_of(size[0], size[1], 1, places)
        return ShardedTensor._init_from_local_shards_and_global_metadata(
            [Shard(own, shards[self.router.rank])],
            ShardedTensorMetadata(shards, size, TensorProperties(dtype=own.dtype)),
            process_group=self.router.group,
        )

    def _shard(self, name: str) -> Tensor:
        return self._collections[name].embedding_bags[TABLE].weight.data

    def _states(self, name: str) -> list[Tensor]:
        """The optimizer's, for this rank's rows, in place."""
        by_weight = self._collections[name].fused_optimizer.state_dict()["state"].values()
        parts = (part for state in by_weight for part in state.values())
        return [one.local_shards()[0].tensor for one in parts if isinstance(one, ShardedTensor)]


class _WithoutRandomRows(TorchFunctionMode):
    """TorchRec fills every table with random numbers, twice, and has no setting against it."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in (Tensor.uniform_, torch.nn.init.uniform_):
            return args[0] if args else kwargs["tensor"]
        return func(*args, **kwargs or {})


class TrainerStore(TableStore):
    """The trainer's own tables: planned, sharded and initialised."""

    def __init__(
        self,
        ids: int,
        widths: dict[str, int],
        config: TrainConfig,
        world: World,
        ways: int | None = None,
        blank: bool = False,
    ) -> None:
        """`blank` tables are about to be loaded, and so get no initial values."""
        places = RowLayout.of(ids).places
        plan = plan_tables(places, widths, config, world, ways)
        with _WithoutRandomRows():
            self.sharded = DistributedModelParallel(
                meta_collections(places, widths, ways),
                device=world.device,
                plan=plan,
                sharders=[SelectiveSharder.of(config)],
                init_data_parallel=False,
            )
        wire_dtype = getattr(torch, config.wire_precision if world.size > 1 else "float32")
        ignores_zeros = config.table_optimizer != "adam"
        super().__init__(
            self.sharded.module, widths, world.loader_group, wire_dtype, ignores_zeros, ways
        )
        if self.device.type == "cpu" and config.table_optimizer == "rowwise-adagrad":
            for name in (name for name, width in widths.items() if width <= WIDEST):
                table = self._shard(name), self.squares(name)
                self._on_host[name] = HostAdagrad(*table, config.table_rate, config.table_eps)
        # A row's value follows from its id, and so not from the number of ranks.
        self.initial = initial_rows(self.layout, widths, config, ways)
        for name, initial in () if blank else self.initial.items():
            if initial.bound:
                self.rewrite(name, lambda ids, _: torch.from_numpy(initial(ids)))  # noqa: B023
        self.is_initial = not blank

    def state(self) -> dict[str, Any]:
        """The weights, in place, as `torch.distributed.checkpoint` takes them."""
        own = {WAYS: self.by_set(self.admission.way_of)} if self.admission else {}
        return dict(self.sharded.state_dict()) | own

    def optimizer_state(self) -> dict[str, Any]:
        own = {"fades": self.by_set(self.admission.fades)} if self.admission else {}
        return self.sharded.fused_optimizer.state_dict()["state"] | own

    def squares(self, name: str) -> Tensor:
        """Row-wise Adagrad's sums of squared gradients, in place. The auxiliary table's are what
        earns an id its main row."""
        return self._states(name)[0]

    def track_changes(self) -> None:
        """From the initial values on."""
        for name in self.widths:
            marks = torch.zeros(len(self._shard(name)), dtype=torch.uint8, device=self.device)
            self.changed[name] = marks if self.is_initial else marks.fill_(CHANGED)

    def bar(self, ranges: Sequence[range]) -> None:
        """The ids in these ranges earn no main rows."""

        def barred(first: int, count: int) -> Tensor:
            first += self.first_place
            ids = self.layout.id_of(torch.arange(first, first + count, device=self.device))
            return torch.stack([(ids >= one.start) & (ids < one.stop) for one in ranges]).any(0)

        assert self.admission is not None
        self.admission.barred = barred

    def set_rate(self, rate: float, aux_pace: float) -> None:
        for name, collection in self._collections.items():
            own = rate * (aux_pace if name == "aux" else 1)
            for group in collection.fused_optimizer.param_groups:
                group["lr"] = own
            collection.fused_optimizer.step()  # which only hands the rate to FBGEMM
            if name in self._on_host:
                self._on_host[name].rate = own

    def shrink(self, name: str, strength: float, eps: float) -> None:
        """Row-wise Adagrad's step on an L2 penalty, decoupled from its rate.

        A row is multiplied by exp(-strength / (the root of its squared gradients + eps)), so rare
        ids lose most. Rows that never had a gradient stay as they began: bundles leave those out.
        """
        if (marks := self.changed.get(name)) is not None:
            marks.masked_fill_((self.squares(name) > 0).to(marks.device), CHANGED)
        blocks = self._shard(name).split(FILL_ROWS), self.squares(name).split(FILL_ROWS)
        for block, squares in zip(*blocks, strict=True):
            factors = (-strength / (squares.sqrt() + eps)).exp().where(squares > 0, 1.0)
            # Factors near zero would leave subnormal numbers, on which CPUs are very slow.
            block.mul_(factors.where(factors > 1e-3, 0.0)[:, None].to(block.device))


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
