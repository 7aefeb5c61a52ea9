"""Scoring encoded rows in one process, wherever the tables' rows come from."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NoReturn

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from aefs_rec.config.model import ModelConfig
from aefs_rec.embedding.lookup import Batch, Batcher
from aefs_rec.embedding.vectors import FEW_SAMPLES, DenseVectors, Vectors
from aefs_rec.features.block import Block
from aefs_rec.features.schema import Schema
from aefs_rec.metrics import Quality, Selection, measure_quality, measure_selection
from aefs_rec.selection import METHODS
from aefs_rec.selection.aefs import Published
from aefs_rec.selection.base import Choice, Clock, Method
from aefs_rec.selection.gating import MvFS, SoftAdaFS

TRAINING_ONLY = ("aux_backbone", "widen")
"""The published method's auxiliary model, and the layer of its alignment loss."""


def build_method(schema: Schema, config: ModelConfig, seed: int) -> Method:
    """With untrained weights, in evaluation mode."""
    with torch.random.fork_rng(devices=[]):  # The caller's random numbers stay as they were.
        method = METHODS[config.method](schema, config)
    method.clock = Clock(seed=seed)
    return method.eval()


def drop_training_parts(method: Method) -> Method:
    for name in TRAINING_ONLY:
        if hasattr(method, name):
            delattr(method, name)
    return method


def field_weights(
    method: Method, batch: Batch, choice: Choice, main: Vectors
) -> NDArray[np.float32]:
    """[rows, fields]: the factor on each field's main vector, or NaN if it was not selected."""
    weights, selected = torch.ones(len(batch), main.fields), choice.mask
    if isinstance(method, Published) and choice.scores is not None:
        weights = choice.scores
    elif isinstance(method, MvFS):
        weights = method.controller(main.dense(), method.trained_steps)
    elif isinstance(method, SoftAdaFS):  # It selects after the lookup, by weights of zero.
        weights = method.gates(batch, method.norm(main.dense()))
        selected = weights > 0
    return (weights if selected is None else weights.where(selected, torch.nan)).numpy()


@torch.no_grad()
def selectable_fields(method: Method, fields: int) -> list[bool]:
    """False for the fields that no row at all can select.

    That is certain only if the method chooses without a look at the row, which this tries.
    """
    hidden: Any = _HiddenRow()
    try:
        mask = method.choose(hidden, hidden).mask
    except _Looked:
        mask = None
    return [True] * fields if mask is None else mask[0].tolist()


class _Looked(Exception):
    pass


class _HiddenRow:
    """Stands for a batch of one row, or for its auxiliary vectors, and tells only its length."""

    def __len__(self) -> int:
        return 1

    def __getattr__(self, name: str) -> NoReturn:
        raise _Looked

    def __getitem__(self, index: object) -> NoReturn:
        raise _Looked

    @classmethod
    def __torch_function__(cls, *arguments: object, **named: object) -> NoReturn:
        raise _Looked


Need = tuple[NDArray[np.int64], Callable[[Tensor], Vectors]]
"""The ids that some slots need, and what makes the vectors from their rows."""


class DistinctSlots:
    """As in training."""

    def __init__(self, block: Block, batcher: Batcher) -> None:
        self.batch, self._ids = batcher(block)

    def need(self, mask: Tensor | None) -> Need:
        if mask is None:
            return self._ids, self.batch.lookup.embed
        lookup, needed = self.batch.lookup.keep(mask)
        return self._ids[needed.numpy()], lookup.embed


class PlainSlots:
    """A row for each slot, of a schema without lists. Few samples have few duplicates."""

    def __init__(self, block: Block, batcher: Batcher, first_rows: NDArray[np.int64]) -> None:
        self.batch: Any = _BatchOnDemand(block, batcher)
        self._ids, self._factors = block.ids + first_rows, block.values

    def need(self, mask: Tensor | None) -> Need:
        held = None if mask is None else mask.numpy()

        def embed(rows: Tensor) -> Vectors:
            vectors = np.zeros((*self._ids.shape, rows.shape[1]), np.float32)
            if held is None:
                vectors.reshape(rows.shape)[:] = rows.numpy()
            else:
                vectors[held] = rows.numpy()
            if dense_fields := self._factors.shape[1]:
                vectors[:, -dense_fields:] *= self._factors[:, :, None]
            return DenseVectors(torch.from_numpy(vectors))

        return self._ids.ravel() if held is None else self._ids[held], embed


