"""Recommendations against scoring raw rows that are joined by hand."""

import tracemalloc

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from aefs_rec import Predictor
from aefs_rec.config.commands import ExportOptions
from aefs_rec.config.data import DataConfig, FieldConfig
from aefs_rec.data.prepare import catalogue_of, prepare
from aefs_rec.errors import UserError
from aefs_rec.serving import recommend
from aefs_rec.serving.shortlist import shortlist
from tests import shop
from tests.harness import aefs, on_ranks

TRAINING = shop.rows(1500, 0)


@pytest.fixture(scope="module")
def predictor(bundle):
    return Predictor(bundle)


@pytest.mark.parametrize("features", [{}, {"Country": "c2", "history": ["i3"], "price": 4}])
@pytest.mark.parametrize("include_seen", [False, True])
def test_items_are_ranked_on_the_users_last_row(predictor, features, include_seen):
    own = [row for row in TRAINING if row["user"] == 7]
    seen = set() if include_seen else {row["item"] for row in own}
    overrides = {name.lower(): value for name, value in features.items()}
    rows = [own[-1] | shop.item_columns(item) | overrides for item in range(shop.ITEMS)]
    rows = [row for row in rows if row["item"] not in seen]
    scores = predictor.predict(rows)
    best = predictor.recommend("7", 1000, features=features, include_seen=include_seen)
    assert best["item"].to_pylist() == [rows[at]["item"] for at in np.argsort(-scores)]
    assert best["score"].to_numpy() == pytest.approx(np.sort(scores)[::-1], abs=1e-6)
    assert predictor.recommend(7.0, 3, features=features, include_seen=include_seen).num_rows == 3


def test_an_unknown_user_gets_what_all_like_unless_features_say_more(predictor):
    def numbers(**features):
        best = predictor.recommend("nobody", 10, features=features)["item"].to_pylist()
        return np.array([int(item[1:]) for item in best])

    assert predictor.knows(7) and not predictor.knows("nobody")
    assert len(set(numbers())) == 10
    assert numbers().mean() < 10
    odd_lead = {}
    for country in ("c0", "c1"):
        best = predictor.recommend("nobody", shop.ITEMS, features={"country": country})
        odd = np.array([int(item[1:]) % 2 == 1 for item in best["item"].to_pylist()])
        scores = best["score"].to_numpy()
        odd_lead[country] = scores[odd].mean() - scores[~odd].mean()
    assert odd_lead["c1"] > odd_lead["c0"]
    with pytest.raises(UserError, match="Did you mean 'country'"):
        numbers(county="c1")


