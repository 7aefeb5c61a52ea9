"""Fields that follow from an id, as a user's country or an item's brand does."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from aefs_rec.data.prepared import Prepared

SAMPLE_ROWS, SAMPLE_CELLS = 2**16, 2**21
MOST_KEYS = 32
KEY_ROWS = 256
"""A smaller table is no id's."""
LEAST_EVIDENCE = 100
"""Pairs of rows that would differ in a field by chance."""
STRAY = 0.1
"""The share of those that may still differ, since an attribute can change."""
AS_FINE = 0.4
"""A field repeats an id if two rows that share its value are this likely to share the id."""


@dataclass(frozen=True)
class Attributes:
    fields: tuple[str, ...]
    repeats: tuple[str, ...]
    """Those that are nearly as fine as their id, as a postcode is, and have a table to spare."""


def find_attributes(data: Prepared) -> Attributes:
    """From pairs of training rows that share an id, so an id that is seen once proves nothing."""
    schema = data.schema
    fields = schema.fields[: schema.count("sparse")]
    rows = min(SAMPLE_ROWS, SAMPLE_CELLS // len(schema))
    ids = next(data.batches("train", rows, shuffle_seed=0)).ids[:, : len(fields)]
    by_chance = (ids[1:] != ids[:-1]).mean(0)
    largest = sorted(range(len(fields)), key=lambda at: -fields[at].rows)[:MOST_KEYS]
    keys = [at for at in largest if fields[at].rows >= KEY_ROWS]
    pairs = {key: _pairs_that_share(ids[:, key]) for key in keys}
    tables = [field.table for field in schema.fields]
    found: set[int] = set()
    repeats: set[int] = set()
    for key in keys:
        if key in repeats:
            continue
        first, second = pairs[key]
        expected = by_chance * len(first)
        follows = (ids[first] != ids[second]).sum(0) <= STRAY * expected
        for at in {*np.flatnonzero(follows & (expected >= LEAST_EVIDENCE)).tolist()} - {key}:
            found.add(at)
            if at in keys[keys.index(key) :] and tables.count(tables[at]) == 1:
                one, other = ids[pairs[at], key]
                if ((one == other) & (one > 0)).sum() > AS_FINE * len(one):
                    repeats.add(at)
    return Attributes(*(tuple(fields[at].name for at in sorted(one)) for one in (found, repeats)))


def _pairs_that_share(column: NDArray[np.int32]) -> NDArray[np.int64]:
    """[2, pairs]: each row with the next that has its value. The unknown value, 0, is none."""
    order = np.argsort(column, kind="stable")
    pairs = np.stack([order[:-1], order[1:]])
    first, second = column[pairs]
    return pairs[:, (first == second) & (first > 0)]
