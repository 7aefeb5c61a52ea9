"""Prepared data sets: their cache, their rows on disk, and their batches."""

import hashlib
import os
import shutil
import time
import zlib
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import suppress
from copy import copy
from dataclasses import dataclass
from itertools import pairwise, starmap
from pathlib import Path
from typing import Any, ClassVar, Self, TypeVar

import msgspec
import numpy as np
from filelock import FileLock
from numpy.typing import NDArray

from aefs_rec.data.history import History
from aefs_rec.data.rows import RowFile, RowStore, record_type
from aefs_rec.data.source import map_in_order
from aefs_rec.errors import JobFailure, UserError
from aefs_rec.features.block import Block, assemble, ranges
from aefs_rec.features.encoder import Encoder
from aefs_rec.features.vocabulary import mix

T = TypeVar("T")

_NAME_LENGTH = 24
_CHECKSUMS = "checksums"
_CHECKED_BYTES = 2**31
_CHECKED_BLOCK = 2**16
_KEPT_SECONDS, _UNFINISHED_SECONDS = 30 * 24 * 3600, 2 * 24 * 3600
SCRATCH = "scratch"
"""A build that makes this folder keeps its finished pieces there, and can go on from them."""


def cached(
    root: Path, identity: bytes, write: Callable[[Path], None], load: Callable[[Path], T]
) -> T:
    """`load` the entry for `identity`. If that fails, `write` the entry first."""
    folder = root / hashlib.sha256(identity).hexdigest()[:_NAME_LENGTH]
    mark_used(folder)
    _remove_unused(root)
    with suppress(UserError, OSError):
        return load(_intact(folder))
    try:
        root.mkdir(mode=0o700, parents=True, exist_ok=True)
        with FileLock(folder.with_suffix(".lock"), mode=0o600):
            with suppress(UserError, OSError):  # The process that held the lock may have built it.
                return load(_intact(folder))
            _build(folder, write)
    except OSError as error:
        raise UserError(
            f"Cannot write prepared data to {root}: {error}. Set data.cache to another folder."
        ) from error
    shutil.rmtree(folder / SCRATCH, ignore_errors=True)
    return load(folder)


def cached_files(
    root: Path, identity: bytes, write: Callable[[Path], None], names: Sequence[str]
) -> list[str]:
    """The paths of the files that `write` makes."""

    def paths(folder: Path) -> list[str]:
        return [str((folder / name).resolve(strict=True)) for name in names]

    return cached(root, identity, write, paths)


def mark_used(folder: Path) -> None:
    with suppress(OSError):  # A read-only cache still serves.
        os.utime(folder)


def _build(folder: Path, write: Callable[[Path], None]) -> None:
    partial = folder.with_suffix(".partial")
    shutil.rmtree(folder, ignore_errors=True)
    # The pieces are pickles, so they must be this user's own.
    goes_on = _recently_used(partial / SCRATCH, _UNFINISHED_SECONDS) and _is_private(partial)
    if not goes_on:
        _remove(folder)
    try:
        partial.mkdir(mode=0o700, exist_ok=goes_on)
        write(partial)
        for path in _files(partial):
            path.chmod(0o600)
        (partial / _CHECKSUMS).touch(0o600)
        (partial / _CHECKSUMS).write_bytes(_checksums(partial))
        partial.rename(folder)
    except Exception as error:  # But for a lost cluster, its pieces may be the cause.
        if not isinstance(error, JobFailure):
            shutil.rmtree(partial, ignore_errors=True)
        raise


def _is_private(folder: Path) -> bool:
    status = folder.lstat()
    return status.st_uid == os.getuid() and not status.st_mode & 0o077


def _files(folder: Path) -> list[Path]:
    return sorted(set(folder.iterdir()) - {folder / _CHECKSUMS, folder / SCRATCH})


def _intact(folder: Path) -> Path:
    if (folder / _CHECKSUMS).read_bytes() != _checksums(folder):
        raise OSError(f"{folder} is damaged")
    shutil.rmtree(folder / SCRATCH, ignore_errors=True)
    return folder


