"""The same prepared data from small tasks, from a cluster, and after lost workers or jobs."""

import os
import signal
import socket
from collections import Counter
from contextlib import suppress
from functools import wraps
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.dataset
import pytest

from aefs_rec.config.data import DataConfig, FieldConfig
from aefs_rec.data import pieces, readers, sorting, source, workers
from aefs_rec.data.history import History
from aefs_rec.data.prepare import prepare
from aefs_rec.errors import JobFailure, UserError
from aefs_rec.features import vocabulary
from aefs_rec.features.block import concatenate

FIELDS = (
    FieldConfig("user"),
    FieldConfig("item"),
    FieldConfig("price", "dense"),
    FieldConfig("seen", "multi", table="item"),
)


def write_day(folder, number, rows=3000):
    random = np.random.default_rng(number)
    item = random.integers(400, size=rows)
    frame = pd.DataFrame({"user": 300 * number + random.integers(1500, size=rows), "item": item})
    frame["price"], frame["click"] = item / 7, (random.random(rows) < 0.3).astype(int)
    frame["seen"] = ["|".join(map(str, random.integers(500, size=n % 4))) for n in range(rows)]
    (folder := folder / f"day{number}").mkdir()
    for part in range(3):
        frame[part::3].to_csv(folder / f"{part}.csv", index=False)
    return str(folder)


def two_days(days, cache, cluster=None, **settings):
    """A first run and a warm start that forgets."""
    found, settings = [], settings | {"cache": str(cache), "forget_after": 1}
    for path in days:
        earlier = History(found[-1].encoder, found[-1].folder) if found else None
        config = DataConfig(path, label="click", fields=FIELDS, min_count=2, **settings)
        found.append(prepare(config, earlier, cluster=cluster))
    return found


def outcome(days):
    files = "counts.safetensors", "rows.npy", "splits.npy", "catalogue.safetensors"
    last = days[-1].for_start(days[0].encoder)
    starts = [concatenate([*last.batches(name, 9999)]).ids.tolist() for name in last.rows]
    stored = [(one.folder / name).read_bytes() for one in days for name in files]
    return [one.fingerprint for one in days], stored, starts


@pytest.fixture(scope="module")
def days(tmp_path_factory):
    folder = tmp_path_factory.mktemp("days")
    return [write_day(folder, number) for number in range(2)]


@pytest.fixture(scope="module")
def plain(days, tmp_path_factory):
    return two_days(days, tmp_path_factory.mktemp("plain"))


@pytest.fixture
def small_tasks(monkeypatch):
    monkeypatch.setattr(source, "GROUP_BYTES", 1)
    monkeypatch.setattr(sorting, "TASK_BYTES", 40_000)
    monkeypatch.setattr(sorting, "FAN_IN", 2)
    monkeypatch.setattr(vocabulary, "MAPPED_TOKENS", 1)
    monkeypatch.setattr(vocabulary, "PIECE_TOKENS", 100)


def test_small_tasks_give_the_same_rows_and_the_true_counts(days, plain, small_tasks, tmp_path):
    first, second = found = two_days(days, tmp_path)
    assert outcome(found) == outcome(plain)
    assert len(second.files["train"]) > 2
    rows = pd.concat(pd.read_csv(file) for file in sorted(Path(days[0]).iterdir()))
    counts = Counter(rows.user[np.load(first.folder / "splits.npy") == 0])
    known = first.encoder.vocabularies["user"].tokens.to_pylist()
    assert sorted(map(int, known)) == sorted(user for user, n in counts.items() if n > 1)

    old, new = (one.encoder.vocabularies["user"].tokens.to_pylist() for one in found)
    moved = np.concatenate([*second.encoder.ids_from(first.encoder)])
    assert len(moved) == first.schema.total_rows and 0 < len({*old} - {*new}) < len(old)
    expected = [new.index(user) + 1 if user in new else -1 for user in old]
    assert moved[: len(old) + 1].tolist() == [0, *expected]


def test_other_tools_read_the_rows(plain):
    files = sorted(plain[0].folder.glob("train-*.arrow"))
    table = pyarrow.dataset.dataset(files, format="arrow").to_table()
    block = concatenate([*plain[0].batches("train", 1000)])
    assert table["ids"].to_pylist() == block.ids.tolist()
    assert table["labels"].to_pylist() == block.labels.tolist()
    assert pa.compute.list_flatten(table["list_ids"]).to_pylist() == block.list_ids.tolist()


