"""Fitting an encoder to the training rows, from a summary of each batch."""

import dataclasses
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from aefs_rec.errors import UserError
from aefs_rec.features.cells import is_empty
from aefs_rec.features.encoder import Changes, Encoder, FittedTransform, Recipe, moments
from aefs_rec.features.multi_value import (
    floats_of,
    list_lengths,
)
from aefs_rec.features.vocabulary import (
    Counts,
    Vocabulary,
    admit,
)


@dataclass
class Summary:
    """What fitting needs from one batch."""

    counts: list[tuple[str, Counts]] = dataclasses.field(default_factory=list)
    numbers: dict[str, NDArray[np.float64]] = dataclasses.field(default_factory=dict)
    longest: dict[str, int] = dataclasses.field(default_factory=dict)


def summarise(
    recipe: Recipe, batch: pa.RecordBatch, training: NDArray[np.bool_], sampled: NDArray[np.bool_]
) -> Summary:
    """Tokens are counted on all `training` rows; numbers are kept from the `sampled` ones."""
    summary = Summary()
    held_out = np.flatnonzero(~training)
    for position, config in enumerate(recipe.fields):
        column = batch[str(position)]
        if config.kind == "vector":
            summary.numbers[config.name] = moments(floats_of(column)[training & sampled])
        elif config.kind == "dense" and not config.has_tokens:
            summary.numbers[config.name] = column.to_numpy()[training & sampled]
        if not config.has_tokens:
            continue
        skipped = held_out
        if config.is_list:
            lengths = list_lengths(column)
            summary.longest[config.name] = int(lengths[training].max(initial=1))
            column, skipped = column.values, np.flatnonzero(np.repeat(~training, lengths))
        if config.hash_rows:
            continue
        tokens, indices = column.dictionary, column.indices.to_numpy()
        # Few rows are held out, so subtracting them is cheaper than selecting the others.
        counts = np.bincount(indices, minlength=len(tokens))
        counts -= np.bincount(indices.take(skipped), minlength=len(tokens))
        if config.is_list:
            counts[is_empty(tokens)] = 0
        summary.counts.append((config.table_name, Counts.of(tokens, counts)))
    return summary


def fit_encoder(
    recipe: Recipe,
    summaries: Iterable[Summary],
    earlier: Encoder | None = None,
    counted: dict[str, Vocabulary] | None = None,
) -> Encoder:
    """A field that `earlier` has too keeps its transform and its slots.

    `counted` are the vocabularies, if the counts were too many to leave in the summaries.
    """
    counters: dict[str, list[Counts]] = defaultdict(list)
    samples: dict[str, list[NDArray[np.float64]]] = defaultdict(list)
    longest: dict[str, int] = defaultdict(int)
    for summary in summaries:
        for table, counts in summary.counts:
            counters[table].append(counts)
        for name, numbers in summary.numbers.items():
            samples[name].append(numbers)
        for name, length in summary.longest.items():
            longest[name] = max(longest[name], length)

    vocabularies = counted or {
        table: Vocabulary(admit(Counts.merge(counters[table]), min_count)[0])
        for table, min_count in recipe.min_counts.items()
    }
    transforms, slots = {}, {}
    for config in recipe.fields:
        name = config.name
        if config.kind == "vector":
            transforms[name] = FittedTransform.of_vectors(np.concatenate(samples[name]))
        elif name in samples:
            transforms[name] = FittedTransform.fit(config, np.concatenate(samples[name]))
        if config.combiner == "normal":
            grouped = len(config.columns) > 1
            slots[name] = longest[name] if grouped else config.max_length or longest[name]
        if earlier and config in earlier.recipe.fields:
            if name in transforms:
                transforms[name] = earlier.transforms[name]
            if name in slots:
                slots[name] = earlier.slots[name]
        if config.kind == "sequence":
            before = earlier.slots.get(config.parallel_to or name, 0) if earlier else 0
            slots[name] = config.max_length or max(longest[name], before)
    encoder = Encoder(recipe, vocabularies, transforms, slots)
    changes = earlier and _changes(earlier, encoder)
    return Encoder(recipe, vocabularies, transforms, slots, (), changes) if changes else encoder


def _changes(earlier: Encoder, now: Encoder) -> Changes | None:
    added = tuple(one.name for one in now.schema.fields if not now.shares_field(earlier, one))
    if len(added) == len(now.schema):
        raise UserError("The run to warm-start from has none of these fields.")
    first = earlier.schema.scaled_for or len(earlier.schema)
    return Changes(added, first) if added or first != len(now.schema) else None
