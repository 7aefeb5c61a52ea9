"""What a comparison found, as in `results.json`: the figures, their statistics and the verdict.

The verdict is the cheapest model that is shown to stay within the tolerance, on validation rows.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean, variance
from typing import Literal

from msgspec import Struct
from scipy.special import stdtr, stdtrit

from aefs_rec.config.commands import CostName, Published
from aefs_rec.config.model import ModelConfig
from aefs_rec.selection import method_class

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
    warnings: list[str]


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
    """None if a run has a warning, or no model has all fields."""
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


COSTS: dict[CostName, tuple[str, str]] = {
    "bytes": ("bytes_read_per_step", "table bytes read a step"),
    "time": ("training_seconds_per_sample", "training time a sample"),
    "memory": ("table_bytes", "table memory"),
}
LEAST_SAVING = 0.05
"""A smaller saving is not worth a change."""
NEARLY_AS_CHEAP = 1.1
"""Among models this near the cheapest, the simplest to run wins."""
HEADLINES: dict[Answer, str] = {
    "narrower tables": "Use narrower tables",
    "fixed fields": "Use these fixed fields",
    "aefs": "Use AEFS",
}
"""From the simplest."""


@dataclass(frozen=True)
class _Option:
    model: Model
    answer: Answer
    cost: float
    """As a share of the baseline's."""
    change: Difference

    def within(self, tolerance: float) -> bool:
        return self.change.low is not None and self.change.low >= -tolerance

    def beyond(self, tolerance: float) -> bool:
        return self.change.high is not None and self.change.high < -tolerance

    def __str__(self) -> str:
        change = self.change
        interval = "" if change.low is None else f" ({change.low:+.4f} to {change.high:+.4f})"
        return f"{self.model.label}: validation AUC {change.mean:+.4f}{interval}"


def decide(models: list[Model], tolerance: float, cost: CostName) -> Verdict:
    """Of several backbones, only the one that does best with all fields is judged."""
    faults = [
        f"{model.label}, seed {trial.seed}: {warning}"
        for model in models
        for trial in model.trials
        for warning in trial.warnings
    ]
    if faults:
        advice = "These runs cannot be trusted. Mend the cause, or leave their models out."
        return Verdict(None, "No verdict", [advice, *faults])
    baselines = [model for model in models if model.name == "none"]
    if not baselines:
        return Verdict(None, "No verdict", ["A verdict needs the method none among the models."])
    baseline = max(baselines, key=lambda model: model.valid_auc.mean)
    key, words = COSTS[cost]
    options = [
        _Option(model, answer, model.cost[key] / baseline.cost[key], _change(model, baseline))
        for model in models
        if (answer := _answer(model, baseline))
        and model.cost[key] <= (1 - LEAST_SAVING) * baseline.cost[key]
    ]
    safe = [one for one in options if one.within(tolerance)]
    unclear = [one for one in options if not one.within(tolerance) and not one.beyond(tolerance)]
    if safe:
        return _recommend(safe, unclear, baseline, tolerance, cost)
    if unclear:
        reasons = [
            f"These seeds cannot show whether a cheaper model stays within {tolerance:g} AUC of "
            "all fields. Run again with more --seeds: finished runs are kept.",
            *(f"{one}." for one in unclear),
        ]
        return Verdict("too noisy", "Too noisy to tell", reasons, baseline=baseline.label)
    reasons = [f"No model that could replace it saves {LEAST_SAVING:.0%} of the {words}."]
    if options:
        closest = max(options, key=lambda one: one.change.mean)
        reasons = [
            f"Each model that saves {words} loses more than {tolerance:g} AUC.",
            f"The closest is {closest}.",
        ]
    label, run = baseline.label, _best_trial(baseline).run
    return Verdict("keep everything", "Keep everything", reasons, label, run, baseline=label)


def _recommend(
    safe: list[_Option], unclear: list[_Option], baseline: Model, tolerance: float, cost: CostName
) -> Verdict:
    def best_of(options: list[_Option]) -> _Option:
        limit = NEARLY_AS_CHEAP * min(one.cost for one in options)
        cheap = [one for one in options if one.cost <= limit]
        return min(cheap, key=lambda one: (list(HEADLINES).index(one.answer), -one.change.mean))

    chosen = best_of(safe)
    model, trial = chosen.model, _best_trial(chosen.model)
    shares = [
        f"{model.cost[key] / baseline.cost[key]:.0%} of the {words}"
        for key, words in COSTS.values()
    ]
    reasons = [
        f"{chosen} against all fields. The tolerance is a loss of {tolerance:g}.",
        f"It takes {', '.join(shares[:-1])} and {shares[-1]}. The choice went by {cost}.",
    ]
    fields = _fields(trial) if chosen.answer == "fixed fields" else []
    if fields and model.settings.method == "static" and model.settings.fill:
        reasons.append("The other fields are not dropped: they keep their auxiliary rows.")
    if fields and any(_fields(other) != fields for other in model.trials):
        reasons.append("The seeds chose different fields. These are the best seed's.")
    for one in unclear:
        if one.change.mean >= -tolerance and best_of([chosen, one]) is one:
            reasons.append(f"More seeds may favour {one}.")
    for one in safe:
        lead = _change(one.model, model)
        if lead.low is not None and lead.low > tolerance:
            reasons.append(f"For accuracy over cost, take {one}.")
    headline = HEADLINES[chosen.answer]
    return Verdict(chosen.answer, headline, reasons, model.label, trial.run, fields, baseline.label)


def _answer(model: Model, baseline: Model) -> Answer | None:
    """None for what is only a control, or saves no lookups."""
    settings = model.settings
    if settings.backbone != baseline.settings.backbone:
        return None
    if settings.method == "none" and settings.dim < baseline.settings.dim:
        return "narrower tables"
    return method_class(settings).advice


def _change(model: Model, baseline: Model) -> Difference:
    return difference(*([trial.valid_auc for trial in one.trials] for one in (model, baseline)))


def _best_trial(model: Model) -> Trial:
    return max(model.trials, key=lambda trial: trial.valid_auc)


def _fields(trial: Trial) -> list[str]:
    return [name for name, rate in trial.selection.items() if rate >= 0.5]
