"""Scoring encoded rows in one process, wherever the tables' rows come from."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Self

import numpy as np
import pyarrow as pa
import torch
from numpy.typing import NDArray
from torch import Tensor

from aefs_rec.backbones.attention import PADDING
from aefs_rec.embedding.host_lookup import HostBatcher
from aefs_rec.embedding.lookup import Batcher
from aefs_rec.embedding.vectors import FEW_SAMPLES
from aefs_rec.errors import UserError
from aefs_rec.features.block import Block
from aefs_rec.features.schema import Schema, name_some
from aefs_rec.metrics import Quality, ScoredRows, Selection, join, sigmoid
from aefs_rec.model import Model, Selected, first_and_others
from aefs_rec.selection.base import Method

RowSource = Callable[[NDArray[np.int64]], Tensor]
"""From ids, counted over all fields' tables end to end, to their float32 rows."""

FEW_ENTRIES = 4096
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
    others: NDArray[np.float32] | None = None
    """[rows, tasks - 1]: the logits of the tasks after the first."""
    attention: NDArray[np.float32] | None = None
    """With `weights`, [rows, items] of each leading sequence side by side, newest first: the weight
    on an item's main row, or NaN if it has not been chosen."""

    @classmethod
    def of(cls, logits: Tensor, mask: Tensor | None, others: Tensor | None) -> Self:
        on_host = [None if one is None else one.cpu().numpy() for one in (mask, others)]
        return cls(logits.cpu().numpy(), on_host[0], others=on_host[1])

    @property
    def by_task(self) -> NDArray[np.float32]:
        """[rows, tasks] logits."""
        return np.column_stack([self.logits, *([] if self.others is None else [self.others])])

    def table(
        self, schema: Schema, kept: pa.Table | None = None, sequences: Mapping[str, pa.Array] = {}
    ) -> pa.Table:
        """Any `kept` columns, the scores and, with weights, the lists `fields` and `weights`.

        Given the rows' `sequences`, also each one's chosen items, and their weights.
        """
        columns = {"score": pa.array(sigmoid(self.logits))}
        for task, logits in zip(schema.tasks, self.by_task.T, strict=False):
            columns[f"score_{task}"] = pa.array(sigmoid(logits))
        if self.weights is not None:
            selected = np.isfinite(self.weights)
            offsets = np.append(0, selected.sum(1).cumsum())
            fields = pa.array(schema.names).take(selected.nonzero()[1])
            columns["fields"] = pa.ListArray.from_arrays(offsets, fields)
            columns["weights"] = pa.ListArray.from_arrays(offsets, self.weights[selected])
        first = 0
        for group in schema.parallel_lists if self.attention is not None and sequences else ():
            assert self.attention is not None
            attention, first = (
                self.attention[:, first:][:, : group[0].length],
                first + group[0].length,
            )
            row, age = np.isfinite(attention).nonzero()
            row, age = (one[np.lexsort((-attention[row, age], row))] for one in (row, age))
            offsets = row.searchsorted(np.arange(len(attention) + 1))
            for field in group:
                lists = sequences[field.name]
                items = lists.values.take(lists.offsets.to_numpy()[row + 1] - 1 - age)
                columns[f"items_{field.name}"] = pa.ListArray.from_arrays(
                    offsets, items.dictionary_decode()
                )
            columns[f"weights_{group[0].name}"] = pa.ListArray.from_arrays(
                offsets, attention[row, age]
            )
        own = {} if kept is None else dict(zip(kept.column_names, kept.columns, strict=True))
        if taken := own.keys() & columns:
            raise UserError(f"The column {min(taken)!r} cannot be kept: the output has its own.")
        return pa.table(own | columns)


Task = str | Mapping[str, float] | None
"""A label, or labels with their weights in a blend. None is the first."""


def task_shares(tasks: Sequence[str], task: Task) -> tuple[float, ...] | None:
    """Each task's share in a blend; None if it is all the first's."""
    if task is None:
        return None
    weights, shares = {task: 1.0} if isinstance(task, str) else task, np.zeros(len(tasks))
    for name, weight in weights.items():
        if name not in tasks:
            raise UserError(f"The model has no task {name!r}. Its tasks are: {name_some(tasks)}.")
        shares[tasks.index(name)] = weight
    if not (shares.min() >= 0 and 0 < shares.sum() < np.inf):
        raise UserError("The weights of a blend are finite, none below 0, and some above.")
    return tuple((shares / shares.sum()).tolist()) if shares[1:].any() else None


