"""Saving that does not hold training up: copy what must be written, and write it on a thread.

A byte for each row of a large table marks those that have changed. It has one bit for the
checkpoints and one for the models, since each of the two builds on its own last whole save.
"""

from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torchrec.distributed.types import ShardedTensor

from aefs_rec.distributed.planner import spare_host_memory
from aefs_rec.distributed.process import in_background
from aefs_rec.embedding.layout import CHANGED
from aefs_rec.training.checkpoint import (
    Changed,
    Checkpoint,
    Checkpoints,
    Snapshot,
    flatten,
    local_bytes,
    local_rows,
    pieces_of,
)
from aefs_rec.training.pipeline import Pipeline
from aefs_rec.training.run_folder import RunFolder

LARGE_BYTES = 2**26
"""Of weights on a rank. Fewer are written whole and at once, in about a tenth of a second."""
MOST_CHANGED = 0.25
"""Of the tables' bytes. Beyond this share a save is whole, and is the base of later ones."""


@dataclass
class Series:
    """The checkpoints, or the models."""

    saves: Checkpoints
    bit: int
    base: Path | None = None
    """The latest save, unless rows without this bit still have their initial values."""
    pending: Future[None] | None = None
    pending_bytes: int = 0


class Saver:
    """Saves happen in the order in which they were asked for. Every method is collective."""

    def __init__(self, pipeline: Pipeline, folder: RunFolder) -> None:
        self._world, self._tables = world, tables = pipeline.world, pipeline.tables
        self._memory = pipeline.config.train.save_memory
        identity = world.on_first(folder.identity)
        own = replace(world, host_group=world.saver_group)
        self.checkpoints = Series(Checkpoints(folder.checkpoints, own, identity), 1)
        self.models = Series(Checkpoints(folder.models, own, identity), 2)
        self._last: Future[None] | None = None
        self._is_large = world.anywhere(local_bytes(tables.state()) >= LARGE_BYTES)
        if self._is_large:
            tables.track_changes()

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: object, error: BaseException | None, trace: object) -> None:
        """The run's lock must outlast its saves. But a lost rank would never finish its part."""
        if self._last and not isinstance(error, RuntimeError | KeyboardInterrupt):
            self._last.exception()

    def resume(self, step: int, state: dict[str, Any]) -> bytes:
        """Fill `state` from a checkpoint, and return its notes."""
        checkpoint = self.checkpoints.saves.load(step, state)
        from_initial = bool(checkpoint.changed) and not checkpoint.has_base
        self.checkpoints.base = None if from_initial else checkpoint.path
        for marks in self._tables.changed.values():
            marks.fill_(0 if from_initial else self.models.bit)
        self._world.on_each(lambda: self._mark_as_in(checkpoint, flatten(state)))
        return checkpoint.notes

    def _mark_as_in(self, checkpoint: Checkpoint, state: dict[str, Any]) -> None:
        for name in checkpoint.changed:
            if (marks := self._marks(name)) is not None:
                first, _ = local_rows(state[name])
                for rows in checkpoint.changed_rows(name, range(first, first + len(marks))):
                    marks[rows.to(marks.device)] = CHANGED

    def save(
        self,
        series: Series,
        step: int,
        state: dict[str, Any],
        notes: bytes,
        then: Callable[[], None],
        wait: bool,
    ) -> None:
        """`then` follows once the save is whole. Unless it is to `wait`, `state` may then change
        at once. Without the memory for a copy, a rank waits anyway."""
        if series.pending:
            series.pending.result()
        snapshot, size, room = self._snapshot(series, flatten(state))

        if series.base or not snapshot.changed:
            series.base = series.saves.path(step)

        def write() -> None:
            series.saves.save(step, snapshot, notes)
            then()

        if wait or not self._is_large or size > room:
            self.wait()
            write()
            return
        for name, tensor in snapshot.tensors.items():
            if not name.startswith("changes."):  # which are copies
                snapshot.tensors[name] = tensor.to("cpu", copy=True)
        for name, (total, first, rows) in snapshot.shards.items():
            snapshot.shards[name] = total, first, _copied(rows)
        self._last = series.pending = in_background(partial(_after, self._last, write))
        series.pending_bytes = size

    def raise_any_failure(self) -> None:
        """Of a save in the background. Not collective."""
        if self._last and self._last.done():
            self.wait()

    def wait(self) -> None:
        if self._last:
            self._last.result()

    def _marks(self, name: str) -> Tensor | None:
        """Of the table whose weights or optimizer state have this name."""
        return self._tables.changed.get(name.split(".")[1])

    def _snapshot(self, series: Series, state: dict[str, Any]) -> tuple[Snapshot, int, float]:
        """Also the bytes that its copy takes, and those that there is room for."""
        snapshot, marked = Snapshot(base=series.base), {}
        for name, tensor in state.items():
            if not isinstance(tensor, ShardedTensor):
                snapshot.tensors[name] = tensor.detach()
                continue
            snapshot.shards[name] = (tensor.size()[0], *local_rows(tensor))
            if (marks := self._marks(name)) is not None:
                marked[name] = marks
        whole = few = local_bytes(state)
        if not marked:
            return snapshot, whole, 0
        for name, marks in marked.items():
            unchanged = 1 - int((marks & series.bit).count_nonzero()) / max(len(marks), 1)
            few -= int(unchanged * snapshot.shards[name][2].nbytes)
        sizes = np.array(self._world.gather((whole, few, room := self._room())))
        if sizes[:, 1].sum() > MOST_CHANGED * sizes[:, 0].sum() or any(sizes[:, 1] > sizes[:, 2]):
            for marks in self._tables.changed.values():
                marks &= CHANGED ^ series.bit
            return snapshot, whole, room
        for name, marks in marked.items():
            self._take_changes(snapshot, name, (marks & series.bit).nonzero()[:, 0])
        return snapshot, few, room

    def _take_changes(self, snapshot: Snapshot, name: str, changed: Tensor) -> None:
        total, first, rows = snapshot.shards.pop(name)
        initial = self._tables.initial[name.split(".")[1]] if name.startswith("tables.") else None
        snapshot.changed[name] = Changed((total, *rows.shape[1:]), initial)
        pieces = pieces_of(first, rows)
        edges = torch.tensor([one.start - first for one in pieces[1:]], dtype=torch.int64)
        parts = changed.tensor_split(torch.searchsorted(changed.cpu(), edges))
        for piece, part in zip(pieces, parts, strict=False):
            values = rows.index_select(0, part.to(rows.device)).cpu()
            snapshot.add_changes(name, piece, part.cpu() - (piece.start - first), values)

    def _room(self) -> float:
        if self._memory is None:
            return spare_host_memory(self._world.ranks_on_host) / 2
        both = self.checkpoints, self.models
        held = (one.pending_bytes for one in both if one.pending and not one.pending.done())
        return self._memory * 1e9 - sum(held)


def _copied(rows: Tensor) -> Tensor:
    """On the host. NumPy asks for huge pages, which take far less time to fault in."""
    memory = torch.from_numpy(np.empty(rows.nbytes, np.uint8))
    return memory.view(rows.dtype).view(rows.shape).copy_(rows) if len(rows) else rows.cpu()


def _after(before: Future[None] | None, action: Callable[[], None]) -> None:
    if before:
        before.result()
    action()
