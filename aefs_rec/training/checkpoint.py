"""Checkpoints and models: `torch.distributed.checkpoint` folders, each whole or absent.

Tables are written in small pieces. Reading checks every piece, and runs no code from the folder.
"""

import io
import math
import pickle
import shutil
import zipfile
from collections.abc import Collection, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

import msgspec
import torch
import torch.distributed.checkpoint as dcp
from torch import Tensor
from torch.distributed._shard.sharded_tensor import ShardedTensor
from torch.distributed.checkpoint.metadata import ChunkStorageMetadata, MetadataIndex
from torch.futures import Future

from aefs_rec.distributed.world import World
from aefs_rec.errors import UserError
from aefs_rec.storage import cannot_write, remove, replacing, sha256, writing
from aefs_rec.training.run_folder import Identity, RunFolder, saved_steps

NOTES, IDENTITY, SEAL = "notes.json", "run.json", "seal.json"
SEALED_BYTES = 2**20
"""Pieces have checksums of their own, so a file's end is enough to tell it from another save's."""
PIECE_BYTES = 32 * 2**20
"""A stored piece is read whole, so this is the memory that saving and loading add."""


class Checkpoints:
    """Each rank writes and reads only its own shards. All methods but `path` are collective."""

    def __init__(self, folder: Path, world: World, identity: Identity | None = None) -> None:
        """With an `identity`, checkpoints carry it, and those of another run are refused."""
        self._folder, self._world, self._identity = folder, world, identity

    def path(self, step: int) -> Path:
        return _step_path(self._folder, step)

    def latest(self) -> int | None:
        return self._world.on_first(lambda: max(saved_steps(self._folder), default=None))

    def save(self, step: int, state: dict[str, Any], notes: bytes = b"{}") -> None:
        path, world = self.path(step), self._world

        def start() -> Path:
            with writing(path):
                return saving.enter_context(replacing(path))

        def complete() -> None:
            with writing(path):
                (new / NOTES).write_bytes(notes)
                (new / IDENTITY).write_bytes(msgspec.json.encode(self._identity))
                seal(new)
                saving.close()

        with ExitStack() as saving:
            new = world.on_first(start)
            writer = _Writer(new, per_thread_copy_ahead=0)  # or CPU ranks, too, would open a GPU
            try:
                options: Any = {"planner": _Pieces(), "process_group": world.host_group}
                dcp.save(flatten(state), storage_writer=writer, **options)
            except dcp.CheckpointException as failure:
                # torch.save reports a full disk as a wrong position.
                full = world.on_first(lambda: shutil.disk_usage(self._folder).free < 2**20)
                cause = "the disk is full" if full else _cause_of(failure)
                raise cannot_write(path, cause) from None
            world.on_first(complete)

    def check(self, step: int) -> None:
        self._world.on_first(lambda: _check(self.path(step), self._identity))

    def load(self, step: int, state: dict[str, Any]) -> bytes:
        """Fill `state` in place, and return the notes."""
        self.check(step)
        with self.reading(step) as path:
            read(path, state)
            notes = (path / NOTES).read_bytes()
            msgspec.json.decode(notes)
        return notes

    @contextmanager
    def reading(self, step: int) -> Iterator[Path]:
        """An error in the block, on any rank, is raised on all. It may hold no collective."""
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
                for step in set(saved_steps(self._folder)).difference(steps):
                    remove(self.path(step))
            # The run's lock keeps other writers out, so any scratch here is a killed job's.
            for path in self._folder.glob("*scratch-*"):
                shutil.rmtree(path, ignore_errors=True)

        self._world.on_first(prune)


def best_model(folder: RunFolder, world: World) -> tuple[Checkpoints, int]:
    """A run's models, and the step of its best."""
    return Checkpoints(folder.models, world, folder.identity()), world.on_first(folder.best_step)


def best_model_path(folder: RunFolder) -> Path:
    """For a process that reads it alone."""
    path = _step_path(folder.models, folder.best_step())
    _check(path, folder.identity())
    return path


def _step_path(folder: Path, step: int) -> Path:
    return folder / f"step-{step:09d}"


def seal(path: Path) -> None:
    files = {file.name: sha256(file, SEALED_BYTES) for file in path.iterdir() if file.name != SEAL}
    (path / SEAL).write_bytes(msgspec.json.encode(files))


def _check(path: Path, identity: Identity | None) -> None:
    """Refuse a checkpoint that is missing, another run's, or mixed from several."""
    with loading(path):
        stored = msgspec.json.decode((path / IDENTITY).read_bytes(), type=Identity | None)
        if identity not in (None, stored):
            raise ValueError("it belongs to a run with other data, settings or format version")
        if stored and stored.format_version > 1:
            for name, recorded in msgspec.json.decode((path / SEAL).read_bytes()).items():
                if sha256(path / name, SEALED_BYTES) != recorded:
                    raise ValueError(f"{name} is damaged, or from another checkpoint")


@contextmanager
def loading(path: Path) -> Iterator[None]:
    try:
        yield
    except (Exception, dcp.CheckpointException) as error:  # damaged files raise all sorts
        raise UserError(f"Cannot load {path}: {_cause_of(error)}") from None


def _cause_of(error: BaseException) -> str:
    if isinstance(error, dcp.CheckpointException):
        error, _ = error.failures[min(error.failures)]
    return str(error).partition("\n")[0] or type(error).__name__


