"""What a batch needs from the tables, and how the fetched rows become its vectors."""

from dataclasses import dataclass

import torch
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
    lists: Incidence | None
    """From the list fields' distinct ids to their sums, field by field."""
    list_rows: list[int]
    """For each list field, its distinct ids."""
    weights: Tensor | None
    """[samples * fields]: dense values and combiners."""

    @property
    def single_fields(self) -> int:
        return len(self.slot_rows) - len(self.list_rows)

    @property
    def field_rows(self) -> list[int]:
        """For each field, its distinct ids."""
        return self.slot_rows[: self.single_fields] + self.list_rows

    @property
    def _single_rows(self) -> int:
        return sum(self.slot_rows[: self.single_fields])

    @property
    def id_count(self) -> int:
        """Ids before duplicates were removed."""
        if self.lists is None:
            return len(self.slots.row)
        return len(self.slots.row) - sum(self.slot_rows[self.single_fields :]) + len(self.lists.row)

    def keep(self, mask: Tensor) -> tuple["Lookup", Tensor]:
        """The lookup of the slots in a [samples, fields] mask, and the mask of the ids it needs."""
        slots, used = self.slots.keep(mask.flatten())
        slot_rows = count_by_group(used, self.slot_rows)
        if self.lists is None:
            return Lookup(slots, slot_rows, None, [], self.weights), used
        used_singles, used_sums = used.tensor_split([self._single_rows])
        lists, used_in_lists = self.lists.keep(used_sums)
        list_rows = count_by_group(used_in_lists, self.list_rows)
        kept = Lookup(slots, slot_rows, lists.renumber(used_sums), list_rows, self.weights)
        return kept, torch.cat([used_singles, used_in_lists])

    def embed(self, rows: Tensor) -> DistinctVectors:
        """`rows` has one table row for each distinct id."""
        if self.lists is not None:
            singles, in_lists = rows.split([self._single_rows, sum(self.list_rows)])
            rows = torch.cat([singles, self.lists.sum(in_lists)])
        return DistinctVectors(rows, self.slot_rows, self.slots, self.weights)

    def id_maximum(self, values: Tensor) -> Tensor:
        """For each distinct id, the greatest of the [samples, fields] values where it occurs."""
        maximum = self.slots.row_maximum(values.flatten())
        if self.lists is None:
            return maximum
        singles, sums = maximum.tensor_split([self._single_rows])
        return torch.cat([singles, self.lists.row_maximum(sums)])
