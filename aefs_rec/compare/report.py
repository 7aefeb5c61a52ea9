"""A comparison's report: as text for a terminal, and as one HTML page that fetches nothing."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import jinja2

from aefs_rec.compare.verdict import COSTS, Difference, Estimate, Model, Results
from aefs_rec.text import columns, paragraph, rates_text, size_text

SIGNIFICANT = 0.05
Columns = dict[str, Callable[[Model], str]]


@dataclass(frozen=True)
class TextTable:
    title: str
    note: str
    header: list[str]
    rows: list[list[str]]
    """One for each model, starting with its label."""


def describe(results: Results) -> str:
    """What was compared, on what."""
    trials = [trial for model in results.models for trial in model.trials]
    machines = sorted({f"{trial.ranks} {trial.device} rank(s)" for trial in trials})
    rows = results.rows
    return (
        f"{results.data or 'The built-in synthetic log'}: {len(results.table_rows)} fields; "
        f"{rows['train']:,} training, {rows['valid']:,} validation and {rows['test']:,} test rows. "
        f"{len(results.seeds)} seed(s), on {' and '.join(machines)}."
    )


def make_tables(results: Results) -> list[TextTable]:
    def table(title: str, note: str, columns: Columns) -> TextTable:
        models = results.models
        shown = {name: cell for name, cell in columns.items() if any(map(cell, models))}
        rows = [[model.label, *(cell(model) for cell in shown.values())] for model in models]
        return TextTable(title, note, ["Model", *shown], rows)

    references = "; ".join(dict.fromkeys(model.reference for model in results.models))
    return [
        table(
            "Quality on the test rows",
            f"Means over seeds, ± the 95% interval. Δ is against {references}, with the p of "
            f"Welch's two-sided t-test; * marks p < {SIGNIFICANT}.",
            {
                "AUC": lambda model: _interval(model.auc),
                "Published AUC": _published("auc", "{:.4f}".format),
                "Δ AUC": lambda model: _tested(model.auc_difference),
                "Log loss": lambda model: _interval(model.logloss),
                "Published log loss": _published("logloss", "{:.4f}".format),
                "Δ log loss": lambda model: _tested(model.logloss_difference),
            },
        ),
        table(
            "Measured cost",
            "Auxiliary tables and models are counted. Rows and bytes are for one training step, "
            "without duplicates. Memory is the tables' weights and optimizer state. The whole "
            "training time includes any search.",
            {
                "Rows": _cost("rows_per_step", "{:,.0f}".format),
                "Read": _cost("bytes_read_per_step", size_text),
                "Between ranks": _cost("bytes_sent_per_step", lambda n: size_text(n) if n else ""),
                "Memory": _cost("table_bytes", size_text),
                "Train a sample": _cost("training_seconds_per_sample", _microseconds),
                "Score a sample": _cost("scoring_seconds_per_sample", _microseconds),
                "Whole training": _cost("training_seconds", "{:,.1f} s".format),
            },
        ),
        table(
            "The paper's savings",
            "ΔEL is the fall in main lookups and ΔPaE that in activated parameters. By size, each "
            "selected field counts with its whole table. Neither is memory or time.",
            {
                "ΔEL": _cost("delta_el", _percent),
                "ΔPaE": _cost("delta_pae", _percent),
                "Published ΔPaE": _published("delta_pae", _percent),
                "ΔPaE by size": _cost("delta_pae_by_size", _percent),
                "Activated": _cost("activated_parameters", _millions),
                "Published activated": _published("activated_parameters", _millions),
            },
        ),
    ]


def selecting(results: Results) -> list[Model]:
    """The models that skip some lookups."""
    return [model for model in results.models if min(model.selection.values()) < 1]


def _cost(key: str, show: Callable[[float], str]) -> Callable[[Model], str]:
    return lambda model: show(model.cost[key])


def _published(key: str, show: Callable[[float], str]) -> Callable[[Model], str]:
    return lambda model: "" if (at := getattr(model.published, key, None)) is None else show(at)


def _interval(figure: Estimate) -> str:
    margin = "" if figure.high is None else f" ± {figure.high - figure.mean:.4f}"
    return f"{figure.mean:.4f}{margin}"


def _tested(change: Difference | None) -> str:
    if change is None or change.p is None:
        return f"{change.mean:+.4f}" if change else ""
    p = "p < 0.001" if change.p < 0.001 else f"p = {change.p:.3f}"
    return f"{change.mean:+.4f} ({p}){'*' if change.p < SIGNIFICANT else ''}"


def _microseconds(seconds: float) -> str:
    return f"{seconds * 1e6:,.2f} µs"


def _millions(count: float) -> str:
    return f"{count / 1e6:,.2f}M" if count >= 1e5 else f"{count:,.0f}"


def _percent(share: float) -> str:
    return f"{share:z.1%}"


def render_text(results: Results) -> str:
    verdict = results.verdict
    parts = [paragraph(results.title), paragraph(describe(results))]
    for table in make_tables(results):
        parts.append(f"{table.title}\n{columns(table.header, table.rows)}\n{paragraph(table.note)}")
    if models := selecting(results):
        parts.append("Selection by field: the share of the test rows that look up its main row")
        for model in models:
            used = {name: rate for name, rate in model.selection.items() if rate}
            parts[-1] += "\n" + paragraph(f"{model.label}: {rates_text(used)}", indent="  ")
    fields = f": {', '.join(verdict.fields)}" if verdict.fields else ""
    lines = [f"Verdict: {verdict.headline}{fields}", *verdict.reasons]
    lines += [f"Its best run is {verdict.run}, beside the report."] if verdict.run else []
    return "\n\n".join([*parts, "\n".join(map(paragraph, lines))])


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