def test_only_training_rows_count_and_the_latest_gives_the_features(tmp_path):
    days = np.random.default_rng(0).permutation(100)
    columns = {"day": days, "click": days % 2, "user": days % 4, "item": days // 2, "level": days}
    pq.write_table(pa.table(columns), tmp_path / "log.parquet")
    fields = (
        FieldConfig("item", hash_rows=5),
        FieldConfig("level", "dense", "user", transform="none"),
    )
    config = DataConfig(str(tmp_path / "log.parquet"), label="click", time="day", fields=fields)
    data = prepare(config)
    catalogue = catalogue_of(config, data, data.encoder, ("user", "item"))
    users = [int(user) for user in catalogue.users.ids.to_pylist()]
    assert catalogue.users.features.values[:, 0].tolist() == [76 + user for user in users]
    for user, seen in zip(
        users, np.split(catalogue.seen, catalogue.seen_offsets[1:-1]), strict=True
    ):
        items = sorted(map(int, catalogue.items.ids.take(seen).to_pylist()))
        assert items == [day // 2 for day in range(user, 80, 4)]


def test_a_time_column_that_was_only_inferred_also_orders_the_rows(tmp_path):
    days = np.random.default_rng(0).permutation(1000)
    at = np.datetime64("2024-01-01T00:00:00") + days * np.timedelta64(1, "h")
    columns = {"at": at, "click": days // 4 % 2, "user": days % 4, "item": days % 25}
    pq.write_table(pa.table(columns | {"level": days % 803 + 0.5}), tmp_path / "log.parquet")
    config = DataConfig(str(tmp_path / "log.parquet"), label="click")
    data = prepare(config)
    catalogue = catalogue_of(config, data, data.encoder, ("user", "item"))
    last = [796 + int(user) for user in catalogue.users.ids.to_pylist()]
    rows = pq.read_table(tmp_path / "log.parquet").take(days.argsort()[last])
    assert np.array_equal(catalogue.users.features.values, data.encoder.encode(rows).values)
    assert len(np.unique(catalogue.users.features.values)) > 1


def one_by_one(predictor, users, top, **options):
    frames = [predictor.recommend(user, top, **options).to_pandas() for user in users]
    for user, frame in zip(users, frames, strict=True):
        frame.insert(0, "rank", np.arange(1, len(frame) + 1))
        frame.insert(0, "user", user)
    return pd.concat(frames, ignore_index=True)


@pytest.mark.parametrize("form", [list, np.array, pd.Series, pa.array, iter])
def test_a_list_of_users_gets_what_each_would_alone(predictor, form):
    users = [7, 3, 999, 7, 12]
    together = predictor.recommend(form(users), 4).to_pandas()
    pd.testing.assert_frame_equal(together, one_by_one(predictor, users, 4), atol=1e-6)
    assert predictor.recommend([]).column_names == ["user", "rank", "item", "score"]


def test_rows_of_users_and_candidates_replace_the_stored_values(predictor):
    users = [{"user": 7, "country": "c2"}, {"user": 8, "country": "c0"}]
    offers = [{"item": "i3", "price": 50.0}, {"item": "unheard of", "price": 2.0}]
    best = predictor.recommend(users, candidates=offers, include_seen=True).to_pylist()
    assert len(best) == 4
    for row in best:
        last = [one for one in TRAINING if one["user"] == row["user"]][-1]
        stored = shop.item_columns(3) if row["item"] == "i3" else {"tags": ""}
        joined = last | stored | users[row["user"] - 7] | offers[row["item"] != "i3"]
        assert row["score"] == pytest.approx(predictor.predict([joined])[0], abs=1e-6)


@pytest.mark.parametrize("users", [[[7, 8]], {"name": [7]}])
def test_what_is_no_list_of_users_is_refused(predictor, users):
    with pytest.raises(UserError, match=r"not the id of one user|no column 'user'"):
        predictor.recommend(users)


def test_files_of_users_and_of_their_own_candidates(predictor, bundle, tmp_path):
    own = {7: ["i1", "i30", "i1", "i12", "i5"], 999: ["i2", "i39"], 8: []}
    pairs = [(user, item) for user, items in own.items() for item in items]
    pd.DataFrame(pairs, columns=["User", "item"]).to_csv(tmp_path / "offers.csv", index=False)
    pq.write_table(pa.table({"user": [*own]}), users := tmp_path / "users.parquet")
    flags = "--users", users, "--candidates", tmp_path / "offers.csv", "--top", 3, "--include-seen"
    done = aefs("recommend", bundle, *flags, "--out", tmp_path / "best.parquet")
    assert "1 of the users have no training rows" in done.stderr, done.stderr
    expected = [
        one_by_one(predictor, [user], 3, candidates=own[user], include_seen=True)
        for user in (7, 999)
    ]
    written = pd.read_parquet(tmp_path / "best.parquet")
    pd.testing.assert_frame_equal(written, pd.concat(expected, ignore_index=True), atol=1e-6)
    assert written["rank"].tolist() == [1, 2, 3, 1, 2]
    refused = aefs("recommend", bundle, *flags, "--out", users)
    assert refused.returncode == 2 and "part of the input" in refused.stderr


def test_answers_are_not_held(predictor, monkeypatch):
    monkeypatch.setattr(recommend, "_TABLE_ROWS", 2000)

    def peak(count):
        users = predictor.recommender.users(np.arange(count) % shop.USERS)
        tracemalloc.start()
        rows = sum(map(len, recommend.Ranking(predictor.recommender, 20, {}, True)(users)))
        assert rows == 20 * count
        try:
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    assert peak(2000) < 1.1 * peak(500)


@pytest.mark.parametrize(("noise", "most_scored"), [(0.02, 1000), (3.0, 10_000)])
def test_a_shortlist_grows_until_it_holds_the_top(noise, most_scored):
    random = np.random.default_rng(0)
    logits = random.normal(size=(42, 6)) @ random.normal(size=(6, 20_000))
    logits = (logits + noise * random.normal(size=logits.shape)).astype(np.float32)
    allowed, held = np.arange(0, 20_000, 2), []
    for own in logits[32:]:
        listed, found = shortlist(logits[:32], allowed, 10, own.take)
        assert np.array_equal(found, own[listed]) and set(listed) <= set(allowed)
        assert len(listed) <= most_scored
        held.append(np.isin(allowed[np.argsort(-own[allowed])[:10]], listed))
    assert np.mean(held) >= 0.95


def export_a_large_catalogue(world, folder):
    from aefs_rec.config.run import Config
    from aefs_rec.export.bundling import export
    from aefs_rec.training.job import load_data, train_on
    from benchmarks.recommending import shop_log

    pq.write_table(shop_log(10_500, 100, 60_000), folder / "log.parquet")
    data = {"path": str(folder / "log.parquet"), "label": "click"}
    train = {"epochs": 1, "batch_size": 1000, "validations_per_epoch": 1}
    config = Config().updated({"data": data, "model": {"dim": 8, "hidden": [8]}, "train": train})
    train_on(world, config, load_data(config.data), folder / "run")
    export(folder / "run", folder / "bundle", ExportOptions(catalogue=True))


def test_a_large_catalogue_is_shortlisted(tmp_path, monkeypatch):
    on_ranks(1, export_a_large_catalogue, tmp_path)
    predictor, scored = Predictor(tmp_path / "bundle"), []
    full = predictor.recommend(range(20), exact=True).to_pandas()
    score = predictor.recommender._score
    counted = lambda block: scored.append(len(block)) or score(block)  # noqa: E731
    monkeypatch.setattr(predictor.recommender, "_score", counted)
    short = predictor.recommend(range(20)).to_pandas()
    both = full.merge(short, on=["user", "item"])
    assert len(both) >= 0.95 * len(full) and sum(scored) < 20 * 10_500 / 5
    assert both.score_x.to_numpy() == pytest.approx(both.score_y.to_numpy(), abs=1e-6)
