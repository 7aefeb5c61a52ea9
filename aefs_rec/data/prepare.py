"""Preparation: parse the input once into clean batches, split, fit, encode and shuffle."""

import hashlib
import logging
import os
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path
from tempfile import TemporaryDirectory

import msgspec
import numpy as np
import pyarrow as pa
from msgspec.structs import replace
from numpy.typing import NDArray

from aefs_rec.config.data import DataConfig
from aefs_rec.data.infer_config import make_recipe, with_defaults
from aefs_rec.data.prepared import (
    MANIFEST,
    Manifest,
    Prepared,
    RowStore,
    Splitter,
    cached,
    record_type,
)
from aefs_rec.data.source import Source, map_in_order, training_sources
from aefs_rec.errors import UserError
from aefs_rec.features.block import Block
from aefs_rec.features.catalogue import Catalogue, collect, with_ids
from aefs_rec.features.encoder import (
    FORMAT_VERSION,
    Encoder,
    Recipe,
    Summary,
    fit_encoder,
    summarise,
)
from aefs_rec.features.schema import name_some
from aefs_rec.features.vocabulary import GOLDEN, mix

_log = logging.getLogger(__name__)
_CACHE_VERSION = 6
"""Raise it with any change to what preparation writes for the same input and settings."""
SPLITS = ("train", "valid", "test")
_NUMBER_SAMPLE = 2**17
"""Dense transforms are fitted on the training rows among this many, drawn at random."""
_TIME_SAMPLE = _COMPARED_ROWS = 2**20
_RARE_ROWS = 4096
"""With more rows of a class, a random split gives each part its share."""
_NEVER = 1e300


def cache_folder(config: DataConfig) -> Path:
    if config.cache:
        return Path(config.cache).expanduser().absolute()
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "aefs-rec"


def prepare(
    config: DataConfig, earlier: Encoder | None = None, stored: Recipe | None = None
) -> Prepared:
    """Encode the input, or reuse the result of an earlier call with the same files and settings.

    The encoder extends `earlier`, if that is given. `stored` is the recipe of a run of format
    version 1, whose rows must come out as they did: nothing is inferred, moved or refused.
    """
    config = with_defaults(config)
    sources = training_sources(config, as_given=bool(stored))

    def write(folder: Path) -> None:
        _log.info("Preparing %s in %s", config.path, folder.with_suffix(""))
        with TemporaryDirectory(dir=folder) as scratch:
            build(config, sources, folder, Path(scratch), earlier, stored)
        pa.default_memory_pool().release_unused()  # Training follows in the same process.

    settings = replace(config, path=None, valid_path=None, test_path=None, cache=None)
    files = {split: source.identity() for split, source in sources.items()}
    identity = [_CACHE_VERSION, FORMAT_VERSION, settings, files, stored]
    if earlier:
        keys = [hashlib.sha256(one.keys.data).digest() for one in earlier.vocabularies.values()]
        identity += [earlier.recipe, earlier.transforms, earlier.slots, keys]
    return cached(cache_folder(config), msgspec.json.encode(identity), write, Prepared.open)


def catalogue_of(
    config: DataConfig, data: Prepared, encoder: Encoder, columns: tuple[str, str]
) -> Catalogue:
    """Of the training rows of `data`, whose files are read again."""
    batches = _training_batches(config, data, with_ids(encoder.recipe, columns))
    return collect(batches, encoder, columns)


def _training_batches(
    config: DataConfig, data: Prepared, recipe: Recipe
) -> Iterator[pa.RecordBatch]:
    source = training_sources(with_defaults(config), as_given=True)["train"]
    paths, first = set(data.split_files), 0
    source.files[:] = [file for file in source.files if file.path in paths]
    for batch in source.clean(recipe, "train", lambda batch: batch):
        yield batch.filter(data.splitter.assign(first, batch)[0] == 0)
        first += len(batch)


