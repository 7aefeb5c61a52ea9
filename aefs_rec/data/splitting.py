"""Dealing clean batches into the splits, and refusing files that would leak across them."""

from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
from msgspec import Struct
from msgspec.structs import replace
from numpy.typing import NDArray

from aefs_rec.config.data import DataConfig
from aefs_rec.data.ledger import NEW, beyond_chance
from aefs_rec.data.prepared import permute
from aefs_rec.data.sorting import map_batch, write_batch
from aefs_rec.data.source import Source
from aefs_rec.errors import UserError
from aefs_rec.features.block import Block
from aefs_rec.features.encoder import Encoder
from aefs_rec.features.vocabulary import GOLDEN, hash_floats, mix

SPLITS = ("train", "valid", "test")
FREE, SKIPPED = -1, 3
"""In place of a split: the splitter deals the row, or it takes no part."""
_TIME_SAMPLE = _COMPARED_ROWS = 2**20
_RARE_ROWS = 4096
"""With more rows of a class, a random split gives each part its share."""
_NEVER = 1e300
_TOKEN_BYTES = 40


@dataclass
class Spilled:
    """A clean batch on disk. Loading it costs far less than parsing the input again."""

    path: Path
    split: str
    rows: int
    size: int
    """Its bytes, or more if its rows are so narrow that their tokens and places take more."""
    labels: set[int]
    classes: NDArray[np.int64]
    """The rows of each, among those that the splitter deals."""
    times: NDArray[np.float64]
    """The 99th percentile and the latest, if there are any."""
    first_row: int = 0
    """Among those of all splits, training first."""
    earlier: NDArray[np.int8] = field(default_factory=lambda: np.array([NEW], np.int8))
    """Each row's split in the last run."""
    rule: tuple[int, ...] = (FREE,)
    """This run's, for each of those."""

    @property
    def fixed(self) -> NDArray[np.int64]:
        return np.broadcast_to(np.take(self.rule, self.earlier), self.rows)

    @classmethod
    def of(cls, batch: pa.RecordBatch, path: Path, split: str) -> "Spilled":
        write_batch(path, batch)
        labels = set(batch["label"].unique().to_pylist())
        times = batch["time"].to_numpy() if "time" in batch.schema.names else np.zeros(0)
        if len(times := times[np.isfinite(times)]):
            times = np.quantile(times, [0.99, 1], method="higher")
        classes, rule = np.bincount(classes_of(batch), minlength=3), SPLITS.index(split) or FREE
        values = (one.values if pa.types.is_large_list(one.type) else one for one in batch.columns)
        tokens = sum(len(one.dictionary) for one in values if pa.types.is_dictionary(one.type))
        size = max(batch.nbytes, _TOKEN_BYTES * max(tokens, len(batch)))
        return cls(path, split, len(batch), size, labels, classes, times, rule=(rule,))

    def load(self) -> pa.RecordBatch:
        return map_batch(self.path)

    def cut(self, rows: int) -> "Spilled":
        return self.of(self.load()[:rows], self.path.with_suffix(".cut"), self.split)

    def free_classes(self) -> NDArray[np.int64]:
        return np.bincount(classes_of(self.load())[self.fixed == FREE], minlength=3)


Scan = Callable[[Callable[[Spilled], Any], list[Spilled]], Iterator[Any]]
"""`map`, on the workers."""


