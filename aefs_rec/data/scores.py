"""Writing scores to a file that is whole or absent."""

import fcntl
import os
import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from itertools import chain
from pathlib import Path

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv
import pyarrow.parquet

from aefs_rec.data.readers import check_not_input
from aefs_rec.errors import UserError
from aefs_rec.features.cells import NUMBER, is_list, spelled_out, whole, without_dictionaries
from aefs_rec.features.multi_value import join_lists

WRITERS = {".parquet": pyarrow.parquet.ParquetWriter, ".csv": pyarrow.csv.CSVWriter}
_MODEL_TABLES = ("vocabularies.parquet", "users.parquet", "items.parquet")


def check_destination(out: Path, data: str, model: Path) -> None:
    if out.suffix not in WRITERS:
        raise UserError(f"--out must end in {' or '.join(WRITERS)}, and {out} does not.")
    check_not_input(out, data, *(str(path) for name in _MODEL_TABLES for path in model.rglob(name)))


def write_scores(tables: Iterable[pa.Table], out: Path) -> int:
    """There must be at least one table. Returns the number of rows."""
    rows = 0
    tables = map(_for_spreadsheets if out.suffix == ".csv" else without_dictionaries, tables)
    try:
        first = next(tables)
        with _scratch_for(out) as partial, WRITERS[out.suffix](partial, first.schema) as writer:
            for table in chain([first], tables):
                writer.write_table(table.cast(first.schema))
                rows += len(table)
    except (OSError, pa.ArrowException) as error:
        raise UserError(f"Cannot write {out}: {error}") from None
    return rows


@contextmanager
def _scratch_for(out: Path) -> Iterator[Path]:
    """A file that becomes `out`. A writer holds its lock, so one without was left by a kill."""
    out.parent.mkdir(parents=True, exist_ok=True)
    for left in out.parent.glob(".*.partial"):
        if re.fullmatch(r"\..+\.(csv|parquet)\.\d+\.partial", left.name):
            with suppress(OSError), left.open("ab") as file:
                fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
                left.unlink()
    partial = out.with_name(f".{out.name}.{os.getpid()}.partial")
    with partial.open("wb") as file:
        with suppress(OSError):  # Where nothing can be locked, nothing is cleared either.
            fcntl.flock(file, fcntl.LOCK_EX)
        try:
            yield partial
            partial.replace(out)
        finally:
            partial.unlink(missing_ok=True)


def _for_spreadsheets(table: pa.Table) -> pa.Table:
    columns = []
    for column in map(whole, without_dictionaries(table).columns):
        if is_list(column.type):
            column = join_lists(column, column.flatten().cast(pa.string()).fill_null(""))
        elif isinstance(column.type, pa.BaseExtensionType):
            column = spelled_out(column)
        is_text = "string" in str(column.type) or "binary" in str(column.type)
        columns.append(_inert(column.cast(pa.string())) if is_text else column)
    return pa.table(columns, names=_inert(pa.array(table.column_names)).to_pylist())


def _inert(text: pa.Array) -> pa.Array:
    """An apostrophe keeps a spreadsheet from running text as a formula."""
    risky = pc.match_substring_regex(text, r"^(\s*[=+\-@]|[\t\r])")
    number = pc.match_substring_regex(text, f"(?i)^(?:{NUMBER})$")
    return pc.if_else(pc.and_not(risky, number), pc.utf8_replace_slice(text, 0, 0, "'"), text)
