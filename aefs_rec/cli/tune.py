"""`aefs tune`."""

import gc
from pathlib import Path

from aefs_rec.cli.flags import ConfigFlags, parse_with_config
from aefs_rec.cli.main import is_first_rank
from aefs_rec.compatibility import check_installation
from aefs_rec.errors import UserError
from aefs_rec.text import titled


class TuneFlags(ConfigFlags, kw_only=True):
    """Search for better settings, on the validation rows."""

    out: Path | None = None
    """The folder for best.toml and trials.json. The same command resumes the search in it."""
    trials: int = 30
    """Most trials. The first has the settings as given."""
    minutes: float | None = None
    """Most time in trials, those before a resume included. The first trial always finishes."""
    fixed: tuple[str, ...] = ()
    """Settings to keep at their defaults, such as model.dim. Those that you change are kept too."""


def tune_command(arguments: list[str]) -> None:
    flags = parse_with_config("tune", TuneFlags, arguments)
    if flags.out is None:
        raise UserError("Name the search's folder with --out.")
    if flags.trials < 1 or not (flags.minutes is None or flags.minutes > 0):
        raise UserError("--trials and --minutes must be above 0.")
    check_installation()
    try:
        from aefs_rec.tuning import flags_of, tune
    except ModuleNotFoundError as error:
        raise UserError(f"`aefs tune` needs {error.name}, which is not installed.") from None

    gc.freeze()  # Each run collects garbage, which need not walk the libraries' objects again.
    search = tune(flags.settings, flags.out, flags.trials, flags.minutes, flags.fixed)
    if is_first_rank():
        first, best = search.trials[0], search.trials[search.best]
        lines = {
            "Best": (
                f"trial {search.best + 1} of {len(search.trials)}: validation {search.metric} "
                f"{search.score(best):.4f}, from {search.score(first):.4f} as given. The best of "
                "many flatters itself; training it measures the test rows."
            ),
            "Changes": flags_of(best.values) or "none",
        }
        print(f"{titled(lines)}\n\naefs train --config {flags.out / 'best.toml'}")
