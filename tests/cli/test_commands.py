"""The commands as users type them."""

import json
import subprocess
import sys

import numpy as np
import pyarrow as pa
import pyarrow.csv
import pyarrow.parquet as pq
import pytest
from sklearn.metrics import log_loss, roc_auc_score
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from aefs_rec.data.synthetic import SyntheticLog
from tests.harness import aefs, launch

LOG = SyntheticLog(sizes=(5, 30, 30, 200), lengths=(3,), contexts=2, planted=3, rows=6001)


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    folder = tmp_path_factory.mktemp("files")
    for split in ("train", "valid", "test"):
        ((table, _),) = LOG.blocks(split)
        price = np.random.default_rng(0).lognormal(size=len(table))
        pq.write_table(table.append_column("price", [price]), folder / f"{split}.parquet")
    return folder


def train_flags(files):
    return [
        *("--data.path", files / "train.parquet", "--data.label", "click"),
        *("--data.valid-path", files / "valid.parquet", "--data.test-path", files / "test.parquet"),
        *("--train.epochs", 2, "--train.batch-size", 200, "--train.validations-per-epoch", 2),
    ]


def metrics(run):
    return json.loads((run / "metrics.json").read_text())


@pytest.fixture(scope="module")
def run(files):
    """Trained by the literal TorchX command, on two replicas."""
    command = ["torchx", "run", "dist.ddp", "-j", "2x1", "aefs_rec/train.py"]
    done = launch(*command, *train_flags(files), "--out", files / "run")
    assert done.returncode == 0, done.stderr
    assert "Lookups    3.0 of 6 fields" in done.stderr
    return files / "run"


def test_a_run_reports_quality_cost_and_speed(run):
    figures = metrics(run)
    assert (figures["world_size"], figures["steps"], figures["samples"]) == (2, 62, 2 * 6001)
    assert figures["test"]["rows"] == 750
    assert figures["test"]["auc"] > 0.7
    assert figures["samples_per_second"] > 0
    cost = figures["cost"]
    assert (cost["main_lookups_per_sample"], cost["aux_lookups_per_sample"]) == (3, 6)
    assert (cost["delta_el"], cost["delta_pae"]) == (0.5, 0.375)
    assert figures["valid"]["logloss"] == min(v["valid"]["logloss"] for v in figures["validations"])
    assert 0 < figures["shift"]["applied"] / figures["shift"]["fitted"] <= 1
    assert figures["warnings"] == []
    curve = EventAccumulator(str(run / "tensorboard")).Reload().Scalars("valid/auc")
    expected = [validation["valid"]["auc"] for validation in figures["validations"]]
    assert [point.value for point in curve] == pytest.approx(expected)


@pytest.mark.parametrize("name", ["scores.parquet", "scores.csv"])
def test_scores_on_one_rank_give_scikit_learn_the_reported_figures(run, files, tmp_path, name):
    table = pq.read_table(files / "test.parquet")
    pq.write_table(table.select(table.column_names[:0:-1]), tmp_path / "unlabelled.parquet")
    done = aefs("predict", run, tmp_path / "unlabelled.parquet", "--out", tmp_path / name)
    assert done.returncode == 0, done.stderr
    read = pyarrow.csv.read_csv if name.endswith("csv") else pq.read_table
    scores, reported = read(tmp_path / name)["score"].to_numpy(), metrics(run)["test"]
    assert roc_auc_score(table["click"], scores) == pytest.approx(reported["auc"], abs=1e-5)
    assert log_loss(table["click"], scores) == pytest.approx(reported["logloss"], abs=1e-6)


def test_evaluate_repeats_the_best_validation(run, files):
    figures = json.loads(aefs("evaluate", run, files / "valid.parquet", "--json").stdout)
    assert figures["logloss"] == pytest.approx(metrics(run)["valid"]["logloss"], abs=1e-6)


def test_the_stored_config_repeats_the_run_on_other_ranks(run, tmp_path):
    assert aefs("train", "--config", run / "config.toml", "--out", tmp_path).returncode == 0
    assert metrics(tmp_path)["test"] == pytest.approx(metrics(run)["test"], abs=2e-3)


