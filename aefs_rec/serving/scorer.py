"""Scoring encoded rows in one process, wherever the tables' rows come from."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from functools import partial

import numpy as np
import pyarrow as pa
import torch
from numpy.typing import NDArray
from torch import Tensor

from aefs_rec.embedding.host_lookup import HostBatcher
from aefs_rec.embedding.lookup import Batcher
from aefs_rec.embedding.vectors import FEW_SAMPLES
from aefs_rec.errors import UserError
from aefs_rec.features.block import Block
from aefs_rec.features.schema import Schema
from aefs_rec.metrics import Quality, ScoredRows, Selection, join, sigmoid
from aefs_rec.model import Model, Selected
from aefs_rec.selection.base import Method

RowSource = Callable[[NDArray[np.int64]], Tensor]
"""From ids, counted over all fields' tables end to end, to their float32 rows."""

SCORING_ROWS = 8192
"""Rows that a process scores at once."""


def in_slices(blocks: Iterable[Block], rows: int = SCORING_ROWS) -> Iterator[Block]:
    for block in blocks:
        for start in range(0, len(block), rows):
            yield block if len(block) <= rows else block.slice(start, start + rows)


@dataclass(frozen=True)
class Scores:
    logits: NDArray[np.float32]
    """[rows]"""
    mask: NDArray[np.bool_] | None = None
    """[rows, fields]: those that were looked up in the main table, if not all."""
    weights: NDArray[np.float32] | None = None
    """[rows, fields], if asked for: the factor on each main vector, NaN if it was not selected."""

    def table(self, names: list[str], kept: pa.Table | None = None) -> pa.Table:
        """Any `kept` columns, `score` and, with weights, the lists `fields` and `weights`."""
        columns = {"score": pa.array(sigmoid(self.logits))}
        if self.weights is not None:
            selected = np.isfinite(self.weights)
            offsets = np.append(0, selected.sum(1).cumsum())
            fields = pa.array(names).take(selected.nonzero()[1])
            columns["fields"] = pa.ListArray.from_arrays(offsets, fields)
            columns["weights"] = pa.ListArray.from_arrays(offsets, self.weights[selected])
        own = {} if kept is None else dict(zip(kept.column_names, kept.columns, strict=True))
        if taken := own.keys() & columns:
            raise UserError(f"The column {min(taken)!r} cannot be kept: the output has its own.")
        return pa.table(own | columns)


class Scorer:
    def __init__(self, schema: Schema, method: Method, tables: Mapping[str, RowSource]) -> None:
        self.schema, self.method, self.tables = schema, method, tables
        self._for_few, self._for_many = Batcher(schema), HostBatcher(schema)
        self._model = Model(method, lambda name, lookup: partial(tables[name], lookup.ids))

    @torch.inference_mode()
    def select(self, block: Block) -> Selected:
        few = len(block) <= FEW_SAMPLES and not block.list_lengths.shape[1]
        return self._model.select((self._for_few if few else self._for_many)(block))

    @torch.inference_mode()
    def finish(self, selected: Selected, main_rows: Tensor, explain: bool = False) -> Scores:
        logits, weights = self._model.predict(selected, main_rows)[0], None
        if explain:
            main = self._model.embed(selected, main_rows)
            weights = self.method.explain(selected.batch, selected.choice, main).numpy()
        mask = selected.choice.mask
        return Scores(logits.numpy(), None if mask is None else mask.numpy(), weights)

    def score(self, block: Block, explain: bool = False) -> Scores:
        """Any number of rows, of which the model gets `SCORING_ROWS` at a time."""
        if not len(block):
            weights = np.empty((0, len(self.schema)), np.float32)
            return Scores(np.empty(0, np.float32), None, weights if explain else None)
        if len(block) > SCORING_ROWS:
            return join(self.score(part, explain) for part in in_slices([block]))
        selected = self.select(block)
        return self.finish(selected, self.tables["main"](selected.ids), explain)

    def evaluate(self, blocks: Iterable[Block]) -> tuple[Quality, Selection]:
        scored = ((block, self.score(block)) for block in blocks)
        rows = join(ScoredRows.of(block, one.logits, one.mask) for block, one in scored)
        return rows.quality(), rows.selection(self.schema.names)


def graph_inputs(schema: Schema, block: Block) -> dict[str, NDArray]:
    """Encoded rows as the rectangular arrays that an ONNX model takes. Lists are padded with -1."""
    batcher, lengths = Batcher(schema), block.list_lengths
    inputs: dict[str, NDArray] = {
        "factors": batcher.factors(block),
        "digests": batcher.digests(block),
    }
    if singles := batcher.singles:
        inputs["ids"] = block.ids + batcher.first_ids[:singles]
    if block.vectors is not None:
        inputs["vectors"] = block.vectors
    if lengths.shape[1]:
        held = np.arange(lengths.max(initial=1)) < lengths[:, :, None]
        padded = np.zeros(held.shape, np.int64)
        padded[held] = block.list_ids
        inputs["list_ids"] = np.where(held, padded + batcher.first_ids[singles:, None], -1)
    return inputs
