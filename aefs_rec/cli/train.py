"""`aefs train`"""

from pathlib import Path

from aefs_rec.cli.flags import ConfigFlags, parse_with_config
from aefs_rec.cli.main import is_first_rank
from aefs_rec.cli.summary import run_summary
from aefs_rec.compatibility import check_installation


class Flags(ConfigFlags, kw_only=True):
    """Train a model, or resume its run."""

    out: Path | None = None
    """The run folder. The same command resumes the run in it. Without it, a new one in runs/."""


def main(arguments: list[str]) -> None:
    flags = parse_with_config("train", Flags, arguments)
    check_installation()
    from aefs_rec.training.job import train

    metrics = train(flags.settings, flags.out)
    if is_first_rank():
        print(run_summary(metrics, flags.settings.model))
