"""What a batch needs from the tables, and how the fetched rows become its vectors."""

from dataclasses import dataclass

from torch import Tensor

from aefs_rec.embedding.incidence import Incidence, count_by_group
from aefs_rec.embedding.vectors import DistinctVectors


@dataclass(frozen=True)
class Lookup:
    """Maps a batch's distinct ids, grouped by field, to its [samples, fields] slots.

    Lists are summed first. Each sum then stands in its slot like any other distinct row.
    """

    slots: Incidence
    slot_rows: list[int]
    """For each field, its distinct ids or, for a list field, its sums."""
    pooling: Incidence | None
    """If there are lists: from the distinct ids to the slots' rows. A single id is its own sum."""
    field_rows: list[int]
    """For each field, its distinct ids."""
    weights: Tensor | None
    """[samples * fields]: dense values and combiners."""

    @property
    def id_count(self) -> int:
        """Ids before duplicates were removed."""
        pooled = 0 if self.pooling is None else len(self.pooling.row) - sum(self.slot_rows)
        return len(self.slots.row) + pooled

    def keep(self, mask: Tensor) -> tuple["Lookup", Tensor]:
        """The lookup of the slots in a [samples, fields] mask, and the mask of the ids it needs."""
        slots, used = self.slots.keep(mask.flatten())
        slot_rows = count_by_group(used, self.slot_rows)
        if self.pooling is None:
            return Lookup(slots, slot_rows, None, slot_rows, self.weights), used
        pooling, needed = self.pooling.keep(used)
        field_rows = count_by_group(needed, self.field_rows)
        return Lookup(slots, slot_rows, pooling.renumber(used), field_rows, self.weights), needed

    def embed(self, rows: Tensor) -> DistinctVectors:
        """`rows` has one table row for each distinct id."""
        pooled = rows if self.pooling is None else self.pooling.sum(rows)
        return DistinctVectors(pooled, self.slot_rows, self.slots, self.weights)

    def id_maximum(self, values: Tensor) -> Tensor:
        """For each distinct id, the greatest of the [samples, fields] values where it occurs."""
        maximum = self.slots.row_maximum(values.flatten())
        return maximum if self.pooling is None else self.pooling.row_maximum(maximum)
