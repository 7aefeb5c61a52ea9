"""Writing scores to a file that is whole or absent."""

from collections.abc import Iterable
from itertools import chain
from pathlib import Path

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv
import pyarrow.parquet

from aefs_rec.data.files import check_not_input
from aefs_rec.data.source import encode_files, scoring_source
from aefs_rec.errors import UserError
from aefs_rec.features.cells import NUMBER, is_list, spelled_out, whole, without_dictionaries
from aefs_rec.features.encoder import Encoder
from aefs_rec.features.multi_value import join_lists
from aefs_rec.storage import replacing

WRITERS = {".parquet": pyarrow.parquet.ParquetWriter, ".csv": pyarrow.csv.CSVWriter}
_MODEL_TABLES = ("vocabularies.parquet", "users.parquet", "items.parquet")


def check_destination(out: Path, model: Path, *inputs: str | None) -> None:
    if out.suffix not in WRITERS:
        raise UserError(f"--out must end in {' or '.join(WRITERS)}, and {out} does not.")
    own = (str(path) for name in _MODEL_TABLES for path in model.rglob(name))
    check_not_input(out, *inputs, *own)


def check_not_labelled(out: Path, encoder: Encoder) -> None:
    """Refuse a file that has the label and all the model's columns, as the training data has."""
    try:
        labelled = out.exists() and any(encode_files(str(out), encoder, labelled=True))
        if labelled and not encoder.recipe.label:  # Our own output has all columns of a bare log.
            labelled = "score" not in scoring_source(str(out), encoder.recipe, None, None).header()
    except UserError:
        return
    if labelled:
        raise UserError(f"--out {out} holds labelled rows. Choose another place.")


def write_scores(tables: Iterable[pa.Table], out: Path) -> int:
    """There must be at least one table. Returns the number of rows."""
    rows = 0
    tables = map(_for_spreadsheets if out.suffix == ".csv" else without_dictionaries, tables)
    try:
        first = next(tables)
        with replacing(out) as partial, WRITERS[out.suffix](partial, first.schema) as writer:
            for table in chain([first], tables):
                writer.write_table(table.cast(first.schema))
                rows += len(table)
    except (OSError, pa.ArrowException) as error:
        raise UserError(f"Cannot write {out}: {error}") from None
    return rows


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
