"""What a run's data hands on to the next day's: counts, trained rows, catalogue and histograms."""

import shutil
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, TypeVar

import msgspec
import numpy as np
from msgspec import Struct
from msgspec.structs import replace
from numpy.typing import NDArray

from aefs_rec.data.ledger import Index, Ledger
from aefs_rec.errors import UserError
from aefs_rec.features.block import Block, concatenate
from aefs_rec.features.catalogue import CATALOGUE, CATALOGUE_IDS, Catalogue
from aefs_rec.features.encoder import Encoder
from aefs_rec.features.schema import Schema
from aefs_rec.features.vocabulary import Seen
from aefs_rec.storage import sha256

T = TypeVar("T")
NOTES, SPLITS_FILE = "history.json", "splits.npy"
COUNTS, _KEYS = "counts.safetensors", "rows.npy"
_BUCKETS = 16
_SEEN_TYPES = {"keys": ("<u8", "U64"), "counts": ("<i4", "I32"), "days": ("<f4", "F32")}


class Histogram(Struct, frozen=True):
    """Of a field's known values. Ids lie in a random order, so their buckets are random groups."""

    edges: list[float]
    shares: list[float]

    def distance(self, values: NDArray) -> float | None:
        """The total variation: the share of the values that would have to change their bucket."""
        return (
            float(np.abs(_shares(self.edges, values) - self.shares).sum() / 2)
            if len(values)
            else None
        )


def _shares(edges: list[float], values: NDArray) -> NDArray[np.float64]:
    return np.bincount(np.searchsorted(edges, values), minlength=len(edges) + 1) / len(values)


def known_values(schema: Schema, blocks: Iterable[Block]) -> dict[str, NDArray]:
    """By field: its ids other than the unknown one, or its transformed numbers."""
    block, sparse = concatenate([*blocks]), schema.count("sparse")
    singles = zip(block.ids.T, [*block.ids.T[:sparse], *block.values.T], strict=True)
    lists = np.split(block.list_ids[block.by_field()], block.list_lengths.sum(0).cumsum())
    return dict(zip(schema.names, [*(one[ids > 0] for ids, one in singles), *lists], strict=False))


def histograms(schema: Schema, blocks: Iterable[Block]) -> dict[str, Histogram]:
    found = {}
    for name, values in known_values(schema, blocks).items():
        if len(values):
            cuts = np.quantile(values, np.arange(1, _BUCKETS) / _BUCKETS, method="lower")
            edges = np.unique(cuts).astype(float).tolist()
            found[name] = Histogram(edges, _shares(edges, values).tolist())
    return found


class Notes(Struct, frozen=True):
    day: float = 0.0
    """Since the first ancestor's rows: by their times, or else one for each warm start."""
    time: float | None = None
    """The Unix time of that day."""
    columns: list[str] | None = None
    """All that the files had, fields or not."""
    histograms: dict[str, Histogram] = {}
    ledger: Index = Index()
    checksums: dict[str, str] = {}
    trained: list[tuple[float, int]] = []
    """The day and the training rows of this run and of its ancestors, within `forget_after`."""

    def day_at(self, time: float | None) -> float:
        timed = time is not None and self.time is not None
        return self.day + (max(time - self.time, 0) / 86_400 if timed else 1)  # type: ignore[operator]


@dataclass(frozen=True)
class History:
    """A run's encoder, and the folder of the rest. Without one, nothing else is known."""

    encoder: Encoder
    folder: Path | None = None

    @cached_property
    def notes(self) -> Notes:
        try:
            text = (self.folder / NOTES).read_bytes() if self.folder else b"{}"
            return msgspec.json.decode(text, type=Notes)
        except (OSError, msgspec.MsgspecError) as error:
            raise self._damaged(error) from None

    def ledger(self) -> Ledger:
        if not self.folder:
            return Ledger()
        splits = self._read(SPLITS_FILE, lambda path: np.load(path, mmap_mode="r"))
        return Ledger(self.notes.ledger, self._read(_KEYS, np.load), splits)

    def counts(self) -> Path | None:
        """The file that `map_seen` reads."""
        return self._read(COUNTS, Path.absolute) if self.folder else None

    def catalogue(self) -> Catalogue | None:
        stored = CATALOGUE in self.notes.checksums
        return Catalogue.load(self._read, self.encoder) if stored else None

    def copy_to(self, folder: Path) -> None:
        folder.mkdir(exist_ok=True)
        for name in (*self.notes.checksums, NOTES) if self.folder else ():
            shutil.copyfile(self.folder / name, folder / name)  # type: ignore[operator]

    def _read(self, name: str, read: Callable[[Path], T]) -> T:
        assert self.folder
        try:
            if sha256(self.folder / name) != self.notes.checksums.get(name):
                raise OSError(f"{name} does not have its recorded checksum")
            return read(self.folder / name)
        except OSError as error:
            raise self._damaged(error) from None

    def _damaged(self, cause: object) -> UserError:
        return UserError(f"{self.folder} is damaged: {cause}. Put the run's own back.")


def write_seen(
    path: Path, sizes: dict[str, int], pieces: Callable[[str, str], Iterable[Any]]
) -> None:
    """As safetensors, whose own writer needs all in memory. `pieces(table, part)` are arrays."""
    header, end = {}, 0
    for part, (kind, name) in _SEEN_TYPES.items():
        for table, size in sizes.items():
            span = [end, end := end + size * np.dtype(kind).itemsize]
            header[f"{table}.{part}"] = {"dtype": name, "shape": [size], "data_offsets": span}
    text = msgspec.json.encode(header)
    text += b" " * (-len(text) % 8)
    with path.open("wb") as file:
        file.write(len(text).to_bytes(8, "little") + text)
        for part, (kind, _) in _SEEN_TYPES.items():
            for table in sizes:
                file.writelines(np.asarray(one, kind).data for one in pieces(table, part))


def map_seen(path: Path) -> dict[str, Seen]:
    """By table. Only what is then used of them is read."""
    content = np.asarray(np.memmap(path, mode="r"))
    start = 8 + int(content[:8].view("<u8")[0])
    header = msgspec.json.decode(content[8:start].tobytes())

    def array(table: str, part: str) -> Any:
        span = slice(*header[f"{table}.{part}"]["data_offsets"])
        return content[start:][span].view(_SEEN_TYPES[part][0])

    tables = {name.rpartition(".")[0] for name in header}
    return {table: Seen(*(array(table, part) for part in Seen._fields)) for table in tables}


def write_history(folder: Path, notes: Notes, ledger: Ledger, catalogue: Catalogue | None) -> None:
    """The counts and the ledger's splits are in the folder already."""
    np.save(folder / _KEYS, ledger.keys)
    if catalogue:
        catalogue.save(folder)
    names = SPLITS_FILE, _KEYS, COUNTS, *((CATALOGUE, *CATALOGUE_IDS) if catalogue else ())
    checksums = {name: sha256(folder / name) for name in names}
    notes = replace(notes, ledger=ledger.index, checksums=checksums)
    (folder / NOTES).write_bytes(msgspec.json.encode(notes))
