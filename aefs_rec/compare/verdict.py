"""What a comparison found, as in `results.json`, and the verdict.

The verdict is the cheapest model that is shown to stay within the tolerance, on validation rows.
"""

from dataclasses import dataclass
from statistics import fmean, median
from typing import Any, Literal

from msgspec import Struct

from aefs_rec.compare.paired import Difference, Estimate, Measured, difference
from aefs_rec.config.commands import CompareConfig, CostName, Published
from aefs_rec.config.model import ModelConfig
from aefs_rec.config.training import Metric
from aefs_rec.selection import method_class

Answer = Literal[
    "aefs", "fixed fields", "narrower tables", "fewer ids", "keep everything", "too noisy"
]
Standing = Literal["within tolerance", "undecided", "loses too much", "saves too little"]
METRICS: dict[Metric, tuple[str, int]] = {"auc": ("AUC", 1), "logloss": ("log loss", -1)}
"""Each one's name, and the sign of an improvement."""


class Trial(Struct, frozen=True, omit_defaults=True):
    """One seed's run. Quality is on the test rows, unless named otherwise."""

    seed: int
    run: str
    """Its folder, within the comparison's."""
    ranks: int
    device: str
    recipe: dict[str, Any]
    """The settings under [train] that a run may choose for itself."""
    valid_auc: float
    valid_logloss: float
    auc: float
    logloss: float
    selection: dict[str, float]
    """For each field, the share of the test rows that looked it up in the main tables."""
    cost: dict[str, float]
    warnings: list[str]
    measured: dict[str, dict[Metric, Measured]] = {}
    """By split. The run's `trial.json` has it, and `results.json` does not."""

    @property
    def metric(self) -> Metric:
        return self.recipe["metric"] or "logloss"


class Model(Struct, frozen=True, kw_only=True):
    name: str
    label: str
    settings: ModelConfig
    min_count: int | None = None
    """Where it is above the other models'."""
    auc: Estimate
    logloss: Estimate
    valid_auc: Estimate
    valid_logloss: Estimate
    reference: str
    """The label of the model that the differences are from."""
    auc_difference: Difference | None
    logloss_difference: Difference | None
    cost: dict[str, float]
    selection: dict[str, float]
    published: Published | None
    trials: list[Trial]

    def valid(self, metric: Metric) -> Estimate:
        return self.valid_auc if metric == "auc" else self.valid_logloss


class Candidate(Struct, frozen=True):
    """A model that could replace the one of all fields, measured against that."""

    label: str
    answer: Answer
    change: Difference
    """In the metric, on the validation rows."""
    shares: dict[CostName, float]
    """Of each cost."""
    cost: float
    """The share that the verdict goes by."""
    standing: Standing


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
    candidates: list[Candidate] = []
    """The cheapest first."""


class Results(Struct, frozen=True, kw_only=True):
    title: str
    verdict: Verdict
    metric: Metric
    """What stopped the runs, and what the verdict goes by."""
    tolerance: float
    cost: CostName
    seeds: list[int]
    data: str | None
    """Its file or folder name. None is the built-in synthetic log."""
    rows: dict[str, int]
    table_rows: dict[str, int]
    """By field."""
    models: list[Model]
    left_out: dict[str, str]
    """Controls that could not be made, each with the reason."""


COSTS: dict[CostName, tuple[str, str]] = {
    "bytes": ("bytes_read_per_step", "table bytes read a step"),
    "time": ("training_seconds_per_sample", "training time a sample"),
    "memory": ("table_bytes", "table memory"),
}
LEAST_SAVING = 0.05
"""A smaller saving is not worth a change."""
NEARLY_AS_CHEAP = 1.1
"""Among models this near the cheapest, the simplest to run wins."""
UNSTEADY_TIMES = 1.25
"""Seeds do the same work for each sample, so shares that differ by more show a busy machine."""
HEADLINES: dict[Answer, str] = {
    "narrower tables": "Use narrower tables",
    "fewer ids": "Use a higher min_count",
    "fixed fields": "Use these fixed fields",
    "aefs": "Use AEFS",
}
"""From the simplest."""


