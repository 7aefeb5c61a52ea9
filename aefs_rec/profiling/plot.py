"""A profile as one picture."""

from pathlib import Path

import numpy as np
from matplotlib import rc_context
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter, MaxNLocator, PercentFormatter

from aefs_rec.errors import UserError
from aefs_rec.profiling.figures import Profile
from aefs_rec.storage import replacing
from aefs_rec.text import size_text

FIELDS_SHOWN = 15
COLOURS = {
    "weights": "#0072b2",
    "untouched weights": "#b3d4e8",
    "optimizer": "#e69f00",
    "dense": "#009e73",
    "buffers": "#cc79a7",
    "runtime": "#bbbbbb",
    "all else, at the peak": "#bbbbbb",
}


def plot(profile: Profile, path: Path) -> None:
    with rc_context(
        {"text.parse_math": False, "axes.spines.top": False, "axes.spines.right": False}
    ):
        panels = 4 if profile.trade else 3
        figure = Figure((5 * panels, 4.8), layout="constrained")
        by_field, by_rank, last, *trade = figure.subplots(1, panels)
        kind = "Measured" if profile.measured else "Estimated"
        figure.suptitle(f"{kind}: {size_text(profile.total_bytes)} of tables and optimizer state")
        _fields(by_field, profile)
        _ranks(by_rank, profile)
        (_concentration if profile.concentration else _traffic)(last, profile)
        for axes in trade:
            _trade(axes, profile)
        try:
            with replacing(path) as new:
                figure.savefig(new, dpi=100)
        except (OSError, ValueError) as error:
            raise UserError(f"Cannot write {path}: {error}") from None


def _stack(axes: Axes, parts: dict[str, list], horizontal: bool) -> None:
    total: np.ndarray | int = 0
    for name, sizes in parts.items():
        if any(sizes):
            draw = axes.barh if horizontal else axes.bar
            draw(range(len(sizes)), sizes, 0.8, total, label=name, color=COLOURS[name])
            total = total + np.array(sizes)
    (axes.xaxis if horizontal else axes.yaxis).set_major_formatter(EngFormatter("B"))


def _legend(axes: Axes) -> None:
    axes.legend(loc="upper center", bbox_to_anchor=(0.5, -0.12), ncols=3, frameon=False)


def _fields(axes: Axes, profile: Profile) -> None:
    names = sorted(profile.fields, key=lambda name: -profile.fields[name].rows)[:FIELDS_SHOWN]
    fields = [profile.fields[name] for name in names]
    idle = [4 * profile.tables["main"].width * (one.untouched_rows or 0) for one in fields]
    parts = {
        "weights": [one.weights - unused for one, unused in zip(fields, idle, strict=True)],
        "untouched weights": idle,
        "optimizer": [one.optimizer for one in fields],
    }
    _stack(axes, parts, horizontal=True)
    if "aux" in profile.tables:
        plain = [one.with_none for one in fields]
        axes.barh(range(len(names)), plain, 0.8, fill=False, linewidth=0.6, label="method none")
    axes.set_yticks(range(len(names)), [name[:24] for name in names])
    axes.xaxis.set_major_locator(MaxNLocator(5))
    axes.invert_yaxis()
    _legend(axes)
    cut = len(names) < len(profile.fields)
    axes.set_title(f"The {len(names)} largest fields" if cut else "Each field")


def _ranks(axes: Axes, profile: Profile) -> None:
    ranks = profile.ranks
    names = ("weights", "optimizer", "dense", "buffers", "runtime")
    parts = {name: [getattr(rank, name) or 0 for rank in ranks] for name in names}
    if profile.measured:
        parts["all else, at the peak"] = [max(r.peak - r.weights - r.optimizer, 0) for r in ranks]
    _stack(axes, parts, horizontal=False)
    if profile.limit and profile.limit < 4 * ranks[0].peak:  # or the bars would be slivers
        axes.axhline(profile.limit, color="black", linestyle="--", label="memory")
    axes.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
    _legend(axes)
    axes.set(xlabel="rank", title="Each rank")


def _concentration(axes: Axes, profile: Profile) -> None:
    assert profile.concentration is not None
    axes.semilogx(*zip(*profile.concentration.curve, strict=True), color=COLOURS["weights"])
    axes.xaxis.set_major_formatter(lambda share, _: f"{100 * share:g}%")
    axes.yaxis.set_major_formatter(PercentFormatter(1))
    axes.grid(alpha=0.3)
    axes.set(xlabel="main rows, the most used first", ylim=(0, 1.02), title="Share of the lookups")


def _trade(axes: Axes, profile: Profile) -> None:
    points = [(one.memory, one.auc) for one in profile.trade or ()]
    axes.plot(*zip(*points, strict=True), "o-", color=COLOURS["weights"])
    axes.annotate("as trained", points[0], (0, -14), textcoords="offset points", ha="right")
    axes.xaxis.set_major_formatter(PercentFormatter(1))
    axes.grid(alpha=0.3)
    axes.set(xlabel="memory, of none's", title="Validation AUC with fewer main rows, not retrained")


def _traffic(axes: Axes, profile: Profile) -> None:
    traffic = profile.traffic
    bars = {
        "lookups": traffic.lookups,
        "if all fields\nwere selected": traffic.lookups_if_all_selected,
        "method none": traffic.lookups_without_selection,
        "dense\ngradients": traffic.dense_gradients,
    }
    known = {name: size for name, size in bars.items() if size is not None}
    axes.bar(list(known), list(known.values()), color=COLOURS["weights"])
    axes.yaxis.set_major_formatter(EngFormatter("B"))
    axes.set(ylim=(0, max(*known.values(), 5) * 1.05), title="Sent between ranks in a step")
