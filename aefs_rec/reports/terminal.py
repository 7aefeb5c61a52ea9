"""The report as plain text. The verdict comes last, where a terminal leaves the eye."""

from aefs_rec.reports.results import Results
from aefs_rec.reports.tables import describe, make_tables, selecting
from aefs_rec.reports.text import columns, paragraph, rates_text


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