class Splitter(Struct, frozen=True):
    """Gives each row a place in a shuffle of all rows, and cuts by that place or by time."""

    rows: int
    seed: int
    cuts: tuple[float, float]
    """Where the validation and the test rows start."""
    by_time: bool = False
    placed: dict[int, int] = {}
    """The split of each row of a rare class, by its place, if the cuts would deal them badly."""
    copies: tuple[NDArray[np.int64], NDArray[np.int64]] | None = None
    """Rows, ascending, and the ones whose split they share."""

    def assign(
        self, first: int, batch: pa.RecordBatch
    ) -> tuple[NDArray[np.intp], NDArray[np.int64]]:
        """For each row of the batch: its index in `SPLITS`, and its place in the shuffle."""
        places = permute(np.arange(first, first + len(batch)), self.rows, self.seed)
        deciding = places.copy()
        if self.copies:
            within = slice(*self.copies[0].searchsorted([first, first + len(batch)]))
            later, originals = (rows[within] for rows in self.copies)
            deciding[later - first] = permute(originals, self.rows, self.seed)
        splits = np.searchsorted(self.cuts, batch["time"] if self.by_time else deciding, "right")
        for at in np.flatnonzero(np.isin(deciding, list(self.placed))):
            splits[at] = self.placed[deciding[at]]
        return splits, places


def plan_split(
    config: DataConfig,
    shares: list[float],
    spills: list[Spilled],
    balance: bool,
    warm: bool,
    scan: Scan,
) -> Splitter:
    """With `balance`, a rare class gets into every split. A `warm` day may have just one time."""
    (valid, test), rows = shares, sum(spill.rows for spill in spills)
    test_start = rows - int(rows * test + 1e-6)
    random = Splitter(rows, config.split_seed, (test_start - int(rows * valid + 1e-6), test_start))
    classes = sum(spill.classes[:2] for spill in spills)
    is_rare = balance and bool(np.min(classes) <= _RARE_ROWS)
    if not (config.time or is_rare) or not (valid or test) or not np.sum(classes):
        return random
    limit = _TIME_SAMPLE * (rows / np.sum(classes) if warm else 1)
    draw = partial(_orders, random, bool(config.time), limit, int(np.argmin(classes)), is_rare)
    sample, rare = zip(*scan(draw, spills), strict=True)
    of_rare = np.sort(np.concatenate(rare))
    if not config.time:
        dealt = np.bincount(np.searchsorted(random.cuts, of_rare, "right"), minlength=3)
        due = np.array([1 - valid - test, valid, test]) * len(of_rare)
        fair = np.ceil(due[1:] - 1e-6).astype(int)
        if (dealt >= due / 2).all() or fair.sum() >= len(of_rare):
            return random
        splits = np.repeat([0, 1, 2], [len(of_rare) - fair.sum(), *fair])
        return replace(random, placed=dict(zip(of_rare.tolist(), splits.tolist(), strict=True)))

    times, counts = np.unique(np.concatenate(sample), return_counts=True)
    if len(times) <= bool(valid) + bool(test):
        if warm:
            return plan_split(replace(config, time=None), shares, spills, balance, warm, scan)
        raise UserError(f"{config.path}: column {config.time!r} has too few times to split by.")
    # Rows of one time stay together: each cut is the change of time nearest to its share.
    before = (np.cumsum(counts) - counts) / counts.sum()

    def cut(share: float, low: int, end: float) -> float:
        """Where the rows start that run up to `end`."""
        high = int(np.searchsorted(times, end))
        stop = 1 - test * (end < _NEVER)
        if balance:  # At least a quarter of the share, and a row of the rare class.
            stop = np.append(before, 1)[high]
            high = int(np.searchsorted(before, stop - share / 4, "right"))
        nearest = times[low + np.abs(before[low : max(high, low + 1)] - (stop - share)).argmin()]
        earlier = of_rare[of_rare < end]
        return float(min(nearest, earlier[-1]) if balance and len(earlier) else nearest)

    last = cut(test, 1 + bool(valid), _NEVER) if test else _NEVER
    cuts = cut(valid, 1, last) if valid else last, last
    return replace(random, cuts=cuts, by_time=True)


