"""`aefs evaluate`'s diagnosis, and a run's advice, on a log whose planted fields are known."""

import json

import numpy as np
import pandas as pd
import pytest
from sklearn.metrics import roc_auc_score

from aefs_rec import Predictor
from tests.harness import Job, aefs

FIELDS = ["strong", "weak", "noise", "static", "tags"]


def log(rows, seed):
    random = np.random.default_rng(seed)
    frame = pd.DataFrame({name: random.integers(8, size=rows) for name in FIELDS})
    logits = 3 * (frame.strong % 2 - 0.5) + 1.5 * (frame.weak % 2 - 0.5)
    tags = [f"t{one}|u{one % 3}" for one in frame.tags]
    return frame.assign(click=random.logistic(size=rows) < logits, tags=tags)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("planted")
    log(20_000, 0).to_parquet(folder / "train.parquet")
    log(40_000, 2).to_parquet(folder / "held.parquet")  # With a tenth of these it could not tell.
    new = log(3000, 1).sort_values("strong")
    new.assign(note=np.where(new.strong < 2, "$a_$\x1b[2J", "b")).to_csv(folder / "new.csv")
    train(folder, "run", "strong", "weak")
    assert aefs("export", folder / "run", "--out", folder / "bundle").returncode == 0
    return folder


def train(folder, name, *selected):
    flags = ["--data.path", folder / "train.parquet", "--data.label", "click"]
    flags += ["--model.keep", len(selected) / len(FIELDS), "--model.pinned", *selected]
    flags += ["--model.method", "static", "--train.batch-size", 256, "--train.epochs", 2]
    flags += ["--data.valid-path", folder / "held.parquet", "--train.validations-per-epoch", 1]
    done = aefs("train", *flags, "--out", folder / name)
    assert done.returncode == 0, done.stderr
    return " ".join(done.stdout.split())


def test_the_planted_fields_matter_and_a_run_on_two_ranks_agrees_with_its_bundle(folder):
    flags = [folder / "new.csv", "--importance", "--by", "Note", "--json"]
    served = json.loads(aefs("evaluate", folder / "bundle", *flags).stdout)
    fields = served["importance"]["fields"]
    assert [*fields][:2] == ["strong", "weak"]
    assert fields["weak"]["logloss"] > 4 * fields["weak"]["margin"]
    assert all(abs(fields[name]["logloss"]) < 0.003 for name in FIELDS[2:])
    rows = pd.read_csv(folder / "new.csv").query("note == 'b'")
    expected = roc_auc_score(rows.click, Predictor(folder / "bundle").predict(rows))
    assert served["by"]["groups"][0]["auc"] == pytest.approx(expected, abs=1e-4)

    with Job(2, "evaluate", folder / "run", *flags) as job:
        assert job.wait() == [0, 0], job.log()
        sharded = json.loads(job.log(stream="out"))
    assert sharded["selection"] == served["selection"]
    for name, one in sharded["importance"]["fields"].items():
        assert one == pytest.approx(fields[name], abs=1e-4)


def test_tables_and_a_plot_show_any_value_as_text(folder):
    flags = ["--importance", "--by", "note", "--plot", folder / "why.svg"]
    done = aefs("evaluate", folder / "bundle", folder / "new.csv", *flags)
    assert (done.returncode, done.stderr) == (0, "")
    assert r"$a_$\x1b[2J" in done.stdout and "Log loss added" in done.stdout
    assert r"$a_$\x1b[2J" in (folder / "why.svg").read_text()


def test_mistakes_are_named(folder):
    for cause, flags in {
        "Did you mean 'note'": ["--by", "notes"],
        "from 1 to 10,000": ["--by", "note", "--groups", 10_001],
        "must end in .png": ["--plot", folder / "new.csv"],
    }.items():
        done = aefs("evaluate", folder / "bundle", folder / "new.csv", *flags)
        assert done.returncode == 2 and cause in done.stderr


def test_a_run_advises_dropping_only_the_fields_that_it_can_do_without(folder):
    assert "so these columns can be dropped" in train(folder, "run", "strong", "weak")
    # The weak field is never selected, but it counts through its auxiliary row.
    assert "so the model uses some" in train(folder, "one", "strong")
    measured = json.loads((folder / "one/metrics.json").read_text())["without_unused"]
    assert "weak" in measured["fields"] and measured["rows"] == 40_000
