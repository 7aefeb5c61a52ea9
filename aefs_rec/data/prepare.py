"""Preparation: parse the input once into clean batches, split, fit, encode and shuffle."""

import hashlib
import logging
import os
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from hashlib import sha256
from itertools import chain, count
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Self

import msgspec
import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from aefs_rec.config.data import DataConfig
from aefs_rec.data.infer_config import make_recipe, open_source, with_format_defaults
from aefs_rec.data.prepared import (
    MANIFEST,
    Manifest,
    Prepared,
    RowStore,
    cached,
    permute,
    record_type,
)
from aefs_rec.data.source import Source, map_in_order
from aefs_rec.errors import UserError
from aefs_rec.features.block import Block
from aefs_rec.features.cells import name_some
from aefs_rec.features.encoder import (
    FORMAT_VERSION,
    Encoder,
    Purpose,
    Recipe,
    Summary,
    fit_encoder,
    summarise,
)

_log = logging.getLogger(__name__)
_CACHE_VERSION = 4
"""Raise it with any change to what preparation writes for the same input and settings."""


def cache_folder(config: DataConfig) -> Path:
    if config.cache:
        return Path(config.cache).expanduser().absolute()
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "aefs-rec"


def prepare(config: DataConfig, earlier: Encoder | None = None) -> Prepared:
    """Encode the input, or reuse the result of an earlier call with the same files and settings.

    The encoder extends `earlier`, if that is given.
    """
    config = with_format_defaults(config)
    held_out_shares(config)
    sources = {"train": open_source(config, config.path)}
    for split, location in (("valid", config.valid_path), ("test", config.test_path)):
        if location:
            sources[split] = open_source(config, location)

    def write(folder: Path) -> None:
        _log.info("Preparing %s in %s", config.path, folder.with_suffix(""))
        with TemporaryDirectory(dir=folder) as scratch:
            build(config, sources, folder, Path(scratch), earlier)
        pa.default_memory_pool().release_unused()  # Training follows in the same process.

    return cached(cache_folder(config), _identity(config, sources, earlier), write, Prepared.open)


def _identity(config: DataConfig, sources: dict[str, Source], earlier: Encoder | None) -> bytes:
    settings = msgspec.structs.replace(
        config, path=None, valid_path=None, test_path=None, cache=None
    )
    files = {split: source.identity() for split, source in sources.items()}
    parts = [msgspec.json.encode([_CACHE_VERSION, FORMAT_VERSION, settings, files])]
    if earlier:
        sizes = {table: known.rows for table, known in earlier.vocabularies.items()}
        fitted = [earlier.recipe, earlier.transforms, earlier.slots, sizes]
        parts.append(msgspec.json.encode(fitted))
        parts += [sha256(known.keys.data).digest() for known in earlier.vocabularies.values()]
    return b"".join(parts)


SPLITS = ("train", "valid", "test")
_TIME_SAMPLE = 2**20


def held_out_shares(config: DataConfig) -> tuple[float, float]:
    valid = 0.0 if config.valid_path else config.valid_share
    test = 0.0 if config.test_path else config.test_share
    if valid + test >= 1:
        raise UserError("data.valid_share and data.test_share leave no rows to train on.")
    return valid, test


