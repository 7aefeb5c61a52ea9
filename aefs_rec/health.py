"""Signs of faulty data or a faulty model: unknown rates, and what a run warns of."""

import math
from collections.abc import Iterable, Mapping, Sequence
from typing import TypedDict

import numpy as np
from msgspec import Struct

from aefs_rec.features.block import Block
from aefs_rec.features.encoder import Encoder
from aefs_rec.metrics import Quality, Ranks, entropy

JUMP = 0.2
"""A jump loses this share of the known values to be expected, and half this share of all rows."""


class UsualUnknown(Struct, frozen=True):
    """A field's unknown rate: the share of the rows in which it has no value that is known."""

    training: float
    held_out: float
    """The most to expect of new rows like training's, which bring rare values of their own."""


class Unknown(TypedDict):
    rate: float
    training: float | None
    """A model of format version 1 has not recorded it."""
    jumped: bool


class UnknownCounter:
    """Unknown rates, by field. A missing number counts as unknown; a hashed field has no rate."""

    def __init__(self, encoder: Encoder, blocks: Iterable[Block] = ()) -> None:
        self._encoder, self._rows = encoder, 0
        self._unknown = np.zeros(len(encoder.schema), np.int64)
        for block in blocks:
            self.count(block)

    def count(self, block: Block) -> Block:
        self._rows += len(block)
        known = block.list_lengths
        if len(unknown := np.flatnonzero(block.list_ids == 0)):  # A sequence keeps these.
            known = known - np.diff(unknown.searchsorted(known.cumsum()), prepend=0).reshape(
                known.shape
            )
        self._unknown += np.append((block.ids == 0).sum(0), (known == 0).sum(0))
        return block

    def add_up(self, ranks: Ranks) -> None:
        self._rows = sum(ranks.gather(self._rows))
        self._unknown = np.sum(ranks.gather(self._unknown), 0)

    def rates(self) -> dict[str, float]:
        hashed = {field.table_name for field in self._encoder.recipe.fields if field.hash_rows}
        counts = zip(self._encoder.schema.fields, self._unknown.tolist(), strict=True)
        return {one.name: n / max(self._rows, 1) for one, n in counts if one.table not in hashed}

    def as_training(self, rows: int) -> dict[str, UsualUnknown]:
        """For a sample of `rows` training rows.

        Left out of the counts, a row would lose a value that has just `min_count` rows.
        """
        encoder, rates, usual = self._encoder, self.rates(), {}
        min_counts = {field.table_name: field.min_count or 1 for field in encoder.recipe.fields}
        for field in encoder.schema.fields:
            if (rate := rates.get(field.name)) is not None:
                values = field.rows - 1 if field.table in encoder.vocabularies else 0
                at_risk = min(values * min_counts.get(field.table, 0) / rows, 0.75 * (1 - rate))
                usual[field.name] = UsualUnknown(rate, rate + at_risk)
        return usual

    def against(self, usual: Mapping[str, UsualUnknown]) -> dict[str, Unknown]:
        def compared(rate: float, before: UsualUnknown | None) -> Unknown:
            if before is None:
                return Unknown(rate=rate, training=None, jumped=False)
            noise = 2 / max(self._rows, 1) ** 0.5
            limit = before.held_out + (1 - before.held_out) * (JUMP + noise)
            jumped = rate > max(limit, before.training + JUMP / 2)
            return Unknown(rate=rate, training=before.training, jumped=jumped)

        return {name: compared(rate, usual.get(name)) for name, rate in self.rates().items()}


TOO_GOOD_AUC = 0.99


def auc_by_chance(quality: Quality) -> float:
    """How far above a half the AUC of random scores comes, at the 1% level."""
    rows, positives = quality.rows, quality.positives or 0
    return 2.33 * math.sqrt((rows + 1) / (12 * positives * (rows - positives)))


def quality_warnings(test: Quality) -> list[str]:
    if test.tasks:
        one_class = ["Its test rows all have one label, so it has no AUC."]
        return [
            f"{name}: {line}"
            for name, one in test.tasks.items()
            for line in (one_class if one.auc is None else quality_warnings(one))
        ]
    if test.auc is None or test.normalized_entropy is None or not test.positives:
        return []
    by_chance = auc_by_chance(test)
    if not test.normalized_entropy < 1 or test.auc - 0.5 < by_chance:
        return [
            f"The model does no better than a constant: on {test.rows:,} test rows with "
            f"{test.positives:,} positive, its AUC is {test.auc:.3f}, where chance reaches "
            f"{min(0.5 + by_chance, 1):.3f}, and its log loss is {test.normalized_entropy:.1%} of "
            "a constant's. Check the label and the fields, or train on more rows."
        ]
    if test.auc > TOO_GOOD_AUC:
        return [
            f"A test AUC of {test.auc:.4f} is too good to be true of clicks. Look for a field that "
            "gives the label away, and for rows that repeat across the splits."
        ]
    return []


def divergence_warnings(losses: Sequence[tuple[int, float]], batch: int, rate: float) -> list[str]:
    """`losses` are steps, each with the mean training loss since the one before.

    A loss has diverged if it exceeds a constant's, or an earlier one, by a quarter of a constant's.
    """
    lowest = constant = entropy(rate)
    spread, start = math.sqrt(rate * (1 - rate)) * max(abs(math.log(rate / (1 - rate))), 1), 0
    for step, loss in losses:
        noise = 4 * spread / math.sqrt((step - start) * batch)
        if loss > lowest + constant / 4 + noise:
            return [
                f"Training diverged: its loss rose from {lowest:.3g} to {loss:.3g} by step "
                f"{step:,}. Lower train.learning_rate or train.table_learning_rate."
            ]
        lowest, start = min(lowest, loss + noise), step
    return []
