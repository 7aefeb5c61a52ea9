"""Lists of ids and vectors, from a list column, delimited text or a group of slot columns."""

import re
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from aefs_rec.config.data import FieldConfig
from aefs_rec.errors import UserError
from aefs_rec.features.block import ranges
from aefs_rec.features.cells import (
    MISSING,
    NUMBER,
    Cells,
    RowError,
    is_empty,
    is_list,
    matches,
    whole,
)
from aefs_rec.features.schema import MAX_FIELDS, MAX_LIST_LENGTH, find_columns

SEQUENCE_LENGTH = 1024
"""The newest items that a sequence without a `max_length` keeps."""
SEPARATORS = "|^;,#\t\x01\x02 "
"""Those that are looked for in a column of text, in this order."""
OTHER_BRACKETS = r"\{[^{}]*\}|\(([^()]*,[^()]*)?\)"
"""PostgreSQL's arrays, and Python's sets and tuples."""
_BRACKETED_ITEM = re.compile(r""""((?:[^"\\]|\\.)*)"|'((?:[^'\\]|\\.)*)'|([^\s,]+)""")
_NULLS = ("null", "NULL", "None", "nan")
_NO_LIST = r"null|none|nan|<?na>?|\\n"
_WORD = r"""[^\s,'"\\\[\]|]+"""
_QUOTED_WORDS = rf"""(('{_WORD}'|"{_WORD}")[\s,]*)*"""
_WORDS = rf"\[\s*({_WORD}((\s*,\s*{_WORD})*|(\s+{_WORD})*)|{_QUOTED_WORDS})\s*\]"
_BETWEEN_FLOATS = bytes.maketrans(b"[]{}(),;|^'\"\x1f", b" " * 13)
_AS_SPACES = bytes.maketrans(b"[],'\"", b"     ")


def list_lengths(lists: pa.Array) -> NDArray[np.int64]:
    return pc.list_value_length(lists).fill_null(0).to_numpy().astype(np.int64)


def list_places(lengths: NDArray) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
    """For each value of the flattened lists: its row, and its place in that row."""
    return np.repeat(np.arange(len(lengths)), lengths), ranges(np.zeros_like(lengths), lengths)


def join_lists(lists: pa.Array, text: pa.Array, separator: str = "|") -> pa.Array:
    """Each list as one text, given the text of the flattened values."""
    return pc.binary_join(_lists_of(text, list_lengths(lists)), pa.scalar(separator, text.type))


def _lists_of(values: pa.Array, lengths: NDArray) -> pa.LargeListArray:
    return pa.LargeListArray.from_arrays(np.concatenate([[0], np.cumsum(lengths)]), values)


def _tokens_of(
    field: FieldConfig, columns: Sequence[pa.ChunkedArray], marks: str
) -> tuple[pa.Array, NDArray, NDArray]:
    """Distinct tokens, with "" for padding; an index into them for each value; and the lengths."""
    if len(columns) > 1:
        slots = [Cells.of(*pair) for pair in zip(field.sources, columns, strict=True)]
        firsts = np.cumsum([0, *(len(slot.values) for slot in slots[:-1])], dtype=np.int32)
        tokens = pa.concat_arrays([slot.tokens() for slot in slots])
        indices = (np.stack([slot.indices for slot in slots], axis=1) + firsts).ravel()
        lengths = np.full(len(columns[0]), len(slots))
    else:
        tokens, indices, lengths = _flatten(field, whole(columns[0]), marks)

    if field.padding is not None:
        padding = Cells.of(field.name, pa.array([field.padding])).tokens()[0]
        tokens = pc.if_else(pc.equal(tokens, padding), "", tokens)
    return tokens, indices, lengths