def blended(scores: Scores, shares: Sequence[float] | None) -> NDArray[np.float64]:
    return sigmoid(scores.logits) if shares is None else sigmoid(scores.by_task) @ shares


class Scorer:
    def __init__(self, schema: Schema, method: Method, tables: Mapping[str, RowSource]) -> None:
        self.schema, self.method, self.tables = schema, method, tables
        self._for_few, self._for_many = Batcher(schema), HostBatcher(schema)
        self._model = Model(method, lambda name, lookup: partial(tables[name], lookup.ids))

    @torch.inference_mode()
    def select(self, block: Block) -> Selected:
        few = len(block) <= FEW_SAMPLES and len(block.list_ids) <= FEW_ENTRIES
        return self._model.select((self._for_few if few else self._for_many)(block))

    @torch.inference_mode()
    def finish(self, selected: Selected, main_rows: Tensor, explain: bool = False) -> Scores:
        logits, others = first_and_others(self._model.predict(selected, main_rows)[0])
        scores = Scores.of(logits, selected.choice.mask, others)
        if not explain:
            return scores
        main, attended = self._model.embed_and_attend(selected, main_rows)
        weights = self.method.explain(selected.batch, selected.choice, main).numpy()
        attention = [torch.empty(len(logits), 0)]
        for at, (group, own) in enumerate(zip(self.schema.parallel_lists, attended, strict=True)):
            chosen = own.weights.where(own.scores > PADDING / 2, torch.nan)
            ages = (
                selected.shortlists[at].ages
                if selected.shortlists
                else torch.arange(chosen.shape[1])
            )
            by_age = torch.full((len(logits), group[0].length), torch.nan)
            attention.append(by_age.scatter_(1, ages.expand_as(chosen), chosen))
        return replace(scores, weights=weights, attention=torch.cat(attention, 1).numpy())

    def score(self, block: Block, explain: bool = False) -> Scores:
        """Any number of rows, of which the model gets `SCORING_ROWS` at a time."""
        if not len(block):
            weights = np.empty((0, len(self.schema)), np.float32)
            others = np.empty((0, self.method.tasks - 1), np.float32)
            return Scores(np.empty(0, np.float32), None, weights if explain else None, others)
        if len(block) > SCORING_ROWS:
            return join(self.score(part, explain) for part in in_slices([block]))
        selected = self.select(block)
        return self.finish(selected, self.tables["main"](selected.ids), explain)

    def evaluate(self, blocks: Iterable[Block]) -> tuple[Quality, Selection]:
        scored = ((block, self.score(block)) for block in blocks)
        rows = join(ScoredRows.of(block, one.logits, one.mask, one.others) for block, one in scored)
        return rows.quality(tasks=self.schema.tasks), rows.selection(self.schema.names)


def graph_inputs(schema: Schema, block: Block) -> dict[str, NDArray]:
    """Encoded rows as the rectangular arrays that an ONNX model takes. Lists are padded with -1."""
    batcher = Batcher(schema)
    inputs: dict[str, NDArray] = {
        "factors": batcher.factors(block),
        "digests": batcher.digests(block),
    }
    if singles := batcher.singles:
        inputs["ids"] = block.ids + batcher.first_ids[:singles]
    if block.vectors is not None:
        inputs["vectors"] = block.vectors
    if batcher.sequences:
        firsts = (batcher.first_ids[singles + at] for at, _, _ in batcher.sequences)
        pairs = zip(batcher.history_ids(block), firsts, strict=True)
        inputs["history_ids"] = np.hstack(
            [np.where(ids < 0, -1, ids + first) for ids, first in pairs]
        )
        block = batcher.only_pooled(block)
    if (lengths := block.list_lengths).shape[1]:
        held = np.arange(lengths.max(initial=1)) < lengths[:, :, None]
        padded = np.zeros(held.shape, np.int64)
        padded[held] = block.list_ids
        inputs["list_ids"] = np.where(held, padded + batcher.first_ids[singles:, None], -1)
    return inputs
