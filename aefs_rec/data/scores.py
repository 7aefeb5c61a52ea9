"""Writing scores to a file that is whole or absent."""

from collections.abc import Iterable
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.csv
import pyarrow.parquet
from numpy.typing import NDArray

from aefs_rec.errors import UserError

WRITERS = {".parquet": pyarrow.parquet.ParquetWriter, ".csv": pyarrow.csv.CSVWriter}


def check_destination(out: Path, data: str) -> None:
    if out.suffix not in WRITERS:
        raise UserError(f"--out must end in {' or '.join(WRITERS)}, and {out} does not.")
    if out.exists() and (out.resolve().is_relative_to(Path(data).resolve()) or out.match(data)):
        raise UserError(f"--out {out} is part of the input. Choose another file.")


def write_scores(scores: Iterable[NDArray[np.float64]], out: Path) -> int:
    """Returns the number of rows."""
    partial, rows = out.with_name(f".{out.name}.partial"), 0
    schema = pa.schema({"score": pa.float64()})
    try:
        out.parent.mkdir(parents=True, exist_ok=True)
        with WRITERS[out.suffix](partial, schema) as writer:
            for part in scores:
                writer.write_table(pa.table([part], schema=schema))
                rows += len(part)
        partial.replace(out)
    except OSError as error:
        raise UserError(f"Cannot write {out}: {error}") from None
    finally:
        if partial.exists():
            partial.unlink()
    return rows
