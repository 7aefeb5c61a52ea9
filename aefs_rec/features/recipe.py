"""What is known about the input before anything is fitted, and the cleaning that follows from it.

A clean batch has one column for each field, named by its position: tokens as a dictionary array,
numbers as float64, lists as lists of tokens. Then come those of `label`, `weight`, `user` and
`time` that apply.
"""

from collections.abc import Sequence
from typing import Literal

import numpy as np
import pyarrow as pa
from msgspec import Struct

from aefs_rec.config.data import FieldConfig, Format
from aefs_rec.features.cells import Cells
from aefs_rec.features.columns import find_columns
from aefs_rec.features.dense import log_squared_tokens
from aefs_rec.features.hashing import hash_tokens
from aefs_rec.features.multi_value import read_lists
from aefs_rec.features.targets import read_labels, read_times, read_weights

Purpose = Literal["train", "evaluate", "predict"]


class Dialect(Struct, frozen=True):
    """How the files are written."""

    format: Format | None = None
    separator: str | None = None
    encoding: str = "utf-8"
    decimal: str = "."


class Recipe(Struct, frozen=True):
    fields: tuple[FieldConfig, ...]
    label: str
    label_threshold: float | None = None
    weight: str | None = None
    user: str | None = None
    time: str | None = None
    dialect: Dialect = Dialect()

    def find(self, names: Sequence[str], purpose: Purpose) -> dict[str, int]:
        """The positions of the columns that `purpose` reads."""
        required, optional = {
            "train": ([self.label, self.weight, self.user, self.time], []),
            # Weights often undo a sampling of the training rows only.
            "evaluate": ([self.label, self.user], [self.weight]),
            "predict": ([], []),
        }[purpose]
        required += [name for field in self.fields for name in field.sources]
        return find_columns(names, [n for n in required if n], [n for n in optional if n])

    def clean(self, table: pa.Table, purpose: Purpose) -> pa.RecordBatch:
        columns = {name: table[at] for name, at in self.find(table.column_names, purpose).items()}
        decimal = self.dialect.decimal

        def cells(name: str) -> Cells:
            return Cells.of(name, columns[name])

        clean: dict[str, np.ndarray | pa.Array] = {}
        if purpose != "predict":
            clean["label"] = read_labels(cells(self.label), self.label_threshold, decimal)
            if self.weight in columns:
                clean["weight"] = read_weights(cells(self.weight), decimal)
            elif self.weight:
                clean["weight"] = np.ones(len(table), np.float32)
            if self.user:
                users = cells(self.user)
                clean["user"] = hash_tokens(users.tokens()).view(np.int64)[users.indices]
        if purpose == "train" and self.time:
            clean["time"] = read_times(cells(self.time), decimal)
        for position, field in enumerate(self.fields):
            if field.kind == "multi":
                clean[str(position)] = read_lists(field, [columns[n] for n in field.sources])
            else:
                clean[str(position)] = _read_single(field, cells(field.sources[0]), decimal)
        return pa.record_batch(clean)


def _read_single(field: FieldConfig, cells: Cells, decimal: str) -> pa.Array:
    if field.kind == "sparse":
        return cells.spread(cells.tokens())
    if field.transform == "log_squared":
        return cells.spread(log_squared_tokens(cells.numbers(decimal)))
    return pa.array(cells.numbers(decimal)[cells.indices])
