"""The report as one HTML page, with no script and nothing to fetch."""

import jinja2

from aefs_rec.reports.plot import make_plot
from aefs_rec.reports.results import Results
from aefs_rec.reports.tables import describe, make_tables, selecting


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