def _checksums(folder: Path) -> bytes:
    """Of the content. If that is too much to read at each start: of times and spaced blocks."""
    lines, files = [], {path: path.stat() for path in _files(folder)}
    skips = sum(status.st_size for status in files.values()) // _CHECKED_BYTES
    for path, status in files.items():
        checksum, written = 0, status.st_mtime_ns if skips else 0
        with path.open("rb") as file:
            for start in range(0, status.st_size, _CHECKED_BLOCK * (skips + 1)):
                checksum = zlib.crc32(os.pread(file.fileno(), _CHECKED_BLOCK, start), checksum)
        lines.append(f"{path.name} {status.st_size} {written} {checksum}\n")
    return "".join(lines).encode()


def _remove_unused(root: Path) -> None:
    """Old entries, and what killed builds left. A running build holds its lock."""
    for lock in root.glob("[0-9a-f]" * _NAME_LENGTH + ".lock"):
        folder = lock.with_suffix("")
        if not _is_wanted(folder):
            with suppress(OSError), FileLock(lock, timeout=0, mode=0o600):
                if not _is_wanted(folder):
                    _remove(folder)
                    lock.unlink()


def _is_wanted(folder: Path) -> bool:
    unfinished = folder.with_suffix(".partial") / SCRATCH
    return _recently_used(folder, _KEPT_SECONDS) or _recently_used(unfinished, _UNFINISHED_SECONDS)


def _recently_used(folder: Path, seconds: float) -> bool:
    try:
        return time.time() - folder.stat().st_mtime < seconds
    except FileNotFoundError:
        return False


def _remove(folder: Path) -> None:
    for path in (folder, folder.with_suffix(".partial")):
        shutil.rmtree(path, ignore_errors=True)


_ROUNDS = 6


