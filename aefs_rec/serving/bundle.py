"""A bundle's files, and the checks that they are whole, belong together and can be read here."""

import hashlib
from collections.abc import Collection
from pathlib import Path

import msgspec
from msgspec import Struct

from aefs_rec.config.model import ModelConfig
from aefs_rec.errors import UserError
from aefs_rec.features.initial_rows import InitialRows

VERSION = 1
MANIFEST, DESCRIPTION, DENSE = "bundle.json", "model.json", "dense.safetensors"
ENCODER = ("encoder.json", "vocabularies.parquet")
CATALOGUE, CATALOGUE_IDS = "catalogue.safetensors", ("users.parquet", "items.parquet")
ONNX = "model.onnx"
ALL_FILES = {
    *(MANIFEST, DESCRIPTION, DENSE, *ENCODER, "main.safetensors", "aux.safetensors"),
    *(CATALOGUE, *CATALOGUE_IDS, ONNX, f"{ONNX}.data"),
}


class BundleError(UserError):
    """A bundle that is damaged, mismatched or too new."""


class TableLayout(Struct, frozen=True, forbid_unknown_fields=True):
    """Id i has the place i * stride % places, as in training."""

    places: int
    stride: int
    initial: InitialRows
    """Gives the rows that the file leaves out."""


class Description(Struct, frozen=True, forbid_unknown_fields=True):
    model: ModelConfig
    seed: int
    tables: dict[str, TableLayout]


class _Version(Struct):
    version: int


class _Entry(Struct, frozen=True):
    bytes: int
    sha256: str


class _Manifest(_Version):
    files: dict[str, _Entry]


def table_file(name: str) -> str:
    return f"{name}.safetensors"


def is_bundle(path: Path) -> bool:
    """Also true of one that has lost its manifest, so that the error names what is missing."""
    return any((path / name).is_file() for name in (MANIFEST, DENSE))


def seal(folder: Path) -> None:
    """Write the manifest of all files in the folder."""
    files = {
        path.name: _Entry(path.stat().st_size, _sha256(path))
        for path in sorted(folder.iterdir())
        if path.name != MANIFEST
    }
    write_json(folder / MANIFEST, _Manifest(VERSION, files))


def write_json(path: Path, value: object) -> None:
    path.write_bytes(msgspec.json.format(msgspec.json.encode(value)) + b"\n")


class Bundle:
    def __init__(self, folder: Path, verify: bool = True) -> None:
        """Without `verify`, files are checked by their sizes alone."""
        self.folder, self._verify = folder, verify
        if not is_bundle(folder):
            raise BundleError(f"{folder} is not a bundle. `aefs export` makes one from a run.")
        try:
            text = (folder / MANIFEST).read_bytes()
            version = msgspec.json.decode(text, type=_Version).version
            if version > VERSION:
                raise self._too_new(f"it has format version {version}, not {VERSION} or older")
            self._entries = msgspec.json.decode(text, type=_Manifest).files
        except (OSError, msgspec.DecodeError) as error:
            raise self.damaged(MANIFEST, f"cannot be read: {error}") from None

    @property
    def names(self) -> Collection[str]:
        return self._entries.keys()

    def file(self, name: str) -> Path:
        """The path of a file, once it has been checked."""
        path, entry = self.folder / name, self._entries.get(name)
        if entry is None:
            raise self.damaged(MANIFEST, f"does not list {name}")
        try:
            if (size := path.stat().st_size) != entry.bytes:
                raise self.damaged(name, f"has {size:,} bytes, not {entry.bytes:,}")
            if self._verify and _sha256(path) != entry.sha256:
                raise self.damaged(name, "does not have its recorded checksum")
        except OSError as error:
            raise self.damaged(name, f"cannot be read: {error.strerror}") from None
        return path

    def description(self) -> Description:
        try:
            return msgspec.json.decode(self.file(DESCRIPTION).read_bytes(), type=Description)
        except msgspec.ValidationError as error:
            raise self._too_new(f"in {DESCRIPTION}, {error}") from None
        except msgspec.DecodeError as error:
            raise self.damaged(DESCRIPTION, f"cannot be read: {error}") from None

    def damaged(self, name: str, problem: str) -> BundleError:
        return BundleError(
            f"The bundle {self.folder} is damaged, or mixes files of different exports: "
            f"{name} {problem}. Copy or export it again."
        )

    def _too_new(self, sign: str) -> BundleError:
        return BundleError(
            f"The bundle {self.folder} is from a newer aefs-rec: {sign}. Upgrade aefs-rec."
        )


def _sha256(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
