"""Scores as tables: with their explanation, and beside columns carried over from the input."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence

import numpy as np
import pyarrow as pa

from aefs_rec.config.data import Format
from aefs_rec.data.stream import encode_and_keep
from aefs_rec.errors import UserError
from aefs_rec.features.block import Block
from aefs_rec.features.encoder import Encoder
from aefs_rec.measure.quality import sigmoid
from aefs_rec.serving.scorer import Scores

Score = Callable[[Iterable[Block]], Iterator[Scores]]


def score_table(scores: Scores, names: list[str]) -> pa.Table:
    """`score` and, if the scores have weights, the lists `fields` and `weights`."""
    columns = {"score": pa.array(sigmoid(scores.logits))}
    if scores.weights is not None:
        selected = np.isfinite(scores.weights)
        offsets = np.append(0, selected.sum(1).cumsum())
        fields = pa.array(names).take(selected.nonzero()[1])
        columns["fields"] = pa.ListArray.from_arrays(offsets, fields)
        columns["weights"] = pa.ListArray.from_arrays(offsets, scores.weights[selected])
    return pa.table(columns)


def score_files(
    score: Score,
    encoder: Encoder,
    path: str,
    format: Format | None = None,
    keep: Sequence[str] = (),
) -> Iterator[pa.Table]:
    """One row for each row at `path`, in order, starting with the columns in `keep`."""
    waiting: deque[pa.Table] = deque()

    def blocks() -> Iterator[Block]:
        for block, kept in encode_and_keep(path, encoder, keep, format):
            if keep:
                waiting.append(kept)
            yield block

    for scores in score(blocks()):
        table = score_table(scores, encoder.schema.names)
        if taken := set(keep) & set(table.column_names):
            raise UserError(f"The column {min(taken)!r} cannot be kept: the output has its own.")
        if keep and len(table):  # Scores never span two blocks.
            kept = waiting.popleft()
            if len(kept) > len(table):
                waiting.appendleft(kept[len(table) :])
            columns = [*kept[: len(table)].columns, *table.columns]
            table = pa.table(columns, names=kept.column_names + table.column_names)
        if len(table):
            yield table
