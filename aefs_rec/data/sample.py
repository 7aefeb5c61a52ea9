"""A random sample of a source as text, and how well a column of it predicts the label."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from aefs_rec.data.files import File
from aefs_rec.data.source import Source
from aefs_rec.data.tally import Tally
from aefs_rec.features.cells import Cells, is_list, whole
from aefs_rec.features.columns import find_columns
from aefs_rec.features.multi_value import join_lists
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
    tallies: dict[str, Tally]
    """Of all rows, not only of the sample."""

    @classmethod
    def draw(
        cls, source: Source, rows: int, label: str, names: Sequence[str], tallied: Collection[str]
    ) -> Self:
        """All rows of a small source, and an even share of each part of a large one."""
        share = _SAMPLE_CELLS / (rows * (len(names) + 1))

        def draw_from(table: pa.Table, _: File) -> "Sample":
            at = find_columns(table.column_names, [label, *names])
            cells = Cells.of(label, table[at[label]])
            labels = read_label_numbers(cells, source.dialect.decimal)[cells.indices]
            chosen = np.random.default_rng(len(table)).random(len(table)) < share
            columns, tallies = {}, {}
            for name in names:
                column = table[at[name]]
                if is_list(column.type):
                    columns[name] = _text(name, column).filter(chosen)
                    continue
                cells = Cells.of(name, column)
                columns[name] = _text(name, cells.values.take(cells.indices[chosen]))
                if name in tallied:
                    tallies[name] = Tally.of(cells.text(), cells.indices)
            return cls(columns, labels[chosen], tallies)

        parts = []
        tallies: dict[str, Tally] = {}
        for part in source.map(draw_from, labelled=True):
            for name in tallied:
                own = part.tallies.pop(name)
                tallies[name] = tallies[name] + own if name in tallies else own
            parts.append(part)
        columns = {name: pa.concat_arrays([part.columns[name] for part in parts]) for name in names}
        return cls(columns, np.concatenate([part.labels for part in parts]), tallies)


def _text(name: str, column: pa.Array | pa.ChunkedArray) -> pa.Array:
    if not is_list(column.type):
        cells = Cells.of(name, column)
        return cells.text().cast(pa.large_string()).take(cells.indices)
    return join_lists(whole(column), _text(name, pc.list_flatten(column)))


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
