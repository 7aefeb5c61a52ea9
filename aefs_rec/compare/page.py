"""The report as one HTML page, with no script and nothing to fetch."""

import math
from dataclasses import dataclass

import jinja2

from aefs_rec.compare.results import Results
from aefs_rec.compare.tables import describe, make_tables, selecting
from aefs_rec.compare.verdict import COSTS


@dataclass(frozen=True)
class Axis:
    """From values to percent of the plot, so that its text keeps its size on a narrow screen."""

    ticks: list[float]

    @classmethod
    def around(cls, values: list[float]) -> "Axis":
        """About five round ticks, with room for a mark at either end."""
        span = max(max(values) - min(values), 1e-3)
        low, high = min(values) - span / 20, max(values) + span / 20
        power = 10 ** math.floor(math.log10(span / 5))
        step = next(power * factor for factor in (1, 2, 5, 10) if power * factor >= span / 5)
        return cls([step * n for n in range(math.floor(low / step), math.ceil(high / step) + 1)])

    def __call__(self, value: float) -> float:
        share = (value - self.ticks[0]) / (self.ticks[-1] - self.ticks[0])
        return round(100 * min(max(share, 0), 1), 2)


@dataclass(frozen=True)
class Plot:
    x: Axis
    y: Axis
    x_title: str
    costs: list[float]
    """For each model, as a share of the baseline's or else the dearest one's."""
    least_auc: float | None
    """The baseline's, less the tolerance."""


def make_plot(results: Results) -> Plot:
    (key, words), models = COSTS[results.cost], results.models
    baseline = next((one for one in models if one.label == results.verdict.baseline), None)
    unit = baseline or max(models, key=lambda one: one.cost[key])
    costs = [model.cost[key] / unit.cost[key] for model in models]
    least = baseline.valid_auc.mean - results.tolerance if baseline else None
    aucs = [one.valid_auc.mean for one in models] + ([] if least is None else [least])
    # One noisy model's interval would squeeze all the marks together, so the plot may cut it.
    margins = [one.valid_auc.mean - one.valid_auc.low for one in models if one.valid_auc.low]
    margin = min(max(margins, default=0), (max(aucs) - min(aucs)) / 4)
    return Plot(
        Axis.around([0.9 * min(costs), max(costs)]),
        Axis.around([min(aucs) - margin, max(aucs) + margin]),
        f"{words.capitalize()}, against {unit.label}",
        costs,
        least,
    )


def render_page(results: Results) -> str:
    templates = jinja2.Environment(
        loader=jinja2.PackageLoader(__package__, "templates"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    return templates.get_template("report.html").render(
        results=results,
        description=describe(results),
        tables=make_tables(results),
        plot=make_plot(results),
        selecting=selecting(results),
    )
