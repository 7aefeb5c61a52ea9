"""What the model knows about its input: fields, their kinds and their tables."""

from typing import Self

from msgspec import Struct

from aefs_rec.config.data import Kind, Side


class Field(Struct, frozen=True):
    """One unit of selection. A bucketed number is sparse; so is each slot of a `normal` list."""

    name: str
    kind: Kind
    table: str
    """Fields that name the same table share its rows."""
    rows: int
    """Rows of that table, the unknown row included."""
    side: Side = "context"


class Schema(Struct, frozen=True):
    """The fields in model order: sparse, then dense, then multi-valued."""

    fields: tuple[Field, ...]

    @classmethod
    def of(cls, fields: list[Field]) -> Self:
        order = ("sparse", "dense", "multi")
        return cls(tuple(sorted(fields, key=lambda field: order.index(field.kind))))

    def __len__(self) -> int:
        return len(self.fields)

    @property
    def names(self) -> list[str]:
        return [field.name for field in self.fields]

    def count(self, kind: Kind) -> int:
        return sum(field.kind == kind for field in self.fields)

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


MAX_FIELDS = 4096
MAX_LIST_LENGTH = 10_000
MAX_TABLE_ROWS = 2**31 - 1
"""Over all tables: ids are 32-bit, and the tables are laid end to end."""
