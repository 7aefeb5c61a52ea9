"""Preparation's functions over clean pieces: spill, count, encode and shuffle. Workers run them."""

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field
from itertools import count, repeat
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from aefs_rec.data.counting import write_counts
from aefs_rec.data.negatives import Negatives
from aefs_rec.data.rows import RowFile, record_type, to_arrow
from aefs_rec.data.sorting import KEY, Run, by_key, write_run
from aefs_rec.data.source import Place, Source
from aefs_rec.data.splitting import FREE, SKIPPED, SPLITS, Repeats, Spilled, Splitter
from aefs_rec.data.workers import remembered
from aefs_rec.features.block import Block, concatenate
from aefs_rec.features.catalogue import id_keys
from aefs_rec.features.encoder import Encoder, Purpose, Recipe
from aefs_rec.features.fitting import Summary, summarise
from aefs_rec.features.schema import Schema
from aefs_rec.features.vocabulary import Keys

R = TypeVar("R")
NUMBER_SAMPLE = 2**17
"""Dense transforms are fitted on the training rows among this many, drawn at random."""
_SAMPLED_ROWS = 2**20
"""The most in a batch with its negatives."""

SpilledPiece = tuple[Place, Counter[str], list[Spilled]]
"""Its place in the source, its rows by file, and its clean batches."""


def spill(recipe: Recipe, split: str, scratch: Path, share: Source) -> list[SpilledPiece]:
    """Parses the input, once. A piece that an earlier attempt has spilled is passed over."""
    done: list[SpilledPiece] = []

    def stem(place: Place) -> Path:
        return scratch / f"{split}-{place[0]}-{place[1]}"

    def write(place: Place, rows: Counter[str], batches: list[Any]) -> SpilledPiece:
        step = _SAMPLED_ROWS // (1 + recipe.negatives) if recipe.negatives else 2**62
        parts = (one[at : at + step] for one in batches for at in range(0, len(one), step))
        paths = (stem(place).with_suffix(f".{at}") for at in count())
        return place, rows, [*map(Spilled.of, parts, paths, repeat(split))]

    def is_left(place: Place) -> bool:
        if finished := (note := stem(place).with_suffix(".done")).exists():
            done.append(remembered(note, write))
        return not finished

    purpose: Purpose = "train" if split == "train" else "evaluate"
    for piece in share.clean_pieces(recipe, purpose, (), lambda batch, _: batch, is_left):
        done.append(remembered(stem(piece[0]).with_suffix(".done"), write, *piece))
    return done


def from_row(first: int, work: Callable[[int, pa.RecordBatch], R], spill: Spilled) -> R:
    """`work` gets the number of the batch's first row, counted from the row `first`."""
    return work(spill.first_row - first, spill.load())


def each_spill(work: Callable[[Spilled], R], spills: list[Spilled]) -> list[R]:
    return [*map(work, spills)]


@dataclass(frozen=True)
class Dealer:
    """Knows what becomes of each row."""

    recipe: Recipe
    splitter: Splitter
    scratch: Path

    def assigned(self, spill: Spilled) -> tuple[pa.RecordBatch, NDArray, NDArray]:
        """The batch, with each row's split and its place in the shuffle."""
        batch, splits = spill.load(), spill.fixed
        places = np.arange(len(batch))
        if spill.split == "train":
            dealt, places = self.splitter.assign(spill.first_row, batch)
            splits = np.where(splits == FREE, dealt, splits)
        if self.recipe.negatives:
            splits = np.where(batch["label"].to_numpy() > 0, splits, SKIPPED)
        return batch, splits, places

    def count(self, held_out: bool, spills: list[Spilled]) -> tuple[Run, list[Summary]]:
        """The tokens' counts go to disk. `held_out` rows count too, if so asked."""
        summaries = []
        for spill in spills:
            batch, splits, places = self.assigned(spill)
            counted = ((splits == 0) | held_out) & (spill.earlier != 0)
            sampled = (splits == 0) & (places < NUMBER_SAMPLE)
            summaries.append(summarise(self.recipe, batch, counted, sampled))
        path = self.scratch / f"counts-{spills[0].first_row}"
        return write_counts(path, self.recipe, summaries), summaries


Collected = tuple[Block, list[pa.Array], NDArray[np.float64] | None]
"""Training rows, as `Collector.add` takes them."""


def collected(batch: pa.RecordBatch, block: Block, splits: NDArray, ids: list[str]) -> Collected:
    rows = np.flatnonzero(splits == 0)
    times = batch["time"].to_numpy()[rows] if "time" in batch.schema.names else None
    return block.take(rows), [batch[name].take(rows) for name in ids], times


