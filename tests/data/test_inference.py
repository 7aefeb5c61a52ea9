"""Defaults that must not flatter a model, and the kind that each column is given."""

import json
import shutil
from decimal import Decimal

import numpy as np
import pandas as pd
import pytest

from aefs_rec.config.data import FieldConfig
from aefs_rec.data.source import encode_files
from aefs_rec.errors import UserError

ROWS = 4000
START = pd.Timestamp("2024-01-01")


def clicks(rows=ROWS, seed=0):
    random = np.random.default_rng(seed)
    user, item = random.integers(60, size=rows), random.integers(300, size=rows)
    price = random.lognormal(3, 1, rows).round(2)
    label = random.logistic(size=rows) < user % 3 - 1 + item % 2 + 2 - np.log(price)
    return pd.DataFrame({"user": user, "item": item, "price": price, "label": label.astype(int)})


@pytest.fixture
def save(tmp_path):
    def run(frame, name="log.parquet"):
        (path := tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        getattr(frame, f"to_{path.suffix[1:]}")(path, index=False)
        return path

    return run


def fields(data):
    return {field.name: field for field in data.encoder.recipe.fields}


TIMES = {
    "shown": lambda at: at,
    "created_at": lambda at: at.strftime("%d/%m/%Y %H:%M"),
    "when": lambda at: at.strftime("%Y-%m-%dT%H:%M:%S+02:00"),
    "ts": lambda at: (at - pd.Timestamp(0)) // pd.Timedelta("1ms"),
    "logged": lambda at: at.strftime("%a, %d %b %Y %H:%M:%S GMT"),
    "served": lambda at: at.strftime("%Y%m%dT%H%M%SZ"),
    "t": lambda at: (at - pd.Timestamp(0)) // pd.Timedelta("1s"),
    "day": lambda at: (at - START).days,
    "date": lambda at: at.strftime("%Y%m%d").astype(int),
    "hour": lambda at: at.strftime("%y%m%d%H").astype(int),
    "event_time": lambda at: (at - pd.Timestamp("1899-12-30")) / pd.Timedelta("1D"),
}


@pytest.mark.parametrize("name", TIMES)
@pytest.mark.parametrize("file", ["log.csv", "log.parquet"])
def test_a_log_with_times_is_tested_on_its_latest_rows(prepared, save, name, file):
    days = np.random.default_rng(1).uniform(0, 20, ROWS)
    frame = clicks().assign(**{name: TIMES[name](START + pd.to_timedelta(days, "D"))}, price=days)
    listed = (FieldConfig("price", "dense", transform="none"),)
    for settings in ({}, {"fields": listed}):
        data = prepared(save(frame, file), **settings)
        assert data.encoder.recipe.time == name and name not in data.schema.names
        if not settings and name in fields(data):
            assert fields(data)[name].kind == "time"
    train, test = (next(data.batches(split, ROWS)).values for split in ("train", "test"))
    assert train.max() < 17 < test.min()
    random = prepared(save(frame, file), fields=listed, split="random")
    assert next(random.batches("test", ROWS)).values.min() < 1


def test_folders_by_year_month_and_day_are_split_by_date(prepared, save, tmp_path):
    for day in pd.date_range("2023-12-25", periods=10):
        name = f"log/year={day.year}/month={day.month}/day={day.day}/0.parquet"
        save(clicks(200 + day.day, day.day), name)
    assert prepared(tmp_path / "log").rows["test"] == 203


def test_the_time_of_a_request_with_several_rows_is_the_time(prepared, save):
    request = np.random.default_rng(1).permutation(ROWS) // 5
    frame = clicks().assign(request_id=request, shown=START + pd.to_timedelta(request, "m"))
    assert prepared(save(frame)).encoder.recipe.time == "shown"


def test_a_quiet_day_is_not_the_whole_of_validation(prepared, save):
    days = np.repeat(np.arange(5), [1000, 800, 900, 20, 1280])
    data = prepared(save(clicks().assign(date=START + pd.to_timedelta(days, "D"))))
    assert data.rows == {"train": 1800, "valid": 920, "test": 1280}


def test_a_date_of_the_user_is_a_field_and_no_time(prepared, save):
    frame = clicks()
    data = prepared(save(frame.assign(since=START + pd.to_timedelta(frame.user % 9, "D"))))
    assert data.encoder.recipe.time is None and "since" in fields(data)


@pytest.mark.parametrize("timed", [False, True])
def test_rare_positives_reach_every_split(prepared, save, timed):
    for seed in range(6):
        frame = clicks().assign(label=0, **{"ts": 1_700_000_000 + np.arange(ROWS)} if timed else {})
        frame.loc[np.random.default_rng(seed).choice(ROWS, 5, replace=False), "label"] = 1
        data = prepared(save(frame))
        assert all(next(data.batches(split, ROWS)).labels.any() for split in data.rows)
        assert len(fields(data)) == 3


@pytest.mark.parametrize(
    "second",
    [lambda f: f, lambda f: f.sample(frac=1), lambda f: pd.concat([f[-800:], clicks(seed=1)])],
)
def test_files_that_repeat_each_other_are_refused(prepared, save, second):
    first, other = save(clicks(), "log/a.parquet"), save(second(clicks()), "log/b.csv")
    with pytest.raises(UserError, match=r"b\.csv repeats rows of .*a\.parquet"):
        prepared(first.parent)
    with pytest.raises(UserError, match=r"b\.csv repeats rows of .*a\.parquet"):
        prepared(first, test_path=str(other))


def test_snapshots_of_one_table_are_refused(prepared, save, tmp_path):
    for day in (1, 2, 3):
        save(clicks()[: 1000 * day], f"log/saved=2024-01-0{day}/0.parquet")
    with pytest.raises(UserError, match="repeats rows of"):
        prepared(tmp_path / "log")


def test_rows_that_are_equal_by_nature_are_kept(prepared, save):
    for seed in range(3):
        folder = save(
            clicks(seed=seed).drop(columns="price"), f"log/part={seed}/0.parquet"
        ).parents[1]
    assert sum(prepared(folder).rows.values()) == 3 * ROWS


def test_one_file_is_not_two_splits(prepared, save, tmp_path):
    path, other = save(clicks()), str(save(clicks(seed=1), "other.parquet"))
    (tmp_path / "link.parquet").symlink_to(path)
    for given in (
        {"test_path": str(tmp_path / "link.parquet")},
        {"valid_path": other, "test_path": other},
    ):
        with pytest.raises(UserError, match="among both"):
            prepared(path, **given)


@pytest.mark.parametrize("name", ["{}.csv", "{}/part-0.parquet", "clicks_{}.csv", "split={}/0.csv"])
def test_a_folder_of_splits_is_not_pooled(prepared, save, tmp_path, name):
    sizes = {"train": 900, "valid": 500, "test": 300}
    for split, rows in sizes.items():
        save(clicks(rows, rows), f"log/{name.format(split)}")
    data = prepared(tmp_path / "log")
    assert data.rows == sizes
    with pytest.raises(UserError, match="both training and held-out"):
        encode_files(str(tmp_path / "log"), data.encoder, labelled=True)
    save(clicks(), "log/more.csv")
    with pytest.raises(UserError, match="named like held-out rows"):
        prepared(tmp_path / "log")


def test_a_delta_lake_table_is_read_by_its_log(prepared, save, write, tmp_path):
    def commit(number, *actions):
        write(f"table/_delta_log/{number:020}.json", "\n".join(map(json.dumps, actions)))

    for name, rows in (("old", 900), ("new one", 1000), ("uncommitted", 500)):
        save(clicks(rows), f"table/{name}.parquet")
    commit(0, {"add": {"path": "old.parquet"}})
    commit(1, {"remove": {"path": "old.parquet"}}, {"add": {"path": "new%20one.parquet"}})
    for location in ("table", "table/*.parquet"):
        assert sum(prepared(tmp_path / location).rows.values()) == 1000
    (tmp_path / f"table/_delta_log/{0:020}.json").unlink()
    with pytest.raises(UserError, match=r"Delta Lake.*first commits"):
        prepared(tmp_path / "table")
    checkpoint = pd.DataFrame({"add": [{"path": "old.parquet"}, {"path": "uncommitted.parquet"}]})
    save(checkpoint[:1], f"table/_delta_log/{0:020}.checkpoint.parquet")
    assert sum(prepared(tmp_path / "table").rows.values()) == 1000
    commit(2, {"add": {"path": "new%20one.parquet", "deletionVector": {"cardinality": 5}}})
    with pytest.raises(UserError, match="deletion vectors"):
        prepared(tmp_path / "table")
    shutil.move(tmp_path / "table/_delta_log", tmp_path / "table/.hoodie")
    with pytest.raises(UserError, match="Hudi"):
        prepared(tmp_path / "table")


LEAKS = {
    "absent without a click": lambda f, r: f.price.where(f.label == 1),
    "-1 without a click": lambda f, r: f.price.where(f.label == 1, -1),
    "after some clicks": lambda f, r: f.label * (r.random(ROWS) < 0.05),
    "a time of some clicks": lambda f, r: (START + pd.to_timedelta(f.index.to_series(), "m")).where(
        f.label * (f.index % 2) == 1
    ),
    "a page after a click": lambda f, r: np.where(
        f.label * (f.index % 4 == 0), "/p/" + f.index.astype(str), ""
    ),
    "a list after a click": lambda f, r: [
        [1, 2][: one * (at % 3)] for at, one in enumerate(f.label)
    ],
    "the label in words": lambda f, r: np.where(f.label ^ (r.random(ROWS) < 0.01), "won", "lost"),
    "a reason for skipping": lambda f, r: np.where((1 - f.label) * (f.index % 3 == 0), "dull", ""),
    "a noisy measure": lambda f, r: f.label * 4 + r.normal(size=ROWS),
}


@pytest.mark.parametrize("leak", LEAKS)
def test_a_column_that_gives_the_label_away_is_left_out(prepared, save, leak):
    frame = clicks()
    path = save(frame.assign(x=LEAKS[leak](frame, np.random.default_rng(1))))
    x = FieldConfig("x", "multi")
    for listed in ((), (FieldConfig("user"), x)):
        data = prepared(path, fields=listed)
        assert "x" not in fields(data) and data.encoder.recipe.time is None
        assert any(line.startswith("Left out 'x': it") for line in data.assumptions)
    assert "x" in fields(prepared(path, fields=(FieldConfig("x", "multi", known_in_advance=True),)))


def test_a_strong_or_rare_feature_is_kept(prepared, save):
    frame, random = clicks(), np.random.default_rng(1)
    rare = random.random(ROWS) < 0.02 * (1 + 4 * frame.label)
    frame = frame.assign(score=frame.label * 1.7 + random.normal(size=ROWS), promoted=rare)
    assert fields(prepared(save(frame))).keys() == {"user", "item", "price", "score", "promoted"}


def history(frame, random, mark, prefix=""):
    lengths = random.integers(1, 12, len(frame))
    return [mark.join(f"{prefix}{n}" for n in random.integers(300, size=one)) for one in lengths]


@pytest.mark.parametrize(
    ("name", "values", "kind"),
    [
        ("x", lambda f, r: (f.price * 150).astype(int), "dense"),
        ("x", lambda f, r: f.price.astype(str), "dense"),
        ("x", lambda f, r: (f.price * 150).map("${:,.2f}".format), "dense"),
        ("x", lambda f, r: r.integers(-50, 50, ROWS), "dense"),
        ("x", lambda f, r: pd.to_timedelta(f.price, "s"), "dense"),
        ("x", lambda f, r: r.geometric(0.02, ROWS), "dense"),
        ("x", lambda f, r: r.zipf(1.3, ROWS) % 5000, "sparse"),
        ("x", lambda f, r: [f"{n},{n % 40}" if n % 3 else str(n) for n in f.item // 2], "multi"),
        ("visits_7d", lambda f, r: r.poisson(3, ROWS), "dense"),
        ("clicks_per_user", lambda f, r: r.poisson(3, ROWS), "dense"),
        ("x", lambda f, r: f.item.map(lambda n: Decimal(n).quantize(Decimal("1e-10"))), "sparse"),
        ("x", lambda f, r: f.item.where(f.item > 9) + 10**6, "sparse"),
        ("x", lambda f, r: f.item.map("{:05}".format), "sparse"),
        ("x", lambda f, r: r.choice(["New York", "Rio de Janeiro", "Oslo"], ROWS), "sparse"),
        ("x", lambda f, r: "p" + f.item.astype(str), "sparse"),
        ("x", lambda f, r: r.choice(["16:9", "16:10", "4:3"], ROWS), "sparse"),
        ("app_version", lambda f, r: r.choice([1.1, 1.2, 2.0], ROWS), "sparse"),
        ("x", lambda f, r: [" ".join(r.choice([*"abcdef"], n % 4)) for n in f.item], "multi"),
    ],
)
@pytest.mark.parametrize("file", ["log.csv", "log.parquet"])
def test_kinds_follow_the_values_and_not_the_storage(prepared, save, name, values, kind, file):
    frame = clicks()
    frame[name] = values(frame, np.random.default_rng(1))
    assert fields(prepared(save(frame, file)))[name].kind == kind


@pytest.mark.parametrize("mark", ["^", " ", ",", ";", "|"])
@pytest.mark.parametrize(("name", "prefix"), [("item", ""), ("item", "a"), ("offer", "")])
def test_a_history_is_found_and_shares_the_item_table(prepared, save, mark, name, prefix):
    frame, random = clicks(), np.random.default_rng(1)
    frame[name] = prefix + frame.pop("item").astype(str)
    frame = frame.assign(
        history=history(frame, random, mark, prefix), tags=history(frame, random, mark)
    )
    found = fields(prepared(save(frame, "log.csv")))
    assert (found["history"].separator, found["history"].table) == (mark, name)
    assert (found["tags"].kind, found["tags"].table) == ("multi", None)