def read_sequences(
    fields: Sequence[FieldConfig], columns: Mapping[str, pa.ChunkedArray], marks: Sequence[str]
) -> list[pa.LargeListArray]:
    """The newest items of parallel lists. Where the first has padding, all lose that position."""
    lists: list[tuple[pa.Array, NDArray, NDArray]] = []
    for field, own_marks in zip(fields, marks, strict=True):
        tokens, indices, lengths = _tokens_of(field, [columns[n] for n in field.sources], own_marks)
        # An empty cell of text splits into one empty value: no item, unless the first list has one.
        alone = np.flatnonzero((lengths == 1) & (lists[0][2] == 0 if lists else True))
        present, at = np.ones(len(indices), bool), lengths.cumsum()[alone] - 1
        present[at] = ~is_empty(tokens)[indices[at]]
        lists.append((tokens, *keep_values(present, indices, lengths)))
    tokens, indices, lengths = lists[0]
    kept, counts = keep_values(~is_empty(tokens)[indices], np.arange(len(indices)), lengths)
    kept, counts = newest_values(kept, counts, fields[0].max_length or SEQUENCE_LENGTH)
    found = []
    for field, (tokens, indices, own) in zip(fields, lists, strict=True):
        if len(wrong := np.flatnonzero(own != lengths)):
            raise RowError(
                int(row := wrong[0]),
                f"column {field.sources[0]!r} holds {own[row]:,} values, but it is parallel to "
                f"{fields[0].sources[0]!r}, which holds {lengths[row]:,}.",
            )
        indices = indices if len(kept) == len(indices) else indices.take(kept)
        found.append(_lists_of(pa.DictionaryArray.from_arrays(indices, tokens, safe=False), counts))
    return found


def read_lists(
    field: FieldConfig, columns: Sequence[pa.ChunkedArray], marks: str = ""
) -> pa.LargeListArray:
    """Each row's tokens without padding. Under `normal`, padding keeps its slot, as "".

    Text that lacks the field's separator is split at one of `marks`.
    """
    tokens, indices, lengths = _tokens_of(field, columns, marks)
    if field.combiner != "normal":
        indices, lengths = keep_values(~is_empty(tokens)[indices], indices, lengths)
    if field.max_length:
        indices, lengths = keep_values(list_places(lengths)[1] < field.max_length, indices, lengths)
    if len(long := np.flatnonzero(lengths > MAX_LIST_LENGTH)):
        raise RowError(
            int(long[0]),
            f"column {field.sources[0]!r} holds {lengths[long[0]]:,} values, over the limit of "
            f"{MAX_LIST_LENGTH:,}. Set the field's max_length to keep the first ones.",
        )
    return _lists_of(pa.DictionaryArray.from_arrays(indices, tokens, safe=False), lengths)


def newest_values(values: NDArray, lengths: NDArray, most: int) -> tuple[NDArray, NDArray]:
    """Flattened lists and their lengths, with only the last values of each."""
    if lengths.max(initial=0) <= most:
        return values, lengths
    newest = np.minimum(lengths, most)
    return values[ranges(lengths.cumsum() - newest, newest)], newest


def keep_values(
    keep: NDArray[np.bool_], values: NDArray, lengths: NDArray
) -> tuple[NDArray, NDArray]:
    """Flattened lists and their lengths, with only the marked values."""
    if keep.all():
        return values, lengths
    kept_before = np.concatenate([[0], np.cumsum(keep)])
    return values[keep], np.diff(kept_before[np.cumsum(lengths)], prepend=0)


def _flatten(field: FieldConfig, column: pa.Array, marks: str) -> tuple[pa.Array, NDArray, NDArray]:
    """Distinct tokens, an index into them for each value, and each row's length."""
    name = field.sources[0]
    if is_list(column.type):
        items, lengths = Cells.of(name, column.flatten()), list_lengths(column)
    else:
        cells = Cells.of(name, column)
        floats = pa.types.is_floating(cells.values.type)
        text = cells.tokens() if floats else cells.text()
        text = pc.if_else(matches(text, _NO_LIST), "", text) if marks else text
        shortened = matches(text, r"\[.* \.\.\.[ ,].*\]")
        cells.refuse(shortened, "a list that was shortened when it was saved as text.")
        lists = _split_text(text, field.separator or "|", marks)
        sizes = list_lengths(lists)
        distinct, lengths = Cells.of(name, lists.flatten()), sizes[cells.indices]
        positions = ranges((np.cumsum(sizes) - sizes)[cells.indices], lengths)
        items = Cells(name, distinct.values, distinct.indices[positions])
    try:
        return items.tokens(), items.indices, lengths
    except RowError as error:
        raise RowError(int(list_places(lengths)[0][error.row]), error.problem) from None


