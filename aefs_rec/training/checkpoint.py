"""Checkpoints and models: `torch.distributed.checkpoint` folders, each whole or absent.

A tensor is stored in pieces of consecutive rows. Reading checks every piece, and runs no code from
the folder, neither of which `torch.distributed.checkpoint.load` promises.

A table of which few rows have changed is stored as those rows alone, on top of its *base*: its
initial rows, or an earlier save, whose files the folder holds as hard links.
"""

import io
import math
import os
import pickle
import shutil
import zipfile
from bisect import bisect_right
from collections.abc import Collection, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import msgspec
import torch
import torch.distributed.checkpoint as dcp
from torch import Tensor
from torch.distributed.checkpoint import planner
from torch.distributed.checkpoint.metadata import (
    ChunkStorageMetadata,
    MetadataIndex,
    TensorProperties,
)
from torchrec.distributed.types import ShardedTensor

from aefs_rec.config.run import Settings
from aefs_rec.distributed.store import BLOCK_ROWS
from aefs_rec.distributed.world import World
from aefs_rec.embedding.layout import InitialRows, RowLayout
from aefs_rec.errors import UserError
from aefs_rec.health import UsualUnknown
from aefs_rec.storage import cannot_write, remove, replacing, sha256, writing

NOTES, IDENTITY, SEAL = "notes.json", "run.json", "seal.json"
CHANGES, BASE, _INDEX = "changes.json", "base.", ".metadata"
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


class Changed(msgspec.Struct, frozen=True):
    """In `changes.json`: a tensor that is stored as its changed rows."""

    shape: tuple[int, ...]
    initial: InitialRows | None
    """Its base, unless the folder holds one. Without either, zeros."""


@dataclass
class Snapshot:
    """What one rank writes. Its tensors may be views of the model's."""

    tensors: dict[str, Tensor] = field(default_factory=dict)
    """Those that all ranks have, and this rank's changed rows."""
    shards: dict[str, tuple[int, int, Tensor]] = field(default_factory=dict)
    """Of a table: the number of all its rows, the first of this rank's, and those."""
    changed: dict[str, Changed] = field(default_factory=dict)
    base: Path | None = None
    """The save that the changes are on top of, or that has the same base."""

    def add_changes(self, name: str, piece: range, places: Tensor, rows: Tensor) -> None:
        """`places` count from the start of the piece."""
        key = _changes_key(name, piece)
        self.tensors |= {f"{key}.places": places.int(), f"{key}.rows": rows}


def _changes_key(name: str, piece: range) -> str:
    return f"changes.{name}.{piece.start}-{piece.stop}"


