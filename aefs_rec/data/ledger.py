"""Which rows a run and its ancestors have trained on, and which of a new day's rows are those.

Three signs find them. An unchanged file has the same signature, and need not be read. A file that
has grown, or was saved in another way, starts with rows whose columns have the same sums. And rows
that were copied in any other way have the same hashes, more often than chance explains.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
from msgspec import Struct
from msgspec.structs import replace
from numpy.typing import NDArray

from aefs_rec.data.files import File
from aefs_rec.data.source import Source
from aefs_rec.errors import UserError
from aefs_rec.features.encoder import Recipe
from aefs_rec.features.multi_value import floats_of
from aefs_rec.features.vocabulary import Keys, hash_floats, hash_tokens, mix

NEW = -1
"""In place of a row's earlier split: no ancestor has read it."""
MOST_KEYS = 2**23
"""Beyond this many rows, the hashes are a sample: those below a limit."""
_SUMMED_FILES = 256
_MOST_COPIES, _FEW_ROWS = 10, 500
"""A row that comes more often, or a log with fewer distinct rows, repeats by nature."""
_TIME = "time"
_TIME_BITS, _ALL = np.uint64(0xFFFE), 2**64 - 1
"""A row's key is 48 bits for its fields, 15 for its time, and its label."""

Scan = Callable[[Callable[[int, pa.RecordBatch], Any]], Iterator[Any]]
"""Applies a function to each clean batch of a source, and to the number of its first row.
The function must pickle."""


class KnownFile(Struct, frozen=True, omit_defaults=True):
    signature: str
    rows: int
    sums: dict[str, int] = {}
    """Of each column's hashes, weighted by the labels. The latest files alone keep them."""
    first: int | None = None
    """Where its rows start in the ledger's `splits`, if the last run read it."""


class Index(Struct, frozen=True):
    files: list[KnownFile] = []
    columns: list[str] = []
    """Those that the keys hash. They stay the same when a field is added."""
    timed: bool = True
    limit: int = _ALL
    latest: float | None = None
    """The greatest time of a training row."""


@dataclass(frozen=True)
class Ledger:
    index: Index = field(default_factory=Index)
    keys: Keys = field(default_factory=lambda: np.zeros(0, np.uint64))
    """Of the training rows, ascending."""
    splits: NDArray[np.int8] = field(default_factory=lambda: np.zeros(0, np.int8))
    """Of each row that the last run read from `data.path`."""

    def sort(self, files: list[File]) -> tuple[list[File], list[File], list[File]]:
        """The new files, those that the last run read, and those of them that it held out from."""
        known = {one.signature: one for one in self.index.files}
        found = [(file, known.get(file.signature)) for file in files]
        last = [(file, one) for file, one in found if one and one.first is not None]
        return (
            [file for file, one in found if not one],
            [file for file, _ in last],
            [file for file, one in last if self.splits_of(one).any()],
        )

    def splits_of(self, file: KnownFile) -> NDArray[np.int8]:
        if file.first is None:
            return np.zeros(1, np.int8)
        return self.splits[file.first : file.first + file.rows]


def beyond_chance(shared: NDArray, twice: tuple[Any, Any], least: Any = 0) -> Any:
    """Whether two sets of rows are copies in part, and not equal by nature.

    Of the rows whose fields occur once in each, `shared[n]` are positive in n of the two. `twice`
    counts those that occur twice in each set.
    """
    neither, one, both = shared
    # Independent sets share at most 2 sqrt(twice[0] twice[1]) such rows, in expectation.
    most = np.maximum(3 * np.sqrt((twice[0] + 3.0) * (twice[1] + 3.0)), least)
    return (neither + both > most) & (np.minimum(neither, both) >= 4 * one)


