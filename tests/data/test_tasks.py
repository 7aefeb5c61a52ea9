"""Several labels: drafting, missing values, and what is refused."""

import tomllib

import numpy as np
import pandas as pd
import pytest

from aefs_rec.cli.flags import parse
from aefs_rec.cli.training import InitFlags
from aefs_rec.config.data import DataConfig
from aefs_rec.data.history import History
from aefs_rec.data.infer_config import draft_config
from aefs_rec.data.prepare import prepare
from aefs_rec.errors import UserError
from aefs_rec.metrics import Quality, with_tasks
from aefs_rec.training.progress import Progress, Validation

LABELS = "click", "buy"


@pytest.fixture
def frame():
    random = np.random.default_rng(0)
    click, buy = random.random((2, 1000)) < [[0.6], [0.3]]
    columns = {"user": random.integers(20, size=1000), "item": random.integers(50, size=1000)}
    return pd.DataFrame(columns | {"click": click * 1, "buy": np.where(click, buy, np.nan)})


def saved(frame, folder):
    frame.to_csv(folder / "log.csv", index=False)
    return str(folder / "log.csv")


def test_a_draft_leaves_out_what_gives_any_label_away(frame, tmp_path):
    frame["paid"] = frame.buy.fillna(0) * 9.5 + (frame.click == 0) * (frame.user < 3) * 0.5
    text = draft_config(DataConfig(saved(frame, tmp_path), label=LABELS))
    drafted = tomllib.loads(text)["data"]
    assert drafted["label"] == [*LABELS]
    assert [field["name"] for field in drafted["fields"]] == ["user", "item"]
    assert "(the label 'buy')" in text


def test_a_column_that_only_tells_which_rows_have_a_label_is_kept(frame, tmp_path):
    random = np.random.default_rng(1)
    is_ad = random.random(1000) < 0.06
    ads = {"bid": random.lognormal(size=1000), "buy": random.random(1000) < 0.5}
    frame = frame.assign(**{name: np.where(is_ad, one, np.nan) for name, one in ads.items()})
    drafted = tomllib.loads(draft_config(DataConfig(saved(frame, tmp_path), label=LABELS)))
    assert [field["name"] for field in drafted["data"]["fields"]] == ["user", "item", "bid"]


def test_a_missing_label_is_neither_class(frame, prepared, tmp_path):
    data = prepared(saved(frame, tmp_path), label=LABELS)
    (block,) = data.batches("train", 1000)
    assert np.array_equal(np.isnan(block.other_labels[:, 0]), block.labels == 0)
    assert data.other_rates == pytest.approx([np.nanmean(block.other_labels)])
    with pytest.raises(UserError, match="label to click buy"):
        prepare(DataConfig(saved(frame, tmp_path), label="click"), History(data.encoder))


def test_a_sampled_negative_has_the_first_label_alone(frame, prepared, tmp_path):
    (block,) = prepared(saved(frame, tmp_path), label=LABELS, negatives=2).batches("train", 10**4)
    assert np.array_equal(np.isnan(block.other_labels[:, 0]), block.labels == 0)


@pytest.mark.parametrize(
    ("labels", "buy", "problem"),
    [
        (LABELS[::-1], None, "every row needs a label"),
        (LABELS, lambda f: f.buy * 2, r"row \d+ .*a label after the first is 0/1"),
        (LABELS, lambda f: f.buy.fillna(-1), "Leave a missing label empty"),
        (LABELS, lambda f: f.buy * 0, "no training row is positive in column 'buy'"),
        (("click", "bye"), None, "no column 'bye'"),
        (("click", "Click"), None, "each of them once"),
    ],
)
def test_bad_labels_are_refused(frame, prepared, tmp_path, labels, buy, problem):
    with pytest.raises(UserError, match=problem):
        prepared(saved(frame.assign(buy=buy) if buy else frame, tmp_path), label=labels)


@pytest.mark.parametrize(
    ("words", "label"),
    [("log --label a", "a"), ("--label a log", "a"), ("log --label a b", ("a", "b"))],
)
def test_init_takes_one_label_or_several(words, label):
    flags = parse("init", InitFlags, words.split())
    assert (flags.path, flags.label) == ("log", label)


def test_a_rare_tasks_auc_does_not_choose_the_best_model_by_itself():
    def validation(step, click, buy):
        tasks = {
            "click": Quality(10_000, click, 0.6, None, None, None, 5000),
            "buy": Quality(10_000, buy, 0.01, None, None, None, 10),
        }
        return Validation(step, 0.6, with_tasks(tasks))

    history = [validation(1, 0.75, 0.80), validation(2, 0.74, 0.85)]
    assert Progress(3, "auc", validations=history).best.step == 1
    history.append(validation(3, 0.75, 0.81))
    assert Progress(3, "auc", validations=history).best.step == 3
