"""Each public format trains and predicts from its raw files."""

import pyarrow.parquet as pq
import pytest

from tests.harness import aefs

SLOTS = """
[data]
label = "label"
label_threshold = 3
fields = [
    { name = "user" },
    { name = "item" },
    { name = "age", kind = "dense" },
    { name = "genre", kind = "multi", columns = ["genre1","genre2","genre3"], padding = "missing" },
]
"""
MERGED = "librecommender/sample_movielens_merged.csv"


@pytest.mark.parametrize(
    ("settings", "train", "new", "rows"),
    [
        ('data.format = "criteo"', "criteo/train.txt.gz", "criteo/test.txt.gz", 2000),
        ('data.format = "avazu"', "avazu/train.gz", "avazu/test.gz", 2000),
        ('data.format = "kdd12"', "kdd12/training.txt.gz", "kdd12/training.txt.gz", 10_993),
        (
            'data.format = "movielens"',
            "movielens-1m/ratings.dat",
            "movielens-1m/ratings.dat",
            10**5,
        ),
        (SLOTS, MERGED, MERGED, 19_999),
    ],
    ids=["criteo", "avazu", "kdd12", "movielens", "slot columns"],
)
def test_a_real_log_trains_and_predicts(real_data, tmp_path, settings, train, new, rows):
    config, run, out = tmp_path / "config.toml", tmp_path / "run", tmp_path / "scores.parquet"
    config.write_text(settings)
    flags = ["--data.path", real_data / train, "--train.max-steps", 20, "--out", run]
    for command in (
        ["train", "--config", config, *flags],
        ["predict", run, real_data / new, "--out", out],
    ):
        done = aefs(*command)
        assert done.returncode == 0, done.stderr
    scores = pq.read_table(out)["score"].to_numpy()
    assert len(scores) == rows
    assert 0 < scores.min() < scores.max() < 1
