"""Vectors and times, from each way of writing them to a block; and what is refused."""

from datetime import datetime
from zoneinfo import ZoneInfo

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from aefs_rec.config.data import DataConfig, FieldConfig
from aefs_rec.data.prepare import prepare
from aefs_rec.errors import UserError
from aefs_rec.features.encoder import Encoder, Recipe
from aefs_rec.features.multi_value import floats_of, read_vectors
from aefs_rec.features.stacked import StackedEncoder

VECTOR = FieldConfig("x", "vector", length=3)
VALUES = [[0.5, -2.0, 0.001], None, [3.0, 4.25, 5.0]]


@pytest.mark.parametrize(
    "column",
    [
        pa.array(VALUES),
        pa.array(VALUES, pa.list_(pa.float32(), 3)),
        pa.array([[9.0], *VALUES], pa.large_list(pa.float64()))[1:],
        pa.array(VALUES, pa.list_(pa.float32(), 3)).cast(pa.fixed_shape_tensor(pa.float32(), [3])),
        pa.array([["0.5", "-2", "1e-3"], [], ["3", "4.25", "5"]]),
        pa.array(["[0.5, -2.0, 0.001]", "", "[3,4.25,5]"]),
        pa.array(["[ 5.0e-01 -2.0e+00\n  1.0e-03]", "nan", "[3.   4.25 5.  ]"]),
        pa.array(["0.5|-2|0.001", None, "{3,4.25,5}"]),
        pa.array(["0,5;-2;0,001", "NULL", "3 4,25 5"]),
        pa.array(["array([0.5, -2, 0.001], dtype=float32)", "[]", "[np.float64(3.0), 4.25, 5]"]),
    ],
)
def test_a_vector_is_the_same_in_every_spelling(column):
    expected = np.array([VALUES[0], [np.nan] * 3, VALUES[2]], np.float32)
    np.testing.assert_array_equal(floats_of(read_vectors(VECTOR, column)), expected)


@pytest.mark.parametrize(
    ("cell", "problem"),
    [
        ([1.0, 2.0], "holds 2 values, but the vectors of 'x' have 3"),
        ([1.0, float("nan"), 2.0], "value 2 of column 'x' is not a finite"),
        ([1.0, 2.0, None], "value 3 of column 'x' is not a finite"),
        ([1e300, 2.0, 3.0], "value 1 of column 'x' is not a finite"),
        ("[1, inf, 2]", "value 2 of column 'x' is not a finite"),
        ("[1 ... 2]", "value 2 of column 'x' is not a finite"),
    ],
)
def test_a_bad_vector_is_refused_with_its_row(cell, problem):
    good = [1.0, 2.0, 3.0] if isinstance(cell, list) else "1 2 3"
    with pytest.raises(UserError, match=f"row 3: .*{problem}"):
        read_vectors(VECTOR, pa.array([good, None, cell]))


def prepared(folder, frame, **settings):
    pq.write_table(pa.table(frame), folder / "log.parquet")
    return prepare(DataConfig(str(folder / "log.parquet"), label="y", **settings))


def log(rows=600, days=30):
    random = np.random.default_rng(0)
    return {
        "y": random.random(rows) < 0.4,
        "x": [*random.normal([100, 0, 7], [0.01, 50, 0], (rows, 3))],
        "ts": 1_700_000_000 + np.arange(rows) * (days * 86_400 // rows),
    }


def test_vectors_are_standardised_on_the_training_rows(tmp_path):
    data = prepared(tmp_path, log())
    assert data.schema.names == ["ts.hour", "ts.weekday", "x"]
    (train,) = data.batches("train", 1000)
    assert train.vectors.mean(0) == pytest.approx([0, 0, 0], abs=2e-3)
    assert train.vectors.std(0) == pytest.approx([1, 1, 0], abs=1e-3)
    block = StackedEncoder(data.encoder)([{"x": x, "ts": None} for x in (None, [3e38, -3e38, 1])])
    assert block.vectors.tolist() == [[0, 0, 0], [10, -10, 0]]
    assert block.ids.tolist() == [[0, 0, 0], [0, 0, 1]]


def test_a_log_of_less_than_a_week_gets_no_time_field(tmp_path):
    assert prepared(tmp_path, log(days=3)).schema.names == ["x"]


@pytest.mark.parametrize(
    ("field", "problem"),
    [
        (FieldConfig("x", "multi"), 'would be read as ids. Give it kind = "vector"'),
        (FieldConfig("x", "vector", length=4), r"log.parquet, row 1: column 'x' holds 3 values"),
        (FieldConfig("hour", "time"), "not Unix times"),
        (FieldConfig("hours", "time"), "such as 2024033100, which would be read as Unix times"),
        (FieldConfig("seconds", "time"), "would be read as Unix times"),
        (FieldConfig("ts", "time", zone="Mars/Olympus"), "no time zone 'Mars/Olympus'"),
        (FieldConfig("ts", zone="UTC"), 'zone needs kind = "time"'),
    ],
)
def test_a_field_that_does_not_fit_its_column_is_refused(tmp_path, field, problem):
    hours = 2024033100 + np.arange(600) % 24
    clocks = {"hour": hours % 100, "hours": hours, "seconds": hours * 10_000 + 559}
    with pytest.raises(UserError, match=problem):
        prepared(tmp_path, log() | clocks, fields=(field,))


@pytest.mark.parametrize("zone", ["UTC", "Europe/Berlin", "Asia/Kathmandu", "America/Los_Angeles"])
def test_a_time_gives_the_hour_and_weekday_of_its_zone_in_every_spelling(zone):
    # Through the spring's changes of the clocks.
    seconds = 1_709_900_000 + np.arange(500) * 4567
    local = [datetime.fromtimestamp(one, ZoneInfo(zone)) for one in seconds.tolist()]
    expected = [[one.hour + 1, one.weekday() + 1] for one in local]
    encoder = Encoder(Recipe((FieldConfig("t", "time", zone=zone),), "y"), {}, {}, {})
    naive = pd.to_datetime(seconds, unit="s")
    for column in (
        seconds,
        seconds * 1000,
        seconds + 0.5,
        seconds.astype(str),
        naive,
        naive.astype(str),
        naive.tz_localize("UTC").tz_convert("Asia/Tokyo"),
        [one.isoformat() for one in local],
    ):
        assert encoder.encode(pa.table({"t": column})).ids.tolist() == expected
    assert StackedEncoder(encoder)([{"t": local[0]}, {"t": None}]).ids.tolist() == [
        expected[0],
        [0, 0],
    ]
