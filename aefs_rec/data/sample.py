"""A random sample of a source as text, and the statistics that a drafted config quotes."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from aefs_rec.data.files import File
from aefs_rec.data.source import Source
from aefs_rec.features.cells import Cells, is_list, whole
from aefs_rec.features.columns import find_columns
from aefs_rec.features.multi_value import list_lengths
from aefs_rec.features.targets import read_label_numbers

_SAMPLE_CELLS = 10_000_000
_MIN_CLASS_ROWS = 10
"""With fewer rows of a class, a column can match the label by chance."""


@dataclass(frozen=True)
class Sample:
    columns: dict[str, pa.Array]
    """Text; a list is joined by bars."""
    labels: NDArray[np.float64]
    """As the file has them, before any threshold."""

    @classmethod
    def draw(cls, source: Source, rows: int, label: str, names: Sequence[str]) -> Self:
        """All rows of a small source, and an even share of each part of a large one."""
        share = _SAMPLE_CELLS / (rows * (len(names) + 1))

        def draw_from(table: pa.Table, _: File) -> tuple[NDArray, list[pa.Array]]:
            at = find_columns(table.column_names, [label, *names])
            cells = Cells.of(label, table[at[label]])
            labels = read_label_numbers(cells, source.dialect.decimal)[cells.indices]
            chosen = np.random.default_rng(len(table)).random(len(table)) < share
            return labels[chosen], [_text(name, table[at[name]]).filter(chosen) for name in names]

        labels, parts = zip(*source.map(draw_from, labelled=True), strict=True)
        columns = [pa.concat_arrays(part) for part in zip(*parts, strict=True)]
        return cls(dict(zip(names, columns, strict=True)), np.concatenate(labels))


def _text(name: str, column: pa.ChunkedArray) -> pa.Array:
    if not is_list(column.type):
        cells = Cells.of(name, column)
        return cells.text().cast(pa.large_string()).take(cells.indices)
    offsets = np.concatenate([[0], np.cumsum(list_lengths(whole(column)))])
    items = _text(name, pc.list_flatten(column))
    return pc.binary_join(pa.LargeListArray.from_arrays(offsets, items), pa.scalar("|", items.type))


def token_codes(tokens: pa.DictionaryArray) -> NDArray[np.int32]:
    """A number for each cell, equal where the tokens are equal."""
    return tokens.dictionary.dictionary_encode().indices.to_numpy()[tokens.indices.to_numpy()]


def unknown_rate(codes: NDArray[np.int32], min_count: int) -> float:
    """The share of values that would be unknown to a vocabulary fitted on all the other values."""
    return float((np.bincount(codes)[codes] <= min_count).mean()) if len(codes) else 0.0


def auc_of_numbers(numbers: NDArray[np.float64], positive: NDArray[np.bool_]) -> float:
    """How well the numbers rank the labels, in the better direction."""
    positives, negatives = int(positive.sum()), int((~positive).sum())
    if min(positives, negatives) < _MIN_CLASS_ROWS:
        return 0.5
    _, level, counts = np.unique(numbers, return_inverse=True, return_counts=True)
    ranks = (np.cumsum(counts) - (counts - 1) / 2)[level]
    auc = (ranks[positive].sum() - positives * (positives + 1) / 2) / positives / negatives
    return float(max(auc, 1 - auc))


def auc_of_tokens(codes: NDArray[np.int32], positive: NDArray[np.bool_]) -> float:
    """How well each token's positive rate in one half of the rows ranks the other half."""
    fitted = np.random.default_rng(0).random(len(codes)) < 0.5
    size = int(codes.max()) + 1
    hits = np.bincount(codes[fitted], positive[fitted], size) + positive.mean()
    rates = hits / (np.bincount(codes[fitted], minlength=size) + 1)
    return auc_of_numbers(rates[codes[~fitted]], positive[~fitted])
