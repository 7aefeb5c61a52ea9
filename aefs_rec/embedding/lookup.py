"""A batch, and the lookup through which its ids become vectors.

A *slot* is one field of one sample. A *bag* is what the tables answer with one vector: a distinct
id, or a long list that its owners sum. If two samples have the countries (de, de) and the tags
([a, b], [b]), there are four slots, and three bags: de, a and b.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, Protocol, Self

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from aefs_rec.embedding.vectors import DenseVectors, Vectors, constant
from aefs_rec.features.block import Block, ranges
from aefs_rec.features.schema import Schema


class Lookup(Protocol):
    """Which bags the slots of a batch need, and how their vectors follow from the bags'."""

    @property
    def ids(self) -> Any:
        """The bags' ids, as an array or a tensor. Ids count over all fields' tables end to end."""

    @property
    def histories(self) -> Sequence[Tensor]:
        """For each sequence, [samples, 1 + items] bags: its target's, and then its own, newest
        first. -1 is none. A sequence's slot has the factor zero."""

    def keep(
        self, mask: Tensor, wide: Tensor | None = None, histories: Sequence[Tensor] = ()
    ) -> Self:
        """The lookup of the slots in a [samples, fields] mask. The others' vectors are zero.

        `wide`, [bags], counts each bag's ids that have a main row. Lists leave out the others.
        `histories` are those of this lookup, with only the items that are still needed.
        """

    def embed(self, bags: Tensor) -> Vectors:
        """[samples, fields, width], from [bags, width]."""


class TrainingLookup(Lookup, Protocol):
    """A lookup for training, which also tells what it reads."""

    @property
    def capacity(self) -> float:
        """It has overflowed unless it wants fewer bags than this of each owner."""

    def tally(self) -> list[Tensor]:
        """Floats that add up over the ranks: the ids, and then counts that sum to the rows read."""

    def rows_by_field(self) -> Tensor:
        """[fields]: the rows that the tables read for each."""

    def bag_costs(self, values: Tensor) -> tuple[Tensor, Tensor]:
        """Both [bags]: the greatest of a bag's [samples, fields] values, and the rows it reads."""


@dataclass(frozen=True)
class Batch:
    lookup: Any
    """The `Lookup` of all slots; in training, a `TrainingLookup`."""
    list_lengths: Tensor
    """[samples, list fields]"""
    digests: Tensor
    """[samples]: a hash of each sample's ids, from which its random choices are drawn."""
    labels: Tensor | None = None
    weights: Tensor | None = None
    """Both [samples], or [samples, tasks]. A missing label has the weight zero."""
    has_wide: Tensor | None = None
    """[samples, fields]: the slots that have a main row, if not all."""
    vectors: Tensor | None = None
    """[samples, floats]: the vector fields, side by side."""

    def __len__(self) -> int:
        return len(self.digests)


class Batcher:
    """Makes the batches of one schema, for a few samples that are only scored."""

    def __init__(self, schema: Schema) -> None:
        self.sparse, self.singles = schema.count("sparse"), len(schema) - schema.count("multi")
        self.tasks = len(schema.tasks)
        names = schema.names
        self.sequences = [
            (at - self.singles, one.length, names.index(one.target) if one.target else None)
            for at, one in enumerate(schema.fields)
            if one.is_sequence
        ]
        """Each one's place among the lists, its most items, and its target's among the fields."""
        self.pooled = np.array([not one.is_sequence for one in schema.fields[self.singles :]], bool)
        self.table_rows = np.array([field.rows for field in schema.fields])
        self.first_ids = np.array(schema.first_rows)
        # Keys tell fields apart even where they share a table.
        self.first_keys = np.append(0, self.table_rows.cumsum())
        # A digest is the sum of a sample's keys, each times its multiplier, and of its lists' ids.
        self.multipliers = np.cumprod(np.full(self.singles, 0x5851F42D4C957F2D))
        self._digest_offset = self.first_keys[: self.singles] @ self.multipliers

    def __call__(self, block: Block) -> Batch:
        lengths, digests = torch.tensor(block.list_lengths), torch.from_numpy(self.digests(block))
        labels, weights, vectors = (
            None if one is None else torch.tensor(one)
            for one in (*self.targets(block), block.vectors)
        )
        return Batch(self.lookup(block), lengths, digests, labels, weights, vectors=vectors)

    def targets(self, block: Block) -> tuple[NDArray | None, NDArray | None]:
        """A batch's labels and weights."""
        if not self.tasks or block.labels is None or block.other_labels is None:
            return block.labels, block.weights
        labels = np.column_stack([block.labels, block.other_labels])
        weights = np.float32(1) if block.weights is None else block.weights[:, None]
        return (labels > 0).astype(np.float32), (labels >= 0) * weights

    def lookup(self, block: Block) -> Lookup:
        ids = block.ids + self.first_ids[: self.singles]
        if self.singles == len(self.first_ids):
            return SlotLookup(ids, block.values)
        factors, lengths = self.factors(block), block.list_lengths
        slots: NDArray = np.arange(factors.size).reshape(factors.shape)
        of_lists = slots[:, self.singles :].ravel().repeat(lengths.ravel())
        list_ids = block.list_ids + self.first_ids[of_lists % len(self.first_ids)]
        distinct, bags = np.unique(np.append(ids, list_ids), return_inverse=True)
        known = np.where(block.ids, bags[: ids.size].reshape(ids.shape), -1)
        singles, entries = map(torch.from_numpy, (known, np.append(bags[ids.size :], 0)))
        histories = (
            self.histories(singles, entries, torch.tensor(lengths)) if self.sequences else ()
        )
        slots = np.append(slots[:, : self.singles], of_lists)
        pooled = factors.ravel()[slots] != 0
        weights = torch.from_numpy(factors[:, :, None])
        return EntryLookup(distinct, bags[pooled], slots[pooled], weights, histories)

    def digests(self, block: Block) -> NDArray[np.int64]:
        digests = block.ids @ self.multipliers + self._digest_offset
        if len(block.list_ids):
            starts = block.list_offsets
            (filled,) = (counts := np.diff(starts)).nonzero()
            # Widening the ids takes several times as long as adding them.
            kind = np.int32 if counts.max() * self.table_rows.max() < 2**31 else np.int64
            digests[filled] += np.add.reduceat(block.list_ids, starts[filled], dtype=kind)
        return digests

    def factors(self, block: Block) -> NDArray[np.float32]:
        """[samples, fields]: 1, a dense field's value, a list's combiner, or 0 for a sequence."""
        ones = np.ones((len(block), self.sparse), dtype=np.float32)
        return np.hstack([ones, block.values, block.list_scales * self.pooled])

    def histories(
        self, singles: Tensor, entries: Tensor, lengths: Tensor, most: Sequence[int] = ()
    ) -> list[Tensor]:
        """Lays out a number for each single id, [samples, fields], and for each list's entries.

        There must be an entry, if only as padding. `most` are fewer items than the sequences' own.
        """
        ends, found = lengths.flatten().cumsum(0).view(lengths.shape), []
        for number, (at, length, target) in enumerate(self.sequences):
            ages = constant(torch.arange, 1 + length, entries.device)[
                1 : 1 + (most[number] if most else length)
            ]
            items = entries.take((ends[:, at, None] - ages).clamp_(min=0))
            items.masked_fill_(ages > lengths[:, at, None], -1)
            first = items.new_full((len(items),), -1) if target is None else singles[:, target]
            found.append(torch.cat([first.unsqueeze(1), items], 1))
        return found

    def only_pooled(self, block: Block) -> Block:
        """With the sequences empty."""
        lengths = block.list_lengths
        starts, kept = lengths.cumsum() - lengths.ravel(), lengths * self.pooled
        return replace(
            block, list_lengths=kept, list_ids=block.list_ids[ranges(starts, kept.ravel())]
        )

    def history_ids(self, block: Block, most: Sequence[int] = ()) -> list[NDArray[np.int32]]:
        """`histories` of the ids, each counted within its own table."""
        arrays = np.where(block.ids, block.ids, -1), np.append(block.list_ids, np.int32(0))
        singles, entries = map(torch.from_numpy, arrays)
        lengths = torch.tensor(block.list_lengths)
        return [one.numpy() for one in self.histories(singles, entries, lengths, most)]


