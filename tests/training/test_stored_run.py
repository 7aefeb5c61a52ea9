"""A run of format version 1, which every release must load. Never make it again to pass a test."""

import json
import os
import shutil
from pathlib import Path

import numpy as np

from aefs_rec.config.run import Config
from aefs_rec.training.job import load_data, train_on
from aefs_rec.training.run_folder import FORMAT_VERSION, RunFolder
from tests import runs
from tests.harness import aefs, on_ranks

STORED = Path(__file__).parent / "version_1"


def train_in(world, folder, config):
    os.chdir(folder)  # so that the run records relative paths
    return train_on(world, config, load_data(config.data), Path("run"))


def store_a_run(folder):
    """How the fixture was made. A new format version gets a new folder."""
    runs.write_log(folder)
    data = {"path": "train.parquet", "label": "click", "min_count": 1}
    train = {"batch_size": 50, "max_steps": 30}
    config = Config().updated({"data": data, "model": {"dim": 4, "hidden": [8]}, "train": train})
    on_ranks(2, train_in, folder, config)
    scores = on_ranks(1, runs.scores, folder / "run", folder / "test.parquet")[0]
    (folder / "scores.json").write_text(json.dumps(scores.round(7).tolist()))
    shutil.rmtree(folder / "run/tensorboard")
    for unused in ("valid.parquet", "run/.lock"):
        (folder / unused).unlink(missing_ok=True)


def test_it_gives_the_scores_that_it_gave():
    assert RunFolder(STORED / "run").identity().format_version == 1
    (scores,) = on_ranks(1, runs.scores, STORED / "run", STORED / "test.parquet")
    np.testing.assert_allclose(scores, json.loads((STORED / "scores.json").read_text()), atol=1e-5)


def test_it_trains_on(tmp_path):
    folder = shutil.copytree(STORED, tmp_path / "copy")
    config = RunFolder(folder / "run").config().updated({"train": {"max_steps": 35}})
    (metrics,) = on_ranks(1, train_in, folder, config)
    earlier = runs.metrics(STORED / "run")["validations"]
    assert metrics["steps"] == 35
    assert runs.metrics(folder / "run")["validations"][: len(earlier)] == earlier


def test_a_later_format_is_refused(tmp_path):
    identity = {"format_version": FORMAT_VERSION + 1, "data_fingerprint": ""}
    (tmp_path / "run.json").write_text(json.dumps(identity))
    done = aefs("evaluate", tmp_path, STORED / "test.parquet")
    assert done.returncode == 2
    assert "Upgrade aefs-rec" in done.stderr