def flatten(state: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    """The tensors of nested dictionaries, by the names under which they are stored."""
    flat: dict[str, Any] = {}
    for key, value in state.items():
        name = prefix + key
        flat |= flatten(value, f"{name}.") if isinstance(value, Mapping) else {name: value}
    return flat


def local_rows(table: ShardedTensor) -> tuple[int, Tensor]:
    """The first row that this rank holds, and its rows."""
    (shard,) = table.local_shards()
    return shard.metadata.shard_offsets[0], shard.tensor.detach()


def read(folder: Path, state: dict[str, Any], prefix: str = "") -> None:
    """Fill this rank's part of `state`, which must match all that is stored under `prefix`."""
    flat, reader = flatten(state, prefix), _Reader(folder)
    stored = {
        name for name in reader.read_metadata().state_dict_metadata if name.startswith(prefix)
    }
    if odd := sorted(stored ^ flat.keys()):
        raise ValueError(f"it {'has an unknown' if odd[0] in stored else 'lacks the'} {odd[0]}")
    dcp.load(flat, storage_reader=reader, no_dist=True)


def stored_pieces(folder: Path, name: str) -> tuple[torch.Size, list[ChunkStorageMetadata]]:
    """A stored table's shape, and where its pieces lie in it."""
    table: Any = _Reader(folder).read_metadata().state_dict_metadata[name]
    return table.size, table.chunks


def read_piece(folder: Path, name: str, piece: ChunkStorageMetadata) -> Tensor:
    reader = _Reader(folder)
    return reader.piece(reader.read_metadata().storage_data[MetadataIndex(name, piece.offsets)])


class _Pieces(dcp.DefaultSavePlanner):
    def create_local_plan(self) -> dcp.SavePlan:
        plan = super().create_local_plan()
        self.plan = replace(plan, items=[piece for item in plan.items for piece in self._cut(item)])
        return self.plan

    def resolve_data(self, write_item: dcp.WriteItem) -> Any:
        if not isinstance(table := self.state_dict[write_item.index.fqn], ShardedTensor):
            return super().resolve_data(write_item)
        assert write_item.tensor_data is not None
        (first, rows), piece = local_rows(table), write_item.tensor_data.chunk
        return rows.narrow(0, piece.offsets[0] - first, piece.sizes[0])

    def _cut(self, item: dcp.WriteItem) -> Iterator[dcp.WriteItem]:
        if not isinstance(self.state_dict[item.index.fqn], ShardedTensor):
            yield item
            return
        data = item.tensor_data
        assert data is not None
        (first, *corner), (rows, *widths) = data.chunk.offsets, data.chunk.sizes
        step = max(PIECE_BYTES // (data.properties.dtype.itemsize * math.prod(widths)), 1)
        for start in range(0, rows, step):
            piece = ChunkStorageMetadata(
                torch.Size([first + start, *corner]), torch.Size([min(step, rows - start), *widths])
            )
            index = MetadataIndex(item.index.fqn, piece.offsets)
            yield replace(item, index=index, tensor_data=replace(data, chunk=piece))


class _Writer(dcp.FileSystemWriter):
    def storage_meta(self) -> None:
        """It would record the folder's path, and run folders get shared."""


class _Reader(dcp.FileSystemReader):
    def read_metadata(self, *args: Any, **kwargs: Any) -> dcp.Metadata:
        with Path(self.path, ".metadata").open("rb") as file:
            index = _IndexUnpickler(file).load()
        for name, stored in index.state_dict_metadata.items():
            if not _is_covered(stored):
                raise ValueError(f"its index is damaged at {name}")
        return index

    def read_data(self, plan: dcp.LoadPlan, planner: dcp.LoadPlanner) -> Future[None]:
        for item in plan.items:
            piece = self.piece(self.storage_data[item.storage_index])
            spans = zip(item.storage_offsets, item.lengths, strict=True)
            wanted = piece[tuple(slice(start, start + length) for start, length in spans)]
            planner.resolve_tensor(item).detach().copy_(wanted)
        done: Future[None] = Future()
        done.set_result(None)
        return done

    def piece(self, place: Any) -> Tensor:
        """Each piece is a zip archive, whose checksums torch writes but never checks."""
        with Path(self.path, place.relative_path).open("rb") as file:
            file.seek(place.offset)
            stored = io.BytesIO(file.read(place.length))
        with zipfile.ZipFile(stored) as archive:
            if archive.testzip() is not None:
                raise ValueError(f"{place.relative_path} is damaged: a checksum is wrong")
        stored.seek(0)
        return torch.load(stored, map_location="cpu", weights_only=True)


def _is_covered(stored: dcp.TensorStorageMetadata) -> bool:
    """Whether the pieces are consecutive ranges of whole rows. torch would leave a gap unfilled."""
    row = 0
    for piece in sorted(stored.chunks, key=lambda piece: piece.offsets):
        if piece.offsets[:1] not in ((), (row,)) or any(piece.offsets[1:]):
            return False
        row += math.prod(piece.sizes[:1])
    return sum(piece.sizes.numel() for piece in stored.chunks) == stored.size.numel()


class _IndexUnpickler(pickle.Unpickler):
    """The index is a pickle. This keeps someone else's run folder from running code."""

    def find_class(self, module: str, name: str) -> Any:
        if module == "torch" and isinstance(dtype := vars(torch).get(name), torch.dtype):
            return dtype
        if module == dcp.Metadata.__module__ and "." not in name:
            found = super().find_class(module, name)
            if getattr(found, "__module__", None) == module:
                return found
        if f"{module}.{name}" in (
            "torch.Size",
            "torch.serialization._get_layout",
            "torch.distributed.checkpoint.filesystem._StorageInfo",
        ):
            return super().find_class(module, name)
        raise pickle.UnpicklingError(f"its index names {module}.{name}")
