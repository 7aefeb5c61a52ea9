"""What a comparison found, as in `results.json`, and the statistics behind it."""

from collections.abc import Sequence
from statistics import fmean, variance
from typing import Literal

from msgspec import Struct
from scipy.special import stdtr, stdtrit

from aefs_rec.config.commands import CostName, Published
from aefs_rec.config.model import ModelConfig

Answer = Literal["aefs", "fixed fields", "narrower tables", "keep everything", "too noisy"]


class Trial(Struct, frozen=True):
    """One seed's run. Quality is on the test rows, unless named otherwise."""

    seed: int
    run: str
    """Its folder, within the comparison's."""
    ranks: int
    device: str
    valid_auc: float
    auc: float
    logloss: float
    selection: dict[str, float]
    """For each field, the share of the test rows that looked it up in the main tables."""
    cost: dict[str, float]


class Estimate(Struct, frozen=True):
    """A mean over seeds, with its 95% interval. One seed gives none."""

    mean: float
    low: float | None = None
    high: float | None = None


class Difference(Estimate, frozen=True):
    p: float | None = None
    """Of Welch's two-sided t-test."""


class Model(Struct, frozen=True, kw_only=True):
    name: str
    label: str
    settings: ModelConfig
    auc: Estimate
    logloss: Estimate
    valid_auc: Estimate
    reference: str
    """The label of the model that the differences are from."""
    auc_difference: Difference | None
    logloss_difference: Difference | None
    cost: dict[str, float]
    selection: dict[str, float]
    published: Published | None
    trials: list[Trial]


class Verdict(Struct, frozen=True):
    answer: Answer | None
    """None without a model of all fields to judge by."""
    headline: str
    reasons: list[str]
    model: str | None = None
    """The label of the model to use."""
    run: str | None = None
    """Its best run."""
    fields: list[str] = []
    baseline: str | None = None
    """The label of the model of all fields that the others were held to."""


class Results(Struct, frozen=True, kw_only=True):
    title: str
    verdict: Verdict
    tolerance: float
    cost: CostName
    seeds: list[int]
    data: str | None
    """Its file or folder name. None is the built-in synthetic log."""
    rows: dict[str, int]
    table_rows: dict[str, int]
    """By field."""
    models: list[Model]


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
