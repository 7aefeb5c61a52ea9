"""Means over seeds, their 95% intervals, and Welch's t-test."""

from collections.abc import Sequence
from statistics import fmean, variance

from scipy.special import stdtr, stdtrit

from aefs_rec.reports.results import Difference, Estimate

_UPPER_QUANTILE = 0.975


def estimate(values: Sequence[float]) -> Estimate:
    mean, count = fmean(values), len(values)
    if count < 2:
        return Estimate(mean)
    margin = float(stdtrit(count - 1, _UPPER_QUANTILE)) * (variance(values) / count) ** 0.5
    return Estimate(mean, mean - margin, mean + margin)


def difference(values: Sequence[float], reference: Sequence[float]) -> Difference:
    """SciPy's `ttest_ind`, but for seeds that agree exactly, where that gives NaN and warns."""
    mean, samples = fmean(values) - fmean(reference), (values, reference)
    if min(map(len, samples)) < 2:
        return Difference(mean)
    parts = [(variance(sample) / len(sample), len(sample) - 1) for sample in samples]
    spread = sum(part for part, _ in parts)
    if not spread:
        return Difference(mean, mean, mean, float(mean == 0))
    freedom = spread**2 / sum(part**2 / degrees for part, degrees in parts)
    margin = float(stdtrit(freedom, _UPPER_QUANTILE)) * spread**0.5
    p = 2 * float(stdtr(freedom, -abs(mean) / spread**0.5))
    return Difference(mean, mean - margin, mean + margin, p)