def pieces_of(first: int, rows: Tensor) -> list[range]:
    """A shard that starts at the row `first`, cut into `PIECE_BYTES`."""
    step = max(PIECE_BYTES // (rows.dtype.itemsize * math.prod(rows.shape[1:])), 1)
    return [range(first, first + len(rows))[at : at + step] for at in range(0, len(rows), step)]


class _Tensors:
    """The files of one `torch.distributed.checkpoint.save`, whose names may have a prefix."""

    def __init__(self, folder: Path, prefix: str = "") -> None:
        self._folder, self._prefix = folder, prefix
        with (folder / f"{prefix}{_INDEX}").open("rb") as file:
            index = _IndexUnpickler(file).load()
        self.stored, self._places = index.state_dict_metadata, index.storage_data
        self._pieces: dict[str, list[range]] = {}

    def pieces(self, name: str) -> list[range]:
        if name not in self._pieces:
            stored = self.stored[name]
            chunks = [one for one in stored.chunks if one.sizes.numel()]
            whole = sum(one.sizes.numel() for one in chunks) == stored.size.numel()
            self._pieces[name] = _end_to_end(name, [*map(_span, chunks)], whole)
        return self._pieces[name]

    def rows(self, name: str, first: int = 0) -> Tensor:
        """Of one piece. It is a zip archive, whose checksums torch writes but never checks."""
        axes = len(self.stored[name].size)
        place = self._places[MetadataIndex(name, [first, *[0] * axes][:axes])]
        file_name = self._prefix + place.relative_path
        with (self._folder / file_name).open("rb") as file:
            file.seek(place.offset)
            stored = file.read(place.length)
        if zipfile.ZipFile(io.BytesIO(stored)).testzip() is not None:
            raise ValueError(f"{file_name} is damaged: a checksum is wrong")
        return torch.atleast_1d(torch.load(io.BytesIO(stored), "cpu", weights_only=True))


def _end_to_end(name: str, pieces: list[range], whole: bool) -> list[range]:
    pieces = sorted(pieces, key=lambda one: one.start)
    if not whole or [0, *(one.stop for one in pieces)][:-1] != [one.start for one in pieces]:
        raise ValueError(f"its index is damaged at {name}")
    return pieces


def _overlapping(pieces: list[range], span: range) -> Iterator[tuple[range, slice]]:
    """Those that hold rows of the span, and which of their rows those are."""
    for piece in pieces[bisect_right(pieces, span.start, key=lambda one: one.stop) :]:
        if piece.start >= span.stop or not span:
            return
        yield piece, slice(max(span.start - piece.start, 0), span.stop - piece.start)


class Checkpoint:
    """One step's folder, as one process reads it."""

    def __init__(self, folder: Path, step: int, identity: Identity) -> None:
        """Refuses one that is missing, another run's, or mixed from several."""
        self.step, self.path = step, _step_path(folder, step)
        with self._loading():
            if identity != msgspec.json.decode((self.path / IDENTITY).read_bytes(), type=Identity):
                raise ValueError("it belongs to a run with other data, settings or format version")
            sealed = identity.format_version > 1 or (self.path / SEAL).exists()
            files = msgspec.json.decode((self.path / SEAL).read_bytes()) if sealed else {}
            for name, recorded in files.items():
                if sha256(self.path / name, SEALED_BYTES) != recorded:
                    raise ValueError(f"{name} is damaged, or from another checkpoint")
            self.notes = (self.path / NOTES).read_bytes()
            msgspec.json.decode(self.notes)
            changes = (self.path / CHANGES).read_bytes() if CHANGES in files else b"{}"
            self.changed = msgspec.json.decode(changes, type=dict[str, Changed])
            self.has_base = BASE + _INDEX in files

    def read(self, state: dict[str, Any], prefix: str = "") -> None:
        """Fill this rank's part of `state`, which must match all that is stored under `prefix`."""
        flat = flatten(state, prefix)
        with self._loading():
            stored = {name for name in self._shapes if name.startswith(prefix)}
            if odd := min(stored ^ flat.keys(), default=None):
                raise ValueError(f"it {'has an unknown' if odd in stored else 'lacks the'} {odd}")
        for name, tensor in flat.items():
            if (shape := self.shape(name)) != (wanted := tuple(tensor.size())):
                raise UserError(f"Cannot load {self.path}: {name} is {shape}, not {wanted}")
            first, own = local_rows(tensor)
            for rows in self._parts(name, range(first, first + len(own))):
                own[: len(rows)].copy_(rows)
                own = own[len(rows) :]

    def rows_of(self, name: str, span: range) -> Tensor:
        parts = list(self._parts(name, span))
        return parts[0] if len(parts) == 1 else torch.cat(parts)

    def changed_rows(self, name: str, span: range) -> Iterator[Tensor]:
        """The numbers of those that are stored on top of the base, counted within the span."""
        for piece, _ in _overlapping(self.pieces(name), span):
            with self._loading():
                rows = self._own.rows(f"{_changes_key(name, piece)}.places").long()
            rows += piece.start - span.start
            yield rows[(rows >= 0) & (rows < len(span))]

    def holds(self, name: str) -> bool:
        with self._loading():
            return name in self._shapes

    def shape(self, name: str) -> tuple[int, ...]:
        with self._loading():
            return self._shapes[name]

    def pieces(self, name: str) -> list[range]:
        """The rows of each, from the tensor's first to its last."""
        with self._loading():
            return self._changed_pieces[name] if name in self.changed else self._own.pieces(name)

    def _parts(self, name: str, span: range) -> Iterator[Tensor]:
        for piece, part in _overlapping(self.pieces(name), span):
            with self._loading():
                changed = name in self.changed
                rows = self._patched(name, piece) if changed else self._own.rows(name, piece.start)
            yield rows[part]

    def _patched(self, name: str, piece: range) -> Tensor:
        shape, initial = msgspec.structs.astuple(self.changed[name])
        if self.has_base:
            parts = _overlapping(self._base.pieces(name), piece)
            rows = torch.cat([self._base.rows(name, one.start)[part] for one, part in parts])
        else:
            rows = torch.zeros(len(piece), *shape[1:])
            for at in range(0, len(piece), BLOCK_ROWS) if initial and initial.bound else ():
                block = rows[at : at + BLOCK_ROWS, : initial.width]
                ids = RowLayout.of(shape[0]).ids_at(piece.start + at, len(block))
                block.copy_(torch.from_numpy(initial(ids)))
        key = _changes_key(name, piece)
        rows[self._own.rows(f"{key}.places")] = self._own.rows(f"{key}.rows")
        return rows

    @cached_property
    def _own(self) -> _Tensors:
        return _Tensors(self.path)

    @cached_property
    def _base(self) -> _Tensors:
        return _Tensors(self.path, BASE)

    @cached_property
    def _shapes(self) -> dict[str, tuple[int, ...]]:
        stored = self._own.stored.items()
        plain = {name: tuple(one.size) for name, one in stored if not name.startswith("changes.")}
        return plain | {name: one.shape for name, one in self.changed.items()}

    @cached_property
    def _changed_pieces(self) -> dict[str, list[range]]:
        found: dict[str, list[range]] = {name: [] for name in self.changed}
        for key in self._own.stored:
            if key.startswith("changes.") and key.endswith(".places"):
                name, span, _ = key.removeprefix("changes.").rsplit(".", 2)
                found[name].append(range(*map(int, span.split("-"))))
        return {
            name: _end_to_end(name, pieces, sum(map(len, pieces)) == self.changed[name].shape[0])
            for name, pieces in found.items()
        }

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

    def path(self, step: int) -> Path:
        return _step_path(self._folder, step)

    def save(self, step: int, snapshot: Snapshot, notes: bytes) -> None:
        path, world = self.path(step), self._world

        def start() -> Path:
            with writing(path):
                return saving.enter_context(replacing(path))

        def complete() -> None:
            with writing(path):
                (new / NOTES).write_bytes(notes)
                (new / IDENTITY).write_bytes(msgspec.json.encode(self._identity))
                if snapshot.changed:
                    (new / CHANGES).write_bytes(msgspec.json.encode(snapshot.changed))
                    _link_base(snapshot.base, new)
                seal(new)
                saving.close()

        with ExitStack() as saving:
            new = world.on_first(start)
            writer = _Writer(new, per_thread_copy_ahead=0)  # or CPU ranks, too, would open a GPU
            try:
                options: Any = {"planner": _Pieces(snapshot), "process_group": world.host_group}
                dcp.save(snapshot.tensors, storage_writer=writer, **options)
            except dcp.CheckpointException as failure:
                cause = _first_line(failure.failures[min(failure.failures)][0])
                # torch.save reports a full disk as a wrong position.
                full = world.on_first(lambda: shutil.disk_usage(self._folder).free < 2**20)
                raise cannot_write(path, "the disk is full" if full else cause) from None
            world.on_first(complete)

    def check(self, step: int) -> Checkpoint:
        return self._world.on_first(lambda: Checkpoint(self._folder, step, self._identity))

    def load(self, step: int, state: dict[str, Any]) -> Checkpoint:
        """Fill `state` in place."""
        checkpoint = self.check(step)
        self._world.on_each(lambda: checkpoint.read(state))
        return checkpoint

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


def _link_base(earlier: Path | None, folder: Path) -> None:
    """Each folder so stays whole by itself, whichever others are deleted."""
    if earlier is None:
        return
    patterns = [f"{BASE}*"] if (earlier / CHANGES).exists() else ["*.distcp", _INDEX]
    if not (files := [file for pattern in patterns for file in earlier.glob(pattern)]):
        raise FileNotFoundError(f"{earlier}, on which it builds, is gone")
    for file in files:
        link = folder / (BASE + file.name.removeprefix(BASE))
        try:
            os.link(file, link)
        except OSError:  # a file system without hard links
            shutil.copyfile(file, link)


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


def local_bytes(state: dict[str, Any]) -> int:
    """Of this rank's shards."""
    sharded = (one for one in flatten(state).values() if isinstance(one, ShardedTensor))
    return sum(shard.tensor.nbytes for one in sharded for shard in one.local_shards())


def _span(piece: ChunkStorageMetadata) -> range:
    return range(piece.offsets[0], piece.offsets[0] + piece.sizes[0]) if piece.sizes else range(1)


class _Pieces(dcp.DefaultSavePlanner):
    """Adds the snapshot's shards, piece by piece."""

    def __init__(self, snapshot: Snapshot) -> None:
        super().__init__()
        self._shards = snapshot.shards

    def create_local_plan(self) -> dcp.SavePlan:
        plan, items = super().create_local_plan(), []
        for name, (total, first, rows) in self._shards.items():
            widths, properties = rows.shape[1:], TensorProperties(rows.dtype)
            for piece in pieces_of(first, rows):
                corner = torch.Size([piece.start, *[0] * len(widths)])
                chunk = ChunkStorageMetadata(corner, torch.Size([len(piece), *widths]))
                data = planner.TensorWriteData(chunk, properties, torch.Size([total, *widths]))
                index, kind = MetadataIndex(name, corner), planner.WriteItemType.SHARD
                items.append(dcp.WriteItem(index, kind, tensor_data=data))
        self.plan = replace(plan, items=plan.items + items)
        return self.plan

    def resolve_data(self, write_item: Any) -> Any:
        if write_item.index.fqn not in self._shards:
            return super().resolve_data(write_item)
        _, first, rows = self._shards[write_item.index.fqn]
        piece = _span(write_item.tensor_data.chunk)
        return rows[piece.start - first : piece.stop - first]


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
