"""Preparation's passes: parse the input once into clean batches, fit on them, encode, shuffle."""

import hashlib
import logging
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import chain, count
from pathlib import Path

import msgspec
import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from aefs_rec.config.data import DataConfig
from aefs_rec.data.prepared import MANIFEST, Manifest
from aefs_rec.data.settings import make_recipe
from aefs_rec.data.shuffle import Shuffler
from aefs_rec.data.source import Source
from aefs_rec.data.splits import SPLITS, Splitter
from aefs_rec.data.store import RowStore, record_type
from aefs_rec.data.threads import map_in_order
from aefs_rec.errors import UserError
from aefs_rec.features.block import Block
from aefs_rec.features.columns import name_some
from aefs_rec.features.encoder import Encoder
from aefs_rec.features.fitting import Summary, fit_encoder, summarise
from aefs_rec.features.recipe import Purpose, Recipe

_log = logging.getLogger(__name__)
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
        {path.name: path.stat().st_size for path in folder.iterdir() if path.is_file()},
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
