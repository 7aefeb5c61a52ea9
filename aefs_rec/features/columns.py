"""Finding a column by name, whatever its case, spacing and position."""

import re
import unicodedata
from collections.abc import Sequence
from difflib import get_close_matches

from aefs_rec.errors import UserError

USER_NAMES = ("user", "user_id", "userid", "uid")
ITEM_NAMES = ("item", "item_id", "itemid")
"""Folded names by which a column of ids is recognised."""


def fold(name: str) -> str:
    return re.sub(r"[\s_-]+", "_", unicodedata.normalize("NFC", name).strip()).casefold()


def name_some(names: Sequence[str], most: int = 12) -> str:
    """The first names of a list, for a message."""
    shown = ", ".join(name if name.isprintable() else repr(name) for name in names[:most])
    return shown[:1000] + (f" and {len(names) - most} more" if len(names) > most else "")


def find_columns(
    names: Sequence[str], required: Sequence[str], optional: Sequence[str] = ()
) -> dict[str, int]:
    """The position in `names` of each wanted column that is there."""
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
            if not close and sum(not other.strip() for other in names) > 1:
                hint = " The first line must name the columns: is there a title above them?"
            raise UserError(f"no column {name!r}. The columns are: {name_some(names)}.{hint}")
    return found
