"""The baselines as whole runs: what they find, what they leave, and resuming."""

from contextlib import closing, suppress
from unittest.mock import patch

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
from sklearn.metrics import roc_auc_score

from aefs_rec.config.run import Config
from aefs_rec.data.prepare import prepare
from aefs_rec.selection.base import Clock
from aefs_rec.training.evaluate import TrainedRun
from aefs_rec.training.job import train_on
from aefs_rec.training.progress import Progress
from aefs_rec.training.run_folder import RunFolder
from aefs_rec.training.trainer import Alternation
from tests.harness import aefs, on_ranks
from tests.runs import assert_same_outcome, metrics, stored
from tests.stepping import make_pipeline, whole_table

PLANTED = ["item", "price", "tags"]
BY_FIELD = ["autofield", "autofss", "lpfs", "sfs", "shark"]
SEARCHES = [*BY_FIELD, "optfs"]
LATE = ["adafs", "adafs-soft", "mvfs"]


def write_log(folder):
    """One field of each kind decides the label, and one of each kind is noise."""
    random = np.random.default_rng(0)
    for split, rows in (("train", 4000), ("valid", 1000), ("test", 1000)):
        item, tags = random.integers(8, size=rows), random.integers(6, size=(rows, 2))
        age, price = random.normal(size=(2, rows))
        shop, *words = random.integers(8, size=(3, rows))
        logits = 3 * (item % 2) + 1.5 * price + 2 * (tags % 2).sum(1) - 3.5
        columns = {"shop": shop, "item": item, "age": age, "price": price}
        columns |= {"words": list(np.transpose(words)), "tags": list(tags)}
        clicks = random.logistic(size=rows) < logits
        pq.write_table(pa.table(columns | {"click": clicks}), folder / f"{split}.parquet")
    return folder


def config_of(folder, method, model=None, train=None):
    files = {f"{split}_path": str(folder / f"{split}.parquet") for split in ("valid", "test")}
    small = {"method": method, "backbone": "mlp", "dim": 4, "hidden": [16], "search_epochs": 3}
    schedule = {"batch_size": 250, "epochs": 2, "validations_per_epoch": 1, "patience": 0}
    return Config().updated(
        {
            "data": {"path": str(folder / "train.parquet"), "label": "click"} | files,
            "model": small | (model or {}),
            "train": schedule | {"learning_rate": 0.03} | (train or {}),
        }
    )


def train_to_find(world, folder):
    # A selector that alternates takes a tenth of the steps, so it needs many.
    many_steps = {"batch_size": 100, "epochs": 5, "learning_rate": 0.003}
    configs = {method: config_of(folder, method) for method in BY_FIELD} | {
        "autofield": config_of(folder, "autofield", {"search_epochs": 5}, {"batch_size": 100}),
        "optfs": config_of(folder, "optfs", {"optfs_penalty": 0.01}),
        "mvfs": config_of(folder, "mvfs", train={"epochs": 5}),
        **{method: config_of(folder, method, train=many_steps) for method in LATE[:2]},
    }
    found = {}
    for method, config in configs.items():
        data = prepare(config.data)
        train_on(world, config, data, folder / method)
        if method not in BY_FIELD:
            with closing(TrainedRun(RunFolder(folder / method), world)) as run:
                found[method] = inspect(run.pipeline, data, folder / method)
    return found


@torch.no_grad()
def inspect(pipeline, data, run):
    """OptFS's table, or each field's mean weight when training ended."""
    method = pipeline.method.eval()
    if method.config.method == "optfs":
        return whole_table(pipeline, "main")
    for part, state in pipeline.model_state().items():
        RunFolder(run).last_checkpoint().read(state, f"{part}.")
    ((batch, main),) = pipeline.vectors(data.batches("test", 1000))
    if method.config.method == "mvfs":
        return method.controller(main.dense(), method.trained_steps).mean(0).cpu()
    return method.gates(batch, method.norm(main.dense())).mean(0).cpu()


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return write_log(tmp_path_factory.mktemp("stages"))


@pytest.fixture(scope="module")
def found(folder):
    return on_ranks(1, train_to_find, folder)[0]


@pytest.mark.parametrize("method", BY_FIELD)
def test_a_search_finds_the_planted_fields_and_retraining_drops_the_rest(found, folder, method):
    figures = metrics(folder / method)
    assert figures["search"]["kept"] == PLANTED
    assert figures["test"]["auc"] > 0.85
    assert figures["selection"]["unused"] == ["shop", "age", "words"]
    assert (figures["cost"]["delta_el"], figures["cost"]["delta_pae"]) == (0.5, 0.5)
    assert figures["data"]["table_rows"] == 9 + 2 + 7
    assert RunFolder(folder / method).encoder().schema.names == PLANTED


@pytest.mark.parametrize("method", LATE)
def test_late_selection_weighs_the_planted_fields_most(found, folder, method):
    figures = metrics(folder / method)
    planted = torch.tensor([name in PLANTED for name in figures["selection"]["rates"]])
    weights = found[method]
    assert weights[planted].min() > weights[~planted].max(), weights
    assert figures["test"]["auc"] > 0.85
    assert figures["cost"]["delta_el"] == 0


