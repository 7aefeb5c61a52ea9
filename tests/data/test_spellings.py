"""A value is encoded alike however a common tool writes it, or else it is refused."""

import json
from decimal import Decimal

import numpy as np
import pandas as pd
import pytest

from aefs_rec.config.data import FieldConfig
from aefs_rec.data.source import encode_files
from aefs_rec.errors import UserError
from aefs_rec.features.block import FEATURES
from aefs_rec.features.stacked import StackedEncoder

DAYS = pd.to_datetime(["2024-03-01", "2024-03-02", "2024-03-25"])
TIMES = pd.to_datetime(["2024-03-01 08:05", "2024-03-02 00:00", "2024-03-25 18:30"], utc=True)
SPANS = pd.to_timedelta([65, 3600.5, 93_600], "s")
SPELLINGS = {
    "days": [
        DAYS,
        DAYS.date,
        *(DAYS.strftime(one) for one in ("%Y-%m-%d", "%d.%m.%Y", "%m/%d/%Y", "%d %b %Y", "%FT%TZ")),
    ],
    "times": [
        TIMES,
        TIMES.tz_convert("Asia/Kolkata"),
        TIMES.tz_convert("America/Lima").astype(str),
        TIMES.strftime("%F %T.000"),
        TIMES.strftime("%m/%d/%Y %I:%M %p"),
        TIMES.strftime("%F %T UTC"),
    ],
    "durations": [
        SPANS,
        SPANS.astype(str),
        [str(one.to_pytimedelta()) for one in SPANS],
        [one.isoformat() for one in SPANS],
        ["0:01:05", "1:00:00.5", "26:00:00"],
        ["1m 5s", "1h 500ms", "1d 2h"],
    ],
    "booleans": [
        [True, False, None],
        ["TRUE", "FALSE", "NA"],
        [1.0, 0.0, None],
        ["t", "f", ""],
        ["Yes", "No", ""],
    ],
    "decimals": [
        [0.1, 2.5, 1200.0],
        np.float32([0.1, 2.5, 1200]),
        [Decimal("0.10"), Decimal("2.50"), Decimal("1200.00")],
        ["0,1", "2,5", "1.200,0"],
        ["1e-01", "2.5E+00", "1.2e3"],
    ],
    "integers": [
        [7, 1000, 123456],
        [7.0, 1000.0, 123456.0],
        ["7.000", "1000.000", "123456.000"],
        ["7", "1,000", "123,456"],
    ],
    "lists": [
        [[1, 22], [3], []],
        [[1.0, 22.0], [3.0], None],
        ["[1, 22]", "[3]", "[]"],
        ["[ 1 22]", "[3]", "[]"],
        ['["1","22"]', '["3"]', "null"],
        ["{1,22}", "{3}", "{}"],
        ["1|22", "3", ""],
    ],
}
FIELDS = {
    "decimals": FieldConfig("x", "dense", transform="quantiles"),
    "lists": FieldConfig("x", "multi"),
}


