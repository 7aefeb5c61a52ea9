from datetime import date, datetime
from decimal import Decimal

import numpy as np
import pyarrow as pa
import pytest

from aefs_rec.config.data import DataConfig
from aefs_rec.data.columns import Column
from aefs_rec.errors import UserError
from aefs_rec.features.cells import Cells
from aefs_rec.features.encoder import Recipe
from aefs_rec.features.schema import find_columns


def cells(values, type=None):
    return Cells.of("x", pa.array(values, type))


@pytest.mark.parametrize(
    ("column", "expected"),
    [
        (pa.array([7, None, -3]), ["7", "", "-3"]),
        (pa.array([7.0, float("nan"), None, 0.5, 1e15]), ["7", "", "", "0.5", str(10**15)]),
        (pa.array(["7.0", " 7 ", "1e+05", None]), ["7", "7", "100000", ""]),
        (pa.array(["007", "07.0", "12345e10", "NA"]), ["007", "07.0", "12345e10", "NA"]),
        (pa.array([2**63 + 1, 2**63, None], pa.uint64()), [str(2**63 + 1), str(2**63), ""]),
        (pa.array([True, None, False]), ["true", "", "false"]),
        (pa.array(["TRUE", "False"]), ["true", "false"]),
        (pa.array([Decimal("12.00")]), ["12"]),
        (pa.array([Decimal("1.5")], pa.decimal32(3, 1)), ["1.5"]),
        (pa.array([b"ab"], pa.binary_view()), ["ab"]),
        (pa.array([b"ab", b"\xff"]), ["ab", "\\xff"]),
        (pa.array(["a", None, "a"]).dictionary_encode(), ["a", "", "a"]),
        (pa.array([None, None]), ["", ""]),
        (pa.array([datetime(2024, 3, 1, 12)]), ["2024-03-01 12:00:00"]),
        (pa.chunked_array([["a", "b"], [], ["c", "a"]]), ["a", "b", "c", "a"]),
    ],
)
def test_a_value_has_one_token_whatever_its_type(column, expected):
    found = Cells.of("x", column)
    assert found.spread(found.tokens()).to_pylist() == expected


@pytest.mark.parametrize(
    "column",
    [cells([1.0, 2.0**60]), cells(["1", "1.23457E+18"]), cells([1, 2.0**25], pa.float32())],
)
def test_an_id_rounded_to_a_float_is_refused(column):
    with pytest.raises(UserError, match=r"row 2: column 'x'.*too large to be an exact id"):
        column.tokens()


@pytest.mark.parametrize("error", ["#N/A", "#DIV/0!", "#VALUE!", "#REF!", "#NUM!", "#NAME?"])
def test_a_spreadsheets_error_is_a_missing_number(error):
    column = Column("x", pa.array(["1.5", error]), None, DataConfig())
    assert column.is_amount(np.array([True, False]))
    np.testing.assert_array_equal(cells(["1.5", error]).numbers(), [1.5, np.nan])


def test_numbers_in_text():
    numbers = cells([" 1.5", "+2", ".5e1", "", "N/A", "-inf", "1e999", "TRUE"]).numbers()
    np.testing.assert_array_equal(numbers, [1.5, 2, 5, np.nan, np.nan, -np.inf, np.inf, 1])
    assert cells(["1,5"]).numbers(",").tolist() == [1.5]
    assert cells(["1", "1,5"]).numbers().tolist() == [1, 1.5]
    with pytest.raises(UserError, match=r"row 2.*'1,500'.*data\.decimal"):
        cells(["1", "1,500"]).numbers()
    with pytest.raises(UserError, match=r"'1\.234'"):
        cells(["1.234"]).numbers(",")


@pytest.mark.parametrize(
    ("values", "threshold"),
    [([1, 0], None), ([1, -1], None), ([True, False], None), (["Yes", "0.0"], None), ([4, 3], 3)],
)
def test_labels(values, threshold):
    assert Recipe((), "y", threshold).clean(pa.table({"y": values}), "train")[
        "label"
    ].to_numpy().clip(0).tolist() == [1, 0]


@pytest.mark.parametrize(
    "values",
    [[86400], ["86400"], ["1970-01-02"], ["1970-01-02T01:00:00+01:00"], [date(1970, 1, 2)]],
)
def test_times(values):
    assert cells(values).times().tolist() == [86400]


def test_columns_are_found_despite_case_and_spaces_but_never_ambiguously():
    assert find_columns([" User ID", "a", "A"], ["user_id", "A"], ["b"]) == {"user_id": 0, "A": 2}
    with pytest.raises(UserError, match="2 columns are named 'a'"):
        find_columns(["a", "a"], ["a"])


def test_times_with_the_year_last_or_a_named_zone():
    written = [
        *("Sun Mar  3 18:05:00 2024", "Sun Mar 03 10:05:00 PST 2024", "Mar 3 18:05:00 UTC 2024"),
        *("Sun Mar 03 20:05:00 +0200 2024", "2024-03-03 13:05 EST", "4 Mar 2024 3:05 AM JST"),
        "Sun, 03 Mar 2024 19:05:00 CET",
    ]
    for text in written:
        assert Cells.of("at", pa.array([text])).times().tolist() == [1_709_489_100]
    with pytest.raises(UserError, match="not a time"):
        Cells.of("at", pa.array(["2024-03-03 13:05 IST"])).times()