def _split_text(text: pa.Array, separator: str, marks: str) -> pa.Array:
    if "{" in marks and (other := matches(text, OTHER_BRACKETS)).any():
        text = pc.if_else(other, pc.replace_substring_regex(text, "(?s)^.(.*).$", r"[\1]"), text)
    bracketed = matches(text, r"\[.*\]")
    plain = text.filter(~bracketed)
    usable = [separator, *(mark for mark in SEPARATORS if mark in marks)]
    used = next((mark for mark in usable if pc.match_substring(plain, mark).true_count), separator)
    if not bracketed.any():
        return pc.split_pattern(text, used)

    # The usual lists, of words with no nulls among them, are split without Python's help.
    simple = matches(text, _WORDS)
    odd = [*_NULLS, *([] if separator in "|, " else [re.escape(separator)])]
    simple &= ~np.array(pc.match_substring_regex(text, "|".join(odd)))
    if not (spaces_split := not marks or " " in marks):
        simple &= ~matches(text, r"""[^,'"]* [^,'"]*""")
    words = text.filter(simple)
    spaced = pa.py_buffer(words.buffers()[2].to_pybytes().translate(_AS_SPACES))
    words = pa.StringArray.from_buffers(len(words), words.buffers()[1], spaced)
    others = [
        _items(cell[1:-1].replace("\n", " "), separator, spaces_split)
        for cell in text.filter(bracketed & ~simple).to_pylist()
    ]
    lists = [
        pc.split_pattern(plain, used),
        pc.ascii_split_whitespace(pc.ascii_trim_whitespace(words)),
        pa.array(others, pa.list_(pa.string())),
    ]
    order = np.argsort(np.where(simple, 1, 2 * bracketed), kind="stable")
    return pa.concat_arrays(lists).take(np.argsort(order))


def _items(inside: str, separator: str, spaces_split: bool) -> list[str]:
    """Of a list as JSON, Python, NumPy or Spark writes it."""
    inside = re.sub(r"np\.\w+\(([^()]*)\)", r"\1", inside) if "np." in inside else inside
    quote = '"' if '"' in inside else "'"
    if quote not in inside:
        inside = inside.replace(separator, ",") if separator != " " else inside
        items = inside.split(",") if "," in inside or not spaces_split else inside.split()
        return ["" if item.strip() in _NULLS else item for item in items]
    parts = inside.split(quote)
    if len(parts) % 2 and "\\" not in inside and not "".join(parts[::2]).strip(", "):
        return parts[1::2]
    return [
        _unescape(double or single) or ("" if bare in _NULLS else bare)
        for double, single, bare in _BRACKETED_ITEM.findall(inside)
    ]


def _unescape(item: str) -> str:
    item = item.encode("latin-1", "backslashreplace").decode("unicode_escape", "replace")
    # JSON writes a character such as an emoji as a pair of surrogates.
    return item.encode("utf-16", "surrogatepass").decode("utf-16", "replace")


def read_floats(name: str, column: pa.Array) -> tuple[NDArray[np.float32], NDArray[np.int64]]:
    """The values of all rows' lists, with NaN for one that is no number; and each row's length."""
    if isinstance(column.type, pa.BaseExtensionType):  # as a tensor is
        column = column.storage
    if not is_list(column.type):
        cells = Cells.of(name, column)
        column = _split_floats(cells.text()).take(cells.indices)
    values = column.flatten()
    if pa.types.is_nested(values.type):
        raise UserError(f"column {name!r} holds {column.type}, not lists of numbers.")
    try:
        values = values.cast(pa.float32(), safe=False)
    except (pa.ArrowInvalid, pa.ArrowNotImplementedError):
        text = Cells.of(name, values)
        numbers = pc.if_else(matches(text.text(), NUMBER), text.text(), None)
        values = numbers.cast(pa.float32()).take(text.indices)
    return values.to_numpy(zero_copy_only=False), list_lengths(column)


def _split_floats(text: pa.Array) -> pa.Array:
    if pc.match_substring(text, "(").true_count:  # as NumPy and PyTorch print themselves
        text = pc.replace_substring_regex(text, r"np\.\w+|array|tensor|dtype=[\w.]+", "")
    # Where something else parts the numbers, a comma is a decimal mark.
    commas = matches(text, r"\D*(\d+[|; ]+-?)*(\d+,\d+(e[+-]?\d+)?[|; ]+-?\d|\d+[|; ]+-?\d+,\d).*")
    text = pc.if_else(commas, pc.replace_substring(text, ",", "."), text) if commas.any() else text
    spaced = pa.py_buffer(text.buffers()[2].to_pybytes().translate(_BETWEEN_FLOATS))
    text = pc.ascii_trim_whitespace(
        pa.StringArray.from_buffers(len(text), text.buffers()[1], spaced)
    )
    return pc.ascii_split_whitespace(pc.if_else(matches(text, MISSING), None, text))


