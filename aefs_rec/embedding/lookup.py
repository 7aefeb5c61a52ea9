"""What a batch needs from the tables, and how the fetched rows become its vectors."""

from dataclasses import dataclass
from functools import cached_property

from torch import Tensor

from aefs_rec.embedding.incidence import Incidence, positions, sum_by_group
from aefs_rec.embedding.vectors import DistinctVectors


@dataclass(frozen=True)
class Lookup:
    """Maps a batch's bags, grouped by field, to its [samples, fields] slots.

    A bag is what the tables answer with one vector: a distinct id, or the whole of a long list.
    Short lists are summed here. Each sum then stands in its slot like any other distinct row.
    """

    slots: Incidence
    slot_rows: list[int]
    """For each field, its distinct ids or, for a list field, its sums."""
    pooling: Incidence | None
    """If there are short lists: from the bags to the slots' rows."""
    field_bags: list[int]
    bag_sizes: Tensor | None
    """If there are long lists: the ids in each bag."""
    weights: Tensor | None
    """[samples * fields]: dense values and combiners."""

    @cached_property
    def field_rows(self) -> list[int]:
        """For each field, the rows that the tables read."""
        sizes = self.bag_sizes
        return self.field_bags if sizes is None else sum_by_group(sizes, self.field_bags)

    @property
    def id_count(self) -> int:
        """Ids before duplicates were removed."""
        short = 0 if self.pooling is None else len(self.pooling.row) - sum(self.slot_rows)
        return len(self.slots.row) + short + sum(self.field_rows) - sum(self.field_bags)

    def keep(self, mask: Tensor) -> tuple["Lookup", Tensor]:
        """The lookup of the slots in a [samples, fields] mask, and the mask of its bags."""
        slots, needed = self.slots.keep(mask.flatten())
        slot_rows = field_bags = sum_by_group(needed, self.slot_rows)
        pooling, sizes = self.pooling, self.bag_sizes
        if pooling is not None:
            sums = needed
            pooling, needed = pooling.keep(sums)
            pooling, field_bags = pooling.renumber(sums), sum_by_group(needed, self.field_bags)
        if sizes is not None:
            sizes = sizes.index_select(0, positions(needed))
        return Lookup(slots, slot_rows, pooling, field_bags, sizes, self.weights), needed

    def embed(self, bags: Tensor) -> DistinctVectors:
        """`bags` has one vector for each bag."""
        return DistinctVectors(
            bags, self.field_bags, self.pooling, self.slot_rows, self.slots, self.weights
        )

    def bag_maximum(self, values: Tensor) -> Tensor:
        """For each bag, the greatest of the [samples, fields] values where it occurs."""
        maximum = self.slots.row_maximum(values.flatten())
        return maximum if self.pooling is None else self.pooling.row_maximum(maximum)
