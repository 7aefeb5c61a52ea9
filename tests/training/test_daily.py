"""Warm starts day after day: the earlier model's figures, changing fields, bad days and kills."""

import shutil
from pathlib import Path
from unittest.mock import patch

import numpy as np
import pandas as pd
import pytest
from sklearn.metrics import log_loss, roc_auc_score

from aefs_rec.config.commands import ExportOptions
from aefs_rec.config.run import Config
from aefs_rec.export.bundling import export
from aefs_rec.profiling.measured import profile_run
from aefs_rec.selection.controls import EarlySelection
from aefs_rec.training.job import data_of_run, train_on
from aefs_rec.training.run_folder import RunFolder
from tests import runs
from tests.harness import Job, aefs, on_ranks

WHOLE = {"valid_share": 0, "test_share": 0}
FROZEN = {"learning_rate": 1e-30, "table_learning_rate": 1e-30, "max_steps": 1, "calibrate": False}
MODEL = {"dim": 4, "aux_dim": 2, "hidden": [8]}


def day(number, rows=2000):
    """Seven fields, so that the scale of the pair products depends on their number."""
    random = np.random.default_rng(number)
    user, item = random.integers(60, size=rows), random.integers(20, size=rows)
    columns = {"user": user, "item": item, "price": random.lognormal(size=rows)}
    columns |= {f"ad{at}_id": random.integers(5, size=rows) for at in range(3)}
    columns["tags"] = [random.integers(9, size=3)[: row % 4] for row in range(rows)]
    return pd.DataFrame(columns).assign(
        click=random.random(rows) < 0.1 + 0.4 * (user % 2) + 0.4 * (item % 2)
    )


def train(world, out, rows, start=None, data=None, model=None, train=None):
    rows.to_parquet(path := out.with_suffix(".parquet"))
    schedule = {"batch_size": 50, "epochs": 1, "learning_rate": 0.01, "table_learning_rate": 0.05}
    config = Config().updated(
        {
            "data": {"path": str(path), "label": "click"} | (data or {}),
            "model": MODEL | (model or {}),
            "train": schedule | {"warm_start": start and str(start)} | (train or {}),
        }
    )
    return train_on(world, config, data_of_run(config, out), out)


@pytest.fixture(scope="module")
def monday(tmp_path_factory):
    on_ranks(1, train, run := tmp_path_factory.mktemp("days") / "monday", day(0))
    return run


def add_and_remove_fields(world, folder, model):
    train(world, folder / "first", day(0), model=model)
    rows = day(1)
    rows = rows.assign(city=rows.index % 5, age=rows.index / 9, sizes=[["s", "m"], ["l"]] * 1000)
    with patch.object(EarlySelection, "tracking_rate", 0.0):  # The selector learns without a rate.
        grown = train(
            world, folder / "grown", rows.iloc[:, ::-1], folder / "first", {}, model, FROZEN
        )
    before, after = (
        runs.scores(world, folder / one, folder / "grown.parquet") for one in ("first", "grown")
    )
    assert list(grown["selection"]["rates"]) == [
        *("user", "item", "ad0_id", "ad1_id", "ad2_id", "city", "price", "age", "tags", "sizes")
    ]
    np.testing.assert_allclose(after, before, atol=1e-6)

    rows = rows.assign(click=day(2).click & (rows.city < 3))
    data = {"ignore": ["ad1_id", "price"]}
    shrunk = train(world, folder / "shrunk", rows, folder / "grown", data, model, {"epochs": 3})
    assert len(shrunk["selection"]["rates"]) == 8
    assert shrunk["test"]["auc"] > 0.7 > shrunk["start"]["test"]["auc"]


@pytest.mark.parametrize(
    "model",
    [{}, {"method": "none", "backbone": "dcnv2"}, {"method": "static", "backbone": "fm"}],
    ids=str,
)
def test_added_fields_change_no_score_until_they_have_learned(model, tmp_path):
    on_ranks(1, add_and_remove_fields, tmp_path, model)


