"""Checkpoints and models: `torch.distributed.checkpoint` folders, each whole or absent.

A tensor is stored in pieces of consecutive rows. Reading checks every piece, and runs no code from
the folder, neither of which `torch.distributed.checkpoint.load` promises.
"""

import io
import math
import pickle
import shutil
import zipfile
from collections.abc import Collection, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any

import msgspec
import torch
import torch.distributed.checkpoint as dcp
from torch import Tensor
from torch.distributed.checkpoint.metadata import ChunkStorageMetadata, MetadataIndex
from torchrec.distributed.types import ShardedTensor

from aefs_rec.config.run import Settings
from aefs_rec.distributed.world import World
from aefs_rec.errors import UserError
from aefs_rec.metrics import UsualUnknown
from aefs_rec.storage import cannot_write, remove, replacing, sha256, writing

NOTES, IDENTITY, SEAL = "notes.json", "run.json", "seal.json"
SEALED_BYTES = 2**20
"""Pieces have checksums of their own, so a file's end is enough to tell it from another save's."""
PIECE_BYTES = 32 * 2**20
"""A stored piece is read whole, so this is the memory that saving and loading add."""


class Identity(msgspec.Struct, frozen=True, omit_defaults=True):
    """`run.json`. Each checkpoint and model holds a copy. Version 1 has the first two keys only."""

    format_version: int
    data_fingerprint: str
    """Of the vocabularies, the fitted transforms and every encoded row."""
    encoder: dict[str, str] = {}
    """The SHA-256 of each file in `encoder/`."""
    settings: Settings = {}
    """`[model]` and `[train]`, as `config.toml` lists them: later defaults play no part."""
    unknown: dict[str, UsualUnknown] = {}
    """By field."""


