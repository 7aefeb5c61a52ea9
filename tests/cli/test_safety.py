"""Lost data, leaks, damage and silence: what the commands refuse, and what they say."""

import json
import re
import shutil
import sys
from functools import partial

import numpy as np
import pandas as pd
import pytest

from aefs_rec import Predictor, UserError
from tests import runs
from tests.harness import Job, aefs
from tests.runs import contents


def log(rows=3000, seed=0, users=(0, 60), bias=0.0):
    generator, taste = np.random.default_rng(seed), np.random.default_rng(9).normal(size=(2, 999))
    user, item = generator.integers(*users, rows), generator.integers(40, size=rows)
    click = generator.logistic(size=rows) < bias + taste[0, user] + taste[1, item]
    names = [f"person{one}@example.com" for one in user]
    return pd.DataFrame({"user": names, "item": item, "click": click})


def training(data, out, *more):
    flags = ["--data.path", data, "--data.label", "click", "--train.epochs", 2, "--out", out]
    return ["train", *flags, "--train.batch-size", 100, "--model.keep", 1, *more]


def succeed(*arguments):
    done = aefs(*arguments)
    assert done.returncode == 0, done.stderr
    return done


def refused(*arguments):
    done = aefs(*arguments)
    assert (done.returncode, done.stderr.count("aefs: ")) == (2, 1), done.stderr
    return done.stderr


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    file = tmp_path_factory.mktemp("safety") / "log.parquet"
    log().to_parquet(file)
    return file


@pytest.fixture(scope="module")
def trained(data):
    done = succeed(*training(data, data.with_name("run")))
    assert "Shift" in done.stdout
    assert "Warning" not in done.stdout and "is unknown" not in done.stderr
    succeed("export", data.with_name("run"), "--out", data.with_name("bundle"))
    return data.with_name("run")


@pytest.fixture
def run(trained, tmp_path):
    return shutil.copytree(trained, tmp_path / "run")


@pytest.fixture
def bundle(trained, tmp_path):
    return shutil.copytree(trained.with_name("bundle"), tmp_path / "bundle")


def test_no_command_writes_over_or_among_its_inputs(data, run, bundle, tmp_path):
    (logs := tmp_path / "logs").mkdir()
    shutil.copy(data, logs)
    shutil.copy(data, bundle / "users.parquet")
    (tmp_path / "link").symlink_to(logs)
    (tmp_path / "plot.png").symlink_to(data)
    before = contents(tmp_path)
    refused(*training(logs, tmp_path / "link/run"))
    refused(*training(logs / "**/*.parquet", logs / "run"))
    refused("compare", *training(logs.as_uri(), logs / "comparison")[1:])
    refused(*training(data, run, "--train.warm-start", run))
    refused("export", run, "--out", logs / "bundle", "--data", tmp_path / "link")
    refused("export", run, "--out", bundle)
    refused("predict", run, data, "--out", run / "encoder/vocabularies.parquet")
    assert "labelled rows" in refused("predict", bundle, data, "--out", logs / data.name)
    refused("profile", *training(data, run)[1:], "--plot", tmp_path / "plot.png")
    assert contents(tmp_path) == before


@pytest.mark.parametrize("lost", [[], ["metrics.json"], ["models/metrics.json"], ["config.toml"]])
def test_a_finished_model_outlives_its_checkpoint(data, run, lost):
    shutil.rmtree(run / "checkpoints")
    for name in lost:
        (run / name).unlink()
    before = contents(run)
    refused(*training(data, run, "--train.max-steps", 3))
    assert contents(run) == before


def test_an_older_checkpoint_does_not_discard_the_finished_model(data, run, tmp_path):
    succeed(*training(data, tmp_path / "short", "--train.max-steps", 3))
    shutil.rmtree(run / "checkpoints")
    shutil.copytree(tmp_path / "short/checkpoints", run / "checkpoints")
    assert "finished model" in refused(*training(data, run))


def test_an_unfinished_run_and_its_bundle_say_so(data, run, bundle, tmp_path):
    longer = training(data, run, "--train.epochs", 9, "--train.patience", 0)
    with Job(1, *longer, sabotage=runs.After(60, runs.die, rank=0)) as job:
        assert job.wait() == [-9]
    for command in (
        ["export", run, "--out", bundle],
        ["evaluate", run, data],
        ["predict", bundle, data, "--out", tmp_path / "scores.csv"],
        training(data, tmp_path / "warm", "--train.warm-start", run, "--train.max-steps", 1),
    ):
        assert succeed(*command).stderr.count("is unfinished") == 1
    succeed(*longer)
    assert succeed("evaluate", run, data).stderr == ""