def test_no_auc_is_given_on_the_rows_of_a_whole_day(monday, tmp_path):
    on_ranks(1, train, out := tmp_path / "tuesday", day(1), monday, WHOLE)
    assert export(monday, tmp_path / "held-out").change.exported_auc > 0.5
    assert profile_run(monday).trade
    change = export(out, tmp_path / "whole").change
    assert (change.trained_auc, change.exported_auc, profile_run(out).trade) == (None, None, None)
    assert change.largest_score_change < 0.01
    day(2).to_parquet(later := tmp_path / "later.parquet")
    assert export(out, tmp_path / "whole", ExportOptions(data=str(later))).change.exported_auc > 0.5


def test_a_whole_day_is_first_scored_by_the_earlier_model(monday, tmp_path):
    rows, out = day(1).assign(price=lambda it: 3 * it.price), tmp_path / "tuesday"
    rows.loc[:499, "user"] += 100
    (metrics,) = on_ranks(1, train, out, rows, monday, WHOLE)
    (scores,) = on_ranks(1, runs.scores, monday, out.with_suffix(".parquet"))
    assert metrics["data"]["rows"] == {"train": 2000, "valid": 0, "test": 0}
    assert (metrics["samples"], metrics["valid"], metrics["warnings"]) == (2000, None, [])
    assert metrics["test"] == metrics["start"]["new"]
    assert metrics["test"]["auc"] == pytest.approx(roc_auc_score(rows.click, scores), abs=1e-5)
    assert metrics["test"]["logloss"] == pytest.approx(log_loss(rows.click, scores), abs=1e-5)
    drift = metrics["start"]["drift"]
    assert (drift["user"]["unknown"], drift["user"]["unknown_before"]) == (0.25, 0)
    # Two log-normal distributions ln 3 apart.
    assert drift.pop("price")["distance"] == pytest.approx(0.417, abs=0.04)
    assert max(one["distance"] for one in drift.values()) < 0.1
    steps = [runs.stored(run)["dense_optimizer.step"] for run in (monday, out)]
    assert steps[1] == steps[0] + 40
    (later,) = on_ranks(1, train, tmp_path / "wednesday", day(2), out)
    assert [one["run"] for one in later["ancestors"]] == [str(monday), str(out)]
    assert later["validations"][0]["step"] == 8 < runs.metrics(monday)["validations"][0]["step"]


def bad_days(world, folder, monday):
    day(9).to_parquet(clean := folder / "clean.parquet")
    inverted = day(1).assign(click=lambda rows: ~rows.click)
    wild = {"table_learning_rate": 3.0}
    days = {
        "good": (day(1), {}, {}),
        "wild": (day(1), {}, wild),
        "wild-whole": (day(1), WHOLE, wild),
        "inverted": (inverted, {"test_path": str(clean)}, {}),
        "inverted-whole": (inverted, WHOLE, {}),
    }
    return {
        name: " ".join(train(world, folder / name, rows, monday, data, {}, settings)["warnings"])
        for name, (rows, data, settings) in days.items()
    }


def test_a_bad_day_says_so(monday, tmp_path):
    (warnings,) = on_ranks(1, bad_days, tmp_path, monday)
    assert not warnings["good"]
    for name in ("wild", "wild-whole", "inverted"):
        assert f"worse than that of {monday}" in warnings[name]
    assert "unlike the earlier ones" in warnings["inverted-whole"]


def test_a_warm_start_can_be_tuned_on_held_out_rows_only(monday, tmp_path):
    day(1).to_parquet(rows := tmp_path / "day.parquet")
    flags = ["tune", "--config", monday / "config.toml", "--data.path", rows, "--trials", 1]
    flags += ["--train.warm-start", monday, "--out", tmp_path / "search"]
    assert "needs held-out rows" in aefs(*flags, "--data.valid-share", 0).stderr
    assert (done := aefs(*flags)).returncode == 0, done.stderr


