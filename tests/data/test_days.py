"""One day's data after another's: which rows are used, which ids have rows, and the catalogue."""

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest

from aefs_rec.config.data import DataConfig, FieldConfig
from aefs_rec.data import ledger
from aefs_rec.data.history import History, map_seen
from aefs_rec.data.prepare import SPLITS, prepare
from aefs_rec.errors import UserError
from aefs_rec.features.block import concatenate

WHOLE = {"valid_share": 0, "test_share": 0}


def day(number, rows=1000, users=5000, items=300, first_user=0):
    """A row's weight, which no hash takes in, tells its day and its place."""
    random = np.random.default_rng(number)
    user, item = first_user + random.integers(users, size=rows), random.integers(items, size=rows)
    click = random.random(rows) < 0.2 + 0.4 * (item % 2)
    serial = 1 + 10_000 * number + np.arange(rows)
    return pd.DataFrame({"click": click, "user": user, "item": item, "serial": serial})


def timed(rows):
    seconds = rows.serial // 10_000 * 86_400 + rows.serial % 10_000 * 8
    return rows.assign(at=pd.to_datetime(1_700_000_000 + seconds, unit="s"))


@pytest.fixture
def run(tmp_path):
    def prepare_day(rows, earlier=None, name=None, **settings):
        """`rows` are saved under `name`, or are a path already."""
        if isinstance(path := rows, pd.DataFrame):
            path = tmp_path / (name or f"{len([*tmp_path.iterdir()])}.parquet")
            rows.to_csv(path, index=False) if path.suffix == ".csv" else rows.to_parquet(path)
        config = DataConfig(str(path), label="click", weight="serial", **settings)
        return prepare(config, earlier and History(earlier.encoder, earlier.folder))

    return prepare_day


def serials(data, *splits):
    blocks = [block for split in splits for block in data.batches(split, 10_000)]
    return set(concatenate(blocks).weights.astype(int).tolist())


def tokens(data, table):
    return set(map(int, data.encoder.vocabularies[table].tokens.to_pylist()))


@pytest.mark.parametrize("with_times", [False, True])
@pytest.mark.parametrize("layout", ["folder", "log.csv", "log.parquet"])
def test_a_growing_log_trains_on_each_row_once(run, tmp_path, layout, with_times):
    """So few users and items that most rows recur by nature."""
    days = [day(number, users=20, items=10) for number in range(3)]
    days = [*map(timed, days)] if with_times else days
    (folder := tmp_path / "logs").mkdir()
    data, trained = None, set()
    for number, rows in enumerate(days):
        if layout == "folder":
            rows.to_parquet(folder / f"{9 - number}.parquet")
            data = run(folder, data)
        else:
            data = run(pd.concat(days[: number + 1]), data, layout)
        so_far = set(pd.concat(days[: number + 1]).serial)
        assert serials(data, *SPLITS) == so_far - trained
        assert serials(data, "valid", "test") <= set(rows.serial)
        assert data.rows["test"] == pytest.approx(100, abs=30)
        trained |= serials(data, "train")


@pytest.mark.parametrize("change", ["none", "field added", "other format"])
def test_a_shuffled_window_is_told_row_by_row(run, change):
    first = run(pd.concat([day(0), day(1)]))
    window = pd.concat([day(1), day(2)]).sample(frac=1, random_state=0)
    window = window.assign(city=window.item % 7) if change == "field added" else window
    second = run(window, first, "window.csv" if change == "other format" else None)
    assert not serials(second, *SPLITS) & serials(first, "train")
    assert len(serials(second, *SPLITS) & set(day(2).serial)) >= 995
    assert ("city" in second.schema.names) == (change == "field added")


def test_a_grown_file_is_known_after_a_field_is_removed(run):
    days = [day(number).assign(city=np.arange(1000) % 7) for number in (0, 1)]
    first = run(days[0])
    second = run(pd.concat(days), first, ignore=("city",))
    assert second.schema.names == ["user", "item"] and not second.warnings
    assert not serials(second, *SPLITS) & serials(first, "train")
    assert "city" in run(day(2), first).warnings[0]


def test_beyond_the_ledgers_size_times_tell_or_the_file_is_refused(run, monkeypatch):
    monkeypatch.setattr(ledger, "MOST_KEYS", 1000)
    both, window = pd.concat([day(0), day(1)]), pd.concat([day(1), day(2)])
    second = run(timed(window), run(timed(both)))
    assert serials(second, *SPLITS) == set(day(2).serial)
    assert len(History(second.encoder, second.folder).ledger().keys) <= 1000
    with pytest.raises(UserError, match="repeats rows that an earlier run trained on"):
        run(window, run(both))


@pytest.mark.parametrize(("users", "items"), [(5, 4), (40, 30), (300, 100)])
@pytest.mark.parametrize("certain", [False, True])
def test_rows_that_are_equal_by_nature_are_new(run, users, items, certain):
    days = [day(number, 3000, users, items) for number in (0, 1)]
    if certain:
        days = [rows.assign(click=(rows.user + rows.item) % 2) for rows in days]
    assert sum(run(days[1], run(days[0])).rows.values()) == 3000


