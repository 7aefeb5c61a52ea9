"""A step: auxiliary rows, selection, the selected main rows, the model, and the updates."""

import math
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from itertools import chain, pairwise
from typing import Any

import torch
from torch import Tensor

from aefs_rec.config.run import Config
from aefs_rec.distributed.dense_optimizer import DenseOptimizer, take_gradient
from aefs_rec.distributed.store import Fetch, TrainerStore
from aefs_rec.distributed.world import World
from aefs_rec.embedding.host_lookup import HostBatcher
from aefs_rec.embedding.lookup import Batch
from aefs_rec.embedding.vectors import Vectors
from aefs_rec.errors import UserError
from aefs_rec.features.block import Block
from aefs_rec.features.schema import Schema
from aefs_rec.model import Model, Phases, Selected
from aefs_rec.selection import build_method
from aefs_rec.selection.base import Choice, summed_log_loss
from aefs_rec.training.loader import Loaded, Loader


@dataclass(frozen=True)
class Step:
    """One training step, summed over the ranks."""

    loss: float
    samples: float
    main_ids: float
    main_rows: float
    all_rows: float
    """What `main_rows` would be without selection."""
    bytes_sent: float
    """Ids, rows and row gradients that went to another rank."""
    stop_requests: float


@dataclass(frozen=True)
class Scored:
    block: Block
    logits: Tensor
    choice: Choice


class Pipeline:
    """Owns a model and its tables. Every method is collective."""

    def __init__(self, schema: Schema, config: Config, world: World) -> None:
        self.schema, self.config, self.world = schema, config, world
        self.method = build_method(schema, config.model, config.train.seed).to(world.device)
        self.tables = TrainerStore(schema.total_rows, self.method.table_widths, config.train, world)
        self.optimizer = DenseOptimizer(self.method.trained_weights(), config.train, world)
        self.phases = Phases()
        self.stop_requested = False
        """Set on any rank, it shows in the next `Step` on all of them."""
        self.model = Model(self.method, self.tables, self.phases)
        owners = None if self.method.gates_rows else world.size
        batcher = HostBatcher(schema, owners, self.tables.router)
        self._load = Loader(batcher, world.device, config.train.pipeline != "off")
        self._spare_thread = ThreadPoolExecutor(1, "aefs-update")

    def model_state(self) -> dict[str, Any]:
        """What scoring needs, in place."""
        return {"tables": self.tables.state(), "dense": self.method.state_dict()}

    def close(self) -> None:
        self._load.close()
        self._spare_thread.shutdown()

    def train(self, blocks: Iterator[Block]) -> Iterator[Step]:
        """One update for each block, counted on the method's clock."""
        router, batches = self.tables.router, self._timed_loads(blocks)
        stale = self.config.train.pipeline == "stale"
        pairs = pairwise(chain(batches, [None])) if stale else ((one, None) for one in batches)
        early = None
        for loaded, following in pairs:
            assert loaded is not None
            clock, sent = self.method.clock, router.bytes_sent
            if not self.method.training:
                self.method.train()
            if self.config.model.dropout:  # a resumed run then needs no random state
                torch.manual_seed(hash((clock.seed, clock.step, self.world.rank)))
            selected = early or self.model.select(loaded.batch)
            main = self.model.fetch(selected)
            later = replace(clock, step=clock.step + 1)
            if following is not None:  # while the main rows travel, and one update early
                self.method.clock = later
                early = self.model.select(following.batch)
                self.method.clock = clock
            step = self._update(selected, main, sent)
            self.method.clock = later
            yield step

    @torch.no_grad()
    def score(self, blocks: Iterator[Block]) -> Iterator[Scored]:
        """Selects for one block while the main rows of the one before travel."""
        self.method.eval()
        selections = (
            (one.block, self.model.select(one.batch)) for one in self._timed_loads(blocks)
        )
        fetches = ((block, one, self.model.fetch(one)) for block, one in selections)
        for current, _ in pairwise(chain(fetches, [None])):
            assert current is not None
            block, selected, main = current
            yield Scored(block, self._forward(selected, main())[0], selected.choice)

    @torch.no_grad()
    def vectors(self, blocks: Iterator[Block]) -> Iterator[tuple[Batch, Vectors]]:
        """All fields' main vectors, cut off from the tables."""
        for loaded in self._load(blocks):
            lookup = loaded.batch.lookup
            yield loaded.batch, lookup.embed(self.tables("main", lookup)())

    def _timed_loads(self, blocks: Iterator[Block]) -> Iterator[Loaded]:
        loads = self._load(blocks)
        while True:
            with self.phases("load"):
                loaded = next(loads, None)
            if loaded is None:
                return
            yield loaded

    def _forward(self, selected: Selected, rows: Tensor) -> tuple[Tensor, Tensor | None]:
        reduced = self.config.train.precision == "bfloat16"
        with torch.autocast(self.world.device.type, torch.bfloat16, enabled=reduced):
            return self.model.predict(selected, rows)

    def _update(self, selected: Selected, main: Fetch, sent_before: int) -> Step:
        batch, index = selected.batch, self.method.clock.step
        with self.phases("main lookup"):
            rows = main()
        logits, extra_loss = self._forward(selected, rows)
        loss = summed_log_loss(logits, batch)
        with self.phases("backward"):
            (loss if extra_loss is None else loss + extra_loss).backward()
        with self.phases("gradient exchange"):
            fetched = [main, *filter(None, [selected.aux_rows])]
            gradients = [take_gradient(fetch.rows) for fetch in fetched]
            updates = list(map(Fetch.send_gradient, fetched, gradients))
            lookup: Any = selected.lookup
            counts = [
                len(batch),
                lookup.id_count,
                sum(lookup.field_rows),
                sum(batch.lookup.field_rows),
                self.tables.router.bytes_sent - sent_before + batch.lookup.request.bytes_sent,
                self.stop_requested,
            ]
            # A gradient that is not finite makes the loss NaN, on all ranks, before any update.
            checked = loss.detach() + 0 * sum(g.sum() for g in gradients)
            figures = torch.cat([checked.view(1), checked.new_tensor(counts)])
            step = Step(*self.optimizer.reduce(figures))
        if not math.isfinite(step.loss):
            raise UserError(
                f"The loss is not finite at step {index + 1}, which was not applied. "
                "Lower train.learning_rate or train.table_learning_rate."
            )
        with self.phases("dense update"):
            self.optimizer.step(index)
            self.method.after_update(self.config.train.learning_rate)
        with self.phases("table update"):
            self._update_tables(updates)
        return step

    def _update_tables(self, updates: list[Callable[[], None]]) -> None:
        """FBGEMM's CPU optimizer gives a table one thread, so spare ones take the other table."""
        if len(updates) == 1 or self.world.device.type != "cpu" or torch.get_num_threads() == 1:
            for update in updates:
                update()
            return
        others = self._spare_thread.map(lambda update: update(), updates[1:])
        updates[0]()
        list(others)
