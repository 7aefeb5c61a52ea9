import csv

import pyarrow as pa

from aefs_rec.data.scores import write_scores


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
