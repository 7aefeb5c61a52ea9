"""A bundle's files, and the checks that they are whole, belong together and can be read here."""

from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any, Self, TypeVar

import msgspec
import numpy as np
import torch
from msgspec import Struct
from numpy.typing import NDArray
from safetensors import SafetensorError, safe_open
from torch import Tensor

from aefs_rec.config.model import ModelConfig
from aefs_rec.config.section import Dtype
from aefs_rec.embedding.layout import InitialRows, RowLayout
from aefs_rec.errors import UserError
from aefs_rec.health import UsualUnknown
from aefs_rec.storage import sha256, write_json

T = TypeVar("T")
VERSION = 3
MANIFEST, DESCRIPTION, DENSE = "bundle.json", "model.json", "dense.safetensors"
ENCODER = ("encoder.json", "vocabularies.parquet")
ONNX, SHORTLIST = "model.onnx", "shortlist.safetensors"
TABLES = {name: f"{name}.safetensors" for name in ("main", "aux", "wide")}
MODEL_FILES = {MANIFEST, DESCRIPTION, DENSE, *ENCODER, *TABLES.values()}


class BundleError(UserError):
    """A bundle that is damaged, mismatched or too new."""


class TableLayout(RowLayout, frozen=True, forbid_unknown_fields=True):
    initial: InitialRows
    """Gives the rows that the file leaves out."""


class Description(Struct, frozen=True, forbid_unknown_fields=True):
    model: ModelConfig
    seed: int
    tables: dict[str, TableLayout]
    unknown: dict[str, UsualUnknown] = {}
    warnings: list[str] = []

    @classmethod
    def load(cls, path: Path) -> Self:
        return msgspec.json.decode(path.read_bytes(), type=cls)


class _Entry(Struct, frozen=True):
    bytes: int
    sha256: str


class _Manifest(Struct):
    version: int
    files: Any = None
    """Each file's `_Entry`, in the versions so far."""


def is_bundle(path: Path) -> bool:
    """Also true of one that has lost its manifest, so that the error names what is missing."""
    return any((path / name).is_file() for name in (MANIFEST, DENSE))


def seal(folder: Path) -> None:
    """Write the manifest of all files in the folder."""
    files = {
        path.name: _Entry(path.stat().st_size, sha256(path))
        for path in sorted(folder.iterdir())
        if path.name != MANIFEST
    }
    write_json(folder / MANIFEST, _Manifest(VERSION, files))


class Bundle:
    def __init__(self, folder: Path, verify: bool = True) -> None:
        """Without `verify`, files are checked by their sizes alone."""
        self.folder, self._verify = folder, verify
        if not is_bundle(folder):
            raise BundleError(f"{folder} is not a bundle. `aefs export` makes one from a run.")
        try:
            manifest = msgspec.json.decode((folder / MANIFEST).read_bytes(), type=_Manifest)
            if (version := manifest.version) > VERSION:
                raise self._too_new(f"it has format version {version}, not {VERSION} or older")
            self.entries = msgspec.convert(manifest.files, dict[str, _Entry])
        except (OSError, msgspec.DecodeError) as error:
            raise self.damaged(MANIFEST, f"cannot be read: {error}") from None

    def file(self, name: str) -> Path:
        """The path of a file, once it has been checked."""
        path, entry = self.folder / name, self.entries.get(name)
        if entry is None:
            raise self.damaged(MANIFEST, f"does not list {name}")
        try:
            if (size := path.stat().st_size) != entry.bytes:
                raise self.damaged(name, f"has {size:,} bytes, not {entry.bytes:,}")
            if self._verify and sha256(path) != entry.sha256:
                raise self.damaged(name, "does not have its recorded checksum")
        except OSError as error:
            raise self.damaged(name, f"cannot be read: {error.strerror}") from None
        return path

    def read(self, name: str, read: Callable[..., T], *arguments: object) -> T:
        """`read(path, *arguments)`, for a file that has been checked."""
        try:
            return read(self.file(name), *arguments)
        except msgspec.ValidationError as error:
            raise self._too_new(f"in {name}, {error}") from None
        except (SafetensorError, RuntimeError, ValueError, KeyError) as error:
            problem = " ".join(str(error).split())[:300]
            raise self.damaged(name, f"does not fit the model: {problem}") from None

    def damaged(self, name: str, problem: str) -> BundleError:
        return BundleError(
            f"The bundle {self.folder} is damaged, or mixes files of different exports: "
            f"{name} {problem}. Copy or export it again."
        )

    def _too_new(self, sign: str) -> BundleError:
        return BundleError(
            f"The bundle {self.folder} is from a newer aefs-rec: {sign}. Upgrade aefs-rec."
        )