def permute(indices: NDArray[np.int64], size: int, seed: int) -> NDArray[np.int64]:
    """Where the shuffle of `range(size)` sends each of `indices`.

    Each round is a bijection on the next power of two. Results outside the range go round again.
    """
    bits = max((size - 1).bit_length(), 2)
    mask, shift = np.uint64(2**bits - 1), np.uint64((bits + 1) // 2)
    keys = mix(mix(np.array([seed % 2**64], np.uint64)) + np.arange(2 * _ROUNDS, dtype=np.uint64))
    result = indices.astype(np.uint64)
    outside = np.arange(len(result))
    while len(outside):
        moved = result[outside]
        for factor, offset in keys.reshape(-1, 2):
            moved = (moved * (factor | np.uint64(1)) + offset) & mask
            moved ^= moved >> shift
        result[outside] = moved
        outside = outside[moved >= size]
    return result.astype(np.int64)


def measuring_as(earlier: Encoder, now: Encoder) -> Encoder:
    """The earlier encoder, for rows that have the later one's weights and users."""
    encoder = copy(earlier)
    roles = {"weight": now.recipe.weight, "user": now.recipe.user}
    encoder.recipe = msgspec.structs.replace(earlier.recipe, **roles)
    return encoder


MANIFEST = "manifest.json"
TEST_PAIRS = "test_pairs.npy"
"""With sampled negatives: the hashes of the test positives' users, and of their items."""
_READ_BYTES = 4 * 2**20
"""About how much a rank reads at a time, if its batches are smaller."""


@dataclass
class Manifest:
    rows: dict[str, int]
    positive_rate: float
    mean_weight: float
    fingerprint: str
    assumptions: list[str]
    split_files: list[str]
    """Those at `data.path` that were read."""
    reused: list[str]
    """The splits for which no rows were held out. They hold a sample of the new training rows."""
    start_rows: dict[str, int]
    """Of the samples "start-new" and "start-test", which are encoded for the earlier model."""
    warnings: list[str]
    other_rates: list[float]
    """The positive rates of the tasks after the first, among the rows that have their label."""
    files: dict[str, list[RowFile]]
    """By split or sample."""


@dataclass
class Prepared(Manifest):
    folder: Path
    encoder: Encoder
    earlier: History | None = None
    """What a warm start's data goes on from."""
    shows_test_rows: ClassVar[bool] = True

    def __post_init__(self) -> None:
        self.schema = self.encoder.schema

    @classmethod
    def open(cls, folder: Path | str, earlier: History | None = None) -> Self:
        folder = Path(folder)
        try:
            manifest = msgspec.json.decode((folder / MANIFEST).read_bytes(), type=Manifest)
        except (OSError, msgspec.MsgspecError) as error:
            raise UserError(f"{folder} holds no complete prepared data: {error}") from error
        return cls(
            **vars(manifest),
            folder=folder,
            encoder=Encoder.load(folder, lazily=True),
            earlier=earlier,
        )

    def require_held_out(self) -> None:
        """For whatever ranks models by their figures."""
        if self.reused:
            raise UserError(
                f"Comparing models needs held-out rows: set data.{self.reused[0]}_share."
            )

    def for_start(self, earlier: Encoder) -> "Prepared":
        """Its splits are those of `start_rows`."""
        start = copy(self)
        start.rows, start.schema = self.start_rows, earlier.schema
        start.encoder = measuring_as(earlier, self.encoder)
        return start

    def batches(
        self,
        split: str,
        batch_size: int,
        *,
        rank: int = 0,
        world_size: int = 1,
        shuffle_seed: int | None = None,
        start_row: int = 0,
        readers: int = 0,
    ) -> Iterator[Block]:
        """One pass: this rank's contiguous share, possibly empty, of each global batch.

        The global batches do not depend on `world_size`. `start_row` resumes a pass. With
        `readers`, that many threads read ahead.
        """
        rows = self.rows[split]
        if batch_size < 1 or not 0 <= rank < world_size:
            raise ValueError(f"batch size {batch_size}, rank {rank} of {world_size}")
        if start_row < 0 or (start_row < rows and start_row % batch_size):
            raise ValueError(f"row {start_row} does not start a batch of {batch_size}")
        mark_used(self.folder)
        store = RowStore(self.folder / split, record_type(self.encoder), self.files[split])
        step = batch_size * max(int(_READ_BYTES / store.row_bytes * world_size / batch_size), 1)

        def read(first: int) -> list[Block]:
            starts = np.arange(first, min(first + step, rows), batch_size)
            each, extra = np.divmod(np.minimum(batch_size, rows - starts), world_size)
            starts += rank * each + np.minimum(rank, extra)
            shares = each + (rank < extra)
            runs = starts[shares > 0], shares[shares > 0]
            if shuffle_seed is not None:
                runs = _shuffle_runs(*runs, rows, shuffle_seed)
            block = store.read(*runs)
            return list(starmap(block.slice, pairwise([0, *np.cumsum(shares).tolist()])))

        for blocks in map_in_order(read, range(start_row, rows, step), readers):
            yield from blocks


def _shuffle_runs(
    starts: NDArray[np.int64], lengths: NDArray[np.int64], rows: int, seed: int
) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
    """The stored runs behind runs of a pass that visits the pages of the file in a seeded order.

    The rows were fully shuffled when stored, so a page is a random sample and is read in one go.
    """
    page = min(max(rows // 4096, 1), 256)
    counts = (starts + lengths - 1) // page - starts // page + 1
    pages = ranges(starts // page, counts)
    low = np.maximum(np.repeat(starts, counts), pages * page)
    high = np.minimum(np.repeat(starts + lengths, counts), (pages + 1) * page)
    full = pages < rows // page  # A last, short page stays last.
    pages[full] = permute(pages[full], rows // page, seed)
    return pages * page + low % page, high - low


class FieldSubset(Prepared):
    def __init__(self, whole: Prepared, names: Collection[str]) -> None:
        vars(self).update(vars(whole))
        self.encoder = whole.encoder.only(names)
        self.schema = self.encoder.schema
        identity = msgspec.json.encode([whole.fingerprint, self.schema.names])
        self.fingerprint = hashlib.sha256(identity).hexdigest()[:32]
        self.assumptions, self._whole = [], whole

    def batches(self, *arguments: Any, **options: Any) -> Iterator[Block]:
        for block in self._whole.batches(*arguments, **options):
            narrow = assemble(self.schema, len(block), [(self._whole.schema, block)])
            yield narrow.labelled_as(block)
