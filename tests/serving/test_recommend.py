"""Recommendations against scoring raw rows that are joined by hand."""

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from aefs_rec import Predictor
from aefs_rec.config.data import DataConfig, FieldConfig
from aefs_rec.data.prepare import prepare
from aefs_rec.errors import UserError
from aefs_rec.export.catalogue import collect
from tests import shop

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
    catalogue = collect(config, data, data.encoder, ("user", "item"))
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
    catalogue = collect(config, data, data.encoder, ("user", "item"))
    last = [796 + int(user) for user in catalogue.users.ids.to_pylist()]
    rows = pq.read_table(tmp_path / "log.parquet").take(days.argsort()[last])
    assert np.array_equal(catalogue.users.features.values, data.encoder.encode(rows).values)
    assert len(np.unique(catalogue.users.features.values)) > 1
