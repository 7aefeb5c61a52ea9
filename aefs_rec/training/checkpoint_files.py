"""`torch.distributed.checkpoint`'s files, written in small pieces and read strictly."""

import io
import math
import pickle
import warnings
import zipfile
from collections.abc import Iterator, Mapping
from dataclasses import replace
from pathlib import Path
from typing import IO, Any

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import Tensor
from torch.distributed._shard.sharded_tensor import ShardedTensor
from torch.distributed.checkpoint.metadata import ChunkStorageMetadata, MetadataIndex
from torch.distributed.checkpoint.planner_helpers import create_read_items_for_chunk_list

PIECE_BYTES = 32 * 2**20
"""A stored piece is read whole, so this is the memory that saving and loading add."""

# TorchRec hands out its shards as ShardedTensor, which torch would like to see replaced.
warnings.filterwarnings("ignore", message=".*ShardedTensor.*", category=FutureWarning)
warnings.filterwarnings("ignore", message=".*assuming the intent is to load in a single process")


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


def write(folder: Path, state: dict[str, Any], group: dist.ProcessGroup) -> None:
    writer = _Writer(folder, per_thread_copy_ahead=0)  # or CPU ranks, too, would open a GPU
    dcp.save(flatten(state), storage_writer=writer, planner=_Pieces(), process_group=group)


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
    rows = torch.empty(piece.sizes)
    dcp.load({name: rows}, storage_reader=_Reader(folder), planner=_OnePiece(piece), no_dist=True)
    return rows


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


class _OnePiece(dcp.DefaultLoadPlanner):
    def __init__(self, piece: ChunkStorageMetadata) -> None:
        super().__init__()
        self._piece = piece

    def create_local_plan(self) -> dcp.LoadPlan:
        assert self.metadata is not None
        (name,) = self.state_dict
        table: Any = self.metadata.state_dict_metadata[name]
        return dcp.LoadPlan(create_read_items_for_chunk_list(name, table, [self._piece]))

    def lookup_tensor(self, index: MetadataIndex) -> Tensor:
        return self.state_dict[index.fqn]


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

    def _slice_file(self, file: IO[bytes], sinfo: Any) -> IO[bytes]:
        """Each piece is a zip archive, whose checksums torch writes but never checks."""
        piece = io.BytesIO(super()._slice_file(file, sinfo).read())
        with zipfile.ZipFile(piece) as archive:
            if archive.testzip() is not None:
                raise ValueError(f"{sinfo.relative_path} is damaged: a checksum is wrong")
        piece.seek(0)
        return piece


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