@pytest.mark.parametrize("stage", ["spill", "count", "_deal", "shuffled"])
def test_an_interrupted_job_redoes_only_what_is_unfinished(
    days, plain, small_tasks, tmp_path, monkeypatch, stage
):
    owners = {"spill": pieces, "count": pieces.Dealer}
    calls, stop_at = Counter(), [3]
    monkeypatch.setattr(workers, "MAX_THREADS", 0)
    for name in ("spill", "count", "_deal", "shuffled"):
        owner = owners.get(name, pieces.Encoding)

        def counted(*arguments, name=name, work=getattr(owner, name)):  # noqa: B008
            calls[name] += 1
            if name == stage and calls[name] in stop_at:
                raise KeyboardInterrupt
            return work(*arguments)

        monkeypatch.setattr(owner, name, counted)
    with pytest.raises(KeyboardInterrupt):
        two_days(days[:1], tmp_path / "cache")
    (resumed,) = two_days(days[:1], tmp_path / "cache")
    both, stop_at[:] = calls.copy(), []
    calls.clear()
    two_days(days[:1], tmp_path / "other")
    assert both - calls == {stage: 1}
    assert resumed.fingerprint == plain[0].fingerprint
    assert not list((tmp_path / "cache").glob("*/*/"))


def test_pieces_that_others_could_have_written_are_not_loaded(days, tmp_path):
    (first,) = two_days(days[:1], tmp_path)
    partial = first.folder.rename(first.folder.with_suffix(".partial"))
    (partial / "scratch").mkdir()
    (partial / "scratch/recipe.done").write_bytes(b"not ours")
    partial.chmod(0o777)
    assert two_days(days[:1], tmp_path)[0].fingerprint == first.fingerprint


def test_a_reader_of_every_other_piece_names_the_faulty_row(tmp_path, monkeypatch, plain):
    monkeypatch.setattr(readers, "_PIECE_BYTES", 200)
    lines = ["user,item,price,seen", *(f"1,2,{'x' if n == 76 else n},3" for n in range(99))]
    (path := tmp_path / "log.csv").write_text("\n".join(lines))
    recipe = plain[0].encoder.recipe
    shares = source.scoring_source(str(path), recipe, None, None).shares(3, 0)
    with pytest.raises(UserError, match=r"row 77 \(line 78\)"):
        for share in shares:
            list(share.clean_pieces(recipe, "predict", (), lambda batch, _: batch))


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    """A scheduler in this process, and two workers in their own, all on loopback."""
    distributed = pytest.importorskip("distributed")
    options = {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0", "scheduler_port": 0}
    folder = str(tmp_path_factory.mktemp("dask"))
    with distributed.LocalCluster(
        n_workers=2, threads_per_worker=1, local_directory=folder, **options
    ) as cluster:
        yield cluster


def die_once(mark):
    """The worker that gets the first rows to shuffle is killed, with its task half done."""
    shuffled = pieces.Encoding.shuffled

    def deadly(*arguments):
        result = shuffled(*arguments)
        with suppress(FileExistsError):
            mark.touch(exist_ok=False)
            os.kill(os.getpid(), signal.SIGKILL)
        return result

    pieces.Encoding.shuffled = wraps(shuffled)(deadly)


def test_a_cluster_gives_the_same_rows_though_a_worker_is_killed(
    days, plain, cluster, small_tasks, tmp_path
):
    with cluster.get_client() as client:
        client.run(die_once, tmp_path / "killed")
    found = two_days(days, tmp_path / "cache", cluster.scheduler_address)
    assert (tmp_path / "killed").exists()
    assert outcome(found) == outcome(plain)


@pytest.mark.faults
def test_a_cluster_samples_the_same_negatives_and_reports_bad_rows(days, cluster, tmp_path):
    address = cluster.scheduler_address
    here, there = (
        two_days(days, tmp_path / str(not at), at, negatives=2) for at in (None, address)
    )
    assert outcome(there) == outcome(here)
    (bad := tmp_path / "bad.txt").write_text(("1" + "\t" * 39 + "\n") * 5 + "7" + "\t" * 39)
    with pytest.raises(UserError, match="row 6"):
        prepare(DataConfig(str(bad), format="criteo"), cluster=address)


def test_an_absent_cluster_is_a_message(days, tmp_path, monkeypatch):
    pytest.importorskip("distributed")
    monkeypatch.setattr(workers, "CONNECT_SECONDS", 0.2)
    with socket.socket() as unused, pytest.raises(JobFailure, match="Cannot reach"):
        unused.bind(("127.0.0.1", 0))
        two_days(days, tmp_path, f"tcp://127.0.0.1:{unused.getsockname()[1]}")
