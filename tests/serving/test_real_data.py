"""Bundles of the public logs, in their raw formats."""

import gzip
import json

import pyarrow.parquet as pq
import pytest

from aefs_rec import Predictor
from aefs_rec.data.readers import RAW_FORMATS
from tests.harness import aefs


def int8_bundle(path, format, folder, *more):
    flags = ["--data.path", path, "--data.format", format, "--train.max-steps", 40]
    flags += ["--data.split", "random"]
    assert aefs("train", *flags, "--model.hidden", 16, "--out", folder / "run").returncode == 0
    options = ["--out", folder / "bundle", "--dtype", "int8", "--json", *more]
    done = aefs("export", folder / "run", *options)
    change = json.loads(done.stdout)["change"]
    assert change["exported_auc"] == pytest.approx(change["trained_auc"], abs=5e-4)
    return folder / "bundle"


def test_criteo_rows_score_alike_from_a_file_and_from_dicts(real_data, tmp_path):
    bundle = int8_bundle(real_data / "criteo/train.txt.gz", "criteo", tmp_path)
    file, out = real_data / "criteo/test.txt.gz", tmp_path / "scores.parquet"
    assert aefs("predict", bundle, file, "--out", out, "--keep", "C1").returncode == 0
    names, lines = RAW_FORMATS["criteo"].columns[1:], gzip.decompress(file.read_bytes()).decode()
    rows = [dict(zip(names, line.split("\t"), strict=True)) for line in lines.splitlines()]
    written, predictor = pq.read_table(out).to_pydict(), Predictor(bundle)
    assert written["C1"] == [row["C1"] for row in rows]
    alone = [predictor.predict([row])[0] for row in rows[:100]]
    assert alone == pytest.approx(written["score"][:100], abs=1e-5)


def test_movielens_recommendations_leave_out_most_of_what_was_rated(real_data, tmp_path):
    ratings = real_data / "movielens-1m/ratings.dat"
    predictor = Predictor(int8_bundle(ratings, "movielens", tmp_path, "--catalogue"))
    cells = [line.split("::") for line in ratings.read_text().splitlines()]
    user = cells[0][0]
    every, unseen = (
        set(predictor.recommend(user, 5000, include_seen=seen)["item"].to_pylist())
        for seen in (True, False)
    )
    rated = {item for rater, item, *_ in cells if rater == user}
    assert every - unseen <= rated
    assert 0.6 * len(rated) < len(every - unseen) < len(rated)  # The rest were held out.