def test_a_killed_day_loses_nothing_even_without_the_day_before(monday, tmp_path):
    earlier = shutil.copytree(monday, tmp_path / "monday")
    day(1).assign(user=lambda it: it.user + 30).to_parquet(rows := tmp_path / "day.parquet")
    flags = ["train", "--config", monday / "config.toml", "--data.path", rows]
    flags += ["--data.valid-share", 0, "--data.test-share", 0, "--data.forget-after", 1]
    flags += ["--train.warm-start", earlier, "--train.checkpoint-every", 10, "--out"]
    straight, killed = tmp_path / "straight", tmp_path / "killed"
    with Job(2, *flags, straight) as job:
        assert job.wait() == [0, 0], job.log()
        assert "Before" in job.log(stream="out") and "Drift" in job.log(stream="out")
    for step in (4, 25):
        with Job(2, *flags, killed, sabotage=runs.After(step, runs.die)) as job:
            assert job.wait([1]) == [-9]
    shutil.rmtree(earlier)
    with Job(2, *flags, killed) as job:
        assert job.wait() == [0, 0], job.log()
    runs.assert_same_outcome(killed, straight)
    assert runs.metrics(killed)["start"] == runs.metrics(straight)["start"]
    for file in (straight / "history").iterdir():
        assert file.read_bytes() == (killed / "history" / file.name).read_bytes()


@pytest.mark.parametrize("version", [1, 2])
def test_a_stored_run_is_a_start_even_if_its_file_has_grown(version, tmp_path):
    stored = Path(__file__).parent / f"version_{version}"
    old, new = (pd.read_parquet(stored / f"{name}.parquet") for name in ("train", "test"))
    new = new.assign(user=new.user + 50, item=new.item + 10)
    if version == 2:
        new["at"] += pd.Timedelta(days=10)
    pd.concat([old, new]).to_parquet(grown := tmp_path / "grown.parquet")
    flags = [
        "--config",
        stored / "run/config.toml",
        "--data.path",
        grown,
        "--out",
        tmp_path / "run",
    ]
    done = aefs("train", *flags, "--train.warm-start", stored / "run")
    assert done.returncode == 0, done.stderr
    before, metrics = runs.metrics(stored / "run"), runs.metrics(tmp_path / "run")
    assert sum(metrics["data"]["rows"].values()) == len(old) + 200 - before["data"]["rows"]["train"]
    assert metrics["start"]["new"]["rows"] == 200
    assert len(RunFolder(tmp_path / "run").history().catalogue().items) == 30
    grown.unlink()
    listed = aefs("recommend", tmp_path / "run", "--user", 3, "--top", 99, "--include-seen")
    assert len(listed.stdout.splitlines()) == 30 and "new user" not in listed.stderr


def shares_over_days(world, folder):
    """5,000 users come once a day, and the other rows go to 500 items, 10 times a day each."""
    shares, start = {}, None
    for name in "abcdef":
        model = {} if start else {"wide_share": 8 / 256}
        random = np.random.default_rng(len(shares))
        item = random.permutation(5000) % 500
        rows = pd.DataFrame({"user": random.permutation(5000), "item": item})
        rows["click"] = random.random(5000) < 0.2 + 0.5 * (item % 2)
        data = {"min_count": 1, "fields": [{"name": "user"}, {"name": "item"}]}
        settings = {"batch_size": 500} | (FROZEN if start else {})
        train(world, folder / name, rows, start, data | (WHOLE if start else {}), model, settings)
        shares[name], start = RunFolder(folder / name).config().model.wide_share, folder / name
    before, after = (runs.scores(world, folder / one, folder / "f.parquet") for one in "af")
    return list(shares.values()), np.abs(after - before).max()


def test_the_share_of_main_rows_grows_as_the_days_add_up(tmp_path):
    ((shares, moved),) = on_ranks(1, shares_over_days, tmp_path)
    assert shares == sorted(shares) and shares[0] == 8 / 256
    assert shares[-1] >= 500 / 5502  # the items have now come 58 times each
    assert moved < 0.05
