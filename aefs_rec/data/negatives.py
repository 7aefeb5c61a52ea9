"""Negatives for a log of positives: the row's user and context, with an item new to them."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray

from aefs_rec.features.block import Block, assemble, concatenate
from aefs_rec.features.catalogue import Catalogue
from aefs_rec.features.schema import Schema
from aefs_rec.features.vocabulary import GOLDEN, Keys, mix

Places = NDArray[np.int64]


@dataclass(frozen=True)
class Draws:
    """A batch's positives, and then their negatives."""

    rows: Places
    """The positive behind each."""
    slots: Places
    """0 for the positive itself, and from 1 for its negatives."""
    items: Places
    """Of the negatives, in the catalogue."""

    def block(self, schema: Schema, positives: Block, items: tuple[Schema, Block]) -> Block:
        """`items` are the catalogue's features. A negative has its positive's weight alone."""
        own = positives.take(self.rows[len(positives) :])
        block = assemble(schema, len(own), [(schema, own), (items[0], items[1].take(self.items))])
        labels = np.zeros(len(own), np.float32)
        others = None if own.other_labels is None else np.full_like(own.other_labels, np.nan)
        block = replace(block.labelled_as(own), labels=labels, other_labels=others)
        return concatenate([positives, block])


class Sampler:
    """Draws evenly from the catalogue's items that are not the user's own, with no rejections."""

    def __init__(self, catalogue: Catalogue, more: Sequence[Sequence[Keys]] = ()) -> None:
        """`more` are users and items, pair by pair, to avoid beside those of the catalogue."""
        self._items = len(catalogue.items)
        users = [catalogue.users.keys.repeat(np.diff(catalogue.seen_offsets))]
        users += [pair[0] for pair in more]
        items = np.concatenate([catalogue.seen, *(catalogue.items.find(pair[1]) for pair in more)])
        self._users, user = np.unique(np.concatenate(users), return_inverse=True)
        codes = np.unique((user * self._items + items)[items >= 0])
        self._firsts = codes.searchsorted(np.arange(len(self._users) + 1) * self._items)
        # Less its rank among the user's own, an item is the number of free items before it.
        self._free_before = codes - (np.arange(len(codes)) - self._firsts[codes // self._items])

    def draw(self, users: Keys, numbers: NDArray[np.uint64]) -> Places:
        """An item for each user, by a random number each; -1 for a user who has had them all."""
        user = self._users.searchsorted(users).clip(max=len(self._users) - 1)
        known, first = self._users[user] == users, self._firsts[user]
        free = self._items - (self._firsts[user + 1] - first) * known
        drawn = (numbers % free.clip(1).astype(np.uint64)).astype(np.int64)
        passed = self._free_before.searchsorted(user * self._items + drawn, "right") - first
        return np.where(free > 0, drawn + passed * known, -1)


class Negatives:
    """Those of training avoid the training items alone: the others would give the test away."""

    def __init__(
        self, catalogue: Catalogue, held_out: Sequence[Sequence[Keys]], count: int, seed: int
    ) -> None:
        self.catalogue, self._count = catalogue, count
        self._samplers = Sampler(catalogue), Sampler(catalogue, held_out)
        self._salt = mix(np.array([seed % 2**64], np.uint64))

    def draw(self, first_row: int, users: Keys, training: NDArray[np.bool_]) -> Draws:
        """They follow from the rows' numbers, however the rows are cut into batches."""
        rows, slots = np.divmod(np.arange(len(users) * self._count), self._count)
        serials = (np.arange(len(rows)) + first_row * self._count).astype(np.uint64)
        numbers, items = mix(serials * GOLDEN + self._salt), np.empty(len(rows), np.int64)
        for sampler, chosen in zip(self._samplers, (training[rows], ~training[rows]), strict=True):
            items[chosen] = sampler.draw(users[rows[chosen]], numbers[chosen])
        found, own = items >= 0, np.arange(len(users))
        return Draws(
            np.append(own, rows[found]), np.append(0 * own, slots[found] + 1), items[found]
        )
