"""A profile as text tables."""

from collections.abc import Callable, Mapping
from typing import Any

from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from aefs_rec.cli.summary import titled
from aefs_rec.measure.sizes import size_text
from aefs_rec.profiling.figures import Profile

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


def print_profile(profile: Profile) -> None:
    console = Console(width=120, highlight=False)
    fields = sorted(profile.fields.items(), key=lambda item: -item[1].rows)
    ranks = dict(enumerate(profile.ranks))
    for table in (
        _table("field", dict(fields)),
        _table("table", profile.tables),
        _table("rank", ranks),
    ):
        console.print(table, "")
    print(titled(_findings(profile)))


def _table(title: str, entries: Mapping[Any, object]) -> Table:
    first = next(iter(entries.values()))
    columns = [name for name in FORMATS if getattr(first, name, None) is not None]
    table = Table(title, box=box.SIMPLE_HEAD, pad_edge=False, show_edge=False)
    for name in columns:
        table.add_column(name.replace("_", " "), justify="right")
    for key, entry in list(entries.items())[:MOST_LINES]:
        label = Text(str(key) if str(key).isprintable() else repr(key))  # Text is never markup.
        table.add_row(label, *(FORMATS[column](getattr(entry, column)) for column in columns))
    if len(entries) > MOST_LINES:
        table.caption = f"and {len(entries) - MOST_LINES:,} more, in --json"
    return table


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
            f"{used.main:,.0f} main and {used.aux:,.0f} auxiliary parameters in a batch's distinct "
            f"rows, against {used.without_selection:,.0f} without selection."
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
