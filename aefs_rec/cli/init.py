"""`aefs init`"""

from typing import Annotated

import msgspec
import tyro
from msgspec.structs import replace

from aefs_rec.cli.flags import parse
from aefs_rec.config.data import DataConfig, Format
from aefs_rec.config.run import Config


class Flags(msgspec.Struct):
    """Print a commented config, drafted from the data."""

    path: Annotated[str, tyro.conf.Positional, tyro.conf.arg(metavar="DATA")]
    """File, folder or glob."""
    label: str | None = None
    """Label column of a CSV or Parquet file."""
    format: Format | None = None
    """CSV and Parquet follow from the extension."""
    data: tyro.conf.FlagConversionOff[DataConfig] = DataConfig()


def main(arguments: list[str]) -> None:
    flags = parse("init", Flags, arguments)
    from aefs_rec.data.draft import draft_config

    label, format = flags.label or flags.data.label, flags.format or flags.data.format
    data = replace(flags.data, path=flags.path, label=label, format=format)
    print(draft_config(Config(data).updated({}, "flags").data), end="")