class _BatchOnDemand:
    """Most methods never look at the batch when they score."""

    def __init__(self, block: Block, batcher: Batcher) -> None:
        self._block, self._batcher = block, batcher

    @cached_property
    def _batch(self) -> Batch:
        return self._batcher(self._block)[0]

    def __len__(self) -> int:
        return len(self._block)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._batch, name)


def graph_inputs(schema: Schema, block: Block) -> dict[str, NDArray]:
    """Ids count over all fields' tables end to end. Lists are padded with -1."""
    (rows, singles), lengths = block.ids.shape, block.list_lengths
    first_rows = np.array(schema.first_rows)
    ones = np.ones((rows, schema.count("sparse")), np.float32)
    inputs = {
        "factors": np.hstack([ones, block.values, block.list_scales]),
        "digests": Batcher(schema)(block)[0].digests.numpy(),
    }
    if singles:
        inputs["ids"] = block.ids + first_rows[:singles]
    if lengths.shape[1]:
        held = np.arange(lengths.max(initial=1)) < lengths[:, :, None]
        padded = np.zeros(held.shape, np.int64)
        padded[held] = block.list_ids
        inputs["list_ids"] = np.where(held, padded + first_rows[singles:, None], -1)
    return inputs


RowSource = Callable[[NDArray[np.int64]], Tensor]
"""From ids, counted over all fields' tables end to end, to their float32 rows."""

SCORING_ROWS = 8192
"""Rows that a process scores at once."""


@dataclass(frozen=True)
class Selected:
    """Rows whose fields have been chosen, and which now need their main rows."""

    ids: NDArray[np.int64]
    """The main rows that they need. An id may occur more than once."""
    embed: Callable[[Tensor], Vectors]
    batch: Batch
    choice: Choice
    aux: Tensor | None


@dataclass(frozen=True)
class Scores:
    logits: NDArray[np.float32]
    weights: NDArray[np.float32] | None = None
    """If asked for, as `field_weights` gives them."""
    mask: Tensor | None = None
    """The fields that were looked up in the main table, if not all."""


class Scorer:
    def __init__(self, schema: Schema, method: Method, tables: Mapping[str, RowSource]) -> None:
        self.schema, self.method, self.tables = schema, method, tables
        self._batcher, self._first_rows = Batcher(schema), np.array(schema.first_rows)

    @torch.inference_mode()
    def select(self, block: Block) -> Selected:
        slots: PlainSlots | DistinctSlots
        if len(block) <= FEW_SAMPLES and not block.list_lengths.shape[1]:
            slots = PlainSlots(block, self._batcher, self._first_rows)
        else:
            slots = DistinctSlots(block, self._batcher)
        aux = None
        if "aux" in self.method.table_widths:
            ids, embed = slots.need(None)
            aux = embed(self.tables["aux"](ids)).dense()
        choice = self.method.choose(slots.batch, aux)
        return Selected(*slots.need(choice.mask), slots.batch, choice, aux)

    @torch.inference_mode()
    def finish(self, selected: Selected, main_rows: Tensor, explain: bool = False) -> Scores:
        batch, choice, main = selected.batch, selected.choice, selected.embed(main_rows)
        logits, _ = self.method(batch, choice, main, selected.aux)
        weights = field_weights(self.method, batch, choice, main) if explain else None
        return Scores(logits.numpy(), weights, choice.mask)

    def score(self, blocks: Iterable[Block], explain: bool = False) -> Iterator[Scores]:
        """All rows in order, at most `SCORING_ROWS` at a time."""
        for block in blocks:
            for start in range(0, len(block), SCORING_ROWS):
                few = len(block) <= SCORING_ROWS
                selected = self.select(block if few else block.slice(start, start + SCORING_ROWS))
                yield self.finish(selected, self.tables["main"](selected.ids), explain)

    def evaluate(self, blocks: Iterable[Block]) -> tuple[Quality, Selection]:
        logits, targets, counts = [], [], torch.zeros(len(self.schema), dtype=torch.int64)
        for block in blocks:
            targets.append((block.labels, block.weights, block.users))
            for scores in self.score([block]):
                logits.append(scores.logits)
                counts += len(scores.logits) if scores.mask is None else scores.mask.sum(0)
        columns = [
            None if parts[0] is None else np.concatenate(parts)
            for parts in zip(*targets, strict=True)
        ]
        quality = measure_quality(np.concatenate(logits), *columns)  # type: ignore[arg-type]
        return quality, measure_selection(self.schema.names, counts.tolist(), quality.rows)
