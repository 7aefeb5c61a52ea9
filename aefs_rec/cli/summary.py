"""The lines that close a run."""

from typing import Any

import msgspec

from aefs_rec.config.model import ModelConfig
from aefs_rec.measure.selection import Selection
from aefs_rec.measure.sizes import size_text
from aefs_rec.reports.text import rates_text, titled

QUALITY_NAMES = {
    "auc": "AUC",
    "logloss": "log loss",
    "normalized_entropy": "normalised entropy",
    "calibration": "predicted/true rate",
    "user_auc": "per-user AUC",
}


def quality_line(quality: dict[str, Any]) -> str:
    known = [
        (name, quality[key]) for key, name in QUALITY_NAMES.items() if quality[key] is not None
    ]
    line = ", ".join(f"{name} {value:.4f}" for name, value in known)
    line += f" on {quality['rows']:,} rows"
    return line if quality["auc"] is not None else f"{line}; no AUC, since all have one label"


def run_summary(metrics: dict[str, Any], model: ModelConfig) -> str:
    cost, data = metrics["cost"], metrics["data"]
    selection = msgspec.convert(metrics["selection"], Selection)
    lines = {
        "Test": quality_line(metrics["test"]),
        "Lookups": (
            f"{cost['main_lookups_per_sample']:.1f} of {len(selection.rates)} fields a sample in "
            f"the main tables (ΔEL {cost['delta_el']:.1%}, ΔPaE {cost['delta_pae']:.1%}); "
            f"{cost['main_rows_per_step']:,.0f} of a step's {cost['all_rows_per_step']:,.0f} "
            "table rows"
        ),
        "Speed": (
            f"{metrics['samples_per_second']:,.0f} samples/s on {metrics['world_size']} "
            f"{metrics['device']} rank(s); {metrics['steps']:,} steps, "
            f"best at step {metrics['best_step']:,}"
        ),
    }
    if metrics["world_size"] > 1:
        lines["Lookups"] += f"; {size_text(cost['bytes_per_step'])} a step between ranks"
    if data["synthetic"]:
        lines["Data"] = f"synthetic; the best possible test AUC is {data['best_possible_auc']:.4f}"
    if cost["delta_el"] > 0:
        lines["Selected"] = rates_text(selection.rates)
        lines["Variation"] = _variation(selection, model)
    lines["Run"] = metrics["run"]
    return titled(lines)


def _variation(selection: Selection, model: ModelConfig) -> str:
    text = f"{selection.variation:.0%} of the selections depart from one fixed set of fields."
    if not selection.hardly_varies:
        return text
    if model.method != "static":
        text += " The selection hardly varies, so --model.method static should do as well."
    if selection.unused:
        names = ", ".join(selection.unused)
        if model.fills:
            text += (
                f" These columns need no main table: {names}. They still count through their "
                "auxiliary rows; --model.method static --model.fill false measures dropping them."
            )
        else:
            text += f" These columns could simply be dropped: {names}."
    return text
