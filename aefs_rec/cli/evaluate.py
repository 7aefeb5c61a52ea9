"""`aefs evaluate`"""

import msgspec

from aefs_rec.cli.flags import parse
from aefs_rec.cli.main import is_first_rank
from aefs_rec.cli.models import ScoringFlags, open_model
from aefs_rec.cli.summary import quality_line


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
