import csv
from pathlib import Path

import pyarrow as pa
import pytest

from aefs_rec.data.files import check_not_input
from aefs_rec.data.scores import check_destination, write_scores
from aefs_rec.errors import UserError


def test_csv_spells_out_a_uuid(tmp_path):
    write_scores([pa.table({"id": pa.array([bytes(16)], pa.uuid())})], tmp_path / "out.csv")
    assert "00000000-0000-0000-0000-000000000000" in (tmp_path / "out.csv").read_text()


def test_csv_keeps_text_as_text_and_every_value_of_a_list(tmp_path):
    text = pa.array(["=1+1", " @sum", "-5", "-x"]).dictionary_encode()
    table = pa.table({"+id": text, "list": [["=a", None], ["b", "c"], None, []]})
    assert write_scores([table], tmp_path / "out.csv") == 4
    assert list(csv.reader((tmp_path / "out.csv").read_text().splitlines())) == [
        ["'+id", "list"],
        ["'=1+1", "'=a|"],
        ["' @sum", "b|c"],
        ["-5", ""],
        ["'-x", ""],
    ]


def test_scores_may_not_be_written_where_the_next_read_would_take_them_for_input(write, tmp_path):
    model = tmp_path / "model"
    write("a.csv", ""), write("b.parquet", "")
    for data in (tmp_path, tmp_path / "*.csv", tmp_path / "**/*.csv", tmp_path / "**"):
        with pytest.raises(UserError, match="part of the input"):
            check_destination(tmp_path / "scores.csv", model, str(data))
    check_destination(tmp_path / "scored" / "a.csv", model, str(tmp_path / "a.csv"))
    check_destination(tmp_path / "scores.csv", model, str(tmp_path / "*.parquet"))


def test_an_input_is_never_the_output_however_either_is_spelt(write, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HOME", str(tmp_path))
    file, model = write("logs/d1/a.csv", ""), write("model/encoder/vocabularies.parquet", "")
    Path("links").mkdir()
    Path("links/soft.csv").symlink_to(file), Path("hard.csv").hardlink_to(file)
    Path("folder").symlink_to("logs")
    spellings = ["logs/d1/a.csv", "links/soft.csv", "hard.csv", "folder/d1/../d1/a.csv"]
    for data in [*spellings, "logs/d*", "*/*/a.csv", "links", "~/logs", file.as_uri()]:
        for out in [*spellings, model]:
            with pytest.raises(UserError, match="part of the input"):
                check_destination(Path(out), Path("model"), data)
    with pytest.raises(UserError, match="part of the input"):
        check_not_input(Path("logs"), None, "links")


def test_what_a_killed_writer_left_is_cleared_and_a_running_writers_file_is_not(write, tmp_path):
    killed, foreign = write(".aefs-scratch-123/lock", "old.csv"), write(".notes.partial", "")
    table = pa.table({"score": [0.5]})

    def while_another_writes():
        yield table
        write_scores([table], tmp_path / "inner.csv")

    write_scores(while_another_writes(), tmp_path / "outer.csv")
    assert not killed.exists()
    assert {path.name for path in tmp_path.iterdir()} == {foreign.name, "inner.csv", "outer.csv"}