@dataclass(frozen=True)
class Splitter:
    """Gives each row a place in a shuffle of all rows, and cuts by that place or by time."""

    rows: int
    seed: int
    cuts: tuple[float, float]
    """Where the validation and the test rows start."""
    by_time: bool = False

    @classmethod
    def plan(
        cls, config: DataConfig, rows: int, batches: Iterable[tuple[int, pa.RecordBatch]]
    ) -> Self:
        """`batches`, each with the number of its first row, are read for a split by time only."""
        valid, test = held_out_shares(config)
        test_start = rows - int(rows * test + 1e-6)
        valid_start = test_start - int(rows * valid + 1e-6)
        random = cls(rows, config.split_seed, (valid_start, test_start))
        if not config.time:
            return random
        sample = [
            batch["time"].to_numpy()[random.assign(first, batch)[1] < _TIME_SAMPLE]
            for first, batch in batches
        ]
        times, counts = np.unique(np.concatenate(sample), return_counts=True)
        if len(times) <= bool(valid) + bool(test):
            raise UserError(
                f"{config.path}: column {config.time!r} has too few different times to split by."
            )
        # Rows of one time stay together: each cut is the change of time nearest to its share.
        before = (np.cumsum(counts) - counts) / counts.sum()

        def nearest(share: float, low: int, high: int) -> int:
            return low + int(np.abs(before[low:high] - share).argmin())

        last = nearest(1 - test, 1 + bool(valid), len(times)) if test else len(times)
        middle = nearest(1 - test - valid, 1, last) if valid else last
        times = np.append(times, np.inf)
        return cls(rows, config.split_seed, (times[middle], times[last]), by_time=True)

    def assign(
        self, first: int, batch: pa.RecordBatch
    ) -> tuple[NDArray[np.intp], NDArray[np.int64]]:
        """For each row of the batch: its index in `SPLITS`, and its place in the shuffle."""
        places = permute(np.arange(first, first + len(batch)), self.rows, self.seed)
        order = batch["time"].to_numpy() if self.by_time else places
        return np.searchsorted(self.cuts, order, "right"), places


PILE_BYTES = 32 * 2**20


