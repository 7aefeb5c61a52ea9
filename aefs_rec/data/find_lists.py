"""Recognising multi-valued fields in text columns, for a drafted config."""

import re
from collections import defaultdict

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from aefs_rec.config.data import FieldConfig
from aefs_rec.features.cells import is_empty, matches


def find_lists(fields: list[FieldConfig], columns: dict[str, pa.Array]) -> list[FieldConfig]:
    """`fields`, with delimited text and groups of slot columns turned into lists."""
    groups: dict[str, list[str]] = defaultdict(list)
    for field in fields:
        if field.kind == "sparse" and (slot := re.fullmatch(r"(?s)(.*?\D)[ _]?\d+", field.name)):
            groups[slot[1].rstrip(" _")].append(field.name)
    replaced: dict[str, FieldConfig] = {}
    for stem, names in groups.items():
        if stem and stem not in columns and len(names) > 1:
            padding = _padding([columns[name] for name in names])
            if padding is not None:
                group = FieldConfig(stem, "multi", columns=tuple(names), padding=padding or None)
                replaced |= dict.fromkeys(names, group)
    for field in fields:
        if field.kind == "sparse" and (separator := _separator(columns[field.name])):
            replaced.setdefault(field.name, FieldConfig(field.name, "multi", separator=separator))
    return list(dict.fromkeys(replaced.get(field.name, field) for field in fields))


def _padding(slots: list[pa.Array]) -> str | None:
    """The value that fills the slots from the right, if they hold the same sort of values."""
    counts = slots[-1].value_counts()
    padding = counts.field("values")[int(counts.field("counts").to_numpy().argmax())]
    padded = np.array([pc.equal(slot, padding).to_numpy(zero_copy_only=False) for slot in slots])
    trailing = (padded[:-1] <= padded[1:]).all() and padded[0].sum() < padded[-1].sum()
    second = slots[1].filter(~padded[1])
    alike = len(second) and pc.mean(pc.is_in(second, slots[0])).as_py() > 0.5
    return padding.as_py() if trailing and alike else None


def _separator(text: pa.Array) -> str | None:
    cells = text.filter(~is_empty(text)).unique()
    for separator in "|;,":
        if not len(cells) or pc.mean(pc.match_substring(cells, separator)).as_py() < 0.05:
            continue
        # Commas and semicolons also occur in names, whose parts are not fewer than they are.
        parts = pc.utf8_trim_whitespace(pc.split_pattern(cells, separator).flatten()).unique()
        if separator == "|" or len(parts) < len(cells) or matches(parts, r"\d*").all():
            return separator
    return None
