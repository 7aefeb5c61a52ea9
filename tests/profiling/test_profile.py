"""Estimates against what FBGEMM allocates, and a run's figures against counts by hand."""

import json
from collections import Counter

import numpy as np
import pytest

from tests import runs, shop
from tests.harness import DEVICE, aefs, on_ranks

OPTIMIZERS = ["rowwise-adagrad", "adagrad", "sgd"] + ["adam"] * (DEVICE == "cuda")


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    return shop.write(tmp_path_factory.mktemp("shop"))


def profile_both_ways(world, files):
    import msgspec

    from aefs_rec.distributed.planner import Hardware
    from aefs_rec.profiling.estimate import estimate
    from aefs_rec.profiling.measured import profile_run
    from aefs_rec.training.job import load_data, train_on

    profiles = {}
    for optimizer in OPTIMIZERS:
        model = {"method": "none"} if optimizer == "sgd" else {"method": "random"}
        config = shop.config(files, model, {"table_optimizer": optimizer, "batch_size": 100})
        data = load_data(config.data)
        train_on(world, config, data, files / optimizer)
        cluster = Hardware(world.size, world.size, 10**9, 80 * 10**9 if DEVICE == "cuda" else None)
        profiles[optimizer] = estimate(config, data, cluster), profile_run(files / optimizer)
    return msgspec.to_builtins(profiles)


@pytest.fixture(scope="module")
def profiles(files):
    return on_ranks(3, profile_both_ways, files)[0]


@pytest.mark.parametrize("optimizer", OPTIMIZERS)
def test_the_estimate_has_the_measured_bytes_and_traffic(profiles, optimizer):
    planned, measured = profiles[optimizer]
    for key in ("weights", "optimizer"):
        assert [rank[key] for rank in planned["ranks"]] == [rank[key] for rank in measured["ranks"]]
    assert planned["total_bytes"] == measured["total_bytes"]
    assert planned["traffic"]["lookups"] == pytest.approx(measured["traffic"]["lookups"], rel=0.1)


def test_touched_rows_and_concentration_are_those_of_the_training_rows(profiles):
    _, measured = profiles["sgd"]
    fields, rows = measured["fields"], shop.rows(1500, 0)
    assert (fields["user"]["touched_rows"], fields["user"]["untouched_rows"]) == (shop.USERS, 1)
    assert fields["item"]["fields"] == ["item", "history"]
    assert 40 < fields["ip"]["touched_rows"] <= 50
    tags = Counter(tag for row in rows for tag in row["tags"].split("|") if tag)
    lookups = 9 * len(rows) + tags.total() + sum(len(row["history"]) for row in rows)
    most_used = sum(row["price"] is not None for row in rows)
    assert measured["concentration"]["curve"][0][1] == pytest.approx(most_used / lookups)
    assert np.isclose(measured["activated"]["by_lookup"], 8 * lookups / 15)


def test_a_warm_start_is_estimated_with_the_earlier_runs_main_rows(tmp_path):
    first, second = (runs.write_log(tmp_path / f"log{user}", user) for user in (0, 9))
    runs.train(1, first, tmp_path / "day1", "--model.wide-share", 0.25, "--train.max-steps", 2)
    warm = "--train.warm-start", tmp_path / "day1", "--train.max-steps", 2
    planned = aefs("profile", *runs.train_flags(second, tmp_path / "day2", *warm), "--json")
    runs.train(1, second, tmp_path / "day2", *warm)
    (held,) = runs.metrics(tmp_path / "day2")["memory"]
    assert json.loads(planned.stdout)["total_bytes"] == held["weights"] + held["optimizer"]


def test_a_gpu_cluster_is_planned_without_gpus_or_tables(files, tmp_path):
    config = shop.config(files, {"dim": 128, "aux_dim": 4}, {"table_optimizer": "adam"})
    fields = [{"name": "[red]$ip^$", "columns": ["ip"], "hash_rows": 300_000_000}]
    (tmp_path / "big.toml").write_text(config.updated({"data": {"fields": fields}}).to_toml())
    flags = ["profile", "--config", tmp_path / "big.toml", "--gpu-memory", 80, "--host-memory", 64]
    roomy = json.loads(aefs(*flags, "--cluster", "2x4", "--json").stdout)
    assert roomy["total_bytes"] == 300_000_000 * (128 + 4) * 4 * 3
    assert (roomy["fits"], roomy["tables"]["main"]["sharding"]) == (True, "row_wise")
    assert [rank["rows"] for rank in roomy["ranks"]] == [37_500_000] * 8
    tight = aefs(*flags, "--cluster", "1x4", "--plot", tmp_path / "plot.svg")
    assert "Fits       No." in tight.stdout, tight.stderr
    assert "[red]$ip^$" in tight.stdout
    for mistake in (["--cluster", "two"], ["--gpu-memory", 0], [files], [files, "--model.dim", 8]):
        done = aefs("profile", *mistake)
        assert (done.returncode, done.stderr.count("\n")) == (2, 1), done.stderr
