"""`aefs export`"""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import msgspec
import tyro

from aefs_rec.cli.flags import parse
from aefs_rec.cli.main import is_first_rank
from aefs_rec.cli.models import check_run
from aefs_rec.config.export import ExportOptions
from aefs_rec.measure.sizes import size_text
from aefs_rec.reports.text import titled

if TYPE_CHECKING:
    from aefs_rec.export.bundling import Report


class Flags(ExportOptions, kw_only=True):
    """Write a run's best model as a bundle, which scores without TorchRec."""

    run: Annotated[Path, tyro.conf.Positional, tyro.conf.arg(metavar="RUN")]
    """A run folder."""
    out: Path
    """The bundle's folder. A bundle that is there is replaced."""
    json: bool = False
    """Print the report as JSON."""


def main(arguments: list[str]) -> None:
    flags = parse("export", Flags, arguments)
    if not is_first_rank():
        return
    check_run(flags.run, "a run folder")
    from aefs_rec.export.bundling import export

    report = export(flags.run, flags.out, flags)
    print(msgspec.json.encode(report).decode() if flags.json else _summary(report, flags.out))


def _summary(report: "Report", out: Path) -> str:
    size = sum(table.bytes for table in report.tables.values())
    kept = "; ".join(
        f"{name} keeps {table.rows:,} of {report.total_rows:,} rows, in {table.dtype}"
        for name, table in report.tables.items()
    )
    lines = {
        "Bundle": f"{out}, {size_text(report.bytes)}",
        "Tables": (
            f"{size_text(size)}, {size / report.plain_table_bytes:.1%} of all main rows in "
            f"float32; {kept}"
        ),
        "Change": "not measured: name labelled rows with --data",
    }
    if change := report.change:
        before, after = change.trained_auc, change.exported_auc
        auc = (
            "" if before is None or after is None else f"AUC {after:.5f} ({after - before:+.5f}); "
        )
        lines["Change"] = (
            f"{auc}{change.flipped:.3%} of the selections flip; a score moves by at most "
            f"{change.largest_score_change:.2g}; on {change.rows:,} rows"
        )
    if catalogue := report.catalogue:
        lines["Catalogue"] = (
            f"{catalogue.users:,} users with their features and histories (--no-catalogue leaves "
            f"them out); {catalogue.items:,} items with {', '.join(catalogue.item_fields)}"
        )
    return titled(lines)
