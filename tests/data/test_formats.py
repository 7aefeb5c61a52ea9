import gzip
import math
import os
from collections import Counter
from pathlib import Path

import pytest

from aefs_rec.config.data import FieldConfig
from aefs_rec.data.source import encode_files
from aefs_rec.errors import UserError


def first_row(data, path, labelled=True):
    block = next(encode_files(str(path), data.encoder, labelled=labelled))
    known = data.encoder.vocabularies
    return {
        name: known[name].tokens[id - 1].as_py() if id else None
        for name, id in zip(data.schema.names, block.ids[0].tolist(), strict=False)
    }


def test_criteo_with_and_without_labels(prepared, write):
    cells = "\t".join(["100", "", *["-1"] * 11, "00000e12", *[""] * 25])
    data = prepared(write("train.txt", f"0\t{cells}\n1\t{cells}\n" * 100), format="criteo")
    unlabelled = write("test.txt", cells)
    row = first_row(data, unlabelled, labelled=False)
    assert [row[name] for name in ("I1", "I2", "I3", "C1", "C26")] == [
        "21",
        "",
        "-3",
        "00000e12",
        "",
    ]
    with pytest.raises(UserError, match="without labels"):
        first_row(data, unlabelled)


def test_kdd12_counts_clicks_as_positive(prepared, write):
    rows = [f"{n % 4}\t5\t{2**64 - 1}" + "\t1" * 9 + "\n" for n in range(200)]
    path = write("training.txt", "".join(rows))
    data = prepared(path, format="kdd12", ignore=("depth",))
    assert len(data.schema) == 10
    assert first_row(data, path)["DisplayURL"] == str(2**64 - 1)
    assert next(encode_files(str(path), data.encoder, labelled=True)).labels[:3].tolist() == [
        0,
        1,
        1,
    ]


def test_movielens_is_joined(prepared, write):
    write("ml/users.dat", "2::M::56::16::70072\n1::F::1::10::01234-5\n")
    write("ml/movies.dat", '9::"Été" 2001: A, B (1968)::Drama|War\n'.encode("iso-8859-1"))
    ratings = "1::9::4::100\n2::9::3::101\n" * 100
    path = write("ml/ratings.dat", ratings)
    write("ml/joined.parquet", "a converted copy")
    data = prepared(path.parent, format="movielens")
    expected = ["1", "9", "F", "1", "10", "01234-5", "1968"]
    assert list(first_row(data, path).values()) == expected
    assert [field.side[0] for field in data.schema.fields] == list("uiuuuuii")
    block = next(encode_files(str(path), data.encoder, labelled=True))
    assert (block.labels[:2].tolist(), block.list_lengths[0, 0]) == ([1, 0], 2)
    with pytest.raises(UserError, match=r"row 201.*'3', which is not in users\.dat"):
        prepared(write("ml/ratings.dat", ratings + "3::9::1::5\n"), format="movielens")


@pytest.fixture
def real():
    if not os.environ.get("AEFS_DATA"):
        pytest.skip("AEFS_DATA is not set")
    return Path(os.environ["AEFS_DATA"])


SLOTS = FieldConfig("genre", "multi", columns=("genre1", "genre2", "genre3"), padding="missing")


@pytest.mark.parametrize(
    ("name", "settings", "rows", "fields", "unlabelled"),
    [
        ("criteo/train.txt.gz", {"format": "criteo"}, 137_139, 39, "criteo/test.txt.gz"),
        ("avazu/train.gz", {"format": "avazu"}, 29_997, 22, "avazu/test.gz"),
        ("kdd12/training.txt.gz", {"format": "kdd12"}, 10_993, 11, None),
        ("movielens-1m/ratings.dat", {"format": "movielens"}, 100_000, 8, None),
        ("movielens-1m/joined.parquet", {}, 1_000_209, 8, None),
        (
            "librecommender/sample_movielens_merged.csv",
            {"label_threshold": 3, "fields": (FieldConfig("user"), SLOTS)},
            19_999,
            2,
            None,
        ),
    ],
)
def test_real_files(prepared, real, name, settings, rows, fields, unlabelled):
    data = prepared(real / name, **settings)
    assert (sum(data.rows.values()), len(data.schema)) == (rows, fields)
    blocks = encode_files(str(real / (unlabelled or name)), data.encoder, labelled=False)
    assert sum(map(len, blocks)) == (2000 if unlabelled else rows)


def test_real_criteo_vocabularies_match_plain_python(prepared, write, real):
    with gzip.open(real / "criteo/train.txt.gz", "rt") as file:
        lines, valid, test = ([next(file) for _ in range(5000)] for _ in range(3))
    for name, rows in (("train", lines), ("valid", valid), ("test", test)):
        folder = write(f"log/{name}.txt", "".join(rows)).parent
    data = prepared(folder, format="criteo")
    columns = list(zip(*(line.rstrip("\n").split("\t")[1:] for line in lines), strict=True))
    for name, cells in zip(data.schema.names, columns, strict=True):
        if name.startswith("I"):
            cells = [
                c and str(int(math.log(int(c)) ** 2) if int(c) > 2 else int(c) - 2) for c in cells
            ]
        expected = {token for token, count in Counter(cells).items() if count >= 10}
        assert set(data.encoder.vocabularies[name].tokens.to_pylist()) == expected