def test_files_of_another_run_are_refused(data, run, trained, tmp_path):
    """Both runs have the same shapes, so only the checksums can tell."""
    other, rows = tmp_path / "other", tmp_path / "other.parquet"
    log().assign(user=lambda rows: "x" + rows.user).to_parquet(rows)
    succeed(*training(rows, other, "--train.seed", 1))
    (model,), (foreign,) = (list(one.glob("models/step-*")) for one in (run, other))
    swaps = {
        "vocabularies.parquet is damaged": (other / "encoder", run / "encoder"),
        "train.seed was 0, not 1": (other / "config.toml", run / "config.toml"),
        "with other data": (foreign, model),
        "from another checkpoint": (foreign / "__0_0.distcp", model / "__0_0.distcp"),
    }
    for cause, (source, target) in swaps.items():
        (partial(shutil.copytree, dirs_exist_ok=True) if source.is_dir() else shutil.copy)(
            source, target
        )
        assert cause in refused("evaluate", run, data)
        assert cause in refused("export", run, "--out", tmp_path / "out")
        refused(*training(data, run))
        shutil.copytree(trained, run, dirs_exist_ok=True)
    settings = (run / "config.toml").read_text()
    (run / "config.toml").write_text(settings.replace("[model]", "[model]\nbudget = 0.1"))
    assert "model.budget was unset" in refused("evaluate", run, data)
    (run / "config.toml").write_text("# Mine\n" + settings.replace("epochs = 2", "epochs = 3"))
    succeed("evaluate", run, data)


@pytest.mark.parametrize("text", ["{}", "[1]", '{"best_step": 1, "warnings": []}'])
def test_metrics_that_are_not_the_models_do_not_finish_a_run(data, run, text):
    (run / "metrics.json").write_text(text)
    assert "is unfinished" in succeed("evaluate", run, data).stderr
    assert "not a finished run" in refused("profile", run)


def test_a_warm_start_from_a_damaged_run_makes_no_folder(data, run, tmp_path):
    (next(run.glob("models/step-*")) / "notes.json").write_text("[]")
    assert "damaged" in refused(*training(data, tmp_path / "warm", "--train.warm-start", run))
    assert not (tmp_path / "warm").exists()


def test_only_a_catalogue_lists_the_users(run, bundle):
    def listed():
        return any("@example" in pd.read_parquet(one).to_csv() for one in bundle.glob("*.parquet"))

    assert not listed()
    assert not any(b"@example" in content for content in contents(bundle).values())
    assert "--catalogue" in refused("recommend", bundle, "--user", "person1@example.com")
    assert "--catalogue" in refused("export", run, "--out", bundle, "--user-column", "user")
    succeed("export", run, "--out", bundle, "--catalogue")
    assert listed()


OWN_BACKBONE = """
from pathlib import Path
from aefs_rec.backbones.networks import MLP as Network

Path(__file__).with_suffix(".imported").touch()
"""


def find_modules_in(folder, rank):
    sys.path.append(str(folder))


def test_a_stored_model_imports_only_the_class_that_the_caller_names(data, tmp_path, monkeypatch):
    (tmp_path / "own.py").write_text(OWN_BACKBONE)
    monkeypatch.syspath_prepend(tmp_path)
    run, bundle, mark = tmp_path / "run", tmp_path / "bundle", tmp_path / "own.imported"
    named = ["--model.backbone", "own:Network"]

    def outcome(*arguments):
        mark.unlink(missing_ok=True)
        with Job(1, *arguments, sabotage=partial(find_modules_in, tmp_path)) as job:
            return *job.wait(), mark.exists()

    for command in (
        training(data, run),
        ["export", run, "--out", bundle],
        ["evaluate", run, data],
        ["predict", bundle, data, "--out", tmp_path / "scores.csv"],
        ["recommend", run, "--user", "nobody"],
        ["profile", run],
        training(data, tmp_path / "warm", "--train.warm-start", run),
    ):
        if run.exists():
            assert outcome(*command) == (2, False)
        assert outcome(*command, *named) == (0, True)
    assert outcome(*training(data, run)) == (2, False)
    with pytest.raises(UserError, match="own:Network"):
        Predictor(bundle, backbone="own:Other")
    assert not mark.exists()
    assert len(Predictor(bundle, backbone="own:Network").predict(log(5))) == 5


