"""The order of a step's stages, and of steps: loading ahead, reporting late, and redoing."""

import operator
import time
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from itertools import chain, islice, pairwise
from typing import Any, cast

import torch
import torch.distributed as dist
from torch import Tensor

from aefs_rec.backbones import is_capturable
from aefs_rec.config.run import Config
from aefs_rec.config.training import Precision
from aefs_rec.distributed.admission import is_review
from aefs_rec.distributed.dense_optimizer import DenseOptimizer
from aefs_rec.distributed.store import TrainerStore
from aefs_rec.distributed.world import World
from aefs_rec.embedding.device_lookup import Capacity, DeviceBatcher, Packed
from aefs_rec.embedding.host_lookup import HostBatcher
from aefs_rec.embedding.lookup import Batch, Batcher
from aefs_rec.embedding.vectors import Vectors
from aefs_rec.errors import UserError
from aefs_rec.features.block import Block
from aefs_rec.features.schema import Schema
from aefs_rec.model import Model, Phases, Selected, first_and_others
from aefs_rec.selection import build_method
from aefs_rec.selection.base import Choice, Clock
from aefs_rec.training.loader import Loaded, Loader
from aefs_rec.training.main_rows import narrow_only_ids
from aefs_rec.training.replay import Replay
from aefs_rec.training.update import Figures, Step, Update

POLL_SECONDS = 5e-5
MOST_AUX_PACE = 2.0


@dataclass(frozen=True)
class Scored:
    block: Block
    logits: Tensor
    choice: Choice
    others: Tensor | None
    """[samples, tasks - 1]: the logits of the tasks after the first."""


@dataclass(frozen=True)
class _Launched:
    """A step whose figures are on their way to the host, and all that undoing it needs."""

    loaded: Loaded
    clock: Clock
    statistics: Tensor
    """The method's buffers before it, end to end."""
    figures: Figures
    arrived: Any


@contextmanager
def tensor_cores(precision: Precision | None) -> Iterator[None]:
    """Within this, a GPU may multiply float32 as TF32, unless `precision` is float32."""
    matmul = torch.backends.cuda.matmul
    before = matmul.fp32_precision
    matmul.fp32_precision = before if precision == "float32" else "tf32"
    try:
        yield
    finally:
        matmul.fp32_precision = before


def _aux_pace(config: Config) -> float:
    """Row-wise Adagrad's step is as long as the root of a row's width, so narrow rows that the
    backbone reads would lag behind the wide ones. The direct term is the older remedy."""
    model = config.model
    if not model.fills or model.adds_directly or config.train.table_optimizer != "rowwise-adagrad":
        return 1.0
    return min((model.dim / model.aux_dim) ** 0.5, MOST_AUX_PACE)


