"""Encoding new files for a trained model, without the cache."""

from collections.abc import Iterator

from msgspec.structs import replace

from aefs_rec.config.data import Format
from aefs_rec.data.source import Source
from aefs_rec.features.block import Block
from aefs_rec.features.encoder import Encoder


def encode_files(
    path: str, encoder: Encoder, *, labelled: bool, format: Format | None = None
) -> Iterator[Block]:
    """Every row at `path`, in order. Unless `labelled`, any label column is left unread."""
    dialect = encoder.recipe.dialect
    source = Source.at(path, replace(dialect, format=format or dialect.format))
    return source.clean(encoder.recipe, "evaluate" if labelled else "predict", encoder.encode_clean)