class Shuffler:
    """Rows go in with their distinct places in `range(rows)`, and come out in that order."""

    def __init__(self, folder: Path, record: np.dtype, rows: int, list_ids: int) -> None:
        self._folder, self._record = folder, record
        row_bytes = record.itemsize + 16 + 4 * list_ids // rows
        self._pile_rows = max(PILE_BYTES // row_bytes, 1)
        self._piles: set[int] = set()

    def add(self, block: Block, places: NDArray[np.int64]) -> None:
        """`places` must ascend."""
        piles, starts = np.unique(places // self._pile_rows, return_index=True)
        stops = np.append(starts, len(block))[1:]
        for pile, start, stop in zip(piles.tolist(), starts, stops, strict=True):
            store, places_path = self._files(pile)
            store.append(block.slice(start, stop))
            with places_path.open("ab") as file:
                file.write(places[start:stop].data)
            self._piles.add(pile)

    def drain(self) -> Iterator[Block]:
        return map_in_order(self._sorted, sorted(self._piles))

    def _files(self, pile: int) -> tuple[RowStore, Path]:
        stem = self._folder / f"pile-{pile}"
        return RowStore(stem, self._record), stem.with_suffix(".places")

    def _sorted(self, pile: int) -> Block:
        store, places_path = self._files(pile)
        places = np.fromfile(places_path, np.int64)
        block = store.read(np.array([0]), np.array([len(places)]))
        store.delete()
        return block.take(np.argsort(places))


_NUMBER_SAMPLE = 2**17
"""Dense transforms are fitted on the training rows among this many, drawn at random."""


@dataclass
class _Spilled:
    """A clean batch on disk. Loading it costs far less than parsing the input again."""

    path: Path
    rows: int
    list_ids: int
    first_row: int = 0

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
) -> None:
    """Write a prepared data set into `folder`. `sources` has "train" and any given splits."""
    recipe, assumptions = make_recipe(config, sources["train"])
    # The given splits are the smaller, so their faults are found before the long read.
    spills = {
        split: _spill(sources[split], recipe, split, scratch)
        for split in SPLITS[::-1]
        if split in sources
    }
    training = spills.pop("train")
    rows = sum(spill.rows for spill in training)
    splitter = Splitter.plan(config, rows, ((spill.first_row, spill.load()) for spill in training))

    def summarise_spill(spill: _Spilled) -> Summary:
        batch = spill.load()
        splits, places = splitter.assign(spill.first_row, batch)
        counted = (splits == 0) | config.count_held_out
        return summarise(recipe, batch, counted, (splits == 0) & (places < _NUMBER_SAMPLE))

    def count_given_split(spill: _Spilled) -> Summary:
        counted = np.ones(spill.rows, bool)
        return summarise(recipe, spill.load(), counted, ~counted)

    _log.info("Fitting vocabularies and transforms")
    summaries = map_in_order(summarise_spill, training)
    if config.count_held_out:
        summaries = chain(summaries, map(count_given_split, chain(*spills.values())))
        assumptions.append("The vocabularies count validation and test rows too")
    encoder = fit_encoder(recipe, summaries, earlier)
    encoder.save(folder)

    _log.info("Encoding and shuffling %s rows", f"{rows:,}")
    record = record_type(encoder)
    outputs = {split: _Output(RowStore(folder / split, record)) for split in SPLITS}
    for split, spilled in spills.items():
        for block in map_in_order(lambda spill: encoder.encode_clean(spill.load()), spilled):
            outputs[split].append(block)
    shuffler = Shuffler(scratch, record, rows, sum(spill.list_ids for spill in training))
    for (train, valid, test), places in _encode_splits(encoder, splitter, training):
        shuffler.add(train, places)
        outputs["valid"].append(valid)
        outputs["test"].append(test)
    for block in shuffler.drain():
        outputs["train"].append(block)

    for split, output in outputs.items():
        _check_classes(output, split, sources.get(split, sources["train"]), recipe)
    manifest = Manifest(
        {split: output.rows for split, output in outputs.items()},
        float(outputs["train"].class_weights[1] / outputs["train"].class_weights.sum()),
        float(outputs["train"].class_weights.sum() / outputs["train"].rows),
        _fingerprint(encoder, outputs),
        assumptions + _warnings(encoder, sources),
    )
    (folder / MANIFEST).write_bytes(msgspec.json.encode(manifest))


def _spill(source: Source, recipe: Recipe, split: str, scratch: Path) -> list[_Spilled]:
    numbers = count()

    def write(batch: pa.RecordBatch) -> _Spilled | OSError:
        path = scratch / f"{split}-{next(numbers)}.arrow"
        try:
            with pa.OSFile(str(path), "w") as file, pa.ipc.new_stream(file, batch.schema) as writer:
                writer.write_batch(batch)
        except OSError as error:  # Raised here, a full disk would be blamed on the input file.
            return error
        lists = [column for column in batch.columns if pa.types.is_large_list(column.type)]
        return _Spilled(path, len(batch), sum(len(column.values) for column in lists))

    purpose: Purpose = "train" if split == "train" else "evaluate"
    spills, rows = [], 0
    for spill in source.clean(recipe, purpose, write):
        if isinstance(spill, OSError):
            raise spill
        spill.first_row, rows = rows, rows + spill.rows
        spills.append(spill)
    return spills


def _encode_splits(
    encoder: Encoder, splitter: Splitter, spills: list[_Spilled]
) -> Iterator[tuple[list[Block], NDArray[np.int64]]]:
    """Each batch's rows by split, and the places of its training rows, by which they are sorted."""

    def encode(spill: _Spilled) -> tuple[list[Block], NDArray[np.int64]]:
        batch = spill.load()
        spill.path.unlink()
        splits, places = splitter.assign(spill.first_row, batch)
        rows = [np.flatnonzero(splits == index) for index in range(len(SPLITS))]
        rows[0] = rows[0][np.argsort(places[rows[0]])]
        block = encoder.encode_clean(batch)
        return [block.take(chosen) for chosen in rows], places[rows[0]]

    return map_in_order(encode, spills)


def _check_classes(output: _Output, split: str, source: Source, recipe: Recipe) -> None:
    if output.class_weights.all():
        return
    role = {"train": "training", "valid": "validation", "test": "test"}[split]
    if not output.rows:
        raise UserError(f"{source.location} has too few rows to set any aside as {role} rows.")
    missing = "negative" if output.class_weights[1] else "positive"
    weighted = " with a weight above 0" if recipe.weight else ""
    rule = (
        "" if recipe.label_threshold is None else f" (positive is above {recipe.label_threshold:g})"
    )
    raise UserError(
        f"{source.location}: column {recipe.label!r} has one class only in the {output.rows:,} "
        f"{role} rows: there is no {missing} row{weighted}{rule}. Each split needs both classes."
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


def _warnings(encoder: Encoder, sources: dict[str, Source]) -> list[str]:
    lines = []
    if empty := [name for name, known in encoder.vocabularies.items() if known.rows == 1]:
        lines.append(f"No value occurs min_count times, so all are unknown, in: {name_some(empty)}")
    training = {file.path for file in sources["train"].files}
    for split in sources.keys() - {"train"}:
        if shared := sorted(training & {file.path for file in sources[split].files}):
            lines.append(f"data.{split}_path includes training files: {name_some(shared, 3)}")
    return lines
