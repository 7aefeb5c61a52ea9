"""Fields whose embeddings the network computes, and does not just look up."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from aefs_rec.backbones.attention import Attended, TargetAttention, module_name
from aefs_rec.embedding.lookup import Batch, Lookup
from aefs_rec.embedding.vectors import Vectors
from aefs_rec.features.schema import Field, Schema

FULL_LENGTH = 16
"""Adam moves all weights equally far, so the floats of a longer vector share their effect."""


class Projection(nn.Module):
    """From a vector field's [samples, length] floats to its embedding in each table's width."""

    def __init__(self, field: Field, widths: dict[str, int]) -> None:
        super().__init__()
        self.scale = min(FULL_LENGTH / field.length, 1) ** 0.5
        bound = 0.0 if field.added else 0.01  # one that a warm start adds changes no score
        self.weights = nn.ParameterDict(
            {
                table: torch.empty(field.length, width).uniform_(-bound, bound)
                for table, width in widths.items()
            }
        )

    def forward(self, floats: Tensor, table: str) -> Tensor:
        return floats @ self.weights[table] * self.scale


class Shortlist(NamedTuple):
    """The items of a history that get their main rows. Both are [samples, items]."""

    ages: Tensor
    """0 is the newest."""
    scores: Tensor
    """From the narrow rows. The main rows add to them."""


class ComputedFields(nn.Module):
    """Fills the slots of the vectors and the sequences, which the lookup leaves at zero."""

    slots: Tensor
    mask: Tensor
    looked_up: Tensor

    def __init__(self, schema: Schema, widths: dict[str, int], top: int) -> None:
        """`top` is the items of a history that get a main row; 0 is all."""
        super().__init__()
        self._vectors, self._top, sequences = schema.vectors, top, schema.sequences
        self.projections = nn.ModuleDict(
            {module_name(f): Projection(f, widths) for f in schema.vectors}
        )
        groups = schema.parallel_lists
        self._groups = [[*map(sequences.index, group)] for group in groups]
        self._order = sorted(
            (at, g, n) for g, own in enumerate(self._groups) for n, at in enumerate(own)
        )
        self.histories = nn.ModuleDict(
            {module_name(g[0]): TargetAttention(g, widths) for g in groups}
        )
        mask = torch.tensor([field.is_computed for field in schema.fields])
        self.register_buffer("mask", mask, persistent=False)
        self.register_buffer("slots", mask.nonzero()[:, 0], persistent=False)
        looked_up = torch.tensor([not field.is_sequence for field in schema.fields])
        self.register_buffer("looked_up", looked_up, persistent=False)

    def __bool__(self) -> bool:
        return bool(self._vectors or self._groups)

    def attend(
        self, table: str, rows: Tensor, lookup: Lookup, shortlists: Sequence[Shortlist] = ()
    ) -> list[Attended]:
        """For each set of parallel lists."""
        found = []
        for at, (attention, group) in enumerate(zip(self._attentions, self._groups, strict=True)):
            histories = [lookup.histories[one] for one in group]
            prior = shortlists[at].scores if shortlists else attention.prior(histories)
            found.append(attention(table, rows, histories, prior))
        return found

    def shortlist(
        self, narrow: Sequence[Attended], histories: Sequence[Tensor]
    ) -> tuple[list[Shortlist], list[Tensor]]:
        """Also each list's history, with those items alone."""
        shortlists, kept = [], list(histories)
        for (_, scores, _), group in zip(narrow, self._groups, strict=False):
            items = scores.shape[1]
            best, ages = scores.topk(min(self._top or items, items), sorted=False)
            shortlists.append(Shortlist(ages, best))
            columns = F.pad(ages + 1, (1, 0))
            for one in group:
                kept[one] = histories[one].gather(1, columns)
        return shortlists, kept

    def forward(
        self, table: str, looked_up: Vectors, batch: Batch, attended: Sequence[Attended]
    ) -> Vectors:
        if not self:
            return looked_up
        computed = [attended[group].pooled[:, place] for _, group, place in self._order]
        if batch.vectors is not None:
            floats = batch.vectors.split([field.length for field in self._vectors], 1)
            pairs = zip(self._vectors, floats, strict=True)
            computed[:0] = (self.projections[module_name(f)](own, table) for f, own in pairs)
        return looked_up.filled(self.slots, torch.stack(computed, 1))

    @property
    def _attentions(self) -> list[Any]:
        return [*self.histories.values()]