def _orders(
    random: Splitter, timed: bool, limit: float, rarer: int, is_rare: bool, spill: Spilled
) -> tuple[NDArray, NDArray]:
    """The times, or else the places, of a sample of the rows, and of those of the rarer class."""
    batch = spill.load()
    places, free = random.assign(spill.first_row, batch)[1], spill.fixed == FREE
    order, sampled = batch["time"].to_numpy() if timed else places, free & (places < limit)
    return order[sampled], order[(classes_of(batch) == rarer) & (sampled | free & is_rare)]


def classes_of(batch: pa.RecordBatch) -> NDArray[np.int64]:
    """0 for a negative row, 1 for a positive one, and 2 for one without weight."""
    weighted = batch["weight"].to_numpy() > 0 if "weight" in batch.schema.names else True
    return np.where(weighted, batch["label"].to_numpy() > 0, 2)


class Repeats:
    """Finds files that hold the same rows, in any order and format, on a sample of row hashes."""

    def __init__(self, sources: Collection[Source], encoder: Encoder) -> None:
        self._paths = [path for source in sources for path in source.rows]
        self._ends = np.cumsum([rows for source in sources for rows in source.rows.values()])
        # Copies may lie in `key=value` folders. And given splits are read without their times.
        keys = {key for source in sources for file in source.files for key in file.partitions}
        self._own = [one.name not in keys for one in encoder.schema.fields if one.kind != "multi"]
        self._timed = len(sources) == 1 and encoder.recipe.time not in (None, *keys)

    def sample(self, first_row: int, batch: pa.RecordBatch, block: Block) -> list[NDArray]:
        if len(self._paths) < 2:
            return []
        lists = np.append(np.uint64(0), mix(block.list_ids.astype(np.uint64)).cumsum())
        keys = np.diff(lists[block.list_offsets])
        times = [batch["time"].to_numpy().view(np.uint64)] if self._timed else []
        floats = [] if block.vectors is None else [hash_floats(block.vectors)]
        for column in (*block.ids.T[self._own], *block.values.view(np.uint32).T, *times, *floats):
            keys = keys * GOLDEN + column.astype(np.uint64)
        keys = mix(keys)
        rows = np.flatnonzero(keys < 2.0**64 * _COMPARED_ROWS / self._ends[-1])
        files = np.searchsorted(self._ends, first_row + rows, "right")
        return [np.stack([keys[rows].view(np.int64), files, classes_of(batch)[rows] == 1])]

    def refuse(self, samples: list[NDArray]) -> None:
        """Naturally equal rows repeat within files too, or differ in their labels."""
        if not samples:
            return
        rows, count = np.hstack(samples), len(self._paths)
        keys, files, labels = rows[:, np.lexsort(rows[1::-1])]
        sizes, sums = np.bincount(files, minlength=count), np.zeros(count, np.uint64)
        np.add.at(sums, files, mix((keys + labels).view(np.uint64)))
        firsts = np.flatnonzero(np.diff(keys, prepend=0) | np.diff(files, prepend=-1))
        runs = np.diff(firsts, append=len(keys))
        once, twice = firsts[runs == 1], np.bincount(files[firsts[runs == 2]], minlength=count)
        shared = np.flatnonzero(keys[once[1:]] == keys[once[:-1]])
        left, right = once[shared], once[shared + 1]
        pairs, pair = np.unique(files[left] * count + files[right], return_inverse=True)
        (a, b), positives = np.divmod(pairs, count), labels[left] + labels[right]
        counts = np.array([np.bincount(pair, positives == n) for n in range(3)])
        least = 0.02 * np.minimum(sizes[a], sizes[b])
        repeated = beyond_chance(counts, (twice[a], twice[b]), least)
        seen: dict[int, int] = {}
        copies = [(seen.setdefault(sums[at], at), at) for at in range(count) if sizes[at] >= 30]
        for first, second in [*zip(a[repeated], b[repeated], strict=True), *copies]:
            if first != second:
                raise UserError(
                    f"{self._paths[second]} repeats rows of {self._paths[first]}, so the test "
                    "would flatter the model. Leave out one of the files, or the rows they share."
                )
