"""The whole life of models of the feed: training, resuming, bundles, ONNX and warm starts."""

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from sklearn.metrics import log_loss, roc_auc_score

from aefs_rec import Predictor
from aefs_rec.config.commands import ExportOptions
from aefs_rec.errors import UserError
from tests import feed, shop
from tests.harness import RANKS, aefs, on_ranks
from tests.runs import assert_same_outcome, metrics

MODELS = {
    "aefs": ({"wide_share": 0.1}, {}),
    "none": ({"method": "none", "backbone": "dcnv2", "multi_task": "mmoe"}, {"max_steps": 5}),
    "published": ({"controller": "adafs", "batch_norm": True}, {"max_steps": 5}),
    "adafs": ({"method": "adafs", "backbone": "autoint"}, {"max_steps": 11}),
    "shark": ({"method": "shark", "backbone": "fm", "keep": 0.1}, {"max_steps": 5}),
    "static": ({"method": "static", "backbone": "dcn", "fill": False}, {"max_steps": 5}),
}


def train_all(world, files):
    from aefs_rec.export.bundling import export

    scores = {}
    for name, settings in MODELS.items():
        scores[name] = shop.train(world, feed.config(files, *settings), files / name)
        if not world.rank:
            options = ExportOptions(onnx=name == "aefs", catalogue=name == "aefs")
            export(files / name, files / f"{name}-bundle", options)
    return scores


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    return feed.write(tmp_path_factory.mktemp("feed"))


@pytest.fixture(scope="module")
def trained(files):
    return on_ranks(RANKS, train_all, files)[0]


def test_the_model_finds_what_decides_the_click(files, trained):
    assert metrics(files / "aefs")["test"]["auc"] > 0.8
    flags = files / "aefs-bundle", files / "test.parquet", "--importance"
    ranked = aefs("evaluate", *flags).stdout.partition("Without")[2].splitlines()[2:6]
    assert {line.split()[0] for line in ranked} >= {"look", "time.hour", "seen_topics"}


@pytest.mark.parametrize("name", MODELS)
def test_a_bundle_scores_as_the_trained_model_does_in_any_batch(files, trained, name):
    predictor, table = Predictor(files / f"{name}-bundle"), pq.read_table(files / "test.parquet")
    assert trained[name].std() > 1e-4
    assert predictor.predict(table) == pytest.approx(trained[name], abs=1e-6)
    alone = [predictor.predict([row])[0] for row in table[:30].to_pylist()]
    assert alone == pytest.approx(trained[name][:30], abs=1e-6)


def test_onnx_runtime_scores_as_the_trained_model_does(files, trained):
    import onnxruntime

    folder, table = files / "aefs-bundle", pq.read_table(files / "test.parquet")
    predictor, session = Predictor(folder), onnxruntime.InferenceSession(folder / "model.onnx")
    for rows in (table, table[:1]):
        scores, buy = session.run(["score", "score_buy"], predictor.onnx_inputs(rows))
        assert buy == pytest.approx(predictor.predict(rows, "buy"), abs=1e-5)
        assert scores == pytest.approx(trained["aefs"][: len(rows)], abs=1e-5)


def test_recommending_ranks_by_a_task_or_a_blend_with_each_items_own_features(files, trained):
    predictor = Predictor(files / "aefs-bundle")
    log = pq.read_table(files / "train.parquet").to_pylist()
    user = [row for row in log if row["user"] == 7][-1]
    items = {
        row["item"]: {name: row[name] for name in ("item", "look", "topic", "tags")} for row in log
    }
    rates = predictor.predict_tasks([user | one for one in items.values()])
    blend = (rates["click"] + 3 * rates["buy"]) / 4
    for task, scores in (
        (None, rates["click"]),
        ("buy", rates["buy"]),
        ({"click": 1, "buy": 3}, blend),
    ):
        best = predictor.recommend(7, 5, include_seen=True, task=task)
        assert best["score"].to_pylist() == pytest.approx(np.sort(scores)[:-6:-1], abs=1e-6)
    flags = "recommend", files / "aefs-bundle", "--user", 7, "--include-seen", "--task"
    assert aefs(*flags, "click", "buy=3").stdout.split()[0] == [*items][blend.argmax()]
    for wrong, problem in (("like", "has no task 'like'"), ("buy=-1", "none below 0")):
        assert problem in (done := aefs(*flags, wrong)).stderr and done.returncode == 2


def test_each_task_is_measured_on_its_own_rows_and_has_a_column(files, trained):
    assert not aefs(
        "predict", files / "aefs", files / "test.parquet", "--out", files / "s.csv"
    ).returncode
    scores, rows = pd.read_csv(files / "s.csv"), pd.read_parquet(files / "test.parquet")
    assert [*scores] == ["score", "score_click", "score_buy"]
    assert scores.score.equals(scores.score_click)
    test, known = metrics(files / "aefs")["test"], rows.buy.notna()
    labels, buy = rows.buy[known].astype(bool), test["tasks"]["buy"]
    assert test.pop("tasks")["click"] == test
    assert buy["rows"] == known.sum() < len(rows)
    assert 0.7 < buy["auc"] == pytest.approx(roc_auc_score(labels, scores.score_buy[known]))
    assert buy["logloss"] == pytest.approx(log_loss(labels, scores.score_buy[known]), abs=1e-5)
    assert metrics(files / "aefs")["valid"]["tasks"]["buy"]["calibration"] == pytest.approx(
        1, abs=0.2
    )
    predictor = Predictor(files / "aefs-bundle")
    block = predictor.encoder.encode(
        pq.read_table(files / "test.parquet").drop("buy"), labelled=True
    )
    assert [*predictor.scorer.evaluate([block])[0].tasks] == ["click"]


