import io
import os
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.csv
import pyarrow.parquet as pq
import pytest
from filelock import FileLock

from aefs_rec.config.data import DataConfig, FieldConfig
from aefs_rec.data import prepare as cache
from aefs_rec.data.files import find_files
from aefs_rec.data.source import encode_files
from aefs_rec.data.synthetic import SyntheticLog
from aefs_rec.errors import UserError


@pytest.fixture
def builds(monkeypatch):
    calls, build = [], cache._Build.run
    monkeypatch.setattr(cache._Build, "run", lambda self: calls.append(build(self)))
    return calls


def test_the_cache_is_reused_until_input_or_settings_change(prepared, write, log, builds):
    path = write("log.csv", log)
    with ThreadPoolExecutor(3) as pool:
        first, *_ = pool.map(prepared, [path] * 3)
    assert len(builds) == 1
    assert not any(p.stat().st_mode & 0o077 for p in first.folder.parent.rglob("*"))
    assert prepared(path, split_seed=1).fingerprint != first.fingerprint
    assert prepared(write("moved.csv", log)).fingerprint == first.fingerprint

    before = path.stat()
    path.write_text(log.replace("Oslo", "Bern"), "utf-8")
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert prepared(path).fingerprint != first.fingerprint


def test_a_failed_or_damaged_entry_is_never_reused(prepared, write, log, builds, tmp_path):
    with pytest.raises(UserError):
        prepared(write("bad.csv", log + "7,001,1,a\n"))
    assert not [path for path in (tmp_path / "cache").iterdir() if path.is_dir()]
    path = write("log.csv", log)
    os.truncate(next(prepared(path).folder.glob("train-*")), 10)
    assert sum(map(len, prepared(path).batches("train", 64))) == 160
    assert len(builds) == 2
    rows = next(prepared(path).folder.glob("valid-*"))
    whole, before = rows.read_bytes(), rows.stat()
    rows.write_bytes(whole[:50] + bytes([whole[50] ^ 1]) + whole[51:])
    os.utime(rows, ns=(before.st_atime_ns, before.st_mtime_ns))
    prepared(path)
    assert rows.read_bytes() == whole


def test_a_build_removes_old_entries_and_what_killed_builds_left(prepared, write, log):
    path = write("log.csv", log)
    old, reused, read = (prepared(path, split_seed=seed) for seed in range(3))
    for data in (old, reused, read):
        os.utime(data.folder, (0, time.time() - 31 * 24 * 3600))
    next(read.batches("train", 8))
    killed, running, foreign = (
        write(f"cache/{name}.partial/rows", "").parent for name in ("a" * 24, "b" * 24, "notes")
    )
    for folder in (killed, foreign):
        folder.with_suffix(".lock").touch()
    with FileLock(running.with_suffix(".lock")):
        prepared(path, split_seed=1)
        assert not killed.exists()
        new = prepared(path, split_seed=3)
    left = {entry.stem for entry in new.folder.parent.iterdir()}
    assert left == {
        kept.stem for kept in (reused.folder, read.folder, new.folder, running, foreign)
    }
    assert running.exists()


def test_an_unwritable_cache_is_a_message(write):
    with pytest.raises(UserError, match=r"Set data\.cache"):
        SyntheticLog(rows=80).write(write("file", ""), DataConfig())


def test_fitting_sees_training_rows_only_and_new_users_stay_apart(prepared, write, log):
    held_out = write("new.csv", "label,user_id,price,city\n0,x,9,Rome\n1,y,99,Rome\n1,x,2.5,Rome\n")
    valid = write("valid.csv", "label,user_id,price,city\n0,y,8,Rome\n1,x,7,Rome\n")
    paths = {"valid_path": str(valid), "test_path": str(held_out)}
    data = prepared(write("log.csv", log), user="user_id", min_count=1, **paths)
    (block,) = data.batches("test", 10)
    assert data.rows["train"] == 200
    assert not block.ids[:, :2].any()
    assert len(set(block.values[:, 0])) == 1  # 2.5 is the largest training price.
    assert block.users[0] == block.users[2] != block.users[1]


