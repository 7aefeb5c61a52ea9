"""`aefs compare`."""

import gc
from pathlib import Path
from typing import Annotated, Self

import msgspec
import tyro
from msgspec.structs import replace

from aefs_rec.cli.flags import ConfigFlags, parse_with_config
from aefs_rec.cli.main import is_first_rank
from aefs_rec.compatibility import check_installation
from aefs_rec.config.commands import CompareConfig, load_comparison
from aefs_rec.config.run import load_config
from aefs_rec.config.section import checked
from aefs_rec.errors import UserError


class CompareFlags(ConfigFlags, kw_only=True):
    """Train several models on several seeds, and say whether selection pays."""

    out: Path | None = None
    """The folder for the runs, report.html and results.json. The same command resumes it."""
    plan: Annotated[CompareConfig, tyro.conf.arg(name="")] = CompareConfig()

    @classmethod
    def defaults(cls, file: Path | None, preset: str | None) -> Self:
        return cls(settings=load_config(file, preset), plan=load_comparison(file))


def compare_command(arguments: list[str]) -> None:
    flags = parse_with_config("compare", CompareFlags, arguments)
    plan = checked(msgspec.to_builtins(flags.plan), CompareConfig, "compare")
    if any(argument.startswith("--methods") for argument in arguments):
        plan = replace(plan, variants=())
    if flags.out is None:
        raise UserError("Name the comparison's folder with --out.")
    check_installation()
    from aefs_rec.compare.comparison import compare
    from aefs_rec.compare.report import render_text

    gc.freeze()  # Each run collects garbage, which need not walk the libraries' objects again.
    results = compare(flags.settings, plan, flags.out)
    if is_first_rank():
        print(f"{render_text(results)}\n\nThe report is {flags.out / 'report.html'}")