def test_the_chosen_items_are_named_and_are_those_of_the_targets_topic(files, trained):
    out = files / "explained.parquet"
    flags = "--out", out, "--explain", "--keep", "topic", "seen"
    assert not aefs("predict", files / "aefs-bundle", files / "test.parquet", *flags).returncode
    rows = pq.read_table(out).to_pylist()
    for row in rows:
        seen, chosen = row["seen"] or [], row["items_seen"]
        assert len(chosen) == min(len(seen), 4) and set(chosen) <= set(seen)
        assert row["items_seen_topics"] == [f"t{int(one[1:]) % feed.TOPICS}" for one in chosen]
        assert row["weights_seen"] == sorted(row["weights_seen"], reverse=True)
        if any(f"t{int(one[1:]) % feed.TOPICS}" == row["topic"] for one in seen):
            assert row["topic"] in row["items_seen_topics"]
    requests = pq.read_table(files / "test.parquet")[:5].to_pylist()
    alone = Predictor(files / "aefs-bundle").explain(requests)["items_seen"].to_pylist()
    assert alone == [row["items_seen"] for row in rows[:5]]


def test_padding_and_old_items_have_no_effect_and_the_order_has(files, trained):
    predictor = Predictor(files / "aefs-bundle")
    row = next(row for row in feed.rows(200, 9).to_pylist() if len(row["seen_topics"]) == 19)
    lists = "seen", "seen_topics"
    changes = (
        lambda own: own,
        lambda own: [None, *own[:3], None, *own[3:], None],
        lambda own: own[:5] + own,
        lambda own: own[::-1],
        lambda own: None,
    )
    plain, padded, longer, backwards, empty = predictor.predict(
        [row | {name: change(row[name]) for name in lists} for change in changes]
    )
    assert padded == pytest.approx(plain, abs=1e-7) and longer == pytest.approx(plain, abs=1e-7)
    assert abs(backwards - plain) > 1e-5 and 0 < empty < 1
    with pytest.raises(UserError, match="give all of them, or none"):
        predictor.recommend(7, features={"seen": ["a1"]})


def test_a_resumed_run_ends_as_one_that_never_stopped(files):
    model = MODELS["aefs"][0] | {"warmup_steps": 10}
    on_ranks(1, resume, files, model)
    assert_same_outcome(files / "resumed", files / "unbroken")


def resume(world, files, model):
    for name, steps in (("unbroken", 50), ("resumed", 40), ("resumed", 50)):
        shop.train(world, feed.config(files, model, {"max_steps": steps}), files / name)


def gain_and_lose_fields(world, files):
    frozen = {"learning_rate": 1e-12, "table_learning_rate": 1e-12, "calibrate": False}
    fields = [feed.SEEN, *feed.FIELDS, feed.TOPICS_SEEN]
    model = {"method": "none", "backbone": "mlp"}
    first = feed.config(files, model, {"max_steps": 20}, fields=fields[:3])
    first = first.updated({"train": {"calibrate": False}})
    scores, earlier = [shop.train(world, first, files / "day-0")], files / "day-0"
    for day, own in enumerate([fields, fields[::-1], fields[1:-1]], 1):
        train = frozen | {"max_steps": 1, "warm_start": str(earlier)}
        config = feed.config(files, model, train, fields=own)
        scores.append(shop.train(world, config, earlier := files / f"day-{day}"))
    return scores


def test_a_warm_start_that_gains_or_reorders_these_fields_scores_as_before(files):
    first, gained, reordered, lost = on_ranks(1, gain_and_lose_fields, files)[0]
    assert gained == pytest.approx(first, abs=1e-6)
    assert reordered == pytest.approx(first, abs=1e-6)
    assert np.corrcoef(lost, first)[0, 1] > 0.5


def train_on_days_without_a_purchase(world, files):
    for folder in (files / "quiet-0", files / "quiet-1"):
        train = {"epochs": 1, "warm_start": str(files / "aefs")}
        shop.train(world, feed.config(folder, MODELS["aefs"][0], train), folder / "run")


def test_a_warm_start_goes_on_through_a_day_without_a_later_tasks_positives(files, trained):
    for day, buy in enumerate((False, None)):
        (folder := files / f"quiet-{day}").mkdir()
        for seed, name in enumerate(("train", "valid", "test"), 10 + 3 * day):
            rows = feed.rows(300, seed).drop("buy")
            rows = rows.append_column("buy", pa.array([buy] * len(rows), pa.bool_()))
            pq.write_table(rows, folder / f"{name}.parquet")
    on_ranks(RANKS, train_on_days_without_a_purchase, files)
    negative, missing = (metrics(files / f"quiet-{day}/run") for day in range(2))
    assert negative["test"]["tasks"]["buy"]["auc"] is None and "buy" not in missing["test"]["tasks"]
    shifts = (
        one["shift"]["tasks"]["buy"]["applied"] for one in (negative, metrics(files / "aefs"))
    )
    assert next(shifts) == pytest.approx(next(shifts))
    for day in (negative, missing):
        assert day["test"]["auc"] > 0.7
        assert any("no training row is positive in column 'buy'" in one for one in day["warnings"])


def test_a_config_is_profiled(files, trained):
    assert "total_bytes" in aefs("profile", "--config", files / "aefs/config.toml", "--json").stdout
    assert "total_bytes" in aefs("profile", files / "aefs", "--json").stdout
