import re
import tomllib

import msgspec
import numpy as np
import pandas as pd
import pytest

from aefs_rec.cli.training import init_command
from aefs_rec.config.data import DataConfig, FieldConfig
from aefs_rec.data import columns, readers
from aefs_rec.data.infer_config import draft_config
from aefs_rec.data.prepare import prepare
from aefs_rec.errors import UserError

ODD_NAME = 'a "b"\n[c] = \\d'


@pytest.mark.parametrize("extension", ["csv", "parquet"])
def test_a_draft_finds_the_fields_and_prepares(tmp_path, extension):
    rng, rows = np.random.default_rng(0), 400
    stars = np.tile([1, 2, 4, 5], rows // 4)
    slots = rng.choice([["a", "-"], ["b", "a"], ["b", "-"]], rows)
    frame = pd.DataFrame(
        {
            "stars": stars,
            "row": np.arange(rows),
            "user_id": rng.permutation([*range(40), *[99] * 360]),
            "price": rng.lognormal(size=rows),
            "tags": rng.choice(["x|y", "y", "z"], rows),
            "seen": [[n % 3, 7] for n in range(rows)],
            "genre1": slots[:, 0],
            "genre2": slots[:, 1],
            ODD_NAME: rng.choice(["Lee, A", "Ray, B"], rows),
            "version\nx = 1": "v1",
            "verdict": np.where(stars > 3, "good", "bad"),
            "seconds": stars + rng.random(rows),
            "embedding": rng.normal(size=(rows, 3)).tolist(),
            "shown": pd.to_datetime(np.arange(rows) // 8, unit="m"),
            "created_at": 1_700_000_000 + np.arange(rows) // 8,
        }
    )
    path = tmp_path / f"log.{extension}"
    getattr(frame, f"to_{extension}")(path, index=False)
    text = draft_config(DataConfig(str(path), label="stars", cache=str(tmp_path / "cache")))

    config = msgspec.convert(tomllib.loads(text)["data"], DataConfig)
    assert (config.label_threshold, config.user) == (2, "user_id")
    assert config.fields == (
        FieldConfig("user_id", side="user"),
        FieldConfig("price", "dense"),
        FieldConfig("tags", "multi", separator="|"),
        FieldConfig("seen", "multi"),
        FieldConfig("genre", "multi", columns=("genre1", "genre2"), padding="-"),
        FieldConfig(ODD_NAME),
        FieldConfig("embedding", "vector", length=3),
    )
    for remark in (
        "400 rows, 50.0% positive",
        "41 distinct values; about 10.0% unknown",
        "'row' differs in nearly every row",
        "'version\\nx = 1' is constant",
        "'verdict' gives the label away",
        "'seconds' gives the label away",
        "3 floats a row",
        "'shown' holds times",
        "'created_at' holds times",
    ):
        assert remark in text
    assert len(prepare(config).schema) == 7


def test_a_large_log_is_judged_on_all_rows_and_not_on_its_sample(tmp_path, monkeypatch):
    monkeypatch.setattr(columns, "_SAMPLE_CELLS", 500)
    monkeypatch.setattr(readers, "_PARQUET_VALUES", 2**14)
    monkeypatch.setattr(columns, "_KEPT_VALUES", 2**13)
    rng, row = np.random.default_rng(0), np.arange(80_000)
    # 15,000 members with four rows each, and 20,000 with one.
    member = rng.permutation(np.where(row < 60_000, row // 4, row))
    frame = {"click": row % 2, "row": row, "member": member, "rare": row == 5}
    pd.DataFrame(frame).to_parquet(tmp_path / "log.parquet")
    text = draft_config(DataConfig(str(tmp_path / "log.parquet"), label="click"))

    assert [field["name"] for field in tomllib.loads(text)["data"]["fields"]] == ["member", "rare"]
    distinct, unknown = re.search(r"About (\S+) distinct values; about (\S+)%", text).groups()
    assert int(distinct.replace(",", "")) == pytest.approx(35_000, rel=0.04)
    assert float(unknown) == pytest.approx(25, abs=1)


def test_a_draft_says_why_a_column_of_decimals_is_sparse(write, log):
    with pytest.raises(UserError, match=r"row 201.*'price' holds 'free'"):  # One is a slip.
        init_command([str(write("log.csv", log + "1,001,free,a\n")), "--label", "label"])
    often = log + "1,001,free,a\n0,001,free,a\n" * 10
    text = draft_config(DataConfig(str(write("log.csv", often)), label="label"))
    assert "# 'price' has decimals but is sparse, because it holds 'free'." in text


def test_init_takes_the_settings_that_its_messages_name(write, log, capsys):
    path = write("log.csv", log.replace(",", ";").replace(".", ",").encode("cp1252"))
    flags = [str(path), "--label", "label", "--data.encoding", "cp1252", "--data.decimal", ","]
    init_command(flags)
    drafted = tomllib.loads(capsys.readouterr().out)["data"]
    assert (drafted["encoding"], drafted["decimal"]) == ("cp1252", ",")
    assert [field["kind"] for field in drafted["fields"]] == ["sparse", "dense", "sparse"]
    with pytest.raises(UserError, match="min_count"):
        init_command([*flags, "--data.min-count", "0"])


def test_init_refuses_the_splits_that_training_would(write, log, tmp_path):
    negatives = write("negatives.csv", log.splitlines(True)[0] + "0,001,1.5,a\n" * 5)
    flags = [str(write("a.csv", log)), "--label", "label"]
    with pytest.raises(UserError, match="no positive row"):
        init_command([*flags, "--data.test-path", str(negatives)])
    write("a2.csv", log)
    with pytest.raises(UserError, match="repeats rows of"):
        init_command([str(tmp_path / "a*.csv"), *flags[1:]])