def positives(
    dealer: Dealer, encoder: Encoder, ids: list[str], spill: Spilled
) -> tuple[Collected, list[list[Keys]]]:
    """Also the users and the items of the validation rows, and of the test rows."""
    batch, splits, _ = dealer.assigned(spill)
    keys = [id_keys(batch[name]) for name in ids]
    held_out = [[one[splits == split] for one in keys] for split in (1, 2)]
    return collected(batch, encoder.encode_clean(batch), splits, ids), held_out


@dataclass
class Encoded:
    """What became of some consecutive spills."""

    train: Run = field(default_factory=list)
    """Sorted by their places in the shuffle."""
    files: dict[str, RowFile] = field(default_factory=dict)
    """Of the other splits and the samples."""
    splits: bytes = b""
    repeats: list[NDArray[np.int64]] = field(default_factory=list)
    collected: list[Collected] = field(default_factory=list)


@dataclass(frozen=True)
class Encoding:
    dealer: Dealer
    encoder: Encoder
    folder: Path
    repeats: Repeats
    reused: list[str]
    """The splits that hold a sample of the new training rows."""
    sampled: int
    """The new rows up to this place in the shuffle are in such samples."""
    start: Encoder | None
    """For the earlier model."""
    ids: list[str]
    """The user's and the item's clean columns, if a catalogue needs them."""
    negatives: Negatives | None
    items: tuple[tuple[Schema, Block], ...]
    """With negatives: the catalogue's features, and then those for the earlier model."""

    def __call__(self, spills: list[Spilled]) -> Encoded:
        result, scratch, first = Encoded(), self.dealer.scratch, spills[0].first_row
        dealt = [self._deal(spill, result) for spill in spills]
        places = np.concatenate([own for _, own in dealt]).astype(np.uint64)
        for name in list(dealt[0][0]):
            block = concatenate([blocks.pop(name) for blocks, _ in dealt])
            batch = to_arrow(block, self.record(name))
            if name == "train":
                batch = batch.append_column(KEY, pa.array(places))
                result.train = write_run(scratch / f"rows-{first}", batch)
            elif len(batch):
                result.files[name] = RowFile.write(self._path(name, first), batch, scratch)
        return result

    def shuffled(self, places: range, batch: pa.RecordBatch | None) -> RowFile | None:
        if batch is None or not len(batch):
            return None
        batch = by_key(batch).drop_columns(KEY)
        return RowFile.write(self._path("train", places.start), batch, self.dealer.scratch)

    def record(self, output: str) -> np.dtype:
        return record_type(self.start if self.start and output not in SPLITS else self.encoder)

    def _path(self, split: str, first: int) -> Path:
        return self.folder / f"{split}-{first:014}.arrow"

    def _deal(self, spill: Spilled, result: Encoded) -> tuple[dict[str, Block], NDArray[np.int64]]:
        """The rows by output, and the places that order the training rows."""
        batch, splits, places = self.dealer.assigned(spill)
        block, start, recipe = self.encoder.encode_clean(batch), self.start, self.dealer.recipe
        result.repeats += self.repeats.sample(spill.first_row, batch, block)
        before = start.encode_from(recipe, batch) if start else block
        new = (spill.fixed == FREE) & (places < self.sampled) & (splits != SKIPPED)
        if spill.split == "train":
            result.splits += (splits % SKIPPED).astype(np.int8).tobytes()
        if self.negatives:
            draws = self.negatives.draw(spill.first_row, id_keys(batch[self.ids[0]]), splits == 0)
            block = draws.block(self.encoder.schema, block, self.items[0])
            before = draws.block(start.schema, before, self.items[1]) if start else block
            splits, new = splits[draws.rows], new[draws.rows]
            places = places[draws.rows] * (1 + (recipe.negatives or 0)) + draws.slots
        elif self.ids:
            result.collected.append(collected(batch, block, splits, self.ids))
        rows = {split: np.flatnonzero(splits == at) for at, split in enumerate(SPLITS)}
        rows |= {split: np.flatnonzero(new & (splits == 0)) for split in self.reused}
        blocks = {split: block.take(chosen) for split, chosen in rows.items()}
        if start:
            blocks["start-test"] = before.take(rows["test"])
            blocks["start-new"] = before.take(np.flatnonzero(new & ("test" not in self.reused)))
        return blocks, places[rows["train"]]
