"""A comparison's report: as text for a terminal, and as one HTML page that fetches nothing."""

from collections.abc import Callable
from dataclasses import dataclass

import jinja2
import numpy as np
from matplotlib.ticker import MaxNLocator

from aefs_rec.compare.paired import Difference, Estimate
from aefs_rec.compare.verdict import METRICS, Model, Results, change_text, cost_share, cost_words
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
    left_out = "".join(f" Left out {name}: {why}." for name, why in results.left_out.items())
    return (
        f"{results.data or 'The built-in synthetic log'}: {len(results.table_rows)} fields; "
        f"{rows['train']:,} training, {rows['valid']:,} validation and {rows['test']:,} test rows. "
        f"{len(results.seeds)} seed(s), on {' and '.join(machines)}.{left_out}"
    )


def make_tables(results: Results) -> list[TextTable]:
    def table(title: str, cells: Callable[[Model], dict[str, str]], note: str) -> TextTable:
        rows = [{"Model": model.label} | cells(model) for model in results.models]
        header = [name for name in rows[0] if any(row[name] for row in rows)]
        return TextTable(title, note, header, [[row[name] for name in header] for row in rows])

    references = "; ".join(dict.fromkeys(model.reference for model in results.models))
    quality = (
        f"Means over seeds, ± the 95% interval. Δ is against {references}, on the same rows. "
        f"Its p covers other seeds and other rows; * marks p < {SIGNIFICANT}."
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
        *([candidates_table(results)] if results.verdict.candidates else []),
        table("Quality on the test rows", _quality, quality),
        table("Measured cost", _cost, cost),
        table("The paper's savings", _savings, savings),
    ]


def candidates_table(results: Results) -> TextTable:
    verdict = results.verdict
    header = ["Model", f"Δ {METRICS[results.metric][0]}", "Bytes", "Time", "Memory", "Standing"]
    rows = [
        [
            one.label,
            change_text(one.change),
            *map("{:.0%}".format, one.shares.values()),
            one.standing,
        ]
        for one in verdict.candidates
    ]
    note = (
        "The cheapest first. Δ is on the same validation rows, with its 95% interval over seeds "
        f"and rows. The costs are shares of {verdict.baseline}'s. Time counts only as far as all "
        "seeds show it."
    )
    return TextTable(f"Against {verdict.baseline}", note, header, rows)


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
    """The metric against cost, as a share of the baseline's or else the dearest model's.

    With a verdict it shows the candidates' differences, since the verdict goes by their intervals.
    """
    verdict, models, (name, sign) = results.verdict, results.models, METRICS[results.metric]
    baseline = next((one for one in models if one.label == verdict.baseline), None)
    unit = baseline or max(models, key=lambda one: cost_share(one, models[0], results.cost))
    figures = {one.label: one.valid(results.metric) for one in models}
    limit, title = None, f"Validation {name}"
    if baseline:
        figures = {unit.label: Estimate(0)} | {one.label: one.change for one in verdict.candidates}
        limit, title = -sign * results.tolerance, f"Change in validation {name}"
    costs = {one.label: cost_share(one, unit, results.cost) for one in models}
    points = [(label, costs[label], figure) for label, figure in figures.items()]
    means = [one.mean for one in figures.values()] + ([] if limit is None else [limit])
    # One noisy model's interval would squeeze all the marks together, so the plot may cut it.
    margins = [one.mean - one.low for one in figures.values() if one.low is not None]
    margin = min(max(margins, default=0), (max(means) - min(means)) / 2)
    shown = [costs[label] for label in figures]
    return {
        "x": Axis(0.9 * min(shown), max(shown)),
        "y": Axis(min(means) - margin, max(means) + margin),
        "title": f"{title} against cost",
        "x_title": f"{cost_words(results.cost).capitalize()}, against {unit.label}",
        "points": points,
        "limit": limit,
    }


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
