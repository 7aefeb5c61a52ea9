"""Encoding new files for a trained model, without the cache."""

from collections.abc import Iterator, Sequence

import pyarrow as pa
from msgspec.structs import replace

from aefs_rec.config.data import Format
from aefs_rec.data.files import File
from aefs_rec.data.source import Source
from aefs_rec.features.block import Block
from aefs_rec.features.columns import find_columns
from aefs_rec.features.encoder import Encoder
from aefs_rec.features.recipe import Purpose


def encode_files(
    path: str, encoder: Encoder, *, labelled: bool, format: Format | None = None
) -> Iterator[Block]:
    """Every row at `path`, in order. Unless `labelled`, any label column is left unread."""
    purpose: Purpose = "evaluate" if labelled else "predict"
    return _source(path, encoder, format).clean(encoder.recipe, purpose, encoder.encode_clean)


def encode_and_keep(
    path: str, encoder: Encoder, keep: Sequence[str], format: Format | None = None
) -> Iterator[tuple[Block, pa.Table]]:
    """Unlabelled blocks, each with the columns in `keep` as the file has them."""

    def select(names: Sequence[str]) -> dict[str, int]:
        return find_columns(names, keep) | encoder.recipe.find(names, "predict")

    def work(table: pa.Table, file: File) -> tuple[Block, pa.Table]:
        kept = {name: table[at] for name, at in find_columns(table.column_names, keep).items()}
        return encoder.encode(table), pa.table(kept)

    return _source(path, encoder, format).map(work, labelled=False, select=select)


def _source(path: str, encoder: Encoder, format: Format | None) -> Source:
    dialect = encoder.recipe.dialect
    return Source.at(path, replace(dialect, format=format or dialect.format))
