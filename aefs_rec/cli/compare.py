"""`aefs compare`"""

import gc
from pathlib import Path

from tyro.conf import DisallowNone

from aefs_rec.cli.flags import ConfigFlags, parse_with_config
from aefs_rec.cli.main import is_first_rank
from aefs_rec.compatibility import check_installation
from aefs_rec.config.compare import CompareConfig, ComparedMethod, CostName, load_comparison
from aefs_rec.errors import UserError


class Flags(ConfigFlags, kw_only=True):
    """Train several models on several seeds, and say whether selection pays."""

    out: Path | None = None
    """The folder for the runs, report.html and results.json. The same command resumes it."""
    methods: DisallowNone[tuple[ComparedMethod, ...] | None] = None
    """Without it: aefs none static random narrow. narrow is all fields at AEFS's bytes."""
    seeds: tuple[int, ...] | None = None
    """Without it: 0 1 2."""
    keeps: tuple[float, ...] | None = None
    """Values of model.keep to try."""
    aux_dims: tuple[int, ...] | None = None
    """Values of model.aux-dim to try."""
    backbones: tuple[str, ...] | None = None
    """Values of model.backbone to try."""
    tolerance: float | None = None
    """The AUC that a cheaper model may lose. Without it, 0.002."""
    cost: CostName | None = None
    """What the verdict saves: table bytes read a step (without it), training time or memory."""
    reference: DisallowNone[str | None] = None
    """The method that the t-tests are against. Without it, none."""


def main(arguments: list[str]) -> None:
    flags = parse_with_config("compare", Flags, arguments)
    given = {key: getattr(flags, key, None) for key in CompareConfig.__struct_fields__}
    plan = load_comparison(flags.config, given)
    if flags.out is None:
        raise UserError("Name the comparison's folder with --out.")
    check_installation()
    from aefs_rec.reports.comparison import compare
    from aefs_rec.reports.terminal import render_text

    gc.freeze()  # Each run collects garbage, which need not walk the libraries' objects again.
    results = compare(flags.settings, plan, flags.out)
    if is_first_rank():
        print(f"{render_text(results)}\n\nThe report is {flags.out / 'report.html'}")