_HEADER_BYTES = 256
_SCALE_BYTES = 4
_TYPE_NAMES = {"float32": "F32", "float16": "F16", "int8": "I8"}


def stored_dtype(dtype: Dtype, width: int) -> Dtype:
    """An int8 row no wider than its scale would be no smaller than a float16 one."""
    return "float16" if dtype == "int8" and width <= _SCALE_BYTES else dtype


def write_table(
    path: Path,
    layout: TableLayout,
    dtype: Dtype,
    pieces: Iterable[tuple[NDArray[np.int64], NDArray[np.float32]]],
) -> int:
    """`pieces` are ascending places and their rows. Returns the number of rows.

    The library's writer wants whole tensors in memory, so the header is written here, last.
    """
    width, count = layout.initial.width, 0
    kept = np.zeros(-(-layout.places // 64) * 8, np.uint8)
    with path.open("wb") as file:
        start = file.seek(_HEADER_BYTES + len(kept))
        for places, rows in pieces:
            np.bitwise_or.at(kept, places >> 3, (1 << (places & 7)).astype(np.uint8))
            file.write(as_stored(rows, dtype).data)
            count += len(rows)
        header = {
            "kept": {"dtype": "U8", "shape": [len(kept)], "data_offsets": [0, len(kept)]},
            "rows": {
                "dtype": _TYPE_NAMES[dtype],
                "shape": [count, width + _SCALE_BYTES * (dtype == "int8")],
                "data_offsets": [len(kept), len(kept) + file.tell() - start],
            },
        }
        file.seek(0)
        file.write((_HEADER_BYTES - 8).to_bytes(8, "little"))
        file.write(msgspec.json.encode(header).ljust(_HEADER_BYTES - 8))
        file.write(kept.data)
    return count


def as_stored(rows: NDArray[np.float32], dtype: Dtype) -> NDArray:
    if dtype != "int8":
        return rows.astype(dtype)
    scales = np.maximum(np.abs(rows).max(1, keepdims=True) / 127, np.finfo(np.float32).tiny)
    return np.hstack([np.rint(rows / scales).astype(np.int8), scales.view(np.int8)])


class Table:
    """A table's safetensors file, written piece by piece and read through a memory map.

    `kept` has a bit for each place, and `rows` a row for each bit that is set. An int8 row is its
    values followed by its scale, a float32.

    Called with ids, it gives their rows as float32. Only those are read from the disk.
    """

    def __init__(self, path: Path, layout: TableLayout) -> None:
        self._layout = layout
        with safe_open(path, "pt") as file:  # Its torch tensors are views of the map.
            self._kept = file.get_tensor("kept").numpy().view(np.uint64)
            self._rows = file.get_tensor("rows").numpy()
        counts = np.bitwise_count(self._kept).astype(np.int64)
        self._last_before = counts.cumsum() - counts - 1
        width = self._rows.shape[1] - _SCALE_BYTES * (self._rows.dtype == np.int8)
        expected = -(-layout.places // 64), counts.sum(), layout.initial.width
        if (len(counts), len(self._rows), width) != expected:
            raise ValueError("its shape is not the model's")

    def __call__(self, ids: NDArray[np.int64]) -> Tensor:
        layout = self._layout
        if not len(self._rows):
            return torch.from_numpy(layout.initial(ids))
        places = layout.place_of(ids)
        words = places >> 6
        # The place's own bit moves to the top, and the bits of later places fall off.
        up_to = self._kept.take(words) << (~places & 63).view(np.uint64)
        at = self._last_before.take(words) + np.bitwise_count(up_to)
        rows = as_float32(self._rows.take(at, axis=0))
        (left_out,) = (up_to.view(np.int64) >= 0).nonzero()
        if len(left_out):
            rows[left_out] = layout.initial(ids.take(left_out))
        return torch.from_numpy(rows)


def as_float32(stored: NDArray) -> NDArray[np.float32]:
    if stored.dtype == np.int8:
        rows = stored[:, :-_SCALE_BYTES].astype(np.float32)
        rows *= stored[:, -_SCALE_BYTES:].view(np.float32)
        return rows
    # torch widens float16 many times as fast as NumPy does.
    return stored if stored.dtype == np.float32 else torch.from_numpy(stored).float().numpy()