def cost_words(cost: CostName) -> str:
    return "mean share of bytes, time and memory" if cost == "all" else COSTS[cost][1]


def cost_share(model: Model, unit: Model, cost: CostName) -> float:
    if cost == "all":
        return fmean(cost_share(model, unit, name) for name in COSTS)
    shares = _shares(model, unit, cost)
    # Other programs can make any run slow, so only what all seeds show of a time counts.
    return median([min(shares), 1, max(shares)]) if cost == "time" else fmean(shares)


def _shares(model: Model, unit: Model, cost: CostName) -> list[float]:
    """Seed by seed: the two runs of a seed had the same ranks, and were close in time."""
    key, pairs = COSTS[cost][0], zip(model.trials, unit.trials, strict=True)
    return [ours.cost[key] / theirs.cost[key] for ours, theirs in pairs]


def change_text(change: Difference) -> str:
    interval = "" if change.low is None else f" ({change.low:+.4f} to {change.high:+.4f})"
    return f"{change.mean:+.4f}{interval}"


def decide(models: list[Model], plan: CompareConfig) -> Verdict:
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
    stopped_by = {trial.metric: trial.run for model in models for trial in model.trials}
    if len(stopped_by) > 1:
        runs = " and ".join(f"{run} by {metric}" for metric, run in stopped_by.items())
        return Verdict(None, "No verdict", [f"All runs need one train.metric, but {runs} stopped."])
    (metric,) = stopped_by
    baseline = max(baselines, key=lambda model: METRICS[metric][1] * model.valid(metric).mean)
    by_label = {model.label: model for model in models}
    return _Judge(by_label, baseline, metric, plan.tolerance, plan.cost).verdict()


