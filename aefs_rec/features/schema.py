"""The model's fields with their kinds and tables, and how their columns are found by name."""

import re
import unicodedata
from collections.abc import Iterable, Sequence
from difflib import get_close_matches
from itertools import accumulate, compress
from typing import Literal, Self, get_args

from msgspec import Struct

from aefs_rec.config.data import Side
from aefs_rec.errors import UserError

MAX_FIELDS = 4096
MAX_LIST_LENGTH = 10_000
MAX_TABLE_ROWS = 2**31 - 1
"""Over all tables: ids are 32-bit, and the tables are laid end to end."""
USER_NAMES = ("user", "user_id", "userid", "uid")
ITEM_NAMES = ("item", "item_id", "itemid")
"""Folded names by which a column of ids is recognised."""
Layout = Literal["sparse", "dense", "multi"]
"""How a block holds a field: as an id, as an id and a factor, or as a list of ids."""


class Field(Struct, frozen=True):
    """One unit of selection. A bucket, an hour and each slot of a `normal` list are sparse.

    A vector is dense: its slot holds the row for a missing one, or else has the factor zero.
    A sequence is a list, oldest first, which keeps its unknown values.
    """

    name: str
    kind: Layout
    table: str
    """Fields that name the same table share its rows."""
    rows: int
    """Rows of that table, the unknown row included."""
    side: Side = "context"
    added: bool = False
    """By this run, to the model that it started from."""
    length: int = 0
    """The floats of a vector, or the most items of a sequence."""
    target: str | None = None
    leader: str | None = None
    """A sequence's target, and the sequence that it is parallel to."""

    @property
    def is_sequence(self) -> bool:
        return self.length > 0 and self.kind == "multi"

    @property
    def role(self) -> tuple:
        """Equal for two models' fields that can share their weights."""
        return self.kind, self.table, self.is_sequence or self.length, self.target, self.leader

    @property
    def is_computed(self) -> bool:
        """Whether the network makes its embedding. Such a field is always selected."""
        return self.length > 0


class Schema(Struct, frozen=True):
    """The fields in model order: sparse, then dense, then multi-valued."""

    fields: tuple[Field, ...]
    scaled_for: int | None = None
    """The model's constants stay those of its first number of fields, if that was another."""
    tasks: tuple[str, ...] = ()
    """The labels, if there are several."""

    @classmethod
    def of(
        cls, fields: list[Field], scaled_for: int | None = None, tasks: tuple[str, ...] = ()
    ) -> Self:
        ordered = sorted(fields, key=lambda field: get_args(Layout).index(field.kind))
        return cls(tuple(ordered), scaled_for, tasks)

    def __len__(self) -> int:
        return len(self.fields)

    @property
    def names(self) -> list[str]:
        return [field.name for field in self.fields]

    def subset(self, mask: Iterable[bool]) -> Self:
        return type(self)(tuple(compress(self.fields, mask)))

    def count(self, kind: Layout) -> int:
        return sum(field.kind == kind for field in self.fields)

    @property
    def vectors(self) -> list[Field]:
        return [field for field in self.fields if field.length and field.kind == "dense"]

    @property
    def sequences(self) -> list[Field]:
        return [field for field in self.fields if field.is_sequence]

    @property
    def parallel_lists(self) -> list[list[Field]]:
        """Each sequence that follows none, with those that follow it."""
        sequences = self.sequences
        leaders = (one for one in dict.fromkeys(sequences) if not one.leader)
        return [
            [one, *dict.fromkeys(f for f in sequences if f.leader == one.name)] for one in leaders
        ]

    @property
    def vector_columns(self) -> dict[str, slice]:
        """Where each vector field's floats are in a block's `vectors`."""
        ends = accumulate(field.length for field in self.vectors)
        pairs = zip(self.vectors, ends, strict=True)
        return {field.name: slice(end - field.length, end) for field, end in pairs}

    @property
    def floats(self) -> int:
        """Of all vector fields."""
        return sum(field.length for field in self.vectors)

    @property
    def tables(self) -> dict[str, int]:
        """Rows of each table."""
        return {field.table: field.rows for field in self.fields}

    @property
    def total_rows(self) -> int:
        return sum(self.tables.values())

    @property
    def first_rows(self) -> list[int]:
        """Where each field's table starts when all tables are laid end to end."""
        starts, start = {}, 0
        for table, rows in self.tables.items():
            starts[table] = start
            start += rows
        return [starts[field.table] for field in self.fields]


def fold(name: str) -> str:
    return re.sub(r"[\s_-]+", "_", unicodedata.normalize("NFC", name).strip()).casefold()


def among(name: str, names: Iterable[str | None]) -> bool:
    return fold(name) in (fold(other) for other in names if other)


def name_some(names: Sequence[str], most: int = 12) -> str:
    """The first names of a list, for a message."""
    shown = ", ".join(name if name.isprintable() else repr(name) for name in names[:most])
    return shown[:1000] + (f" and {len(names) - most} more" if len(names) > most else "")


def find_columns(
    names: Sequence[str], required: Sequence[str], optional: Sequence[str] = ()
) -> dict[str, int]:
    """The position in `names` of each wanted column that is there, whatever its case or spacing."""
    positions: dict[str, list[int]] = {}
    for position, name in enumerate(names):
        positions.setdefault(fold(name), []).append(position)
    found = {}
    for name in (*required, *optional):
        alike = positions.get(fold(name), [])
        matches = [at for at in alike if names[at].strip() == name.strip()] or alike
        if len(matches) > 1:
            raise UserError(f"{len(matches)} columns are named {name!r}; rename all but one.")
        if matches:
            found[name] = matches[0]
        elif name in required:
            close = get_close_matches(name, [other for other in names if other not in required], 1)
            hint = f" Did you mean {close[0]!r}?" if close else ""
            if any(re.fullmatch(r"-?[\d.]+", other) for other in names):
                hint += " If the file has no header, name its columns in data.columns."
            raise UserError(f"no column {name!r}. The columns are: {name_some(names)}.{hint}")
    return found
