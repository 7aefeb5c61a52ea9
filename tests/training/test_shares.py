"""No rank holds everything: neither the vocabularies in training, nor all of the files to score."""

import json
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from sklearn.metrics import roc_auc_score

from aefs_rec.data import readers
from aefs_rec.features.encoder import Encoder
from aefs_rec.features.vocabulary import StoredVocabulary
from tests import runs
from tests.harness import Job, aefs
from tests.runs import train, train_flags


def forbid_vocabularies(rank):
    for name in ("tokens", "keys"):
        setattr(StoredVocabulary, name, property(lambda _: pytest.fail("a vocabulary was loaded")))
    load = Encoder.load
    Encoder.load = lambda folder, lazily: load(folder, lazily or pytest.fail("all were loaded"))


@pytest.fixture(scope="module")
def run(log, tmp_path_factory):
    """A first day and a warm start, each prepared beforehand."""
    folder, flags = tmp_path_factory.mktemp("shares"), ("--train.epochs", 1)
    for day, rows in (("first", log), ("second", runs.write_log(folder / "later", 30))):
        done = aefs("prepare", *train_flags(rows, folder / day, *flags))
        assert done.returncode == 0 and "1,210 train" in done.stdout, done.stderr
        said = train(2, rows, folder / day, *flags, sabotage=forbid_vocabularies)
        assert "Preparing" not in said
        flags += ("--train.warm-start", folder / day)
    return folder / "second"


def count_rows(folder, rank):
    readers._PIECE_BYTES, encode = 1000, Encoder.encode_clean

    def counted(encoder, batch):
        with Path(folder, f"read-{rank}").open("a") as file:
            print(len(batch), file=file)
        return encode(encoder, batch)

    Encoder.encode_clean = counted


@pytest.mark.parametrize("files", [pytest.param(1, marks=pytest.mark.faults), 5])
def test_ranks_share_the_files_to_score(run, log, tmp_path, files):
    rows = pd.read_parquet(log / "train.parquet").assign(number=range(runs.ROWS))
    (data := tmp_path / "data").mkdir()
    for at, part in enumerate(np.array_split(np.arange(runs.ROWS), files)):
        rows.iloc[part].to_json(data / f"{at}.jsonl", orient="records", lines=True)
    out, sabotage = tmp_path / "scores.parquet", partial(count_rows, tmp_path)
    with Job(3, "predict", run, data, "--out", out, "--keep", "number", sabotage=sabotage) as job:
        assert job.wait() == [0, 0, 0], job.log()
    read = [np.loadtxt(file).sum() for file in tmp_path.glob("read-*")]
    assert sum(read) == runs.ROWS and max(read) < 0.45 * runs.ROWS
    assert aefs("predict", run, data, "--out", tmp_path / "alone.parquet").returncode == 0
    shared, alone = pd.read_parquet(out), pd.read_parquet(tmp_path / "alone.parquet")
    assert shared.number.tolist() == rows.number.tolist()
    np.testing.assert_allclose(shared.score, alone.score, atol=1e-6)

    with Job(3, "evaluate", run, data, "--json", sabotage=sabotage) as job:
        assert job.wait() == [0, 0, 0], job.log()
        found = json.loads(job.log(stream="out"))
    expected = roc_auc_score(rows.click, shared.score, sample_weight=rows.weight)
    assert (found["rows"], found["auc"]) == (runs.ROWS, pytest.approx(expected, abs=1e-6))
    assert found["unknown"]["tags"]["rate"] == (rows.tags.map(len) == 0).mean()
