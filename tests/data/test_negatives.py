"""Logs of positives only: the sampled rows, and recall and NDCG against values worked out apart."""

import json

import numpy as np
import pandas as pd
import pytest
from sklearn.metrics import ndcg_score

from aefs_rec import Predictor
from aefs_rec.config.data import DataConfig
from aefs_rec.data.history import History
from aefs_rec.data.infer_config import draft_config
from aefs_rec.data.prepare import SPLITS, prepare
from aefs_rec.errors import UserError
from aefs_rec.features.block import concatenate
from tests.harness import aefs

USERS, ITEMS = 150, 60


def positives(seed=0, rows=2500):
    """A user takes items of one genre alone."""
    random = np.random.default_rng(seed)
    user = random.integers(USERS, size=rows)
    item = user % 3 + 3 * random.integers(ITEMS // 3, size=rows)
    tags = [[f"t{one % 4}", f"t{one % 7}"][: 1 + one % 2] for one in item]
    columns = {"user": user, "item": item, "genre_id": item % 3, "city_id": user % 5, "tags": tags}
    return pd.DataFrame(columns | {"slot_id": random.integers(4, size=rows)})


def decoded(data, split):
    block, known = concatenate([*data.batches(split, 10_000)]), data.encoder.vocabularies
    tokens = {name: np.array([-1, *one.tokens.to_pylist()]) for name, one in known.items()}
    names = data.schema.names[:-1]
    rows = {
        name: tokens[name][ids].astype(int) for name, ids in zip(names, block.ids.T, strict=True)
    }
    tags = np.split(tokens["tags"][block.list_ids], block.list_offsets[1:-1])
    return pd.DataFrame(rows | {"tags": [*map(list, tags)], "label": block.labels})


def pairs(rows):
    return set(zip(rows.user, rows.item, strict=True))


def test_negatives_avoid_the_users_items_and_bring_their_own_features(tmp_path):
    positives().to_parquet(path := tmp_path / "log.parquet")
    data = prepare(config := DataConfig(str(path), negatives=8, min_count=1))
    assert sum(data.rows.values()) == 9 * 2500
    splits = {split: decoded(data, split) for split in SPLITS}
    described = positives().drop_duplicates("item").set_index("item")
    for split, rows in splits.items():
        taken, drawn = rows[rows.label == 1], rows[rows.label == 0]
        assert not pairs(drawn) & pairs(taken if split == "train" else positives())
        assert (rows.genre_id == rows.item % 3).all() and (rows.city_id == rows.user % 5).all()
        assert rows.tags.tolist() == [*map(list, described.tags[rows.item])]
        counts = [part.groupby(["user", "slot_id"]).size() for part in (taken, drawn)]
        assert counts[1].equals(8 * counts[0])
    drawn = splits["train"].query("label == 0")
    assert pairs(drawn) & pairs(splits["test"].query("label == 1")), "the test rows must not show"
    assert drawn.item.value_counts().between(200, 340).sum() == ITEMS
    assert "negatives = 8" in draft_config(config)


def test_with_a_label_only_the_positive_rows_count(tmp_path):
    rows = positives().assign(rating=np.arange(2500) % 5 + 1)
    rows.to_parquet(path := tmp_path / "log.parquet")
    data = prepare(DataConfig(str(path), label="rating", label_threshold=3, negatives=2))
    assert sum(data.rows.values()) == 3000 and data.positive_rate == pytest.approx(1 / 3)


def test_a_later_day_avoids_the_earlier_days_items_too(tmp_path):
    data = None
    for day in (0, 1):
        positives(day).to_parquet(path := tmp_path / f"{day}.parquet")
        earlier = data and History(data.encoder, data.folder)
        before, data = data, prepare(DataConfig(str(path), negatives=3, min_count=1), earlier)
    drawn = decoded(data, "train").query("label == 0")
    assert not pairs(drawn) & pairs(decoded(before, "train").query("label == 1"))
    start = data.for_start(before.encoder)
    pd.testing.assert_frame_equal(decoded(start, "start-test"), decoded(data, "test"))


@pytest.mark.parametrize(
    ("change", "settings", "cause"),
    [
        (
            lambda rows: rows.rename(columns={"item": "thing_id"}),
            {"negatives": 1},
            "one for the items",
        ),
        (lambda rows: rows.assign(user=rows.index % 2), {"negatives": 1}, "had every item"),
        (lambda rows: rows.assign(click=1), {"label": "click"}, "set data.negatives"),
        (lambda rows: rows, {}, "or data.negatives"),
    ],
)
def test_what_cannot_be_sampled_is_refused(tmp_path, change, settings, cause):
    change(positives()).to_parquet(path := tmp_path / "log.parquet")
    with pytest.raises(UserError, match=cause):
        prepare(DataConfig(str(path), **settings))


def test_recall_and_ndcg_are_those_of_the_recommendations(tmp_path):
    train, test = positives()[["user", "item"]], positives(1, 500)[["user", "item"]]
    train.to_csv(tmp_path / "a.csv", index=False), test.to_csv(tmp_path / "b.csv", index=False)
    run, bundle = tmp_path / "run", tmp_path / "bundle"
    flags = "--data.path", tmp_path / "a.csv", "--data.test-path", tmp_path / "b.csv"
    flags += "--data.negatives", 4, "--train.batch-size", 250, "--train.epochs", 3
    done = aefs("train", *flags, "--out", run)
    assert "recall at 10" in done.stdout, done.stderr
    aefs("export", run, "--out", bundle, "--catalogue")
    predictor, figures = Predictor(bundle), []
    for user, own in test.groupby("user").item:
        left = predictor.recommend(user, ITEMS).to_pandas()
        if (relevant := left.item.astype(int).isin(own)).any():
            figures.append(
                (relevant[:10].sum() / relevant.sum(), ndcg_score([relevant], [left.score], k=10))
            )
    reported = json.loads((run / "metrics.json").read_text())["ranking"]
    assert reported["users"] == len(figures)
    assert [reported["recall"], reported["ndcg"]] == pytest.approx(np.mean(figures, 0), abs=1e-3)
    assert reported["recall"] > 0.7 and 0.1 < reported["popular_recall"] < 0.3
    again = json.loads(aefs("evaluate", bundle, tmp_path / "b.csv", "--json").stdout)["ranking"]
    assert again == pytest.approx(reported, abs=1e-3)
    best = ["recommend", bundle, "--users", tmp_path / "b.csv", "--out"]
    outcomes = [aefs(*best, tmp_path / name).returncode for name in ("c.csv", "c.csv", "a.csv")]
    assert outcomes == [0, 0, 2]
