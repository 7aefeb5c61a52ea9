"""Which ids hold a main row, in a main table that has fewer rows than there are ids.

It is laid out as a set-associative cache is: each `SET_PLACES` consecutive places compete for the
same few rows, their set's *ways*. Ranks own whole sets. So the choice needs no other rank, and is
the same on any number of them.
"""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

from aefs_rec.embedding.all_to_all import Owned
from aefs_rec.embedding.inverse_index import offsets_of, positions
from aefs_rec.embedding.layout import NO_WAY, SET_PLACES

ADVANTAGE = 1.5
"""An id takes another's row only with this many times its squared gradients."""
FADING_REVIEWS = 3
"""A row that is to be given up shrinks to zero over this many."""
TINY = torch.finfo(torch.float32).tiny
"""Keeps a holder without merit ahead of the ids that have never been seen."""
LONGEST_INTERVAL = 4096
BLOCK_SETS = 4096


def is_review(step: int) -> bool:
    """Four times as the steps double, since a ranking by sums settles as they grow."""
    return step % min(1 << max(step.bit_length() - 3, 0), LONGEST_INTERVAL) == 0


class Admission:
    """One rank's part."""

    def __init__(self, sets: int, ways: int, device: torch.device) -> None:
        self.ways = ways
        self.way_of = torch.full((sets, SET_PLACES), NO_WAY, dtype=torch.uint8, device=device)
        self.fades = torch.zeros((sets, ways), dtype=torch.uint8, device=device)
        """The reviews in a row at which each main row's id did not deserve it."""
        self.barred: Callable[[int, int], Tensor] | None = None
        """From a first place and a count, the mask of those that may hold no row."""

    def holds(self) -> Tensor:
        return self.way_of != NO_WAY

    def count(self, owned: Owned) -> Tensor:
        """[parts, 1]: how many of each one's ids hold a main row."""
        held = self._ways_of(owned) != NO_WAY
        return (held if owned.sizes is None else _sum_by_part(held, owned)).unsqueeze(1)

    def main_rows(self, owned: Owned) -> Owned:
        """From places to rows. A lone place that has none is padding, and finds any."""
        ways, sizes = self._ways_of(owned), owned.sizes
        rows = ways.clamp(max=self.ways - 1).add(owned.rows // SET_PLACES, alpha=self.ways)
        if sizes is not None:
            held = ways != NO_WAY
            rows, sizes = rows.index_select(0, positions(held)), _sum_by_part(held, owned)
        return Owned(rows, sizes, owned.known_offsets)

    def _ways_of(self, owned: Owned) -> Tensor:
        if not len(self.way_of):  # only padding comes to a rank that owns nothing
            return torch.full_like(owned.rows, NO_WAY)
        return self.way_of.view(-1).index_select(0, owned.rows)

    def review(self, merit: Tensor, main: Tensor, states: list[Tensor], halted: Tensor) -> None:
        """Fade the rows of ids that have fallen behind in `merit`, [places], and give the free rows
        to the best. `main` and its optimizer's `states` change in place, unless `halted` is 1."""
        for first in range(0, len(self.way_of), BLOCK_SETS):
            sets = slice(first, first + BLOCK_SETS)
            way_of, fades = self.way_of[sets], self.fades[sets]
            own = merit[first * SET_PLACES :][: way_of.numel()]
            if self.barred:
                own = own.masked_fill(self.barred(first * SET_PLACES, len(own)), 0)
            own = F.pad(own, (0, way_of.numel() - len(own))).view_as(way_of)
            new_ways, new_fades, factors = _review(own, way_of.long(), fades.long())
            way_of.copy_(new_ways.where(halted == 0, way_of))
            fades.copy_(new_fades.where(halted == 0, fades))
            factors = factors.where(halted == 0, 1.0).view(-1, 1)
            rows = slice(first * self.ways, first * self.ways + len(factors))
            main[rows].mul_(factors)
            for state in states:
                state[rows].view(len(factors), -1).mul_((factors > 0).to(state.device))


def _sum_by_part(held: Tensor, owned: Owned) -> Tensor:
    return offsets_of(held).index_select(0, owned.offsets).diff()


def _review(merit: Tensor, way_of: Tensor, fades: Tensor) -> tuple[Tensor, ...]:
    """`way_of` and `fades` anew, and [sets, ways] factors on the rows."""
    ways, held = fades.shape[1], way_of != NO_WAY
    best_merit, best = (ADVANTAGE * merit + TINY).where(held, merit).topk(ways)
    ways_of_best = way_of.gather(1, best)

    def marked(some_ways: Tensor) -> Tensor:
        return torch.zeros_like(held).scatter_(1, some_ways, True)[:, :ways]

    taken = marked(way_of)
    fades = (fades + 1) * (taken & ~marked(ways_of_best))
    left = FADING_REVIEWS - fades
    factors = torch.where(fades > 0, left / (left + 1), 1.0)
    free = ~taken | (left == 0)
    way_of = way_of.masked_fill(free.gather(1, way_of.clamp(max=ways - 1)), NO_WAY)
    entering = (ways_of_best == NO_WAY) & (best_merit > 0)
    turns = entering.cumsum(1)
    free_ways = (~free).to(torch.uint8).argsort(dim=1, stable=True)
    given = free_ways.gather(1, (turns - 1).clamp(min=0))
    admitted = entering & (turns <= free.sum(1, keepdim=True))
    return way_of.scatter(1, best, given.where(admitted, ways_of_best)), fades * ~free, factors