def test_given_splits_lose_the_rows_that_were_trained_on(run, tmp_path):
    first = run(timed(day(0)))
    pd.concat([day(5), day(0)]).to_parquet(valid := tmp_path / "mixed.parquet")
    second = run(timed(day(1)), first, "second.parquet", valid_path=str(valid), test_share=0)
    assert serials(second, "valid") == {*day(5).serial, *day(0).serial} - serials(first, "train")
    with pytest.raises(UserError, match="has trained on every row"):
        run(timed(day(2)), second, test_path=str(tmp_path / "second.parquet"))


def test_the_same_rows_again_keep_their_splits_and_their_counts(run):
    first = run(day(0))
    again = run(day(0), first, split_seed=5)
    assert all(serials(again, split) == serials(first, split) for split in SPLITS)
    assert tokens(again, "user") == tokens(first, "user")
    with pytest.raises(UserError, match="has no new rows"):
        run(day(0), first, **WHOLE)
    with pytest.raises(UserError, match=r"needs train\.warm_start"):
        run(day(0), **WHOLE)


@pytest.mark.parametrize("days_apart", [None, 2])
def test_counts_carry_over_and_idle_ids_are_dropped(run, days_apart):
    """Without times, each run is a day."""
    data, counts, last, step = None, {}, {}, days_apart or 1
    for number in range(6):
        rows = day(number * step, 600, 900, first_user=150 * number)
        settings = {"min_count": 3, "forget_after": 3} | (WHOLE if data else {})
        data = run(timed(rows) if days_apart else rows, data, **settings)
        for user in rows.user[rows.serial.isin(serials(data, "train"))]:
            counts[user], last[user] = counts.get(user, 0) + 1, number * step
        counts = {user: n for user, n in counts.items() if number * step - last[user] < 3}
        assert tokens(data, "user") == {user for user, n in counts.items() if n >= 3}
        history = History(data.encoder, data.folder)
        assert len(map_seen(history.counts())["user"].keys) == len(counts)
        assert set(map(int, history.catalogue().users.ids.to_pylist())) == counts.keys()


def test_the_catalogue_carries_over_with_the_new_ids(run):
    def described(number, **options):
        rows = day(number, 400, 50, 40, **options).assign(item=lambda it: it.item + 20 * number)
        tags = [[f"t{item % 9}", f"t{item // 3}"] for item in rows.item]
        return rows.assign(tags=tags, level=rows.user / 7 + number)

    fields = (*map(FieldConfig, ("user", "item")), FieldConfig("level", "dense", "user"))
    fields += (FieldConfig("tags", "multi"),)
    days = [described(0), described(1, first_user=30)]
    first = run(days[0], fields=fields, min_count=1)
    second = run(days[1], first, fields=fields[::-1], min_count=1, **WHOLE)
    assert second.schema.names == first.schema.names
    rows = pd.concat([days[0][days[0].serial.isin(serials(first, "train"))], days[1]])
    catalogue = History(second.encoder, second.folder).catalogue()
    users, items = ([*map(int, one.ids.to_pylist())] for one in (catalogue.users, catalogue.items))
    for at, user in enumerate(users):
        assert {items[one] for one in catalogue.seen_by(at)} == set(rows.item[rows.user == user])
    assert set(users) == set(rows.user)

    def last_rows(column, ids):
        last = rows.drop_duplicates(column, keep="last").set_index(column, drop=False).loc[ids]
        return second.encoder.encode(pa.Table.from_pandas(last, preserve_index=False))

    assert np.array_equal(catalogue.users.features.values, last_rows("user", users).values)
    for name in ("list_ids", "list_lengths", "list_scales"):
        stored, expected = catalogue.items.features, last_rows("item", items)
        assert np.array_equal(getattr(stored, name), getattr(expected, name))


def test_a_day_with_one_date_is_split_at_random(run):
    dated = lambda rows: rows.assign(date=timed(rows)["at"].dt.date.iloc[0])  # noqa: E731
    first = run(pd.concat([dated(day(number)) for number in range(5)]))
    assert first.encoder.recipe.time == "date"
    assert run(dated(day(5)), first).rows == {"train": 800, "valid": 100, "test": 100}


def test_a_damaged_history_is_refused(run):
    first = run(day(0))
    (first.folder / "rows.npy").write_bytes(b"")
    with pytest.raises(UserError, match=r"damaged: rows\.npy"):
        run(day(1), first)


@pytest.mark.parametrize("copied", [100, 1000])
def test_copies_within_a_file_share_a_split(run, copied):
    data = run(pd.concat([day(0), day(0)[:copied], day(0)[: copied // 2]]))
    train, valid, test = (serials(data, split) for split in SPLITS)
    assert not (train & valid or train & test or valid & test)
    assert len(test) == pytest.approx(100, abs=30)
    natural = run(day(0, 3000, 60, 40))
    assert natural.rows == {"train": 2400, "valid": 300, "test": 300}


@pytest.mark.parametrize("form", ["%a %b %e %H:%M:%S %Y", "%Y-%m-%d %H:%M:%S PST"])
def test_such_time_stamps_split_a_log(run, form):
    data = run(timed(day(0)).assign(at=lambda rows: rows["at"].dt.strftime(form)))
    assert serials(data, "test") == set(range(901, 1001))
