"""Numbered, sharded snapshots of tensors, each of which is whole or absent."""

import shutil
import warnings
from collections.abc import Collection
from pathlib import Path
from typing import Any

import torch.distributed.checkpoint as dcp

from aefs_rec.parallel.world import World

NOTES = "notes.json"

# TorchRec hands out its shards as ShardedTensor, which torch would like to see replaced.
warnings.filterwarnings("ignore", message=".*ShardedTensor.*", category=FutureWarning)


class Snapshots:
    """Each rank writes and reads only its own shards. Every method but `steps` is collective."""

    def __init__(self, folder: Path, world: World) -> None:
        self._folder, self._world = folder, world

    def steps(self) -> list[int]:
        return sorted(int(path.name.removeprefix("step-")) for path in self._folder.glob("step-*"))

    def latest(self) -> int | None:
        return self._world.on_first(lambda: max(self.steps(), default=None))

    def save(self, step: int, state: dict[str, Any], notes: bytes = b"{}") -> None:
        partial = self._folder / "partial"
        self._world.on_first(lambda: shutil.rmtree(partial, ignore_errors=True))
        dcp.save(state, checkpoint_id=partial, process_group=self._world.host_group)

        def complete() -> None:
            (partial / NOTES).write_bytes(notes)
            partial.rename(self._path(step))

        self._world.on_first(complete)

    def load(self, step: int, state: dict[str, Any]) -> bytes:
        """Fill `state` in place, and return the notes."""
        dcp.load(state, checkpoint_id=self._path(step), process_group=self._world.host_group)
        return (self._path(step) / NOTES).read_bytes()

    def keep_only(self, steps: Collection[int | None]) -> None:
        def prune() -> None:
            for step in self.steps():
                if step not in steps:
                    # Renamed first, so that a half-deleted snapshot never looks whole.
                    discarded = self._folder / "discarded"
                    shutil.rmtree(discarded, ignore_errors=True)
                    shutil.rmtree(self._path(step).rename(discarded))

        self._world.on_first(prune)

    def _path(self, step: int) -> Path:
        return self._folder / f"step-{step:09d}"
