import csv

import pyarrow as pa
import pytest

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


def test_scores_may_not_be_written_where_the_next_read_would_take_them_for_input(tmp_path):
    for data in (tmp_path, tmp_path / "*.csv", tmp_path / "scores.csv"):
        with pytest.raises(UserError, match="part of the input"):
            check_destination(tmp_path / "scores.csv", str(data))
    check_destination(tmp_path / "scored" / "a.csv", "a.csv")
    check_destination(tmp_path / "scores.csv", str(tmp_path / "*.parquet"))