def test_scoring_reports_unknown_rates_and_names_a_jump(data, trained, bundle, tmp_path):
    new, rows = tmp_path / "new.parquet", log(1000, 1, users=(30, 90))
    rows.to_parquet(new)
    share = np.mean(~rows.user.isin(log().user))
    for model in (trained, bundle):
        unknown = json.loads(succeed("evaluate", model, new, "--json").stdout)["unknown"]
        assert unknown == {
            "user": {"rate": share, "training": 0, "jumped": True},
            "item": {"rate": 0, "training": 0, "jumped": False},
        }
        done = succeed("predict", model, new, "--out", tmp_path / "scores.csv")
        assert f"user {share:.0%} (0%)" in done.stdout
        assert re.findall("'(.*)' is unknown", done.stderr) == ["user"]


def test_a_long_tail_of_rare_values_is_no_jump(tmp_path):
    log().assign(page=np.random.default_rng(0).zipf(1.1, 3000).astype(str)).to_parquet(
        file := tmp_path / "log.parquet"
    )
    (tmp_path / "c.toml").write_text('data.fields = [{ name = "page", min_count = 1 }]')
    succeed(*training(file, tmp_path / "run", "--config", tmp_path / "c.toml"))
    page = runs.metrics(tmp_path / "run")["unknown"]["test"]["page"]
    assert (page["training"], page["rate"] > 0.3, page["jumped"]) == (0, True, False)


@pytest.mark.parametrize("user", [[], ["--data.user", "user"]])
def test_three_validation_users_are_named_and_shift_no_score(tmp_path, user):
    splits = {
        "path": log(6000),
        "valid-path": log(1000, 1, (60, 63), -2),
        "test-path": log(6000, 2),
    }
    flags = []
    for name, rows in splits.items():
        rows.to_parquet(tmp_path / f"{name}.parquet")
        flags += [f"--data.{name}", tmp_path / f"{name}.parquet"]
    done = succeed(*training(flags[1], tmp_path / "run", *flags[2:], *user))
    metrics = runs.metrics(tmp_path / "run")
    assert metrics["shift"]["fitted"] < -1
    assert metrics["test"]["calibration"] == pytest.approx(1, abs=0.08)
    assert "'user' is unknown in 100% of the validation rows" in done.stderr


@pytest.mark.parametrize(
    ("cause", "label", "flags"),
    [
        ("no better than a constant", lambda rows: np.roll(rows.click, 1), []),
        ("too good", lambda rows: rows.item % 2 & rows.user.str.len() % 2, []),
        ("diverged", lambda rows: rows.click, ["--train.table-learning-rate", 30]),
    ],
)
def test_a_faulty_run_says_so(tmp_path, cause, label, flags):
    log().assign(click=label).to_parquet(tmp_path / "log.parquet")
    done = succeed(*training(tmp_path / "log.parquet", tmp_path / "run", *flags))
    assert cause in " ".join(done.stdout.split())
    assert cause in runs.metrics(tmp_path / "run")["warnings"][0]


def test_a_runs_config_is_not_rewritten_when_it_is_the_input(run):
    (config := run / "config.toml").write_text(text := "# Mine\n" + config.read_text())
    succeed("train", "--config", config, "--train.epochs", 3, "--out", run)
    assert config.read_text() == text


def test_a_uri_to_write_to_is_a_file_or_is_refused(tmp_path):
    log(600).to_parquet(rows := tmp_path / "rows.parquet")
    succeed(*training(rows, (run := tmp_path / "my run").as_uri(), "--train.max-steps", 2))
    assert runs.metrics(run)["run"] == str(run)
    for command in (
        training(rows, "s3://bucket/run"),
        training(rows, tmp_path / "other", "--data.cache", "gs://bucket/cache"),
        ["predict", run, rows, "--out", "hdfs://host/scores.csv"],
    ):
        assert "is a URI" in refused(*command)


def test_a_colon_in_a_relative_name_makes_no_uri(tmp_path):
    log(600).to_parquet(tmp_path / "rows-16:05.parquet")
    for command in (
        training("rows-16:05.parquet", "run-16:05", "--train.max-steps", 2),
        ["export", "run-16:05", "--out", "bundle-16:05"],
        ["predict", "bundle-16:05", "rows-16:05.parquet", "--out", "scores-16:05.parquet"],
    ):
        assert (done := aefs(*command, cwd=tmp_path)).returncode == 0, done.stderr
    assert len(pd.read_parquet(tmp_path / "scores-16:05.parquet")) == 600
