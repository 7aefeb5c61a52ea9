"""A diagnosis as one picture."""

from pathlib import Path

import numpy as np
from matplotlib.axes import Axes
from matplotlib.ticker import MaxNLocator

from aefs_rec.diagnosis.groups import Group
from aefs_rec.diagnosis.report import Breakdown, Diagnosis, Importance, shortened
from aefs_rec.metrics import Quality
from aefs_rec.plots import figure_at
from aefs_rec.text import printable

SHOWN = 25
BLUE, ORANGE, GREY = "#0072b2", "#e69f00", "#999999"


def plot(found: Diagnosis, overall: Quality, path: Path) -> None:
    panels = [["calibration", "importance" if found.importance else "calibration"]]
    panels += [["rates", "auc"]] if found.by else []
    width = 13 if found.importance or found.by else 6.5
    with figure_at(path, width, 5.2 * len(panels)) as figure:
        axes = figure.subplot_mosaic(panels)  # type: ignore[arg-type]
        auc = "" if overall.auc is None else f"AUC {overall.auc:.4f}, "
        figure.suptitle(f"{auc}log loss {overall.logloss:.4f} on {overall.rows:,} rows")
        _calibration(axes["calibration"], found.calibration_curve)
        if found.importance:
            _importance(axes["importance"], found.importance)
        if found.by:
            _breakdown(axes["rates"], axes["auc"], found.by, overall)


def _rates(groups: list[Group]) -> tuple[list[float], np.ndarray, np.ndarray]:
    """Predicted and true, and how far the latter's interval reaches down and up."""
    rates = np.array([one.rate for one in groups])
    reach = np.abs(np.transpose([one.rate_interval for one in groups]) - rates)
    return [one.predicted for one in groups], rates, reach


def _list(axes: Axes, names: list[str]) -> None:
    axes.set_yticks(range(len(names)), [printable(shortened(name)) for name in names])
    axes.set_ylim(len(names) - 0.4, -0.6)
    axes.xaxis.set_major_locator(MaxNLocator(6))
    axes.grid(axis="x", alpha=0.3)


def _calibration(axes: Axes, curve: list[Group]) -> None:
    axes.axline((0, 0), slope=1, color=GREY, linestyle="--", label="calibrated")
    axes.errorbar(*_rates(curve), fmt="o-", color=BLUE, label="a tenth of the rows, 95% interval")
    axes.set(xlabel="predicted rate", ylabel="true rate", title="Calibration")
    axes.set_box_aspect(1)
    axes.grid(alpha=0.3)
    axes.legend(frameon=False, loc="upper left")


def _importance(axes: Axes, importance: Importance) -> None:
    shown = dict([*importance.fields.items()][:SHOWN])
    losses, margins = np.transpose([(one.logloss, one.margin) for one in shown.values()])
    axes.barh(range(len(shown)), losses, xerr=margins, color=np.where(losses > margins, BLUE, GREY))
    _list(axes, [*shown])
    cut = f": the first {SHOWN} of {len(importance.fields):,}" * (len(importance.fields) > SHOWN)
    axes.set(xlabel="log loss added without the field, 95% interval", title=f"Importance{cut}")


def _breakdown(rates: Axes, aucs: Axes, by: Breakdown, overall: Quality) -> None:
    largest = sorted(range(len(by.groups)), key=lambda at: -by.groups[at].rows)[:SHOWN]
    groups, places = [by.groups[at] for at in sorted(largest)], range(len(largest))
    predicted, true, reach = _rates(groups)
    rates.errorbar(true, places, xerr=reach, fmt="o", color=BLUE, label="true, 95% interval")
    rates.plot(predicted, places, "x", color=ORANGE, markeredgewidth=2, zorder=3, label="predicted")
    _list(rates, [one.value for one in groups])
    rates.legend(loc="upper center", bbox_to_anchor=(0.5, -0.07), ncols=2, frameon=False)
    name = printable(shortened(by.column))
    cut = f": the largest {SHOWN} of {len(by.groups):,} groups" * (len(by.groups) > SHOWN)
    rates.set_title(f"Click rate by {name}{cut}")

    aucs.plot(np.array([one.auc for one in groups], float), places, "o", color=BLUE)
    if overall.auc is not None:
        aucs.axvline(overall.auc, color=GREY, linestyle="--", label="all rows")
        aucs.legend(loc="upper center", bbox_to_anchor=(0.5, -0.07), frameon=False)
    _list(aucs, [f"{one.rows:,} rows" for one in groups])
    aucs.set_title(f"AUC by {name}")