def _plan_split(
    config: DataConfig, shares: list[float], spills: list["_Spilled"], balance: bool
) -> Splitter:
    """With `balance`, a rare class gets into every split."""
    (valid, test), rows = shares, int(sum(spill.classes.sum() for spill in spills))
    test_start = rows - int(rows * test + 1e-6)
    random = Splitter(rows, config.split_seed, (test_start - int(rows * valid + 1e-6), test_start))
    classes = sum(spill.classes[:2] for spill in spills)
    is_rare = balance and np.min(classes) <= _RARE_ROWS
    if not (config.time or is_rare):
        return random
    sample, rare = [], []
    for spill in spills:
        batch = spill.load()
        places = random.assign(spill.first_row, batch)[1]
        order, sampled = batch["time"].to_numpy() if config.time else places, places < _TIME_SAMPLE
        sample.append(order[sampled])
        rare.append(order[(_classes(batch) == np.argmin(classes)) & (sampled | is_rare)])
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


def _classes(batch: pa.RecordBatch) -> NDArray[np.int64]:
    """0 for a negative row, 1 for a positive one, and 2 for one without weight."""
    weighted = batch["weight"].to_numpy() > 0 if "weight" in batch.schema.names else True
    return np.where(weighted, batch["label"].to_numpy() > 0, 2)


class _Repeats:
    """Finds files that hold the same rows, in any order and format, on a sample of row hashes."""

    def __init__(self, sources: Collection[Source], encoder: Encoder) -> None:
        self._paths = [path for source in sources for path in source.rows]
        self._ends = np.cumsum([rows for source in sources for rows in source.rows.values()])
        # Copies may lie in `key=value` folders. And given splits are read without their times.
        keys = {key for source in sources for file in source.files for key in file.partitions}
        self._own = [one.name not in keys for one in encoder.schema.fields if one.kind != "multi"]
        self._timed = len(sources) == 1 and encoder.recipe.time not in (None, *keys)
        self._parts: list[NDArray[np.int64]] = []

    def add(self, first_row: int, batch: pa.RecordBatch, block: Block) -> None:
        if len(self._paths) < 2:
            return
        lists = np.append(np.uint64(0), mix(block.list_ids.astype(np.uint64)).cumsum())
        keys = np.diff(lists[block.list_offsets])
        times = [batch["time"].to_numpy().view(np.uint64)] if self._timed else []
        for column in (*block.ids.T[self._own], *block.values.view(np.uint32).T, *times):
            keys = keys * GOLDEN + column.astype(np.uint64)
        keys = mix(keys)
        rows = np.flatnonzero(keys < 2.0**64 * _COMPARED_ROWS / self._ends[-1])
        files = np.searchsorted(self._ends, first_row + rows, "right")
        self._parts.append(np.stack([keys[rows].view(np.int64), files, _classes(batch)[rows] == 1]))

    def refuse(self) -> None:
        """Naturally equal rows repeat within files too, or differ in their labels."""
        if not self._parts:
            return
        rows, count = np.hstack(self._parts), len(self._paths)
        keys, files, labels = rows[:, np.lexsort(rows[1::-1])]
        sizes, sums = np.bincount(files, minlength=count), np.zeros(count, np.uint64)
        np.add.at(sums, files, mix((keys + labels).view(np.uint64)))
        firsts = np.flatnonzero(np.diff(keys, prepend=0) | np.diff(files, prepend=-1))
        runs = np.diff(firsts, append=len(keys))
        once, twice = firsts[runs == 1], np.bincount(files[firsts[runs == 2]], minlength=count) + 3
        shared = np.flatnonzero(keys[once[1:]] == keys[once[:-1]])
        left, right = once[shared], once[shared + 1]
        pairs, pair = np.unique(files[left] * count + files[right], return_inverse=True)
        (a, b), positives = np.divmod(pairs, count), labels[left] + labels[right]
        neither, one, both = (np.bincount(pair, positives == n) for n in range(3))
        # Independent rows share at most 2 sqrt(twice[a] twice[b]), in expectation.
        most = np.maximum(3 * np.sqrt(twice[a] * twice[b]), 0.02 * np.minimum(sizes[a], sizes[b]))
        repeated = (neither + both > most) & (np.minimum(neither, both) >= 4 * one)
        seen: dict[int, int] = {}
        copies = [(seen.setdefault(sums[at], at), at) for at in range(count) if sizes[at] >= 30]
        for first, second in [*zip(a[repeated], b[repeated], strict=True), *copies]:
            if first != second:
                raise UserError(
                    f"{self._paths[second]} repeats rows of {self._paths[first]}, so the test "
                    "would flatter the model. Leave out one of the files, or the rows they share."
                )