def test_optfs_keeps_the_planted_values_and_the_others_stay_zero(found, folder):
    kept = stored(folder / "optfs/search")["dense.logits"] > 0
    assert torch.equal(found["optfs"].any(1), kept)
    tables = RunFolder(folder / "optfs").encoder().schema.tables
    by_table = dict(zip(tables, kept.split(list(tables.values())), strict=True))
    assert [name for name, values in by_table.items() if values.any()] == PLANTED
    figures = metrics(folder / "optfs")
    assert figures["search"]["kept_values"] == pytest.approx(kept.float().mean().item())
    assert figures["test"]["auc"] > 0.85


def test_only_a_selector_alternates_and_only_at_each_tenth_step(found, folder):
    state = stored(folder / "autofield/search")
    assert (state["selector_optimizer.step"], state["dense_optimizer.step"]) == (20, 200)
    assert "selector_optimizer.step" not in stored(folder / "mvfs")


def rows_by_use(world, config):
    """Rows are told apart by their dense values."""
    data, learned = prepare(config.data), []
    with closing(make_pipeline(world, data.schema, config)) as pipeline:
        vectors = pipeline.vectors
        pipeline.vectors = lambda blocks: vectors(learned.append(one) or one for one in blocks)
        alternation = Alternation(pipeline, data)
        for step in range(1, 61):
            pipeline.method.clock = Clock(step)
            alternation.after_step()
        uses = learned, alternation.unseen_blocks(), data.batches("valid", 1000)
    return [{tuple(row) for block in blocks for row in block.values} for blocks in uses]


def test_the_rows_that_a_selector_learns_from_do_not_judge_it(folder):
    ((learned, judging, all_rows),) = on_ranks(1, rows_by_use, config_of(folder, "adafs"))
    assert len(learned) == 500
    assert judging == all_rows - learned


class Interrupted(Exception):
    pass


def train_interrupted(world, config, data, out):
    """Each stage fails once, two steps after a checkpoint. Returns the steps taken."""
    add, steps = Progress.add, []

    def add_or_fail(progress, *arguments):
        add(progress, *arguments)
        steps.append(progress.step)
        if steps[-4:] == [11, 12, 13, 14]:
            raise Interrupted

    with patch.object(Progress, "add", add_or_fail):
        while True:
            with suppress(Interrupted):
                train_on(world, config, data, out)
                return len(steps)


def train_whole_and_interrupted(world, folder, out):
    data, steps = prepare(config_of(folder, "none").data), {}
    for method in (*SEARCHES, *LATE):
        # A selector takes one step before the checkpoint and one after it.
        schedule = {"max_steps": 21, "checkpoint_every": 12}
        config = config_of(folder, method, {"dropout": 0.1}, schedule)
        train_on(world, config, data, out / method)
        steps[method] = train_interrupted(world, config, data, out / f"{method}-resumed")
    return steps


def test_on_two_ranks_a_run_resumed_in_each_stage_equals_a_whole_one(folder, tmp_path):
    steps = on_ranks(2, train_whole_and_interrupted, folder, tmp_path, timeout=400)[0]
    for method, taken in steps.items():
        stages = ["."] + ["search"] * (method in SEARCHES) + ["search/early"] * (method == "optfs")
        for stage in stages:
            assert_same_outcome(tmp_path / method / stage, tmp_path / f"{method}-resumed" / stage)
        assert taken == sum(metrics(tmp_path / method / stage)["steps"] + 2 for stage in stages)


@pytest.mark.parametrize("method", ["shark", "optfs", "mvfs"])
def test_an_exported_run_scores_files_without_the_dropped_columns(found, folder, tmp_path, method):
    table, bundle = pq.read_table(folder / "test.parquet"), tmp_path / "bundle"
    assert aefs("export", folder / method, "--out", bundle).returncode == 0
    pq.write_table(table.select(PLANTED) if method == "shark" else table, tmp_path / "in.parquet")
    out = tmp_path / "scores.parquet"
    done = aefs("predict", bundle, tmp_path / "in.parquet", "--out", out)
    assert done.returncode == 0, done.stderr
    auc = roc_auc_score(table["click"], pq.read_table(out)["score"])
    assert auc == pytest.approx(metrics(folder / method)["test"]["auc"], abs=1e-5)


def test_a_search_starts_in_no_folder_that_holds_something_else(found, folder):
    stored_config = ["train", "--config", folder / "shark/config.toml"]
    for cause, more in {
        "holds files, but no run": ["--out", folder],
        "model.method was": ["--out", folder / "mvfs"],
        "model.dim was": ["--out", folder / "shark", "--model.dim", 8],
        "select by model.keep": ["--out", folder / "new", "--model.budget", 0.5],
    }.items():
        done = aefs(*stored_config, *more)
        assert (done.returncode, cause in done.stderr) == (2, True), done.stderr
    assert not any((folder / name).exists() for name in ("search", "mvfs/search", "new"))
