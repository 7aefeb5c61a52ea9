import gzip
import re

import pytest

from aefs_rec.config.data import FieldConfig
from aefs_rec.data import readers
from aefs_rec.data.source import encode_files
from aefs_rec.errors import UserError

SAVED_AS = {
    "semicolons": lambda text: text.replace(",", ";"),
    "tabs": lambda text: text.replace(",", "\t"),
    "byte-order mark and CRLF": lambda text: "\ufeff" + text.replace("\n", "\r\n"),
    "CR": lambda text: text.replace("\n", "\r"),
    "no last line end": str.rstrip,
    "blank lines": lambda text: "\n" + text.replace("Oslo\n", "Oslo\n\n  \n,,,\n"),
    "quoted": lambda text: re.sub(r"[^,\n]+", r'"\g<0>"', text),
    "spaces": lambda text: text.replace(",", " , "),
    "header": lambda text: text.replace("label,user_id", "LABEL, User ID "),
    "Excel's separator line": lambda text: "sep=;\n" + text.replace(",", ";"),
    "other Unicode": lambda text: text.replace("ão ", "a\u0303o\u00a0"),
    "index column": lambda text: re.sub(r"(?m)^(?=\d)", "5,", "," + text),
    "title": lambda text: 'Clicks by label, for 5" screens\nlabel,yes\n\n' + text,
    "wide title": lambda text: "Sales,by,city,and,user,2024\n" + text,
    "decimal commas": lambda text: text.replace(",", ";").replace(".", ","),
    "trailing separator": lambda text: text.replace("\n", ",\n"),
}


@pytest.fixture(params=[100, 2**20], ids=["many pieces", "one piece"])
def pieces(request, monkeypatch):
    monkeypatch.setattr(readers, "_PIECE_BYTES", request.param)


@pytest.mark.parametrize("name", SAVED_AS)
def test_a_file_as_people_save_it_is_the_same_data(prepared, write, log, name, monkeypatch):
    clean = prepared(write("clean.csv", log))
    monkeypatch.setattr(readers, "_PIECE_BYTES", 1001)
    assert prepared(write("saved.csv", SAVED_AS[name](log))).fingerprint == clean.fingerprint


def test_settings_for_what_cannot_be_detected(prepared, write, log):
    clean = prepared(write("clean.csv", log)).fingerprint
    for encoding in ("cp1252", "utf-16"):
        path = write(f"{encoding}.csv", log.encode(encoding))
        with pytest.raises(UserError, match=r"not UTF-8.*data\.encoding"):
            prepared(path)
        assert prepared(path, encoding=encoding).fingerprint == clean
    path = write("comma.csv", log.replace(",", ";").replace(".", ","))
    assert prepared(path).fingerprint == clean
    assert prepared(path, decimal=",").fingerprint == clean
    assert prepared(write("LOG.CSV.GZ", gzip.compress(log.encode()))).fingerprint == clean
    assert prepared(write("wide.csv", log.replace(",", "::")), separator="::").fingerprint == clean


def test_a_file_without_a_header_takes_the_given_names(prepared, write, log):
    header, rows = log.split("\n", 1)
    data = prepared(write("bare.csv", rows), columns=tuple(header.split(",")))
    assert data.fingerprint == prepared(write("log.csv", log)).fingerprint
    for text in (log, rows, rows.replace("\n", ",\n"), re.sub(r"(?m)^\d,", "", rows)):
        (block,) = encode_files(str(write("new.csv", text)), data.encoder, labelled=False)
        assert len(block) == 200 and block.ids.all()
    with pytest.raises(UserError, match=r"data\.columns"):
        prepared(write("bare.csv", rows))


def test_labels_in_words_need_the_positive_one(prepared, write, log):
    path = write("words.csv", log.replace("\n1,", "\nClicked,").replace("\n0,", "\nskipped,"))
    with pytest.raises(UserError, match=r"row 1 .*'skipped'.*data\.positive"):
        prepared(path)
    clean = prepared(write("log.csv", log))
    assert prepared(path, positive="clicked").fingerprint == clean.fingerprint


def test_a_fault_below_cells_of_several_lines_names_its_line(prepared, write, log):
    text = log.replace("Oslo", '"Oslo,\n\n1,2,3,4"') + ",,,\n"
    for row in ("7,001,1,a", "1,001"):
        with pytest.raises(UserError, match=r"row 201 \(line 337\)"):
            prepared(write("log.csv", f"{text}{row}\n"))


def test_small_files_are_joined_and_a_fault_still_names_its_own(prepared, write, log):
    whole = prepared(write("log.csv", log))
    header, *rows = log.splitlines(True)
    for start in range(0, 200, 20):
        folder = write(f"parts/{start:03}.csv", "".join([header, *rows[start : start + 20]])).parent
    assert prepared(folder).fingerprint == whole.fingerprint
    assert [*map(len, encode_files(str(folder), whole.encoder, labelled=True))] == [200]
    write("parts/100.csv", re.sub(r"(?m)^(.*),(.*)$", r"\2,\1", "".join([header, *rows[100:120]])))
    assert prepared(folder).fingerprint == whole.fingerprint
    write("parts/100.csv", f"{header}{rows[0]}7,001,1,a\n")
    with pytest.raises(UserError, match=r"100\.csv, row 2 \(line 3\): column 'label'"):
        prepared(folder)


