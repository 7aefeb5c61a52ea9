"""A comparison's report: as text for a terminal, and as one HTML page that fetches nothing."""

from collections.abc import Callable
from dataclasses import dataclass

import jinja2
import numpy as np
from matplotlib.ticker import MaxNLocator

from aefs_rec.compare.verdict import COSTS, Difference, Estimate, Model, Results
from aefs_rec.config.commands import Published
from aefs_rec.text import columns, paragraph, rates_text, size_text

SIGNIFICANT = 0.05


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
    def table(title: str, cells: Callable[[Model], dict[str, str]], note: str) -> TextTable:
        rows = [{"Model": model.label} | cells(model) for model in results.models]
        header = [name for name in rows[0] if any(row[name] for row in rows)]
        return TextTable(title, note, header, [[row[name] for name in header] for row in rows])

    references = "; ".join(dict.fromkeys(model.reference for model in results.models))
    quality = (
        f"Means over seeds, ± the 95% interval. Δ is against {references}, with the p of Welch's "
        f"two-sided t-test; * marks p < {SIGNIFICANT}."
    )
    cost = (
        "Auxiliary tables and models are counted. Rows and bytes are for one training step, "
        "without duplicates. Memory is the tables' weights and optimizer state. The whole "
        "training time includes any search."
    )
    savings = (
        "ΔEL is the fall in main lookups and ΔPaE that in activated parameters. By size, each "
        "selected field counts with its whole table. Neither is memory or time."
    )
    return [
        table("Quality on the test rows", _quality, quality),
        table("Measured cost", _cost, cost),
        table("The paper's savings", _savings, savings),
    ]


def _quality(model: Model) -> dict[str, str]:
    published = model.published or Published()
    return {
        "AUC": _interval(model.auc),
        "Published AUC": _figure(published.auc, ".4f"),
        "Δ AUC": _tested(model.auc_difference),
        "Log loss": _interval(model.logloss),
        "Published log loss": _figure(published.logloss, ".4f"),
        "Δ log loss": _tested(model.logloss_difference),
    }


def _cost(model: Model) -> dict[str, str]:
    cost, sent = model.cost, model.cost["bytes_sent_per_step"]
    return {
        "Rows": f"{cost['rows_per_step']:,.0f}",
        "Read": size_text(cost["bytes_read_per_step"]),
        "Between ranks": size_text(sent) if sent else "",
        "Memory": size_text(cost["table_bytes"]),
        "Train a sample": f"{cost['training_seconds_per_sample'] * 1e6:,.2f} µs",
        "Score a sample": f"{cost['scoring_seconds_per_sample'] * 1e6:,.2f} µs",
        "Whole training": f"{cost['training_seconds']:,.1f} s",
    }


def _savings(model: Model) -> dict[str, str]:
    cost, published = model.cost, model.published or Published()
    return {
        "ΔEL": f"{cost['delta_el']:z.1%}",
        "ΔPaE": f"{cost['delta_pae']:z.1%}",
        "Published ΔPaE": _figure(published.delta_pae, "z.1%"),
        "ΔPaE by size": f"{cost['delta_pae_by_size']:z.1%}",
        "Activated": _millions(cost["activated_parameters"]),
        "Published activated": _millions(published.activated_parameters),
    }


def _figure(value: float | None, format: str) -> str:
    return "" if value is None else f"{value:{format}}"


def _interval(figure: Estimate) -> str:
    margin = "" if figure.high is None else f" ± {figure.high - figure.mean:.4f}"
    return f"{figure.mean:.4f}{margin}"


def _tested(change: Difference | None) -> str:
    if change is None or change.p is None:
        return f"{change.mean:+.4f}" if change else ""
    p = "p < 0.001" if change.p < 0.001 else f"p = {change.p:.3f}"
    return f"{change.mean:+.4f} ({p}){'*' if change.p < SIGNIFICANT else ''}"


def _millions(count: float | None) -> str:
    return f"{count / 1e6:,.2f}M" if count and count >= 1e5 else _figure(count, ",.0f")


def selecting(results: Results) -> list[Model]:
    """The models that skip some lookups."""
    return [model for model in results.models if min(model.selection.values()) < 1]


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


class Axis:
    """From values to percent of the plot, so that its text keeps its size on a narrow screen."""

    def __init__(self, low: float, high: float) -> None:
        room = max(high - low, 1e-3) / 20  # for a mark at either end
        self.ticks = MaxNLocator(6, steps=[1, 2, 5, 10]).tick_values(low - room, high + room)

    def __call__(self, value: float) -> float:
        return round(np.interp(value, [self.ticks[0], self.ticks[-1]], [0, 100]), 2)


def make_plot(results: Results) -> dict[str, object]:
    """Validation AUC against cost, as a share of the baseline's or else the dearest model's."""
    (key, words), models = COSTS[results.cost], results.models
    baseline = next((one for one in models if one.label == results.verdict.baseline), None)
    unit = baseline or max(models, key=lambda one: one.cost[key])
    costs = [model.cost[key] / unit.cost[key] for model in models]
    least = baseline.valid_auc.mean - results.tolerance if baseline else None
    aucs = [one.valid_auc.mean for one in models] + ([] if least is None else [least])
    # One noisy model's interval would squeeze all the marks together, so the plot may cut it.
    margins = [one.valid_auc.mean - one.valid_auc.low for one in models if one.valid_auc.low]
    margin = min(max(margins, default=0), (max(aucs) - min(aucs)) / 4)
    x, y = Axis(0.9 * min(costs), max(costs)), Axis(min(aucs) - margin, max(aucs) + margin)
    title = f"{words.capitalize()}, against {unit.label}"
    return {"x": x, "y": y, "x_title": title, "costs": costs, "least_auc": least}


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
