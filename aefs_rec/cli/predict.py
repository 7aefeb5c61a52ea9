"""`aefs predict`"""

from collections import deque
from pathlib import Path

from aefs_rec.cli.evaluate import ScoringFlags
from aefs_rec.cli.flags import parse
from aefs_rec.cli.main import is_first_rank
from aefs_rec.compatibility import check_installation


class Flags(ScoringFlags, kw_only=True):
    """Write a column `score`: one click rate for each row, in order."""

    out: Path
    """A .parquet or .csv file."""


def main(arguments: list[str]) -> None:
    flags = parse("predict", Flags, arguments)
    check_installation()
    from aefs_rec.data.scores import check_destination, write_scores
    from aefs_rec.training.inference import open_run

    check_destination(flags.out, flags.data)
    with open_run(flags.model) as run:
        scores = run.predict(flags.data, flags.format)
        if is_first_rank():
            print(f"Wrote {write_scores(scores, flags.out):,} scores to {flags.out}.")
        else:
            deque(scores, maxlen=0)