def test_a_quoted_windows_line_break_survives_at_any_place(monkeypatch):
    layout = readers._Layout(",", "ab")
    for block_bytes in range(20, 32):
        monkeypatch.setattr(readers, "_BLOCK_BYTES", block_bytes)
        assert layout.parse(b'1,"x\r\ny"\r\n' * 9)["b"].to_pylist() == ["x\r\ny"] * 9


def test_quoted_cells_hold_separators_and_line_breaks(prepared, write, log, pieces):
    text = log.replace("Oslo", '"Oslo,\n""N"""').replace("São Paulo", '5" nail')
    tokens = prepared(write("log.csv", text)).encoder.vocabularies["city"].tokens
    assert sorted(tokens.to_pylist()) == ["", '5" nail', 'Oslo,\n"N"']


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ("1,001,0.5", r"row 201 \(line 203\): 3 cell"),
        ("1,001,0.5,a,b", r"row 201 \(line 203\): 5 cell"),
        ("2,001,0.5,a", r"row 201 \(line 203\): column 'label' holds '2'.*label_threshold"),
        (",001,0.5,a", r"row 201 \(line 203\): column 'label' holds nothing"),
        ("1,001,cheap,a", r"row 201 \(line 203\): column 'price' holds 'cheap'"),
        ("-1,001,0.5,a", "both -1 and 0"),
        ('1,001,0.5,"a\n0,002,0.5,"b', r"row 201 \(line 203\): it opens a quote"),
    ],
)
def test_a_bad_row_is_named(prepared, write, log, pieces, row, message):
    path = write("log.csv", f"{log}\n{row}\n0,001,0.5,a\n")
    with pytest.raises(UserError, match=rf"log\.csv.*{message}"):
        prepared(path, fields=(FieldConfig("price", "dense"),))


def test_bad_files_are_named(prepared, write, log):
    for name, content, message in [
        ("empty.csv", "", "is empty"),
        ("header.csv", "label,a\n", "has no rows"),
        ("cut.csv.gz", gzip.compress(log.encode())[:-20], "cannot be read"),
        ("cut.parquet", b"PAR1 and no more", "cannot be read"),
        ("other.csv", log.replace("label", "lable"), "no column 'label'.*mean 'lable'"),
        ("twice.csv", log.replace("price", "city"), "2 columns are named 'city'"),
        ("ones.csv", log.replace("\n0,", "\n1,"), "one class only"),
        ("tiny.csv", "label,a\n0,x\n1,y\n", "too few rows"),
        ("long.csv.gz", gzip.compress(b"label,a\n1," + b"x" * 2**25, 1), "line 2 is longer"),
        ("wide.csv", "label" + ",a" * 5000 + "\n1" + ",1" * 5000, "limit of 4,096"),
        ("log.txt", log, r"Set data\.format"),
    ]:
        with pytest.raises(UserError, match=rf"{name}.*{message}"):
            prepared(write(name, content))


def test_kinds_are_judged_on_every_row(prepared, write, pieces):
    rows = [f"{n % 2},{n % 3},{n % 3},{n % 3},{n % 3}.0,[{n % 3}]\n" for n in range(200)]
    data = prepared(write("log.csv", "".join(["label,a,b,c,d,e\n", *rows, "1,0.5,x,2.0,NA,\n"])))
    kinds = {field.name: field.kind for field in data.schema.fields}
    assert kinds == {"a": "dense", "b": "sparse", "c": "sparse", "d": "sparse", "e": "multi"}
    assert data.assumptions[0] == "Assumed sparse: b, c, d"


def test_kinds_follow_the_values_and_the_names(prepared, write):
    rows = [f"{n % 2},{n % 3}.0,{n % 3}.0,${n % 3}.5,{n % 3}.5\n" for n in range(200)]
    data = prepared(write("log.csv", "".join(["label,ad_id,age,cost,x\n", *rows, "1,,,,1e9\n"])))
    assert data.assumptions == ["Assumed sparse: ad_id", "Assumed dense: age, cost, x"]


def test_prediction_scores_a_row_of_empty_cells_and_names_a_missing_column(prepared, write, log):
    encoder = prepared(write("log.csv", log)).encoder
    path = write("new.csv", "city,price,user_id\n,,\n\nOslo,1,001\n")
    assert sum(map(len, encode_files(str(path), encoder, labelled=False))) == 2
    with pytest.raises(UserError, match=r"new\.csv: no column 'label'"):
        list(encode_files(str(path), encoder, labelled=True))