def frame_of(values, rows=240):
    column = pd.Series(values).take(np.arange(rows) % len(values)).reset_index(drop=True)
    return pd.DataFrame({"label": np.arange(rows) // len(values) % 2, "x": column})


def encoded(encoder, path):
    (block,) = encode_files(str(path), encoder, labelled=False)
    return [getattr(block, name) for name in FEATURES]


@pytest.mark.parametrize(
    ("kind", "field"),
    [*((kind, FieldConfig("x")) for kind in SPELLINGS if kind != "lists"), *FIELDS.items()],
)
def test_every_spelling_is_read_by_a_model_of_any_other(prepared, tmp_path, kind, field):
    files = []
    for at, values in enumerate(SPELLINGS[kind]):
        files += [tmp_path / f"{at}.parquet", tmp_path / f"{at}.csv"]
        frame_of(values).to_parquet(files[-2])
        frame_of(values).to_csv(files[-1], index=False)
    for training in files[::2]:
        encoder = prepared(training, fields=(field,), split="random").encoder
        expected = encoded(encoder, training)
        assert len(np.unique(np.append(expected[0], expected[3]))) == 3
        for file in files:
            np.testing.assert_equal(encoded(encoder, file), expected, f"{training}, {file}")
        for values in SPELLINGS[kind]:
            request = StackedEncoder(encoder)(frame_of(values))
            np.testing.assert_equal([getattr(request, name) for name in FEATURES], expected)


@pytest.fixture
def csv_of(write):
    def run(name, values):
        return write(name, frame_of(values).to_csv(index=False))

    return run


ZIPS = [f"{n:05}" for n in range(500, 20_000, 700)]


@pytest.mark.parametrize(
    ("training", "later", "message"),
    [
        (["123456789012", "123456789013"], ["1.23457E+11"], "rounded"),
        (["123456789012", "123456789013"], ["1,23457E+11"], "rounded"),
        (
            [f"{10**17 + n}" for n in range(12)],
            [f"{10**17 + n * 1000}" for n in range(12)],
            "rounded",
        ),
        (ZIPS, [str(int(one)) for one in ZIPS], "zeros lost"),
        ([str(int(one)) for one in ZIPS], ZIPS, "no leading zeros"),
        (["2024-03-01", "2024-03-02"], ["01/03/2024"], "day or the month"),
        (["0:01:05", "0:02:00"], ["65"], "not a duration"),
    ],
)
def test_a_value_that_has_lost_its_meaning_is_refused(prepared, csv_of, training, later, message):
    encoder = prepared(csv_of("log.csv", training), split="random").encoder
    with pytest.raises(UserError, match=rf"new\.csv, row 1 .*column 'x'.*{message}"):
        encoded(encoder, csv_of("new.csv", later))


def test_damaged_ids_are_refused_in_training_too(prepared, csv_of):
    with pytest.raises(UserError, match=r"'x'.*rounded"):
        prepared(csv_of("log.csv", [f"{1.2e11 + n * 1e6:.5E}" for n in range(40)]))
    with pytest.raises(UserError, match=r"'x'.*rounded"):
        prepared(csv_of("log.csv", ["1.23457E+11"]))
    with pytest.raises(UserError, match=r"'x'.*zeros lost"):
        prepared(csv_of("log.csv", ZIPS + [str(int(one)) for one in ZIPS]))


def test_a_new_id_with_a_leading_zero_is_only_unknown(prepared, csv_of):
    encoder = prepared(csv_of("log.csv", ["90210", "10001"])).encoder
    assert not encoded(encoder, csv_of("new.csv", ["02134"]))[0].any()


def test_ids_keep_their_value_with_points_between_thousands(prepared, csv_of):
    encoder = prepared(plain := csv_of("log.csv", ["1000", "1012"])).encoder
    np.testing.assert_equal(
        encoded(encoder, csv_of("new.csv", ["1.000", "1.012"])), encoded(encoder, plain)
    )


@pytest.mark.parametrize("mark", [",", ".", " "])
def test_counts_keep_their_value_with_a_mark_between_thousands(prepared, csv_of, mark):
    counts, fields = range(50, 9000, 305), (FieldConfig("x", "dense", transform="none"),)
    path = csv_of("log.csv", [f"{count:,}".replace(",", mark) for count in counts])
    assert set(encoded(prepared(path, fields=fields).encoder, path)[1].ravel()) == set(counts)


def test_later_files_are_utf8_unless_named_otherwise(prepared, write, log):
    old, new = write("old.csv", log.encode("cp1252")), write("new.csv", log)
    encoder = prepared(old, encoding="cp1252").encoder
    (named,) = encode_files(str(old), encoder, labelled=False, encoding="cp1252")
    assert named.ids.all()
    np.testing.assert_equal(encoded(encoder, new)[0], named.ids)
    with pytest.raises(UserError, match="--encoding"):
        encoded(encoder, old)


def test_json_lines_as_python_writes_them(prepared, write):
    ids, prices = [2**63 + 1, 2**63 + 2, 5], [1.5, float("nan"), "2.5", None, 3]
    rows = [{"label": n % 2 == 0, "id": ids[n % 3], "price": prices[n % 5]} for n in range(210)]
    path = write("log.jsonl", "\n".join(map(json.dumps, rows)))
    same = write("log.csv", pd.DataFrame(rows).to_csv(index=False))
    assert prepared(path).fingerprint == prepared(same).fingerprint
    with pytest.raises(UserError, match=r"row 211 \(line 212\): not a JSON object"):
        prepared(write("log.jsonl", path.read_text() + "\n\n{"))
