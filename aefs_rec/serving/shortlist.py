"""Finding a user's best items without scoring most of them.

An item's *narrow row* is its logit for each of a few users. The matrix of all users' logits has
nearly low rank, so any user's are close to a linear function of those rows, and a few hundred
scores of the full model fit that function. This needs nothing of the model but its scores.
"""

from collections.abc import Callable

import numpy as np
from numpy.typing import NDArray

Places = NDArray[np.int64]
Logits = NDArray[np.float32]

MANY_ITEMS = 10_000
"""Fewer are all scored."""
WIDTH = 32
PROBES = 256


def best(values: NDArray[np.floating], count: int) -> Places:
    """The places of the greatest values, in their order. Of equal ones, the first."""
    least = np.partition(values, -count)[-count] if count < len(values) else -np.inf
    places = np.flatnonzero(values >= least)
    return places[np.argsort(-values[places], kind="stable")[:count]]


def shortlist(
    narrow: Logits, items: Places, top: int, score: Callable[[Places], Logits]
) -> tuple[Places, Logits]:
    """Those of `items` that may be among the `top`, ascending, and their logits by `score`.

    `narrow` is [width, all items], and `items` lie in a random order. The list grows until no
    other item would reach the top even with the fit's largest error so far. So a model that the
    narrow rows describe badly gets a longer list.
    """
    left = np.zeros(narrow.shape[1], bool)
    left[items] = True
    listed, logits, new = items[:0], np.zeros(0, np.float32), items[:PROBES]
    while len(new):
        listed, logits, left[new] = np.append(listed, new), np.append(logits, score(new)), False
        rows = narrow[:, listed].astype(np.float64)
        rows -= rows.mean(1, keepdims=True)
        products = rows @ rows.T
        products += np.eye(len(rows)) * (1e-6 * products.trace() / len(rows) + 1e-12)
        estimates = np.linalg.solve(products, rows @ logits).astype(np.float32) @ narrow
        if len(listed) > max(PROBES, top):
            error = (logits - estimates[listed]).max()
            new = np.flatnonzero(left & (estimates > np.partition(logits, -top)[-top] - error))
        else:
            new = np.flatnonzero(left)
        # The likeliest come first, since they raise the bar for the rest.
        new = new[best(estimates[new], max(len(listed), 2 * top))]
    order = listed.argsort()
    return listed[order], logits[order]
