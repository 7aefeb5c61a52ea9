"""The users and items of the training rows: their ids, their features, and who saw what."""

from dataclasses import dataclass
from pathlib import Path
from typing import Self

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from numpy.typing import NDArray
from safetensors.numpy import save_file
from safetensors.torch import load_file

from aefs_rec.features.assembly import FEATURES
from aefs_rec.features.block import Block
from aefs_rec.features.cells import whole
from aefs_rec.features.schema import Schema
from aefs_rec.serving.bundle import CATALOGUE, CATALOGUE_IDS


@dataclass(frozen=True)
class Entities:
    ids: pa.Array
    """As tokens, in the order of their hashes."""
    features: Block
    """One row for each id, of this side's fields only."""


@dataclass(frozen=True)
class Catalogue:
    of_item: NDArray[np.bool_]
    """For each of the model's fields, whether it is stored with the items or with the users."""
    users: Entities
    items: Entities
    seen: NDArray[np.int32]
    """Places in `items`, user by user."""
    seen_offsets: NDArray[np.int64]

    def save(self, folder: Path) -> None:
        arrays = {"of_item": self.of_item, "seen": self.seen, "seen_offsets": self.seen_offsets}
        for side, file in zip(("users", "items"), CATALOGUE_IDS, strict=True):
            entities = getattr(self, side)
            pq.write_table(pa.table({"id": entities.ids}), folder / file, use_dictionary=False)
            for name in FEATURES:
                arrays[f"{side}.{name}"] = np.ascontiguousarray(getattr(entities.features, name))
        save_file(arrays, folder / CATALOGUE)

    @classmethod
    def load(cls, file: Path, users: Path, items: Path) -> Self:
        arrays = {name: tensor.numpy() for name, tensor in load_file(file).items()}

        def entities(side: str, ids: Path) -> Entities:
            with pq.ParquetFile(ids) as parquet:
                tokens = whole(parquet.read(use_threads=False)["id"])
            return Entities(tokens, Block(*(arrays[f"{side}.{name}"] for name in FEATURES)))

        sides = entities("users", users), entities("items", items)
        return cls(arrays["of_item"], *sides, arrays["seen"], arrays["seen_offsets"])


def some_fields(schema: Schema, mask: NDArray[np.bool_]) -> Schema:
    return Schema(tuple(field for field, wanted in zip(schema.fields, mask, strict=True) if wanted))