@dataclass
class _Judge:
    models: dict[str, Model]
    baseline: Model
    metric: Metric
    tolerance: float
    cost: CostName

    def __post_init__(self) -> None:
        self.name, self.sign = METRICS[self.metric]
        found = filter(None, map(self._candidate, self.models.values()))
        self.candidates = sorted(found, key=lambda one: one.cost)

    def verdict(self) -> Verdict:
        model, fields = None, list[str]()
        if safe := self._with("within tolerance"):
            chosen = self._best_of(safe)
            answer, headline = chosen.answer, HEADLINES[chosen.answer]
            model = self.models[chosen.label]
            fields = _fields(self._best_trial(model)) if answer == "fixed fields" else []
            reasons = self._recommendation(chosen, fields)
        elif undecided := self._with("undecided"):
            answer, headline = "too noisy", "Too noisy to tell"
            reasons = [
                f"No cheaper model is shown to stay within {self.tolerance:g} {self.name} of all "
                "fields, but not all are ruled out.",
                *self._open_questions(undecided),
            ]
        else:
            answer, headline, model = "keep everything", "Keep everything", self.baseline
            reasons = [f"No model is both cheaper and within {self.tolerance:g} {self.name}."]
        reasons += self._ruled_out() + self._more_accurate(model or self.baseline) + self._caveats()
        label, run = (model.label, self._best_trial(model).run) if model else (None, None)
        return Verdict(
            answer, headline, reasons, label, run, fields, self.baseline.label, self.candidates
        )

    def _candidate(self, model: Model) -> Candidate | None:
        if not (answer := _answer(model, self.baseline)):
            return None
        change = self._change(model, self.baseline)
        cost, (least, most) = cost_share(model, self.baseline, self.cost), self._gains(change)
        standing: Standing = "undecided"
        if most < -self.tolerance:
            standing = "loses too much"
        elif cost > 1 - LEAST_SAVING:
            standing = "saves too little"
        elif least >= -self.tolerance:
            standing = "within tolerance"
        shares = {name: cost_share(model, self.baseline, name) for name in COSTS}
        return Candidate(model.label, answer, change, shares, cost, standing)

    def _change(self, model: Model, other: Model) -> Difference:
        return difference(*(measured(one.trials, "valid", self.metric) for one in (model, other)))

    def _gains(self, change: Difference) -> list[float]:
        """The least and the most that it improves the metric by."""
        if change.low is None or change.high is None:
            return [-float("inf"), float("inf")]
        return sorted([self.sign * change.low, self.sign * change.high])

    def _with(self, standing: Standing) -> list[Candidate]:
        return [one for one in self.candidates if one.standing == standing]

    def _best_of(self, candidates: list[Candidate]) -> Candidate:
        limit = NEARLY_AS_CHEAP * min(one.cost for one in candidates)
        return min(
            (one for one in candidates if one.cost <= limit),
            key=lambda one: (list(HEADLINES).index(one.answer), -self.sign * one.change.mean),
        )

    def _best_trial(self, model: Model) -> Trial:
        return max(model.trials, key=lambda one: self.sign * getattr(one, f"valid_{self.metric}"))

    def _figure(self, one: Candidate) -> str:
        return f"{one.label}: validation {self.name} {change_text(one.change)}"

    def _recommendation(self, chosen: Candidate, fields: list[str]) -> list[str]:
        model = self.models[chosen.label]
        shares = [f"{share:.0%} of the {COSTS[name][1]}" for name, share in chosen.shares.items()]
        reasons = [
            f"{self._figure(chosen)} against all fields, where a loss of {self.tolerance:g} is "
            "tolerated.",
            f"It takes {', '.join(shares[:-1])} and {shares[-1]}. The choice went by "
            f"{'their mean' if self.cost == 'all' else self.cost}.",
        ]
        if fields and model.settings.method == "static" and model.settings.fill:
            reasons.append("The other fields are not dropped: they keep their auxiliary rows.")
        if fields and any(_fields(other) != fields for other in model.trials):
            reasons.append("The seeds chose different fields. These are the best seed's.")
        better = [one for one in self._with("undecided") if self._best_of([chosen, one]) is one]
        return reasons + self._open_questions(better)

    def _open_questions(self, undecided: list[Candidate]) -> list[str]:
        by_remedy: dict[str, list[str]] = {}
        for one in undecided:
            margin, remedy = one.change.row_margin, "More --seeds may settle"
            if margin is not None and abs(self.sign * one.change.mean + self.tolerance) < margin:
                remedy = "Only more validation rows are likely to settle"
            by_remedy.setdefault(remedy, []).append(self._figure(one))
        return [f"{remedy} {'; '.join(figures)}." for remedy, figures in by_remedy.items()]

    def _ruled_out(self) -> list[str]:
        saving = f"{LEAST_SAVING:.0%}" + f" of the {cost_words(self.cost)}" * (self.cost != "all")
        reasons: dict[Standing, str] = {
            "loses too much": f"losing more than {self.tolerance:g} {self.name}",
            "saves too little": f"saving less than {saving}",
        }
        return [
            f"Ruled out for {reason}: {'; '.join(one.label for one in found)}."
            for standing, reason in reasons.items()
            if (found := self._with(standing))
        ]

    def _more_accurate(self, chosen: Model) -> list[str]:
        return [
            f"For accuracy over cost, take {self._figure(one)}."
            for one in self.candidates
            if self._gains(self._change(self.models[one.label], chosen))[0] > self.tolerance
        ]

    def _caveats(self) -> list[str]:
        times = (_shares(self.models[one.label], self.baseline, "time") for one in self.candidates)
        if self.cost in ("all", "time") and any(max(t) > UNSTEADY_TIMES * min(t) for t in times):
            return [
                "The times differ widely between seeds, as on a busy machine. --cost bytes and "
                "--cost memory judge without them, and train nothing."
            ]
        return []


def measured(trials: list[Trial], split: str, metric: Metric) -> list[Measured]:
    return [trial.measured[split][metric] for trial in trials]


def _answer(model: Model, baseline: Model) -> Answer | None:
    """None for what is only a control, or saves no lookups."""
    settings = model.settings
    if settings.backbone != baseline.settings.backbone:
        return None
    if model.min_count:
        return "fewer ids"
    if settings.method == "none" and settings.dim < baseline.settings.dim:
        return "narrower tables"
    return method_class(settings).advice


def _fields(trial: Trial) -> list[str]:
    return [name for name, rate in trial.selection.items() if rate >= 0.5]