def read_vectors(field: FieldConfig, column: pa.Array) -> pa.FixedSizeListArray:
    """A missing vector is all NaN."""
    name, length = field.sources[0], field.length or 0
    values, lengths = read_floats(name, column)
    if len(wrong := np.flatnonzero((lengths != length) & (lengths > 0))):
        found = f"column {name!r} holds {lengths[wrong[0]]:,} values"
        raise RowError(
            int(wrong[0]), f"{found}, but the vectors of {field.name!r} have {length:,}."
        )
    if not (finite := np.isfinite(values)).all():
        vector, place = divmod(int(finite.argmin()), length)
        raise RowError(
            int(np.flatnonzero(lengths)[vector]),
            f"value {place + 1:,} of column {name!r} is not a finite number. For a vector that is "
            "missing, leave the whole cell empty.",
        )
    if not lengths.all():
        values, present = np.full((len(lengths), length), np.nan, np.float32), values
        values[lengths > 0] = present.reshape(-1, length)
    return fixed_lists(values.reshape(-1, length))


def fixed_lists(floats: NDArray[np.float32]) -> pa.FixedSizeListArray:
    return pa.FixedSizeListArray.from_arrays(floats.ravel(), floats.shape[1])


def floats_of(vectors: pa.FixedSizeListArray) -> NDArray[np.float32]:
    """[rows, length]"""
    return vectors.flatten().to_numpy().reshape(-1, vectors.type.list_size)


class SplitColumns(NamedTuple):
    table: pa.Table
    groups: list[list[str]]
    """The slot columns of each split column."""
    user_columns: list[str]
    item_columns: list[str]
    """The slot columns that came from user and from item columns."""


def split_multi_value(
    table: pa.Table,
    columns: Sequence[str],
    separator: str = "|",
    max_length: int | Sequence[int] | None = None,
    padding: str | Sequence[str] = "missing",
    user_columns: Sequence[str] = (),
    item_columns: Sequence[str] = (),
) -> SplitColumns:
    """Replace each delimited column `name` by slot columns `name_1` to `name_L`.

    As in LibRecommender, values lose their whitespace and case, duplicates and inner empty values
    stay, and `L` defaults to the longest row. `max_length` and `padding` are one value, or one for
    each column. `table` is anything that `pyarrow.table` accepts, such as a DataFrame; it is not
    changed, and its other columns are passed on as they are.
    """
    table = pa.table(table)
    limits = max_length if isinstance(max_length, Sequence) else [max_length] * len(columns)
    pads = [padding] * len(columns) if isinstance(padding, str) else padding
    if not len(columns) == len(limits) == len(pads):
        raise UserError("max_length and padding take one value, or one for each column.")
    if not separator:
        raise UserError("The separator is empty.")
    groups, users, items = [], [], []
    for name, limit, pad in zip(columns, limits, pads, strict=True):
        position = find_columns(table.column_names, [name])[name]
        cells = Cells.of(name, table[position])
        ends = f"(?:{re.escape(separator)}|\\s)+"
        text = pc.replace_substring_regex(cells.text(), f"^{ends}|{ends}$", "")
        lists = pc.split_pattern(pc.if_else(is_empty(text), None, text), separator)
        values = pc.utf8_lower(pc.replace_substring_regex(lists.flatten(), r"[\s\pZ]+", ""))
        sizes = list_lengths(lists)
        width = int(sizes[cells.indices].max(initial=1)) if limit is None else limit
        if not 1 <= width <= MAX_FIELDS:
            raise UserError(f"{name!r} would get {width} slots; max_length is 1 to {MAX_FIELDS}.")
        group = [f"{name}_{slot + 1}" for slot in range(width)]
        if taken := sorted(set(group) & set(table.column_names)):
            raise UserError(f"The table already has a column {taken[0]!r}.")
        table = table.remove_column(position)
        for slot, slot_name in enumerate(group):
            chosen = values.take(pa.array(np.cumsum(sizes) - sizes + slot, mask=sizes <= slot))
            column = chosen.fill_null(pad).take(cells.indices)
            table = table.add_column(position + slot, slot_name, column)
        groups.append(group)
        users += group if name in user_columns else []
        items += group if name in item_columns else []
    return SplitColumns(table, groups, users, items)