@dataclass(frozen=True)
class SlotLookup:
    """Few samples have few duplicates, and finding them would take longer than reading them."""

    slot_ids: NDArray[np.int64]
    """[samples, fields]"""
    values: NDArray[np.float32]
    """[samples, dense fields]"""
    mask: NDArray[np.bool_] | None = None
    histories = ()

    @property
    def ids(self) -> NDArray[np.int64]:
        return self.slot_ids.ravel() if self.mask is None else self.slot_ids[self.mask]

    def keep(
        self, mask: Tensor, wide: Tensor | None = None, histories: Sequence[Tensor] = ()
    ) -> Self:
        return replace(self, mask=mask.numpy())

    def embed(self, bags: Tensor) -> DenseVectors:
        vectors = np.zeros((*self.slot_ids.shape, bags.shape[1]), np.float32)
        if self.mask is None:
            vectors.reshape(bags.shape)[:] = bags.numpy()
        else:
            vectors[self.mask] = bags.numpy()
        if dense_fields := self.values.shape[1]:
            vectors[:, -dense_fields:] *= self.values[:, :, None]
        return DenseVectors(torch.from_numpy(vectors))


@dataclass(frozen=True)
class EntryLookup:
    """For a few samples with lists: a bag for each distinct id, and no index for a gradient."""

    ids: NDArray[np.int64]
    bags: NDArray[np.int64]
    slots: NDArray[np.int64]
    """Both [entries], but for those of sequences."""
    factors: Tensor
    """[samples, fields, 1]"""
    histories: Sequence[Tensor]

    def keep(
        self, mask: Tensor, wide: Tensor | None = None, histories: Sequence[Tensor] = ()
    ) -> Self:
        chosen = mask.numpy().ravel()[self.slots]
        stays, numbers = staying(len(self.ids), [self.bags[chosen], *histories], wide)
        chosen &= stays[self.bags]
        kept = [torch.from_numpy(numbers.take(history.numpy())) for history in histories]
        entries = numbers[self.bags[chosen]], self.slots[chosen]
        return type(self)(self.ids[stays], *entries, self.factors, kept)

    def embed(self, bags: Tensor) -> DenseVectors:
        vectors = bags.new_zeros(self.factors.numel(), bags.shape[1])
        vectors.index_add_(
            0, torch.from_numpy(self.slots), torch.from_numpy(bags.numpy()[self.bags])
        )
        return DenseVectors(vectors.view(*self.factors.shape[:2], bags.shape[1]).mul_(self.factors))


def staying(
    count: int, needed: Sequence[NDArray | Tensor], wide: Tensor | None
) -> tuple[NDArray[np.bool_], NDArray[np.int64]]:
    """The mask of the bags that are needed and have a main row; and each one's new number, or -1.

    The numbers have one more at their end, which the bag -1 finds.
    """
    stays = np.zeros(count + 1, bool)
    for bags in needed:
        stays[np.asarray(bags)] = True
    stays[:-1] &= True if wide is None else wide.numpy() > 0
    stays[-1] = False
    return stays[:-1], stays.cumsum() * stays - 1
