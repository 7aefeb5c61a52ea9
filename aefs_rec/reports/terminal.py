"""The report as plain text. The verdict comes last, where a terminal leaves the eye."""

import textwrap

from tabulate import tabulate

from aefs_rec.reports.results import Results
from aefs_rec.reports.tables import Table, describe, make_tables, selecting


def render_text(results: Results) -> str:
    tables, verdict = make_tables(results), results.verdict
    parts = [_paragraph(results.title), _paragraph(describe(results)), *map(_table, tables)]
    if models := selecting(results):
        parts.append("Selection by field: the share of the test rows that look up its main row")
        for model in models:
            rates = sorted(model.selection.items(), key=lambda item: -item[1])
            listed = ", ".join(f"{name} {rate:.0%}" for name, rate in rates if rate)
            parts[-1] += "\n" + _paragraph(f"{model.label}: {listed}", "  ")
    fields = f": {', '.join(verdict.fields)}" if verdict.fields else ""
    lines = [f"Verdict: {verdict.headline}{fields}", *verdict.reasons]
    lines += [f"Its best run is {verdict.run}, beside the report."] if verdict.run else []
    return "\n\n".join([*parts, "\n".join(map(_paragraph, lines))])


def _table(table: Table) -> str:
    rows = [[_printable(cell) for cell in row] for row in table.rows]
    body = tabulate(rows, table.header, disable_numparse=True)
    return f"{table.title}\n{body}\n{_paragraph(table.note)}"


def _paragraph(text: str, indent: str = "") -> str:
    return textwrap.fill(
        _printable(text),
        100,
        subsequent_indent=indent,
        break_long_words=False,
        break_on_hyphens=False,
    )


def _printable(text: str) -> str:
    """A field's name may hold a terminal's control codes."""
    return "".join(char if char.isprintable() else repr(char)[1:-1] for char in text)