def test_a_split_by_time_keeps_equal_times_together(prepared, write):
    rows = [f"{n // 20 % 2},2024-01-{n % 20 + 1:02},{n % 20 + 1}\n" for n in range(200)]
    path = write("log.csv", "".join(["label,when,day\n", *rows]))
    data = prepared(path, time="when", min_count=1)
    assert data.rows == {"train": 160, "valid": 20, "test": 20}
    assert sorted(map(int, data.encoder.vocabularies["day"].tokens.to_pylist())) == [*range(1, 17)]
    fields = (FieldConfig("day", "dense", transform="none"),)
    (block,) = prepared(path, time="when", fields=fields).batches("test", 99)
    assert set(block.values[:, 0]) == {19, 20}


def test_parquet_and_csv_give_the_same_ids(prepared, tmp_path):
    columns = {
        "label": [True, False, False, True, False] * 40,
        "big": pd.array([2**63 + 1, 2**63, None, 5] * 50, "UInt64"),
        "code": ["007", "7", "07", None] * 50,
        "flag": [True, False] * 100,
        "item": [1, 2, 3, 4] * 50,
        "price": [0.1, None, 2.0, -3.0] * 50,
        "tags": [["a b", "c"], [], ["c"], None] * 50,
    }
    frame = pd.DataFrame(columns)
    frame.to_parquet(tmp_path / "log.parquet")
    frame.to_csv(tmp_path / "log.csv", index=False)
    frame.astype({"item": float}).iloc[:, ::-1].to_csv(tmp_path / "other.csv")
    data = prepared(tmp_path / "log.parquet")
    assert data.schema.tables == {"big": 5, "code": 5, "flag": 3, "item": 5, "price": 2, "tags": 3}
    from_csv = prepared(tmp_path / "log.csv")
    assert from_csv.fingerprint == data.fingerprint
    (expected,) = encode_files(str(tmp_path / "log.parquet"), from_csv.encoder, labelled=True)
    (found,) = encode_files(str(tmp_path / "other.csv"), data.encoder, labelled=True)
    np.testing.assert_equal(vars(found), vars(expected))


def test_partition_folders_are_columns(prepared, write, log, tmp_path):
    table = pyarrow.csv.read_csv(io.BytesIO(log.encode()))
    pq.write_to_dataset(table, tmp_path / "log", ["city", "label"])
    write("log/_SUCCESS", "")
    data = prepared((tmp_path / "log").as_uri(), ignore=("price",))
    assert data.schema.names == ["user_id", "city"]
    assert sorted(data.encoder.vocabularies["city"].tokens.to_pylist()) == ["", "Oslo", "São Paulo"]
    assert sum(data.rows.values()) == 200


def test_globs(write, tmp_path):
    for name in ("a.csv", "b[1].csv", "x/c.csv", "x/y/d.csv", "x/e.tsv", "x/.f.csv"):
        write(name, "")
    for pattern, expected in {
        "*.csv": "ab",
        "**/*.csv": "abcd",
        "x": "ced",
        "b[1].csv": "b",
    }.items():
        files = find_files(str(tmp_path / pattern))
        assert "".join(file.path.rpartition("/")[2][0] for file in files) == expected
    with pytest.raises(UserError, match="no data files"):
        find_files(str(tmp_path / "*.parquet"))


def test_a_fault_in_parquet_names_its_file_and_row(prepared, tmp_path):
    for name, weight in (("a", 1), ("b", -1)):
        table = pa.table({"label": [0, 1, 0], "x": [1, 2, 3], "w": [1, 1, weight]})
        pq.write_table(table, tmp_path / f"{name}.parquet", 2)
    with pytest.raises(UserError, match=r"b\.parquet, row 3: column 'w' holds -1"):
        prepared(tmp_path / "*.parquet", weight="w")


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"label": None}, "Set data.label"),
        ({"ignore": ("cty",)}, "no column 'cty'"),
        ({"valid_share": 0.5, "test_share": 0.5}, "no rows to train on"),
        ({"hash_rows": 2**30}, "over the limit"),
        ({"encoding": "utf-9"}, "not a text encoding"),
        ({"fields": (FieldConfig("label"),)}, "reads the label"),
        ({"fields": (FieldConfig("city"), FieldConfig("city"))}, "2 fields are named"),
        ({"fields": (FieldConfig("city", combiner="sum"),)}, 'combiner needs kind = "multi"'),
        ({"fields": (FieldConfig("city", table="price"), FieldConfig("price", "dense"))}, "shared"),
    ],
)
def test_bad_settings(prepared, write, log, settings, message):
    with pytest.raises(UserError, match=message):
        prepared(write("log.csv", log), **settings)