def test_training_stops_early_and_keeps_the_best_model(files, tmp_path):
    flags = ["--train.epochs", 50, "--train.patience", 2, "--train.learning-rate", 0.02]
    assert aefs("train", *train_flags(files), *flags, "--out", tmp_path).returncode == 0
    figures = metrics(tmp_path)
    assert figures["best_step"] == figures["validations"][-3]["step"] < figures["steps"] < 50 * 31
    again = json.loads(aefs("evaluate", tmp_path, files / "valid.parquet", "--json").stdout)
    assert again["logloss"] == pytest.approx(figures["valid"]["logloss"], abs=1e-6)


def test_the_paper_preset_names_what_it_changes_on_cpu(files, tmp_path):
    flags = ["--preset", "paper", "--train.device", "cpu", "--out", tmp_path]
    done = aefs("train", *train_flags(files), *flags)
    assert "no Adam on CPU" in done.stderr
    assert metrics(tmp_path)["cost"]["delta_pae"] == 0.375


def test_init_drafts_a_config_that_trains(files, tmp_path):
    draft = aefs("init", files / "train.parquet", "--label", "click")
    (tmp_path / "draft.toml").write_text(draft.stdout)
    flags = ["--config", tmp_path / "draft.toml", "--train.max-steps", 1]
    assert aefs("train", *flags, "--out", tmp_path / "run").returncode == 0
    assert len(metrics(tmp_path / "run")["selection"]["rates"]) == 6


def test_a_reader_that_leaves_early_gets_no_traceback(files):
    command = [sys.executable, "-m", "aefs_rec", "init", files / "test.parquet", "--label", "click"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as process:
        process.stdout.close()
        assert (process.stderr.read(), process.wait()) == (b"", 141)


def test_mistakes_exit_2_with_one_message(run, files, tmp_path):
    pq.write_table(pa.table({"other": [1]}), tmp_path / "other.parquet")
    train = ["train", *train_flags(files)]
    mistakes = {
        "nowhere": ["train", "--data.path", "nowhere.csv", "--data.label", "y"],
        "model.keep": [*train, "--model.keep", 2],
        "'colour'": [*train, "--model.pinned", "colour"],
        "model.dim was 32, not 8": [*train, "--model.dim", 8, "--out", run],
        "holds files, but no run": [*train, "--out", files],
        "GiB free": [*train, "--data.hash-rows", 400_000_000, "--model.dim", 2048],
        "holds no run.json": ["evaluate", files, files / "test.parquet"],
        "a run folder or a bundle: it is a file": ["evaluate", files / "test.parquet", run],
        "it does not exist": ["export", "nowhere", "--out", tmp_path / "bundle"],
        "context": ["predict", run, tmp_path / "other.parquet", "--out", tmp_path / "scores.csv"],
        "part of the input": [
            "predict",
            run,
            files / "test.parquet",
            "--out",
            files / "test.parquet",
        ],
        "no command": ["trian"],
    }
    for cause, arguments in mistakes.items():
        done = aefs(*arguments)
        assert (done.returncode, done.stderr.count("aefs: ")) == (2, 1), done.stderr
        assert cause in done.stderr
        assert "Traceback" not in done.stderr
    assert metrics(run)["steps"] == 62
    assert [path.name for path in tmp_path.iterdir()] == ["other.parquet"]


def test_sample_weights_count_by_their_ratios_alone(files, tmp_path):
    table, results = pq.read_table(files / "train.parquet"), []
    for name, unit in (("large", 2.0**20), ("small", 2.0**-20)):
        weights = unit * (1 + 3 * table["click"].to_numpy())
        pq.write_table(table.append_column("weight", [weights]), tmp_path / f"{name}.parquet")
        flags = ["--data.path", tmp_path / f"{name}.parquet", "--data.weight", "weight"]
        flags += ["--train.calibrate", "false", "--out", tmp_path / name]
        assert aefs("train", *train_flags(files), *flags).returncode == 0
        results.append(metrics(tmp_path / name)["test"])
    assert results[0] == pytest.approx(results[1], abs=1e-4)
    assert results[0]["auc"] > 0.7
    assert results[0]["calibration"] > 1.3  # the test rows have no weights, and clicks weighed more