class Checkpoint:
    """One step's folder, as one process reads it."""

    def __init__(self, folder: Path, step: int, identity: Identity) -> None:
        """Refuses one that is missing, another run's, or mixed from several."""
        self.step, self.path = step, _step_path(folder, step)
        with self._loading():
            if identity != msgspec.json.decode((self.path / IDENTITY).read_bytes(), type=Identity):
                raise ValueError("it belongs to a run with other data, settings or format version")
            if identity.format_version > 1:
                for name, recorded in msgspec.json.decode((self.path / SEAL).read_bytes()).items():
                    if sha256(self.path / name, SEALED_BYTES) != recorded:
                        raise ValueError(f"{name} is damaged, or from another checkpoint")
            self.notes = (self.path / NOTES).read_bytes()
            msgspec.json.decode(self.notes)

    def read(self, state: dict[str, Any], prefix: str = "") -> None:
        """Fill this rank's part of `state`, which must match all that is stored under `prefix`."""
        flat = flatten(state, prefix)
        with self._loading():
            stored = {name for name in self._index.state_dict_metadata if name.startswith(prefix)}
            if odd := min(stored ^ flat.keys(), default=None):
                raise ValueError(f"it {'has an unknown' if odd in stored else 'lacks the'} {odd}")
        for name, tensor in flat.items():
            if (shape := self.shape(name)) != (wanted := tuple(tensor.size())):
                raise UserError(f"Cannot load {self.path}: {name} is {shape}, not {wanted}")
            first, own = local_rows(tensor)
            for start, rows in self._parts(name, range(first, first + len(own))):
                own[start - first :][: len(rows)].copy_(rows)

    def rows_of(self, name: str, span: range) -> Tensor:
        parts = [rows for _, rows in self._parts(name, span)]
        return parts[0] if len(parts) == 1 else torch.cat(parts)

    def _parts(self, name: str, span: range) -> Iterator[tuple[int, Tensor]]:
        """The rows that each piece has of a span, and the number of the first."""
        for piece in self.pieces(name):
            start, stop = _span(piece)
            low, high = max(start, span.start), min(stop, span.stop)
            if low < high:
                yield low, self.rows(name, piece)[low - start : high - start]

    def holds(self, name: str) -> bool:
        with self._loading():
            return name in self._index.state_dict_metadata

    def shape(self, name: str) -> tuple[int, ...]:
        with self._loading():
            return tuple(self._index.state_dict_metadata[name].size)

    def pieces(self, name: str) -> list[ChunkStorageMetadata]:
        """Where a tensor's pieces lie in it, from its first row to its last."""
        with self._loading():
            stored = self._index.state_dict_metadata[name]
            pieces = sorted((one for one in stored.chunks if one.sizes.numel()), key=_span)
            edges = [0, *(edge for one in pieces for edge in _span(one))]
            whole = sum(one.sizes.numel() for one in pieces) == stored.size.numel()
            if not whole or edges[:-1:2] != edges[1::2]:  # each starts where the one before stops
                raise ValueError(f"its index is damaged at {name}")
        return pieces

    def rows(self, name: str, piece: ChunkStorageMetadata) -> Tensor:
        """Each piece is a zip archive, whose checksums torch writes but never checks."""
        with self._loading():
            place = self._index.storage_data[MetadataIndex(name, piece.offsets)]
            with (self.path / place.relative_path).open("rb") as file:
                file.seek(place.offset)
                stored = file.read(place.length)
            if zipfile.ZipFile(io.BytesIO(stored)).testzip() is not None:
                raise ValueError(f"{place.relative_path} is damaged: a checksum is wrong")
            return torch.atleast_1d(torch.load(io.BytesIO(stored), "cpu", weights_only=True))

    @cached_property
    def _index(self) -> Any:
        with (self.path / ".metadata").open("rb") as file:
            return _IndexUnpickler(file).load()

    @contextmanager
    def _loading(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:  # damaged files raise all sorts
            raise UserError(f"Cannot load {self.path}: {_first_line(error)}") from None


class Checkpoints:
    """A run's checkpoints, or its models. Each rank writes and reads its own shards. Collective."""

    def __init__(self, folder: Path, world: World, identity: Identity) -> None:
        self._folder, self._world, self._identity = folder, world, identity

    def latest(self) -> int | None:
        return self._world.on_first(lambda: max(saved_steps(self._folder), default=None))

    def save(self, step: int, state: dict[str, Any], notes: bytes = b"{}") -> None:
        path, world = _step_path(self._folder, step), self._world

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
                cause = _first_line(failure.failures[min(failure.failures)][0])
                # torch.save reports a full disk as a wrong position.
                full = world.on_first(lambda: shutil.disk_usage(self._folder).free < 2**20)
                raise cannot_write(path, "the disk is full" if full else cause) from None
            world.on_first(complete)

    def check(self, step: int) -> Checkpoint:
        return self._world.on_first(lambda: Checkpoint(self._folder, step, self._identity))

    def load(self, step: int, state: dict[str, Any]) -> bytes:
        """Fill `state` in place, and return the notes."""
        checkpoint = self.check(step)
        self._world.on_each(lambda: checkpoint.read(state))
        return checkpoint.notes

    def keep_only(self, steps: Collection[int | None]) -> None:
        def prune() -> None:
            with writing(self._folder):
                for step in set(saved_steps(self._folder)).difference(steps):
                    remove(_step_path(self._folder, step))
            # The run's lock keeps other writers out, so any scratch here is a killed job's.
            for path in self._folder.glob("*scratch-*"):
                shutil.rmtree(path, ignore_errors=True)

        self._world.on_first(prune)


def saved_steps(folder: Path) -> list[int]:
    """Of the checkpoints or the models in `folder`, in ascending order."""
    names = (path.name.removeprefix("step-") for path in folder.glob("step-*"))
    return sorted(int(name) for name in names if name.isdecimal())


def _step_path(folder: Path, step: int) -> Path:
    return folder / f"step-{step:09d}"


def seal(path: Path) -> None:
    files = {file.name: sha256(file, SEALED_BYTES) for file in path.iterdir() if file.name != SEAL}
    (path / SEAL).write_bytes(msgspec.json.encode(files))


def _first_line(error: BaseException) -> str:
    return str(error).partition("\n")[0] or type(error).__name__


def flatten(state: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    """The tensors of nested dictionaries, by the names under which they are stored."""
    flat: dict[str, Any] = {}
    for key, value in state.items():
        name = prefix + key
        flat |= flatten(value, f"{name}.") if isinstance(value, Mapping) else {name: value}
    return flat


def local_rows(tensor: Tensor | ShardedTensor) -> tuple[int, Tensor]:
    """The first row that this rank holds, and a view of its rows. A scalar is one row."""
    if not isinstance(tensor, ShardedTensor):
        return 0, torch.atleast_1d(tensor.detach())
    (shard,) = tensor.local_shards()
    return shard.metadata.shard_offsets[0], shard.tensor.detach()


def _span(piece: ChunkStorageMetadata) -> tuple[int, int]:
    """Its first row, and the one after its last."""
    return (piece.offsets[0], piece.offsets[0] + piece.sizes[0]) if piece.sizes else (0, 1)


class _Pieces(dcp.DefaultSavePlanner):
    """Cuts each shard of a table into pieces of `PIECE_BYTES`."""

    def create_local_plan(self) -> dcp.SavePlan:
        plan = super().create_local_plan()
        self.plan = replace(plan, items=[piece for item in plan.items for piece in self._cut(item)])
        return self.plan

    def resolve_data(self, write_item: Any) -> Any:
        if not isinstance(table := self.state_dict[write_item.index.fqn], ShardedTensor):
            return super().resolve_data(write_item)
        (first, rows), (start, stop) = local_rows(table), _span(write_item.tensor_data.chunk)
        return rows[start - first : stop - first]

    def _cut(self, item: Any) -> Iterator[dcp.WriteItem]:
        if not isinstance(self.state_dict[item.index.fqn], ShardedTensor):
            yield item
            return
        data = item.tensor_data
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