PILE_BYTES = 32 * 2**20


class _Shuffler:
    """Rows go in with their distinct places in `range(rows)`, and come out in that order."""

    def __init__(self, folder: Path, record: np.dtype, rows: int, list_ids: int) -> None:
        self._pile_rows = max(PILE_BYTES // (record.itemsize + 16 + 4 * list_ids // rows), 1)
        self._piles = [RowStore(folder / str(at), record) for at in range(0, rows, self._pile_rows)]

    def add(self, block: Block, places: NDArray[np.int64]) -> None:
        """`places` must ascend."""
        cuts = np.searchsorted(places, np.arange(len(self._piles) + 1) * self._pile_rows)
        for at in np.flatnonzero(np.diff(cuts)):
            self._piles[at].append(block.slice(cuts[at], cuts[at + 1]))
            with self._piles[at].stem.open("ab") as file:
                file.write(places[cuts[at] : cuts[at + 1]].data)

    def drain(self) -> Iterator[Block]:
        def in_order(pile: RowStore) -> Block:
            places = np.fromfile(pile.stem, np.int64)
            block = pile.read(np.array([0]), np.array([len(places)]))
            for path in pile.paths:
                path.unlink()
            return block.take(np.argsort(places))

        return map_in_order(in_order, [pile for pile in self._piles if pile.stem.exists()])


@dataclass
class _Spilled:
    """A clean batch on disk. Loading it costs far less than parsing the input again."""

    path: Path
    split: str
    list_ids: int
    classes: NDArray[np.int64]
    """The rows of each."""
    first_row: int = 0
    """Among those of all splits, training first."""

    def load(self) -> pa.RecordBatch:
        with pa.OSFile(str(self.path)) as file:
            return pa.ipc.open_stream(file).read_next_batch()


class _Output:
    """One split's files, with their checksums and the weight of each class."""

    def __init__(self, store: RowStore) -> None:
        self.store, self.rows = store, 0
        self.digests = hashlib.sha256(), hashlib.sha256()
        self.class_weights = np.zeros(2)

    def append(self, block: Block) -> None:
        assert block.labels is not None
        for digest, written in zip(self.digests, self.store.append(block), strict=True):
            digest.update(written.data)
        self.rows += len(block)
        self.class_weights += np.bincount(block.labels > 0, block.weights, minlength=2)


def build(
    config: DataConfig,
    sources: dict[str, Source],
    folder: Path,
    scratch: Path,
    earlier: Encoder | None,
    stored: Recipe | None,
) -> None:
    """Write a prepared data set into `folder`. `sources` has "train" and any given splits."""
    before = earlier.recipe if earlier else None
    recipe, assumptions = (stored, []) if stored else make_recipe(config, sources, before)
    sources = {split: sources[split] for split in SPLITS if split in sources}
    spills: list[_Spilled] = []
    for split in reversed(sources):  # The smaller ones' faults are found before the long read.
        spills = _spill(sources[split], recipe, split, scratch) + spills
        if split != "train" and not getattr(config, f"{split}_path"):
            names = name_some([file.name for file in sources[split].files], 3)
            assumptions.append(f"Took as data.{split}_path, for their names: {names}")
    for previous, spill in pairwise(spills):
        spill.first_row = previous.first_row + int(previous.classes.sum())
    training = [spill for spill in spills if spill.split == "train"]
    shares = [getattr(config, f"{split}_share") * (split not in sources) for split in SPLITS[1:]]
    splitter = _plan_split(replace(config, time=recipe.time), shares, training, not stored)

    def assigned(spill: _Spilled) -> tuple[pa.RecordBatch, NDArray, NDArray]:
        batch = spill.load()
        if spill.split == "train":
            return batch, *splitter.assign(spill.first_row, batch)
        return batch, np.full(len(batch), SPLITS.index(spill.split)), np.arange(len(batch))

    def summary(spill: _Spilled) -> Summary:
        batch, splits, places = assigned(spill)
        counted = (splits == 0) | config.count_held_out
        return summarise(recipe, batch, counted, (splits == 0) & (places < _NUMBER_SAMPLE))

    _log.info("Fitting vocabularies and transforms")
    counted = spills if config.count_held_out else training
    encoder = fit_encoder(recipe, map_in_order(summary, counted), earlier)
    encoder.save(folder)

    _log.info("Encoding and shuffling %s rows", f"{splitter.rows:,}")
    record, repeats = record_type(encoder), _Repeats(sources.values(), encoder)
    outputs = {split: _Output(RowStore(folder / split, record)) for split in SPLITS}

    def deal(spill: _Spilled) -> tuple[list[Block], NDArray[np.int64]]:
        """The rows by split, and the places of the training rows, by which they are sorted."""
        batch, splits, places = assigned(spill)
        spill.path.unlink()
        repeats.add(spill.first_row, batch, block := encoder.encode_clean(batch))
        rows = [np.flatnonzero(splits == index) for index in range(len(SPLITS))]
        rows[0] = rows[0][np.argsort(places[rows[0]])]
        return [block.take(chosen) for chosen in rows], places[rows[0]]

    shuffler = _Shuffler(scratch, record, splitter.rows, sum(one.list_ids for one in training))
    for (train, valid, test), places in map_in_order(deal, spills):
        shuffler.add(train, places)
        outputs["valid"].append(valid)
        outputs["test"].append(test)
    if not stored:
        repeats.refuse()
    for block in shuffler.drain():
        outputs["train"].append(block)

    for split, output in outputs.items():
        _check_classes(output, split, sources.get(split, sources["train"]), recipe)
    if config.count_held_out:
        assumptions.append("The vocabularies count validation and test rows too")
    if empty := [name for name, known in encoder.vocabularies.items() if known.rows == 1]:
        assumptions.append(f"No value occurs min_count times in: {name_some(empty)}")
    manifest = Manifest(
        {split: output.rows for split, output in outputs.items()},
        float(outputs["train"].class_weights[1] / outputs["train"].class_weights.sum()),
        float(outputs["train"].class_weights.sum() / outputs["train"].rows),
        _fingerprint(encoder, outputs),
        assumptions,
        splitter,
        list(sources["train"].rows),
    )
    (folder / MANIFEST).write_bytes(msgspec.json.encode(manifest))


def _spill(source: Source, recipe: Recipe, split: str, scratch: Path) -> list[_Spilled]:
    spills: list[_Spilled] = []
    for batch in source.clean(recipe, "train" if split == "train" else "evaluate", lambda one: one):
        path = scratch / f"{split}-{len(spills)}.arrow"
        with pa.OSFile(str(path), "w") as file, pa.ipc.new_stream(file, batch.schema) as writer:
            writer.write_batch(batch)
        ids = sum(len(one.values) for one in batch.columns if pa.types.is_large_list(one.type))
        spills.append(_Spilled(path, split, ids, np.bincount(_classes(batch), minlength=3)))
    return spills


def _check_classes(output: _Output, split: str, source: Source, recipe: Recipe) -> None:
    if output.class_weights.all():
        return
    role = {"train": "training", "valid": "validation", "test": "test"}[split]
    if not output.rows:
        raise UserError(f"{source.location} has too few rows to set any aside as {role} rows.")
    missing = "negative" if output.class_weights[1] else "positive"
    rule = " with a weight above 0" * bool(recipe.weight)
    if recipe.positive or recipe.label_threshold is not None:
        rule += f" (positive is {recipe.positive or f'above {recipe.label_threshold:g}'})"
    advice = f' data.split = "random" would not split at {recipe.time!r}.' * bool(recipe.time)
    raise UserError(
        f"{source.location}: column {recipe.label!r} has one class only in the {output.rows:,} "
        f"{role} rows: there is no {missing} row{rule}. Each split needs both classes.{advice}"
    )


def _fingerprint(encoder: Encoder, outputs: dict[str, _Output]) -> str:
    schema = encoder.schema
    shape = [(field.kind, field.rows) for field in schema.fields], schema.first_rows
    digest = hashlib.sha256(msgspec.json.encode([shape, list(encoder.transforms.values())]))
    for vocabulary in encoder.vocabularies.values():
        digest.update(vocabulary.keys.data)
    for output in outputs.values():
        digest.update(b"".join(part.digest() for part in output.digests))
    return digest.hexdigest()[:32]
