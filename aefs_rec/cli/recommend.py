"""`aefs recommend`"""

import logging
from typing import Annotated

import msgspec
import tyro

from aefs_rec.cli.flags import parse
from aefs_rec.cli.main import is_first_rank
from aefs_rec.cli.models import ModelPath, open_predictor
from aefs_rec.errors import UserError
from aefs_rec.reports.text import printable

logger = logging.getLogger(__name__)


class Flags(msgspec.Struct, kw_only=True):
    """List the best items for a user, with their scores."""

    model: ModelPath
    """A bundle or, more slowly, a run folder."""
    user: str
    """The user's id."""
    top: int = 10
    """How many items."""
    features: Annotated[tuple[str, ...], tyro.conf.arg(metavar="COLUMN=VALUE ...")] = ()
    """Values in place of the stored ones, such as age=25."""
    include_seen: bool = False
    """Also list the items of the user's training rows."""
    json: bool = False
    """Print JSON."""


def main(arguments: list[str]) -> None:
    flags = parse("recommend", Flags, arguments)
    if odd := [feature for feature in flags.features if "=" not in feature]:
        raise UserError(f"--features takes COLUMN=VALUE, and {odd[0]!r} has no '='.")
    if not is_first_rank():
        return
    predictor = open_predictor(flags.model, catalogue=True)
    features = dict(feature.split("=", 1) for feature in flags.features)
    best = predictor.recommend(
        flags.user, flags.top, features=features, include_seen=flags.include_seen
    ).to_pylist()
    if not predictor.knows(flags.user):
        logger.warning("User %r has no training rows: these are for a new user.", flags.user)
    if len(best) < flags.top:
        logger.warning("There are only %d items to recommend.", len(best))
    if flags.json:
        print(msgspec.json.encode(best).decode())
        return
    for row in best:
        print(f"{printable(row['item'])}\t{row['score']:.6f}")
