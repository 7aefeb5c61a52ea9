"""Fields whose embeddings the network computes, and does not just look up."""

from urllib.parse import quote

import torch
from torch import Tensor, nn

from aefs_rec.embedding.lookup import Batch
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


class ComputedFields(nn.Module):
    """Fills their slots, which the lookup leaves at zero. Weights are stored by the field's name,
    so that a warm start finds them among other fields."""

    slots: Tensor
    mask: Tensor

    def __init__(self, schema: Schema, widths: dict[str, int]) -> None:
        super().__init__()
        self._vectors = schema.vectors
        self.projections = nn.ModuleDict(
            {module_name(f): Projection(f, widths) for f in schema.vectors}
        )
        mask = torch.tensor([field.is_computed for field in schema.fields])
        self.register_buffer("mask", mask, persistent=False)
        self.register_buffer("slots", mask.nonzero()[:, 0], persistent=False)

    def __bool__(self) -> bool:
        return bool(self._vectors)

    def forward(self, table: str, looked_up: Vectors, batch: Batch) -> Vectors:
        if not self:
            return looked_up
        assert batch.vectors is not None
        floats = batch.vectors.split([field.length for field in self._vectors], 1)
        pairs = zip(self._vectors, floats, strict=True)
        computed = [self.projections[module_name(field)](own, table) for field, own in pairs]
        return looked_up.filled(self.slots, torch.stack(computed, 1))


def module_name(field: Field) -> str:
    """A module's name has no dot, and is none of its parent's attributes."""
    return "of_" + quote(field.name, safe="").replace(".", "%2E")
