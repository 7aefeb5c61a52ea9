"""The kind of each column, judged on all of its rows, so that a late row cannot contradict it."""

import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

import numpy as np
import pyarrow as pa

from aefs_rec.config.data import Kind
from aefs_rec.errors import UserError
from aefs_rec.features.cells import NO_NUMBER, NUMBER, Cells, is_list, matches
from aefs_rec.features.columns import fold
from aefs_rec.features.limits import MAX_FIELDS
from aefs_rec.features.multi_value import BRACKETED

# 1,5 or 1,234.5 or 1 234: numbers in some locales, and lists or codes in others.
_GROUPED = r"[+-]?(\d+,\d+|\d{1,3}([,.'\x{2019} \x{202f}]\d{3})+([.,]\d+)?)"


@dataclass
class Evidence:
    """The sorts of value met in a column, with an example of each."""

    name: str
    sorts: dict[str, str] = field(default_factory=dict)

    @property
    def kind(self) -> Kind:
        sorts = self.sorts.keys()
        if "list" in sorts or sorts == {"bracketed"}:
            return "multi"
        if sorts & {"text", "decorated", "bracketed", "grouped"}:
            return "sparse"
        if "fraction" in sorts:
            return "dense"
        # Whole floats beside integers, or under an id's name, are ids that a null made floats.
        named_id = re.search(r"(^|_)(id|uid|user|item)$", fold(self.name)) or self.name[-2:] == "Id"
        return "dense" if sorts - {"1e5"} == {"whole float"} and not named_id else "sparse"

    @property
    def remark(self) -> str | None:
        """Why the column's kind may surprise."""
        if self.kind == "sparse" and self.sorts.keys() & {"fraction", "decorated"}:
            cause = self.sorts.get("text") or self.sorts.get("decorated")
            return cause and f"{self.name!r} has decimals but is sparse, because it holds {cause!r}"
        if self.kind == "dense" and "fraction" not in self.sorts:
            return f"{self.name!r} is dense but holds whole numbers only; ids should be sparse"
        return None

    @property
    def doubt(self) -> str | None:
        """Why the column's kind cannot be told."""
        if "nested" in self.sorts:
            return f"holds {self.sorts['nested']}, which is neither a value nor a list of values"
        if "grouped" in self.sorts and not self.sorts.keys() & {"text", "bracketed"}:
            return (
                f"holds {self.sorts['grouped']!r}, which may be a number or text. Set "
                'data.decimal = "," for decimal commas, or remove the thousands separators, '
                "or give the field's kind in the config"
            )
        return None


def is_unnamed(name: str) -> bool:
    """Whether a column is an index that pandas or R saved, or a trailing separator's."""
    return not name.strip() or name.startswith(("__index_level_", "Unnamed: "))


def survey_table(table: pa.Table, typed: bool, decimal: str, skip: Sequence[str]) -> list[Evidence]:
    """`typed` says that the file stores types, so that its text is not read as numbers."""
    skipped = {fold(name) for name in skip}
    if table.num_columns > MAX_FIELDS + len(skipped):
        raise UserError(
            f"{table.num_columns:,} columns are over the limit of {MAX_FIELDS:,} fields."
        )
    return [
        Evidence(name.strip(), _sorts(name, column, typed, decimal))
        for name, column in zip(table.column_names, table.columns, strict=True)
        if fold(name) not in skipped
    ]


def merge_evidence(surveys: Iterable[list[Evidence]]) -> list[Evidence]:
    """Evidence for every column of any table, in the order of first appearance."""
    merged: dict[str, Evidence] = {}
    for survey in surveys:
        earlier = {fold(name): evidence for name, evidence in merged.items()}
        for column in survey:
            known = merged.get(column.name) or earlier.get(fold(column.name))
            if known:
                known.sorts = column.sorts | known.sorts
            else:
                merged[column.name] = column
    return list(merged.values())


def _sorts(name: str, column: pa.ChunkedArray, typed: bool, decimal: str) -> dict[str, str]:
    type = column.type
    if is_list(type) and not pa.types.is_nested(type.value_type):
        return {"list": ""}
    if pa.types.is_nested(type):
        return {"nested": str(type)}
    if pa.types.is_floating(type):
        numbers = column.cast(pa.float64()).to_numpy()
        return {"fraction" if (numbers > np.floor(numbers)).any() else "whole float": ""}
    if pa.types.is_integer(type) or pa.types.is_decimal(type):
        return {"fraction" if getattr(type, "scale", 0) > 0 else "integer": ""}
    if typed:
        return {} if pa.types.is_null(type) else {"text": ""}

    def marked(pattern: str) -> str:
        return pattern.replace(r"\.", decimal) if decimal == "," else pattern

    sorts: dict[str, str] = {}
    text = Cells.of(name, column).text()
    for sort, pattern in (
        ("missing", NO_NUMBER),
        ("text", r"[+-]?(0\d+|\d{17,})"),  # As numbers, these ids would lose digits.
        ("integer", r"[+-]?\d+"),
        ("1e5", r"\d+e\d+"),  # A float or a hexadecimal id: the other values decide.
        ("whole float", marked(r"[+-]?(\d+\.0*|\d(\.\d+)?e\+\d+)")),
        ("fraction", marked(NUMBER)),
        ("grouped", _GROUPED),
        ("bracketed", BRACKETED),
        ("decorated", r"[(\p{Sc}-]* ?\d+\.\d+ ?([)%\p{Sc}-]|\pL{1,3})?"),  # $1.50, 2.5 kg
        ("text", ".*"),
    ):
        found = matches(text, pattern)
        if found.any() and sort != "missing":
            sorts.setdefault(sort, text[int(found.argmax())].as_py()[:40])
        if found.all():
            break
        text = text.filter(~found)
    return sorts
