"""A run of each format version, which every release must load. Never remake one to pass a test."""

import json
import os
import shutil
from pathlib import Path

import numpy as np
import pyarrow.parquet as pq
import pytest

from aefs_rec.config.run import Config
from aefs_rec.training.job import data_of_run, train_on
from aefs_rec.training.run_folder import FORMAT_VERSION, RunFolder
from tests import runs
from tests.harness import aefs, on_ranks

HERE = Path(__file__).parent
EVERY_VERSION = pytest.mark.parametrize("version", range(1, FORMAT_VERSION + 1))


def train_in(world, folder, config):
    os.chdir(folder)  # so that the run records relative paths
    return train_on(world, config, data_of_run(config, "run"), Path("run"))


def store_a_run(folder):
    """How the latest fixture was made. A new format version gets a new folder."""
    runs.write_log(folder)
    for file in (folder / "train.parquet", folder / "test.parquet"):
        rows = pq.read_table(file)
        minutes = np.datetime64("2024-01-01T00:00:00") + 600 * np.arange(len(rows))
        member = np.where(rows["user"].to_numpy() % 2, "True", "False")
        pq.write_table(rows.append_column("at", [minutes]).append_column("member", [member]), file)
    data = {"path": "train.parquet", "label": "click", "min_count": 1}
    train = {"batch_size": 50, "max_steps": 30}
    model = {"dim": 4, "hidden": [8], "wide_share": 4 / 256}
    config = Config().updated({"data": data, "model": model, "train": train})
    on_ranks(2, train_in, folder, config)
    scores = on_ranks(1, runs.scores, folder / "run", folder / "test.parquet")[0]
    (folder / "scores.json").write_text(json.dumps(scores.round(7).tolist()))
    shutil.rmtree(folder / "run/tensorboard")
    for unused in ("valid.parquet", "run/.lock"):
        (folder / unused).unlink(missing_ok=True)


@EVERY_VERSION
def test_it_gives_the_scores_that_it_gave(version):
    stored = HERE / f"version_{version}"
    assert RunFolder(stored / "run").identity().format_version == version
    (scores,) = on_ranks(1, runs.scores, stored / "run", stored / "test.parquet")
    np.testing.assert_allclose(scores, json.loads((stored / "scores.json").read_text()), atol=1e-5)


@EVERY_VERSION
def test_it_trains_on(version, tmp_path):
    stored = HERE / f"version_{version}"
    folder = shutil.copytree(stored, tmp_path / "copy")
    config = RunFolder(folder / "run").config().updated({"train": {"max_steps": 35}})
    (metrics,) = on_ranks(1, train_in, folder, config)
    earlier = runs.metrics(stored / "run")["validations"]
    assert metrics["steps"] == 35
    assert runs.metrics(folder / "run")["validations"][: len(earlier)] == earlier


@pytest.mark.parametrize("version", [1, 2])
@pytest.mark.parametrize("metric", [None, "logloss"])
def test_it_keeps_its_plain_recipe_under_the_command_that_began_it(version, metric, tmp_path):
    folder = shutil.copytree(HERE / f"version_{version}", tmp_path / "copy")
    open_settings = {"table_learning_rate": None, "patience": None, "metric": metric}
    config = RunFolder(folder / "run").config()
    on_ranks(1, train_in, folder, config.updated({"train": open_settings | {"max_steps": 31}}))
    train = RunFolder(folder / "run").config().train
    assert (train.table_learning_rate, train.table_shrinkage, train.metric) == (0.05, None, None)


def test_a_later_format_is_refused(tmp_path):
    identity = {"format_version": FORMAT_VERSION + 1, "data_fingerprint": ""}
    (tmp_path / "run.json").write_text(json.dumps(identity))
    done = aefs("evaluate", tmp_path, HERE / "version_1/test.parquet")
    assert done.returncode == 2
    assert "Upgrade aefs-rec" in done.stderr
