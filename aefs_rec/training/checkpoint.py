"""Numbered, sharded checkpoints of tensors, each of which is whole or absent."""

import shutil
import uuid
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import msgspec
from torch.distributed.checkpoint import CheckpointException

from aefs_rec.distributed.world import World
from aefs_rec.errors import UserError
from aefs_rec.storage import cannot_write, sync, write_whole, writing
from aefs_rec.training import checkpoint_files
from aefs_rec.training.run_folder import Identity, RunFolder

NOTES, IDENTITY = "notes.json", "run.json"


class Checkpoints:
    """Each rank writes and reads only its own shards. All but `steps` and `path` are collective."""

    def __init__(self, folder: Path, world: World, identity: Identity | None = None) -> None:
        """With an `identity`, snapshots carry it, and those of another run are refused."""
        self._folder, self._world, self._identity = folder, world, identity

    def path(self, step: int) -> Path:
        return _step_path(self._folder, step)

    def steps(self) -> list[int]:
        return _steps(self._folder)

    def latest(self) -> int | None:
        return self._world.on_first(lambda: max(self.steps(), default=None))

    def save(self, step: int, state: dict[str, Any], notes: bytes = b"{}") -> None:
        partial = self._world.on_first(self._scratch)
        try:
            checkpoint_files.write(partial, state, self._world.host_group)
        except CheckpointException as failure:
            reported = _cause_of(failure)
            cause = self._world.on_first(lambda: _abandon(partial, reported))
            raise cannot_write(self.path(step), cause) from None

        def complete() -> None:
            write_whole(partial / NOTES, notes)
            write_whole(partial / IDENTITY, msgspec.json.encode(self._identity))
            with writing(self.path(step)):
                partial.rename(self.path(step))
                sync(self._folder, self._folder.parent)

        self._world.on_first(complete)

    def check(self, step: int) -> None:
        """Refuse a snapshot that is missing, or another run's."""
        with self.reading(step) as path:
            stored = msgspec.json.decode((path / IDENTITY).read_bytes(), type=Identity | None)
            if self._identity not in (None, stored):
                raise ValueError("it belongs to a run on other data, or of another format version")

    def load(self, step: int, state: dict[str, Any]) -> bytes:
        """Fill `state` in place, and return the notes."""
        self.check(step)
        with self.reading(step) as path:
            checkpoint_files.read(path, state)
            notes = (path / NOTES).read_bytes()
            msgspec.json.decode(notes)
        return notes

    @contextmanager
    def reading(self, step: int) -> Iterator[Path]:
        """What goes wrong within this, on any rank, is reported on all. No collectives within."""
        problem = None
        try:
            with loading(self.path(step)):
                yield self.path(step)
        except UserError as error:
            problem = error
        for first in filter(None, self._world.gather(problem)):
            raise first

    def keep_only(self, steps: Collection[int | None]) -> None:
        def prune() -> None:
            with writing(self._folder):
                for step in self.steps():
                    if step not in steps:  # renamed first, so that it never looks whole
                        self.path(step).rename(self._scratch())
            for path in self._folder.glob("scratch-*"):
                shutil.rmtree(path, ignore_errors=True)

        self._world.on_first(prune)

    def _scratch(self) -> Path:
        """A new name each time, since a rank of a failed job may still be writing."""
        return self._folder / f"scratch-{uuid.uuid4().hex}"


def best_model(folder: RunFolder, world: World) -> tuple[Checkpoints, int]:
    """A run's models, and the step of its best."""
    models = Checkpoints(folder.models, world, folder.identity())
    return models, world.on_first(lambda: _best_step(folder))


def best_model_path(folder: RunFolder) -> Path:
    """For a process that reads it alone."""
    return _step_path(folder.models, _best_step(folder))


def _best_step(folder: RunFolder) -> int:
    if not (steps := _steps(folder.models)):
        raise UserError(f"{folder.path} has no model yet: it has not reached a validation.")
    return steps[-1]


def _steps(folder: Path) -> list[int]:
    names = (path.name.removeprefix("step-") for path in folder.glob("step-*"))
    return sorted(int(name) for name in names if name.isdecimal())


def _step_path(folder: Path, step: int) -> Path:
    return folder / f"step-{step:09d}"


@contextmanager
def loading(path: Path) -> Iterator[None]:
    try:
        yield
    except (Exception, CheckpointException) as error:  # damaged files raise all sorts
        raise UserError(f"Cannot load {path}: {_cause_of(error)}") from None


def _cause_of(error: BaseException) -> str:
    if isinstance(error, CheckpointException):
        error, _ = error.failures[min(error.failures)]
    return str(error).partition("\n")[0] or type(error).__name__


def _abandon(partial: Path, cause: str) -> str:
    """torch.save reports a full disk as a wrong position, so look before freeing the space."""
    full = partial.exists() and shutil.disk_usage(partial).free < 2**20
    shutil.rmtree(partial, ignore_errors=True)
    return "the disk is full" if full else cause