class Pipeline:
    """Owns a model and its tables. Every method is collective."""

    def __init__(self, schema: Schema, config: Config, world: World, blank: bool = False) -> None:
        """The tables of a `blank` one are to be loaded before any use."""
        self.schema, self.config, self.world = schema, config, world
        train, device = config.train, world.device
        on_device = train.lookup == "device" or device.type != "cpu"
        # Adam moves a row whose gradient is zero, so only the host can withhold its update.
        self._late = on_device and train.table_optimizer != "adam"
        self.method = build_method(schema, config.model, train.seed).to(device)
        self.method.autocast = train.precision == "bfloat16"
        widths, ways = self.method.table_widths, self.method.ways
        self.tables = TrainerStore(schema.total_rows, widths, train, world, ways, blank)
        self.optimizer = DenseOptimizer(self.method.trained_weights(), train, world)
        if ways and (barred := narrow_only_ids(schema, config.model)):
            self.tables.bar(barred)
        self.scale_rates(1.0)
        self.phases = Phases()
        self.model = Model(self.method, self.tables, self.phases)
        self.stop_requested = False
        """Set on any rank, it shows in a coming `Step` on all of them."""
        router = self.tables.router
        self._batcher: Batcher
        self._scoring_batcher: Batcher
        self._capacities: list[Capacity] = []
        if on_device:
            self._batcher = batcher = DeviceBatcher(schema, router, device, exact=False)
            self._scoring_batcher = DeviceBatcher(schema, router, device, exact=True)
            self._capacities = [*filter(None, [batcher.all_capacity, batcher.main_capacity])]
        else:
            owners = None if self.method.gates_rows else world.size
            self._batcher = self._scoring_batcher = HostBatcher(schema, owners, router)
        self._load = Loader(device, train.pipeline != "off")
        self._update = Update(
            self.model, self.tables, self.optimizer, train, self.phases, self._late
        )
        replays = train.cuda_graph and device.type != "cpu" and is_capturable(self.method.backbone)
        replays = replays and self._late and train.pipeline != "stale"
        self._replay = Replay(device, self._update.halt) if replays else None
        self._early: Selected | None = None
        """With `stale`, the next step's selection."""

    def model_state(self) -> dict[str, Any]:
        """What scoring needs, in place."""
        return {"tables": self.tables.state(), "dense": self.method.state_dict()}

    def scale_rates(self, scale: float) -> None:
        """Set both rates to this multiple of the config's. Only while no step is launched."""
        self.optimizer.rate = scale * self.config.train.learning_rate
        self.tables.set_rate(scale * self.config.train.table_rate, _aux_pace(self.config))

    def close(self) -> None:
        self._load.close()
        self._update.close()
        self._replay = None  # NCCL cannot close while a graph holds its calls

    def train(
        self, blocks: Iterator[Block], pause: Callable[[int], bool] = lambda step: False
    ) -> Iterator[Step]:
        """One update for each block, counted on the method's clock.

        The device lookup launches the next step before it reports one, so that the device never
        idles. It does not after the step numbers at which to `pause`, nor at a stop request: there
        the model is that of the reported step.
        """
        load: Any = self._load.unrouted if self._capacities else self._load
        loads, self._early = self._timed(load(blocks, self._batcher)), None
        stale = self.config.train.pipeline == "stale"
        waiting: deque[Loaded] = deque()
        launched: deque[_Launched] = deque()
        stops = 0.0
        while True:
            waiting.extend(islice(loads, max(1 + stale - len(waiting), 0)))
            if waiting:
                loaded = waiting.popleft()
                launched.append(self._launch(loaded, waiting[0] if stale and waiting else None))
                ahead = self._late and not pause(self.method.clock.step)
            elif launched:
                ahead = False
            else:
                return
            while len(launched) > (ahead and not stops):
                if (step := self._report(launched[0])) is None:  # these steps changed nothing
                    waiting.extendleft(one.loaded for one in reversed(launched))
                    launched.clear()
                    break
                launched.popleft()
                stops = stops or step.stop_requests
                yield replace(step, stop_requests=0.0 if launched else stops)

    @torch.no_grad()
    def score(self, blocks: Iterator[Block]) -> Iterator[Scored]:
        """Selects for one block while the main rows of the one before travel."""
        self.method.eval()
        loads, model = self._timed(self._load(blocks, self._scoring_batcher)), self.model
        selections = ((one.block, model.select(one.batch)) for one in loads)
        fetches = ((block, one, model.fetch(one)) for block, one in selections)
        for current, _ in pairwise(chain(fetches, [None])):
            assert current is not None
            block, selected, main = current
            with tensor_cores(self.config.train.precision):
                logits, _ = model.predict(selected, main())
            first, others = first_and_others(logits)
            yield Scored(block, first, selected.choice, others)

    @torch.no_grad()
    def vectors(self, blocks: Iterator[Block]) -> Iterator[tuple[Batch, Vectors]]:
        """All fields' main vectors, cut off from the tables."""
        for loaded in self._load(blocks, self._scoring_batcher):
            every: Selected = Selected(loaded.batch, Choice(None), loaded.batch.lookup, None)
            yield (
                self.method.weighted(loaded.batch),
                self.model.embed(every, self.model.fetch(every)()),
            )

    def _timed(self, loads: Iterator[Loaded]) -> Iterator[Loaded]:
        while True:
            with self.phases("load"):
                loaded = next(loads, None)
            if loaded is None:
                return
            yield loaded

    def _launch(self, loaded: Loaded, following: Loaded | None) -> _Launched:
        method, clock, stop = self.method, self.method.clock, self.stop_requested
        if not method.training:
            method.train()
        if self.config.model.dropout:  # a resumed run then needs no random state
            # torch.manual_seed also seeds absent devices, each with a costly stack trace.
            source = torch.default_generator if self.world.device.type == "cpu" else torch
            source.manual_seed(hash((clock.seed, clock.step, self.world.rank)))
        statistics = torch.cat([buffer.view(-1) for buffer in method.statistics])
        reviews = method.ways is not None and is_review(clock.step + 1)
        # A selection that is made early could ask for a row that the review takes away.
        step = partial(self._step, following=None if reviews else following, stop=stop)
        with tensor_cores(self.config.train.precision):
            if self._replay is None or method.phase is None or self.phases.traced:
                figures = step(loaded.batch)
            else:
                method.clock = replace(clock, held_salt=self._replay.salt.fill_(clock.salt))
                settings = [(one.size, one.known) for one in self._capacities], self.optimizer.rate
                figures = self._replay(step, loaded.batch, stop, method.phase, settings)
        method.clock = replace(clock, step=clock.step + 1)
        self._update.average(clock.step)
        if reviews:
            self._update.review()
        figures = replace(figures, values=figures.values.to("cpu", non_blocking=True, copy=True))
        arrived = torch.get_device_module(self.world.device).Event()
        arrived.record()
        return _Launched(loaded, clock, statistics, figures, arrived)

    def _step(self, batch: Batch | Packed, following: Loaded | None, stop: bool) -> Figures:
        clock, sent = self.method.clock, self.tables.router.bytes_sent
        selected = self._early or self._select(batch)
        main, self._early = self.model.fetch(selected), None
        if following is not None:  # while the main rows travel, and one update early
            self.method.clock = replace(clock, step=clock.step + 1)
            self._early = self._select(following.batch)
            self.method.clock = clock
        return self._update(selected, main, sent, stop)

    def _select(self, batch: Batch | Packed) -> Selected:
        if isinstance(batch, Packed):
            with self.phases("load"):
                batch = cast(DeviceBatcher, self._batcher).route(batch)
        return self.model.select(batch)

    def _wait_for(self, event: Any) -> None:
        if self._replay is not None and self.world.size > 1:  # NCCL does not time what is replayed
            deadline = time.monotonic() + self.config.train.timeout
            while not event.query():
                if time.monotonic() > deadline:
                    raise dist.DistError("A step's collectives timed out.")
                time.sleep(POLL_SECONDS)
        event.synchronize()

    def _report(self, launched: _Launched) -> Step | None:
        """None if a lookup overflowed, or a batch did not fit its graph. The model is then as it
        was, and the step can be redone."""
        with self.phases("wait"):
            self._wait_for(launched.arrived)
        if redo := launched.figures.halted:
            assert self._replay is not None
            self._replay.misfit()
        else:
            step, finite, demands = launched.figures.read()
            redo = any(map(operator.ge, demands, launched.figures.capacities))
            for capacity, demand in zip(self._capacities, demands, strict=False):
                capacity.observe(demand)
                capacity.known &= not redo
            if finite and not redo:
                return step
        buffers = self.method.statistics
        earlier = launched.statistics.split([buffer.numel() for buffer in buffers])
        for buffer, values in zip(buffers, earlier, strict=True):
            buffer.copy_(values.view_as(buffer))
        self.method.clock, self._early = launched.clock, None
        self._update.resume()
        if redo:
            return None
        raise UserError(
            f"The loss is not finite at step {launched.clock.step + 1}, which was not applied. "
            "Lower train.learning_rate or train.table_learning_rate."
        )
