import json

import pandas as pd
import pyarrow as pa
import pytest

from aefs_rec.config.data import FieldConfig
from aefs_rec.errors import UserError
from aefs_rec.features.multi_value import read_lists, split_multi_value


def lists(*columns, **settings):
    names = tuple(f"c{number}" for number in range(len(columns)))
    field = FieldConfig("f", "multi", columns=names, **settings)
    return read_lists(field, [pa.chunked_array([column]) for column in columns]).to_pylist()


@pytest.mark.parametrize(
    ("columns", "settings"),
    [
        ([[[1, 2, None], None, [3]]], {}),
        ([["1| 2|", "", "3"]], {}),
        ([["1;2;9", None, "3.0"]], {"separator": ";", "max_length": 2}),
        ([["[1, 2]", "[]", "[3]"]], {}),
        ([["['1' '2']", "", '["3"]']], {}),
        ([[1, 0, 0], [2.0, 0.0, 3.0]], {"padding": 0}),
    ],
)
def test_every_way_to_write_a_list(columns, settings):
    assert lists(*columns, **settings) == [["1", "2"], [], ["3"]]


def test_quoted_items_keep_separators_and_accents():
    assert lists(['["a|b", "c, d", "\\u00e9", "é東"]']) == [["a|b", "c, d", "é", "é東"]]
    assert lists(['["a|b", "it\'s"]', "['\"', 'a']"]) == [["a|b", "it's"], ['"', "a"]]
    assert lists([json.dumps(["\N{SLICE OF PIZZA}", None])]) == [["\N{SLICE OF PIZZA}"]]


def test_a_list_over_the_limit_is_refused_unless_cut():
    column = [[1], list(range(10_001))]
    with pytest.raises(UserError, match=r"row 2.*10,001 values.*max_length"):
        lists(column)
    assert lists(column, max_length=1) == [["1"], ["0"]]


def test_split_multi_value_changes_nothing_else():
    frame = pd.DataFrame(
        {
            "genre": ["| Sci Fi|Drama ", None, "a||a|b"],
            "age": [1.0, None, 3.0],
            "tag": ["x", "", "y"],
        }
    )
    before = frame.copy()
    table, groups, users, items = split_multi_value(
        frame, ["genre", "tag"], max_length=[3, 1], padding=["-", "?"], item_columns=["genre"]
    )
    assert table.to_pydict() == {
        "genre_1": ["scifi", "-", "a"],
        "genre_2": ["drama", "-", ""],
        "genre_3": ["-", "-", "a"],
        "age": [1.0, None, 3.0],
        "tag_1": ["x", "?", "y"],
    }
    assert groups == [["genre_1", "genre_2", "genre_3"], ["tag_1"]]
    assert (users, items) == ([], groups[0])
    pd.testing.assert_frame_equal(frame, before)


def test_split_multi_value_defaults_to_the_longest_row():
    table = split_multi_value(pa.table({"g": ["a,b", "c"]}), ["g"], ",").table
    assert table.to_pydict() == {"g_1": ["a", "c"], "g_2": ["b", "missing"]}
