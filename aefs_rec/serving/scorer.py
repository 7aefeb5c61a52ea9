"""Scoring encoded rows in one process, wherever the tables' rows come from."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from aefs_rec.embedding.batch import Batch, Batcher
from aefs_rec.embedding.vectors import FEW_SAMPLES, Vectors
from aefs_rec.features.block import Block
from aefs_rec.features.schema import Schema
from aefs_rec.measure.quality import Quality, measure_quality
from aefs_rec.measure.selection import Selection, measure_selection
from aefs_rec.selection.method import Choice, Method
from aefs_rec.serving.method import field_weights
from aefs_rec.serving.slots import DistinctSlots, PlainSlots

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
