"""`aefs tune`: its result, what it reads, resuming, pruning and mistakes."""

import json
import shutil
import sys

import pyarrow.parquet as pq
import pytest

from aefs_rec.config.run import Config, load_config
from aefs_rec.data.rows import RowStore
from aefs_rec.training.progress import Progress
from aefs_rec.tuning import UNPRUNED_EPOCHS, Search, Trial, search_space
from tests import runs
from tests.harness import Job, aefs
from tests.runs import log  # noqa: F401

# ruff: noqa: F811
SHORT = "--train.epochs", 1, "--train.batch-size", 100


def tune(ranks, log, out, *more, sabotage=None, expect=0):
    with Job(ranks, "tune", *runs.train_flags(log, out, *SHORT, *more), sabotage=sabotage) as job:
        assert set(job.wait([0] if expect == 2 else None)) == {expect}, job.log()
        assert "Traceback" not in job.log()
        return job.log()


def trials(out):
    return json.loads((out / "trials.json").read_text())["trials"]


def forbid_test_rows(rank):
    read = RowStore.read

    def read_others(store, *arguments):
        assert store.stem.name != "test"
        return read(store, *arguments)

    RowStore.read = read_others


@pytest.fixture(scope="module")
def searched(log, tmp_path_factory):
    out = tmp_path_factory.mktemp("tune") / "search"
    # Preparing the data does read the test rows, so another run has done that.
    runs.train(1, log, out.with_name("prepares"), "--train.max-steps", 1)
    printed = tune(2, log, out, "--trials", 3, sabotage=forbid_test_rows)
    assert "trial 3/3" in printed and "step" not in printed
    return out


def test_the_best_settings_train_to_the_best_trials_figure(searched, tmp_path):
    with Job(2, "train", "--config", searched / "best.toml", "--out", tmp_path / "run") as job:
        assert job.wait() == [0, 0], job.log()
    found = trials(searched)
    assert runs.metrics(tmp_path / "run")["valid"]["auc"] == max(max(t["curve"]) for t in found)
    assert found[0]["values"] == {} and found[1]["values"] != found[2]["values"]
    assert {path.name for path in searched.glob("[!.]*")} == {"best.toml", "trials.json"}


def test_what_the_user_changed_is_not_searched(searched):
    best = load_config(searched / "best.toml")
    assert (best.model.dim, best.model.hidden, best.train.batch_size) == (4, (8,), 100)
    assert "train.learning_rate" in trials(searched)[1]["values"]


def stop_within_the_second_trial(rank):
    add, steps = Progress.add, iter(range(1000))

    def add_and_stop(*arguments):
        add(*arguments)
        if next(steps) == 18:
            runs.terminate()

    Progress.add = add_and_stop


def test_a_stopped_search_goes_on_as_an_unbroken_one(searched, log, tmp_path):
    out = tmp_path / "search"
    tune(2, log, out, "--trials", 2, sabotage=stop_within_the_second_trial, expect=143)
    assert len(trials(out)) == 1 and list(out.glob("trial-1-*/checkpoints/step-*"))
    tune(2, log, out, "--trials", 3)
    for ours, theirs in zip(trials(out), trials(searched), strict=True):
        assert (ours["values"], ours["curve"]) == (theirs["values"], theirs["curve"])


def test_time_ends_a_search_but_not_its_first_trial(log, tmp_path):
    tune(1, log, tmp_path / "search", "--minutes", 1e-9)
    assert [trial["state"] for trial in trials(tmp_path / "search")] == ["complete"]


def test_a_warm_starts_trials_keep_the_earlier_runs_model(log, tmp_path):
    usual = "--model.dim", 32, "--model.hidden", 128
    runs.train(1, log, tmp_path / "day1", *usual, "--model.keep", 0.75, "--train.max-steps", 2)
    today, warm = runs.write_log(tmp_path / "log", 9), ("--train.warm-start", tmp_path / "day1")
    tune(1, today, tmp_path / "out", *usual, *warm, "--trials", 2)
    assert [trial["state"] for trial in trials(tmp_path / "out")] == ["complete"] * 2
    assert load_config(tmp_path / "out/best.toml").model.keep == 0.75


def absurd_rates(rank):
    from optuna.distributions import FloatDistribution

    from aefs_rec import tuning

    names = "train.learning_rate", "train.table_learning_rate"
    tuning.search_space = lambda start: dict.fromkeys(names, FloatDistribution(9e5, 1e6))
    tuning.RECIPE = ()


def test_a_trial_that_diverges_does_not_end_the_search(log, tmp_path):
    flags = "--trials", 2, "--model.backbone", "dcnv2"
    assert "not finite" in tune(2, log, tmp_path / "out", *flags, sabotage=absurd_rates)
    assert [trial["state"] for trial in trials(tmp_path / "out")] == ["complete", "failed"]
    assert load_config(tmp_path / "out/best.toml").train.learning_rate == 1e-3


@pytest.mark.parametrize(("metric", "best", "worse"), [("auc", 3, 0.6), ("logloss", 0, 0.9)])
def test_a_trial_below_the_median_is_pruned_after_its_first_epochs(metric, best, worse):
    start = Config().updated({"train": {"metric": metric, "batch_size": 64}})
    earlier = [Trial({}, curve=[value] * 20) for value in (0.7, 0.72, 0.74, 0.76)]
    search = Search(start, "", start, earlier)
    assert search.best == best
    for value, first_pruned in ((worse, 4 * UNPRUNED_EPOCHS), (1.5 - worse, None)):
        asked = search.ask(search_space(start))
        pruned = (at for at in range(1, 21) if asked.report(value, at) or asked.should_prune())
        assert next(pruned, None) == first_pruned


def test_mistakes_are_named_and_cost_nothing(searched, log, tmp_path):
    other = shutil.copytree(log, tmp_path / "log")
    pq.write_table(pq.read_table(log / "train.parquet")[:900], other / "train.parquet")
    before = runs.contents(searched)
    for data, out, flags, message in [
        (log, searched, ("--train.seed", 1), "another search: train.seed was 0, not 1"),
        (other, searched, (), "another search: data.path"),
        (log, searched, ("--fixed", "model.width"), "The search varies model.dim"),
        (log, other, (), "holds files, but no search"),
        (log, searched, ("--trials", 0), "above 0"),
    ]:
        assert message in tune(1, data, out, *flags, expect=2)
    assert runs.contents(searched) == before
    assert "--out" in aefs("tune").stderr


def without_optuna(rank):
    sys.modules.pop("aefs_rec.tuning", None)
    sys.modules["optuna"] = None


def test_only_tuning_needs_optuna(log, tmp_path):
    runs.train(1, log, tmp_path / "run", "--train.max-steps", 2, sabotage=without_optuna)
    assert "needs optuna" in tune(1, log, tmp_path / "out", sabotage=without_optuna, expect=2)
