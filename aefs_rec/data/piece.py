"""What every reader yields."""

from collections.abc import Callable
from dataclasses import dataclass

import pyarrow as pa


@dataclass(frozen=True)
class Piece:
    """Consecutive rows of one file. Parsing waits for `load`, so that threads can share it."""

    load: Callable[[], pa.Table]
    size: int
    """In bytes, uncompressed."""
    line_of: Callable[[int], int] | None = None
    """For text: the line of the file on which a row of this piece starts."""
