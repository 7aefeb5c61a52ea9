"""A profile as text tables."""

from collections.abc import Callable, Mapping
from typing import Any

from aefs_rec.measure.sizes import size_text
from aefs_rec.profiling.figures import Profile
from aefs_rec.reports.text import columns, titled

MOST_LINES = 40
_count = "{:,.0f}".format
FORMATS: dict[str, Callable[[Any], str]] = {
    "rows": _count,
    "width": _count,
    **dict.fromkeys(["weights", "optimizer", "dense", "buffers", "runtime", "peak"], size_text),
    "host_peak": size_text,
    "rows_per_step": _count,
    "selected": "{:.0%}".format,
    "touched_rows": _count,
    "untouched_rows": _count,
    "sharding": str,
    "kernel": str,
}


def profile_text(profile: Profile) -> str:
    fields = sorted(profile.fields.items(), key=lambda item: -item[1].rows)
    parts = [
        _table("field", dict(fields)),
        _table("table", profile.tables),
        _table("rank", dict(enumerate(profile.ranks))),
        titled(_findings(profile)),
    ]
    return "\n\n".join(parts)


def _table(title: str, entries: Mapping[Any, object]) -> str:
    first = next(iter(entries.values()))
    shown = [name for name in FORMATS if getattr(first, name, None) is not None]
    rows = [
        [str(key), *(FORMATS[name](getattr(entry, name)) for name in shown)]
        for key, entry in list(entries.items())[:MOST_LINES]
    ]
    table = columns([title, *(name.replace("_", " ") for name in shown)], rows)
    more = len(entries) - len(rows)
    return f"{table}\nand {more:,} more, in --json" if more else table


def _findings(profile: Profile) -> dict[str, str]:
    total = (
        f"{size_text(profile.total_bytes)} of weights and {profile.table_optimizer} state, on "
        f"{len(profile.ranks)} {profile.device} rank(s)"
    )
    if aux := profile.tables.get("aux"):
        main = profile.tables["main"]
        added = (aux.weights + aux.optimizer) / (main.weights + main.optimizer)
        total += f". The auxiliary table adds {added:.1%} to the main one"
    lines = {"Measured" if profile.measured else "Estimated": f"{total}."}
    if profile.verdict:
        lines["Fits"] = f"{'Yes' if profile.fits else 'No'}. {profile.verdict}"
    if len(profile.ranks) > 1:
        lines["Traffic"] = _traffic(profile)
    if used := profile.activated:
        lines["Activated"] = (
            f"{used.main:,.0f} main and {used.aux:,.0f} auxiliary parameters in the rows that a "
            f"step reads, against {used.without_selection:,.0f} without selection."
        )
    if spread := profile.concentration:
        lines["Lookups"] = (
            f"The most used 1% of the main rows take {spread.top_1_percent:.1%} of the lookups, "
            f"and {spread.rows_for_90_percent:,} rows take 90%, in {spread.sampled_rows:,} "
            "training rows."
        )
    return lines


def _traffic(profile: Profile) -> str:
    traffic = profile.traffic
    text = f"{size_text(traffic.lookups)} for the lookups of a step of {profile.batch_size:,} rows"
    if traffic.lookups_between_hosts:
        text += f", {size_text(traffic.lookups_between_hosts)} of it between hosts"
    most, plain = traffic.lookups_if_all_selected, traffic.lookups_without_selection
    if most and plain and most > traffic.lookups:
        text += (
            f". That is with fields chosen at random: at most {size_text(most)}, and "
            f"{size_text(plain)} with the method none"
        )
    if traffic.dense_gradients:
        text += f". The dense gradients add {size_text(traffic.dense_gradients)}"
    return f"{text}."
