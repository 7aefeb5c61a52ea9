"""The columns that describe a row but are not its fields: label, weight and time."""

from datetime import UTC, datetime

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from aefs_rec.features.cells import NUMBER, Cells, matches


def read_label_numbers(cells: Cells, decimal: str) -> NDArray[np.float64]:
    """A number for each distinct value."""
    numbers = cells.numbers(decimal)
    cells.refuse(np.isnan(numbers), "but every row needs a label.")
    return numbers


def read_labels(cells: Cells, threshold: float | None, decimal: str) -> NDArray[np.int8]:
    """1 for a positive row. A negative one keeps its 0 or -1, so that a mix can be refused."""
    numbers = read_label_numbers(cells, decimal)
    if threshold is not None:
        return (numbers > threshold).astype(np.int8)[cells.indices]
    cells.refuse(
        ~np.isin(numbers, (-1, 0, 1)),
        "but labels are 0/1, -1/1 or true/false. To count the numbers above some value "
        "as positive, set data.label_threshold.",
    )
    return numbers[cells.indices].astype(np.int8)


def read_weights(cells: Cells, decimal: str) -> NDArray[np.float32]:
    numbers = cells.numbers(decimal)
    cells.refuse(~((numbers >= 0) & (numbers <= 1e12)), "but a weight is from 0 to 1e12.")
    return numbers[cells.indices].astype(np.float32)


def read_times(cells: Cells, decimal: str) -> NDArray[np.float64]:
    """Numbers as they are; dates and times as Unix seconds, in UTC unless they name a zone."""
    type = cells.values.type
    if pa.types.is_timestamp(type) or pa.types.is_date(type):
        micros = cells.values.cast(pa.timestamp("us"), safe=False).cast(pa.int64())
        times = micros.to_numpy(zero_copy_only=False) / 1e6
    elif matches(text := cells.text(), rf"{NUMBER}|\d+,\d+|").all():
        times = cells.numbers(decimal)
    else:
        times = np.array([_seconds(value) for value in text.to_pylist()])
    cells.refuse(
        ~np.isfinite(times), "but a time is a number or an ISO date such as 2024-03-31 18:05."
    )
    return times[cells.indices]


def _seconds(text: str) -> float:
    try:
        moment = datetime.fromisoformat(text.removesuffix(" UTC"))
    except ValueError:
        return float(text) if text.isdecimal() else np.nan
    return moment.replace(tzinfo=moment.tzinfo or UTC).timestamp()
