"""Fitting an encoder on the training rows of clean batches, one batch at a time."""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from aefs_rec.features.cells import is_empty
from aefs_rec.features.dense import FittedTransform
from aefs_rec.features.encoder import Encoder
from aefs_rec.features.multi_value import list_lengths
from aefs_rec.features.recipe import Recipe
from aefs_rec.features.vocabulary import Counts, TokenCounter


@dataclass
class Summary:
    """What fitting needs from one batch."""

    counts: list[tuple[str, Counts]] = field(default_factory=list)
    numbers: dict[str, NDArray[np.float64]] = field(default_factory=dict)
    longest: dict[str, int] = field(default_factory=dict)


def summarise(
    recipe: Recipe, batch: pa.RecordBatch, training: NDArray[np.bool_], sampled: NDArray[np.bool_]
) -> Summary:
    """Tokens are counted on all `training` rows; numbers are kept from the `sampled` ones."""
    summary = Summary()
    held_out = np.flatnonzero(~training)
    for position, config in enumerate(recipe.fields):
        column = batch[str(position)]
        if not config.has_tokens:
            summary.numbers[config.name] = column.to_numpy()[training & sampled]
            continue
        skipped = held_out
        if config.kind == "multi":
            lengths = list_lengths(column)
            summary.longest[config.name] = int(lengths[training].max(initial=1))
            column, skipped = column.values, np.flatnonzero(np.repeat(~training, lengths))
        if config.hash_rows:
            continue
        tokens, indices = column.dictionary, column.indices.to_numpy()
        # Few rows are held out, so subtracting them is cheaper than selecting the others.
        counts = np.bincount(indices, minlength=len(tokens))
        counts -= np.bincount(indices.take(skipped), minlength=len(tokens))
        if config.kind == "multi":
            counts[is_empty(tokens)] = 0
        summary.counts.append((config.table_name, Counts.of(tokens, counts)))
    return summary


def fit_encoder(
    recipe: Recipe, summaries: Iterable[Summary], earlier: Encoder | None = None
) -> Encoder:
    """A field that `earlier` has too keeps its tokens, its transform and its slots."""
    counters: dict[str, TokenCounter] = defaultdict(TokenCounter)
    samples: dict[str, list[NDArray[np.float64]]] = defaultdict(list)
    longest: dict[str, int] = defaultdict(int)
    for summary in summaries:
        for table, counts in summary.counts:
            counters[table].add(counts)
        for name, numbers in summary.numbers.items():
            samples[name].append(numbers)
        for name, length in summary.longest.items():
            longest[name] = max(longest[name], length)

    vocabularies, transforms, slots = {}, {}, {}
    for config in recipe.fields:
        name, table = config.name, config.table_name
        if table in counters:
            kept = earlier.vocabularies.get(table) if earlier else None
            vocabularies[table] = counters.pop(table).vocabulary(config.min_count or 1, kept)
        if name in samples:
            transforms[name] = FittedTransform.fit(config, np.concatenate(samples[name]))
        if config.combiner == "normal":
            grouped = len(config.columns) > 1
            slots[name] = longest[name] if grouped else config.max_length or longest[name]
        if earlier and config in earlier.recipe.fields:
            if name in transforms:
                transforms[name] = earlier.transforms[name]
            if name in slots:
                slots[name] = earlier.slots[name]
    return Encoder(recipe, vocabularies, transforms, slots)
