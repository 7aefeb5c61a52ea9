"""A fast path for text whose cells all fit in 8 bytes, as Criteo's do.

Each cell is read as one integer, which is cheaper to copy and to hash than a string. Only the
distinct values become strings.
"""

from collections.abc import Sequence

import numpy as np
import pyarrow as pa

from aefs_rec.features.hashing import LOW_BYTES, words_at_each_byte

_BLOCK_BYTES = 2**18  # With its intermediate arrays, it stays in the processor's cache.


def read_short_cells(data: bytes, separator: str, names: Sequence[str]) -> pa.Table | None:
    """None unless `data` is full rows of short, unquoted cells, each row ending in a line feed."""
    if len(names) < 2 or not data.endswith(b"\n") or any(byte in data for byte in b'"\r\0'):
        return None
    blocks, start = [], 0
    while start < len(data):
        stop = data.find(b"\n", start + _BLOCK_BYTES) + 1 or len(data)
        block = data[start:stop]
        codes = np.frombuffer(block, np.uint8)
        line_ends = codes == ord("\n")
        ends = np.flatnonzero(line_ends | (codes == ord(separator)))
        starts = np.concatenate([[0], ends[:-1] + 1])
        lengths = ends - starts
        regular = len(ends) == np.count_nonzero(line_ends) * len(names)
        if (
            not (regular and line_ends[ends[len(names) - 1 :: len(names)]].all())
            or lengths.max() > 8
        ):
            return None
        words = words_at_each_byte(block)[starts]
        words &= LOW_BYTES.take(lengths)
        blocks.append(words.reshape(-1, len(names)).T.copy())
        start = stop

    columns = []
    for parts in zip(*blocks, strict=True):
        encoded = pa.array(np.concatenate(parts)).dictionary_encode()
        text = pa.array(encoded.dictionary.to_numpy().view("S8")).cast(pa.string())
        columns.append(pa.DictionaryArray.from_arrays(encoded.indices, text, safe=False))
    return pa.table(columns, list(names))
