"""`aefs predict`"""

from collections import deque
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from aefs_rec.cli.flags import parse
from aefs_rec.cli.main import is_first_rank
from aefs_rec.cli.models import ScoringFlags, open_model, open_predictor

if TYPE_CHECKING:
    from aefs_rec.features.encoder import Encoder
    from aefs_rec.serving.output import Score


class Flags(ScoringFlags, kw_only=True):
    """Write a column `score`: one click rate for each row, in order."""

    out: Path
    """A .parquet or .csv file."""
    keep: tuple[str, ...] = ()
    """Columns to copy from the input, such as ids."""
    explain: bool = False
    """Add the columns `fields` and `weights`: what each row selected."""


def main(arguments: list[str]) -> None:
    flags = parse("predict", Flags, arguments)
    from aefs_rec.data.scores import check_destination

    check_destination(flags.out, flags.data)
    if not flags.explain:
        with open_model(flags.model) as (encoder, model):
            _write(flags, encoder, model.score)
    elif is_first_rank():
        predictor = open_predictor(flags.model)
        _write(flags, predictor.encoder, partial(predictor.scorer.score, explain=True))


def _write(flags: Flags, encoder: "Encoder", score: "Score") -> None:
    from aefs_rec.data.scores import write_scores
    from aefs_rec.serving.output import score_files

    if is_first_rank():
        tables = score_files(score, encoder, flags.data, flags.format, flags.keep)
        print(f"Wrote {write_scores(tables, flags.out):,} scores to {flags.out}.")
    else:
        deque(score_files(score, encoder, flags.data, flags.format), maxlen=0)
