"""`aefs init`"""

from typing import Annotated

import msgspec
import tyro

from aefs_rec.cli.flags import parse
from aefs_rec.config.data import DataConfig, Format


class Flags(msgspec.Struct):
    """Print a commented config, drafted from the data."""

    data: Annotated[str, tyro.conf.Positional]
    """File, folder or glob."""
    label: str | None = None
    """Label column of a CSV or Parquet file."""
    format: Format | None = None
    """CSV and Parquet follow from the extension."""


def main(arguments: list[str]) -> None:
    flags = parse("init", Flags, arguments)
    from aefs_rec.data.draft import draft_config

    print(draft_config(DataConfig(path=flags.data, label=flags.label, format=flags.format)), end="")
