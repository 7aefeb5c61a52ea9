"""`aefs evaluate`"""

from pathlib import Path
from typing import Annotated

import msgspec
import tyro

from aefs_rec.cli.flags import parse
from aefs_rec.cli.main import is_first_rank
from aefs_rec.cli.models import open_model
from aefs_rec.cli.summary import quality_line
from aefs_rec.config.data import Format


class ScoringFlags(msgspec.Struct):
    model: Annotated[Path, tyro.conf.Positional]
    """A run folder or a bundle."""
    data: Annotated[str, tyro.conf.Positional]
    """File, folder or glob."""
    format: Format | None = None
    """Without it, the extension's or else the training data's."""


class Flags(ScoringFlags):
    """Measure a model on labelled rows."""

    json: bool = False
    """Print JSON."""


def main(arguments: list[str]) -> None:
    flags = parse("evaluate", Flags, arguments)
    from aefs_rec.data.stream import encode_files

    with open_model(flags.model) as (encoder, model):
        blocks = encode_files(flags.data, encoder, labelled=True, format=flags.format)
        quality, selection = model.evaluate(blocks)
    if is_first_rank():
        figures = msgspec.to_builtins(quality)
        as_json = msgspec.json.encode(figures | {"selection": selection}).decode()
        print(as_json if flags.json else quality_line(figures))
