import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from aefs_rec.data import readers

CELL = st.text("0a -é", max_size=8).filter(lambda cell: len(cell.encode()) <= 8)


@settings(derandomize=True, database=None, deadline=None, max_examples=50)
@given(st.lists(st.tuples(CELL, CELL, CELL), min_size=1), st.integers(1, 100))
def test_short_cells_come_back_as_written(rows, block_bytes):
    data = "".join("\t".join(row) + "\n" for row in rows).encode()
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(readers, "_SHORT_BLOCK_BYTES", block_bytes)
        table = readers.read_short_cells(data, "\t", "abc")
    assert [tuple(row.values()) for row in table.to_pylist()] == rows


@pytest.mark.parametrize(
    "data", [b"1,123456789\n", b"1\n2,3,4\n", b"1,2\n\n\n", b'1,"2"\n', b"1,2\r\n", b"1,2\0\n"]
)
def test_anything_else_is_left_to_the_general_parser(data):
    assert readers.read_short_cells(data, ",", "ab") is None