class Reading:
    """A source's rows beside the ledger. `earlier` has each row's split in the last run, or `NEW`.

    A row that an older ancestor read has been trained on, and so has the split 0.
    """

    def __init__(
        self, ledger: Ledger, recipe: Recipe, source: Source, scan: Scan, scratch: Path
    ) -> None:
        self._ledger, self._files, index = ledger, source.files, ledger.index
        self._names = [one.reading for one in recipe.fields]
        self.can_compare = set(index.columns) <= set(self._names)
        """False once a field is removed, since the earlier keys then cannot be made again."""
        self._columns = (self.can_compare and index.columns) or self._names
        sizes = np.array([source.rows[file.path] for file in source.files])
        self._spans = [*zip((sizes.cumsum() - sizes).tolist(), sizes.tolist(), strict=True)]
        self.earlier = np.broadcast_to(np.int8(NEW), int(sizes.sum()))
        if index.files:
            self.earlier = np.lib.format.open_memmap(scratch, "w+", np.int8, self.earlier.shape)
            self.earlier[:] = NEW
        limit, keys = (index.limit, len(ledger.keys)) if self.can_compare else (_ALL, 0)
        self._limit = min(limit, _ALL * MOST_KEYS // (len(self.earlier) + keys * _ALL // limit))
        lengths = {one.rows for one in index.files if one.sums}
        self._marks = np.unique(
            [first + n for first, size in self._spans for n in {0, size, *lengths} if n <= size]
        )
        self._sums = np.zeros((len(self._names) + 1, len(self._marks)), np.uint64)
        parts = []
        for at, sums, timed, *sampled in scan(
            partial(_hash, self._names, self._columns, self._marks, self._limit)
        ):
            self._sums[:, at : at + sums.shape[1]] += sums
            self._timed = timed
            parts.append(sampled)
        self._sums = self._sums.cumsum(1)
        self._rows, self._keys = map(np.concatenate, zip(*parts, strict=True))
        self._find_files()
        if len(ledger.keys):
            self._find_rows(scan)

    def _sums_of(self, first: int, rows: int) -> dict[str, int]:
        before, after = self._sums[:, self._marks.searchsorted([first, first + rows])].T
        names = self._names + [_TIME] * self._timed
        return dict(zip(names, (after - before).tolist(), strict=False))

    def _find_files(self) -> None:
        known = {one.signature: one for one in self._ledger.index.files}
        summed = [one for one in reversed(self._ledger.index.files) if one.sums]
        summed.sort(key=lambda one: -one.rows)

        def starts_with(first: int, one: KnownFile) -> bool:
            own = self._sums_of(first, one.rows)
            common = own.keys() & one.sums
            return bool(common - {_TIME}) and all(own[name] == one.sums[name] for name in common)

        for file, (first, size) in zip(self._files, self._spans, strict=True):
            starts = (one for one in summed if one.rows <= size and starts_with(first, one))
            if one := known.get(file.signature) or next(starts, None):
                self.earlier[first : first + one.rows] = self._ledger.splits_of(one)

    def _find_rows(self, scan: Scan) -> None:
        index, ours, theirs = self._ledger.index, self._keys, self._ledger.keys
        theirs = theirs[theirs <= np.uint64(self._limit)]
        if not (self._timed and index.timed):
            ours, theirs = ours & ~_TIME_BITS, np.sort(theirs & ~_TIME_BITS)
        once, twice = _once_and_twice(theirs)
        once = np.append(once, np.uint64(_ALL))  # It ends every search.
        # Where the rows cannot be told one by one, their times tell. Doubtful rows only train.
        by_time = [] if self.can_compare else [(0, len(self.earlier))]
        for file, (first, size) in zip(self._files, self._spans, strict=True):
            span = slice(*self._rows.searchsorted([first, first + size]))
            new = self.earlier[self._rows[span]] == NEW
            rows, keys = self._rows[span][new], ours[span][new]
            own, own_twice = _once_and_twice(np.sort(keys))
            met = once[once.searchsorted(own >> 1 << 1)]
            positives = ((own & 1) + (met & 1))[own >> 1 == met >> 1].astype(int)
            if not beyond_chance(np.bincount(positives, minlength=3), (own_twice, twice)):
                continue
            if not self.is_sampled:
                self.earlier[rows[theirs.take(theirs.searchsorted(keys), mode="clip") == keys]] = 0
            elif self._timed and index.latest is not None:
                by_time.append((first, first + size))
            else:
                raise UserError(
                    f"{file.path} repeats rows that an earlier run trained on, so the test would "
                    f"flatter the model. Beyond {MOST_KEYS:,} rows in all, only a time column "
                    "tells which they are. Give the new rows in a file of their own."
                )

        if by_time and self._timed and index.latest is not None:
            for rows in scan(partial(_no_later, index.latest)):
                for start, stop in by_time:
                    old = rows[(rows >= start) & (rows < stop) & (self.earlier[rows] == NEW)]
                    self.earlier[old] = 0 if self.can_compare else 1

    def copies(self) -> tuple[NDArray[np.int64], NDArray[np.int64]] | None:
        """The rows that repeat an earlier one, ascending, and those. None if chance explains them.

        Rows that are equal by nature differ in their labels, or come many times over.
        """
        ordered = np.sort(self._keys >> 1)
        distinct, least = np.count_nonzero(np.diff(ordered)) + 1, max(len(ordered) // 200, 20)
        if len(ordered) - distinct < least or distinct < _FEW_ROWS:
            return None
        _, firsts, index, sizes = np.unique(
            self._keys >> 1, return_index=True, return_inverse=True, return_counts=True
        )
        later = np.flatnonzero(
            (firsts[index] != np.arange(len(index))) & (sizes[index] <= _MOST_COPIES)
        )
        first = firsts[index[later]]
        positives = ((self._keys[later] & 1) + (self._keys[first] & 1)).astype(int)
        if not beyond_chance(np.bincount(positives, minlength=3), (0, 0), least):
            return None
        return self._rows[later], self._rows[first]

    @property
    def is_sampled(self) -> bool:
        return self._limit < _ALL

    def ledger(self, splits: NDArray[np.int8], latest: float | None) -> Ledger:
        """Once this run has trained on the rows whose split is 0."""
        before, limit = self._ledger, np.uint64(self._limit)
        learned = (splits[self._rows] == 0) & (self.earlier[self._rows] != 0)
        kept = before.keys[(before.keys <= limit) & self.can_compare]
        read = [
            KnownFile(file.signature, rows, self._sums_of(first, rows), first)
            for file, (first, rows) in zip(self._files, self._spans, strict=True)
            if rows
        ]
        again = {one.signature for one in read}
        files = [replace(f, first=None) for f in before.index.files if f.signature not in again]
        files += read
        files[:-_SUMMED_FILES] = [replace(one, sums={}) for one in files[:-_SUMMED_FILES]]
        timed = self._timed and (before.index.timed or not len(kept))
        latest = max(
            (one for one in (latest, before.index.latest) if one is not None), default=None
        )
        index = Index(files, self._columns, timed, self._limit, latest)
        return Ledger(index, np.sort(np.append(kept, self._keys[learned])), splits)


def _hash(
    names: list[str],
    keyed: list[str],
    marks: NDArray,
    limit: int,
    first: int,
    batch: pa.RecordBatch,
) -> tuple[Any, ...]:
    """The sums up to each mark, and the rows and keys of the sample."""
    labels = (batch["label"].to_numpy() > 0).astype(np.uint64)
    at = int(marks.searchsorted(first, "right"))
    cuts = np.append(first, marks[at : marks.searchsorted(first + len(batch))])
    sums = np.zeros((len(names) + 1, len(cuts)), np.uint64)
    keys, weights = np.zeros(len(batch), np.uint64), 2 * labels + 1
    for position, name in enumerate(names):
        hashes = _hashes(batch[str(position)], name)
        if name in keyed:
            keys += hashes
        sums[position] = np.add.reduceat(hashes * weights, cuts - first)
    keys = mix(keys) >> 16 << 16 | labels
    if timed := _TIME in batch.schema.names:
        hashes = mix(batch[_TIME].to_numpy().view(np.uint64))
        sums[-1] = np.add.reduceat(hashes * weights, cuts - first)
        keys |= hashes & _TIME_BITS
    rows = np.flatnonzero(keys <= np.uint64(limit))
    return at, sums, timed, first + rows, keys[rows]


def _no_later(latest: float, first: int, batch: pa.RecordBatch) -> NDArray[np.int64]:
    return first + np.flatnonzero(batch[_TIME].to_numpy() <= latest)


def _hashes(column: pa.Array, name: str) -> Keys:
    """Of each row of a clean column. They do not depend on any vocabulary."""
    salt = hash_tokens(pa.array([name])) | 1
    if pa.types.is_large_list(column.type):
        totals = np.append(np.uint64(0), _hashes(column.values, name).cumsum())
        return np.diff(totals[column.offsets.to_numpy()])
    if pa.types.is_fixed_size_list(column.type):
        return hash_floats(floats_of(column)) * salt
    if pa.types.is_dictionary(column.type):
        return (hash_tokens(column.dictionary) * salt).take(column.indices.to_numpy())
    numbers = np.nan_to_num(column.to_numpy().clip(-1e38, 1e38), nan=3e38).astype(np.float32)
    return mix(numbers.view(np.uint32) + salt)


def _once_and_twice(keys: Keys) -> tuple[Keys, int]:
    """Of ascending keys: those that no other equals but for its label, and the number of pairs."""
    firsts = np.flatnonzero(np.diff(keys >> 1, prepend=~keys[:1]))
    runs = np.diff(firsts, append=len(keys))
    return keys[firsts[runs == 1]], int((runs == 2).sum())
