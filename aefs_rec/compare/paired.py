"""Intervals for the difference between two models, over other seeds and over other rows.

A metric's sampling error is, to first order, a sum of one term for each row (for AUC, those of
DeLong et al., 1988). Two models that are scored on the same rows share most of it, and it cancels.
"""

from collections.abc import Sequence
from statistics import fmean, variance

import numpy as np
from msgspec import Struct
from numpy.typing import NDArray
from scipy.special import stdtr, stdtrit

from aefs_rec.config.training import Metric
from aefs_rec.features.vocabulary import mix
from aefs_rec.metrics import ScoredRows, log_losses

GROUPS = 1024
"""Rows' terms are summed in random groups, so a run's record has one size for any rows."""
_UPPER_QUANTILE = 0.975


class Measured(Struct, frozen=True):
    """One run's metric on some rows."""

    value: float
    errors: list[float]
    """For each group of rows, its term of the sampling error. They sum to zero."""


class Estimate(Struct, frozen=True):
    """A mean over seeds, with its 95% interval. One seed gives none."""

    mean: float
    low: float | None = None
    high: float | None = None


class Difference(Estimate, frozen=True):
    p: float | None = None
    """Two-sided, against no difference."""
    row_margin: float | None = None
    """The interval's half width with any number of seeds: only more rows narrow it further."""


def measure(rows: ScoredRows) -> dict[Metric, Measured]:
    """The rows must come in the same order for every run, and hold both classes."""
    count, labels = len(rows.labels), rows.labels.astype(np.float64)
    weights = np.ones(count) if rows.weights is None else rows.weights.astype(np.float64)
    groups = (mix(np.arange(count, dtype=np.uint64)) % GROUPS).astype(np.intp)

    def measured(value: float, terms: NDArray[np.float64], shares: NDArray[np.float64]) -> Measured:
        return Measured(value, np.bincount(groups, shares * (terms - value), GROUPS).tolist())

    losses, shares = log_losses(rows.logits, labels), weights / weights.sum()
    positive, negative = (part / part.sum() for part in (weights * labels, weights * (1 - labels)))
    ranks = np.unique(rows.logits, return_inverse=True)[1]

    def share_below(of: NDArray[np.float64]) -> NDArray[np.float64]:
        tied = np.bincount(ranks, of)
        return (tied.cumsum() - tied / 2)[ranks]

    # The share of the other class's rows against which a row is rightly ranked.
    wins = np.where(labels > 0, share_below(negative), 1 - share_below(positive))
    return {
        "auc": measured(float(positive @ wins), wins, positive + negative),
        "logloss": measured(float(shares @ losses), losses, shares),
    }


def estimate(values: Sequence[float]) -> Estimate:
    """Over seeds alone."""
    mean, count = fmean(values), len(values)
    if count < 2:
        return Estimate(mean)
    margin = float(stdtrit(count - 1, _UPPER_QUANTILE)) * (variance(values) / count) ** 0.5
    return Estimate(mean, mean - margin, mean + margin)


def difference(runs: Sequence[Measured], reference: Sequence[Measured]) -> Difference:
    """A paired t-interval over the seeds, with one more variance: the rows' error in all seeds.

    Both come seed by seed. Two runs of one seed met the training rows in the same order.
    """
    changes = [ours.value - theirs.value for ours, theirs in zip(runs, reference, strict=True)]
    mean, count = fmean(changes), len(changes)
    if count < 2:
        return Difference(mean)
    errors = np.subtract([one.errors for one in runs], [one.errors for one in reference])
    # Each seed also has an error of its own on these rows. The seeds' spread holds that already,
    # and is no less than that, even where a few seeds agree by luck.
    own = float(errors.var(0, ddof=1).sum()) / count
    rows = max(float(np.square(errors.mean(0)).sum()) - own, 0.0)
    seeds = max(variance(changes) / count, own)
    if not (total := seeds + rows):
        return Difference(mean, mean, mean, float(mean == 0), 0.0)
    freedom = 1 / ((seeds / total) ** 2 / (count - 1) + (rows / total) ** 2 / (GROUPS - 1))
    margin = float(stdtrit(freedom, _UPPER_QUANTILE)) * total**0.5
    p = 2 * float(stdtr(freedom, -abs(mean) / total**0.5))
    row_margin = float(stdtrit(GROUPS - 1, _UPPER_QUANTILE)) * rows**0.5
    return Difference(mean, mean - margin, mean + margin, p, row_margin)
