"""`aefs compare` as users type it, and the paper's configs."""

import json
import re
import shutil
from html.parser import HTMLParser
from itertools import product

import msgspec
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from aefs_rec.compare.contenders import list_contenders
from aefs_rec.compare.report import render_text
from aefs_rec.compare.verdict import Results
from aefs_rec.config.commands import CompareConfig, load_comparison
from aefs_rec.config.run import Config, load_config
from tests.harness import ROOT, aefs, launch
from tests.reference import MIXED

NAMES = ["<script>alert(1)</script>", "=1+1", "$x$ \x1b[2J", "plain"]
IDS = [4, 9, 19, 39]
VARIANT = "../<b>dropped</b>"
CONFIG = f"""
[model]
dim = 16
hidden = [8]

[train]
batch_size = 200
epochs = 1
validations_per_epoch = 1
learning_rate = 0.03

[compare]
title = "<i>ads</i>"
methods = ["none", "aefs", "narrow"]
seeds = [0, 1]
tolerance = 0.5
cost = "bytes"
variants = [{{ name = "{VARIANT}", model = {{ method = "shark" }} }}]

[compare.published.parquet]
aefs = {{ auc = 0.1234 }}
"""
SKEWED = """
[data]
label = "click"
min_count = 1
count_held_out = true
fields = [
    { name = "user", min_count = 1 },
    { name = "item" },
    { name = "shop", hash_rows = 500 },
    { name = "tags", kind = "multi", table = "item" },
]

[train]
max_steps = 2
table_learning_rate = 0.05
"""


@pytest.fixture(scope="module")
def flags(tmp_path_factory):
    folder, random = tmp_path_factory.mktemp("compare"), np.random.default_rng(0)
    ids = random.integers(IDS, size=(3000, 4))
    clicks = random.logistic(size=3000) < 3 * (ids[:, :2] % 2).sum(1) - 3
    pq.write_table(pa.table([*ids.T, clicks], [*NAMES, "click"]), folder / "log.parquet")
    (folder / "config.toml").write_text(CONFIG)
    return [
        *("compare", "--config", folder / "config.toml", "--data.path", folder / "log.parquet"),
        *("--data.format", "parquet", "--data.label", "click", "--out", folder / "out"),
    ]


@pytest.fixture(scope="module")
def out(flags):
    """One seed on two ranks under TorchX, and then both seeds on one rank."""
    command = ["torchx", "run", "dist.ddp", "-j", "1x2", "-m", "aefs_rec"]
    first = launch(*command, *flags, "--seeds", 0)
    assert first.returncode == 0, first.stderr
    assert "Verdict: Too noisy to tell" in first.stdout + first.stderr
    second = aefs(*flags)
    assert second.returncode == 0, second.stderr
    (flags[-1] / "terminal.txt").write_text(second.stdout)
    return flags[-1]


def results_in(out):
    return msgspec.json.decode((out / "results.json").read_bytes(), type=Results)


def test_finished_runs_are_kept_and_their_figures_reported(out):
    models = results_in(out).models
    assert [model.label for model in models] == ["none", "aefs", "narrow, width 12", VARIANT]
    assert len(list(out.glob("runs/*/seed-*/metrics.json"))) == 8
    for model in models:
        assert [trial.ranks for trial in model.trials] == [2, 1]
        stored = [json.loads((out / one.run / "metrics.json").read_text()) for one in model.trials]
        assert model.auc.mean == pytest.approx(np.mean([one["test"]["auc"] for one in stored]))
        assert model.cost["scoring_seconds_per_sample"] > 0
    assert "0.1234" in (out / "terminal.txt").read_text()


def test_costs_count_the_auxiliary_tables_and_not_the_dropped_ones(out):
    every, adaptive, narrow, dropped = (model.cost for model in results_in(out).models)
    rows, kept_rows = sum(IDS) + 4, IDS[0] + IDS[1] + 2  # each table has an unknown row
    assert [cost["delta_pae"] for cost in (every, adaptive, narrow, dropped)] == [
        0,
        0.25,
        0.25,
        0.5,
    ]
    assert dropped["delta_pae_by_size"] == pytest.approx(1 - kept_rows / rows)
    # Row-wise Adagrad keeps one number beside each row.
    assert adaptive["table_bytes"] / every["table_bytes"] == pytest.approx((17 + 5) / 17)
    assert narrow["table_bytes"] / every["table_bytes"] == pytest.approx(13 / 17)
    assert narrow["bytes_read_per_step"] == pytest.approx(0.75 * every["bytes_read_per_step"])
    main_rows = adaptive["rows_per_step"] - every["rows_per_step"]
    assert adaptive["bytes_read_per_step"] / 4 == pytest.approx(
        16 * main_rows + 4 * every["rows_per_step"]
    )


class Page(HTMLParser):
    def __init__(self, html):
        super().__init__()
        self.tags, self.texts = set(), []
        self.handle_data = self.texts.append
        self.feed(html)

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)


def test_users_text_stays_text(out):
    verdict, html = results_in(out).verdict, (out / "report.html").read_text()
    assert (verdict.answer, verdict.model, verdict.fields) == ("fixed fields", VARIANT, NAMES[:2])
    page = Page(html)
    assert not page.tags & {"script", "i"}
    assert "<b>dropped" not in html
    assert {*NAMES, VARIANT, "<i>ads</i>"} <= set(page.texts)
    assert not re.search(r"src=|href=|url\(", html)
    terminal = (out / "terminal.txt").read_text()
    assert f"Use these fixed fields: {NAMES[0]}, {NAMES[1]}" in terminal
    results = results_in(out)
    results.models[1].selection[NAMES[2]] = 0.5
    assert r"$x$ \x1b[2J 50%" in render_text(results)


def test_runs_that_learn_nothing_get_no_verdict(flags, tmp_path):
    table = pq.read_table(flags[flags.index("--data.path") + 1])
    noise = table.set_column(4, "click", [np.random.default_rng(1).random(3000) < 0.5])
    pq.write_table(noise, tmp_path / "noise.parquet")
    more = ["--data.path", tmp_path / "noise.parquet", "--out", tmp_path / "out", "--seeds", 0]
    done = aefs(*flags, *more, "--methods", "none", "narrow")
    assert "Verdict: No verdict" in done.stdout
    assert "no better than a constant" in (tmp_path / "out/report.html").read_text()


def test_mistakes_exit_2_before_anything_trains(out, flags):
    before = (out / "results.json").read_bytes()
    for cause, more in {
        "no comparison": ["--out", out.parent],
        "tolerance": ["--tolerance", -1],
        "compare.reference": ["--reference", "static"],
        "'colour'": ["--model.pinned", "colour"],
        "model.hidden was": ["--model.hidden", 4],
    }.items():
        done = aefs(*flags, *more)
        assert (done.returncode, cause in done.stderr) == (2, True), done.stderr
        assert "Training" not in done.stderr
    assert (out / "results.json").read_bytes() == before


def test_a_record_without_the_rows_errors_is_measured_anew_on_any_ranks(out, flags, tmp_path):
    copy = shutil.copytree(out, tmp_path / "out")
    run = copy / "runs/aefs-deepfm-keep0.5-aux4/seed-0"  # It trained on two ranks.
    record = json.loads((run / "trial.json").read_text())
    before = record["trial"].pop("measured")
    del record["trial"]["recipe"]
    (run / "trial.json").write_text(json.dumps(record))
    shutil.rmtree(run / "checkpoints")
    done = aefs(*flags, "--out", copy)
    assert (done.returncode, "Training" in done.stderr) == (0, False), done.stderr
    after = json.loads((run / "trial.json").read_text())["trial"]["measured"]
    stored = json.loads((run / "metrics.json").read_text())
    for split, metric in product(["valid", "test"], ["auc", "logloss"]):
        assert after[split][metric]["value"] == pytest.approx(stored[split][metric], abs=1e-4)
        assert after[split][metric]["errors"] == pytest.approx(
            before[split][metric]["errors"], abs=5e-5
        )


def test_the_controls_have_the_table_memory_that_aefs_reported(tmp_path):
    random = np.random.default_rng(0)
    user, item, *tags = (30_000 ** random.random((4, 40_000))).astype(int)
    columns = {"user": user, "item": item, "shop": user % 7, "tags": list(np.transpose(tags))}
    pq.write_table(
        pa.table(columns | {"click": random.random(40_000) < 0.3}), tmp_path / "log.parquet"
    )
    (tmp_path / "config.toml").write_text(SKEWED)
    flags = ["compare", "--config", tmp_path / "config.toml", "--out", (out := tmp_path / "out")]
    flags += ["--data.path", tmp_path / "log.parquet", "--seeds", 0]
    assert aefs(*flags, "--methods", "none", "aefs").returncode == 0
    every = results_in(out).models[0].cost["table_bytes"]

    def controls(share):
        (file,) = out.glob("runs/aefs-*/seed-0/trial.json")
        record = json.loads(file.read_text())
        record["trial"]["cost"]["table_bytes"] = share * every
        file.write_text(json.dumps(record))
        done = aefs(*flags, "--methods", "none", "aefs", "equal-dim", "equal-min-count")
        assert done.returncode == 0, done.stderr
        return results_in(out).models[2:], " ".join(done.stdout.split())

    found, text = controls(1.15)
    assert not found and "Left out equal-dim: AEFS holds 115% of the table memory" in text
    (narrow, fewer), _ = controls(0.4)
    assert narrow.label == "equal-dim, width 12"
    assert narrow.cost["table_bytes"] / every == pytest.approx(13 / 33)
    # The table that item and tags share, the users' and the hashed one, counted from the file.
    rows = {
        least: sum((np.bincount(ids) >= least).sum() + 1 for ids in (user, np.append(item, tags)))
        + 500
        for least in range(1, 20)
    }
    least = min(rows, key=lambda one: abs(rows[one] / rows[1] - 0.4))
    assert (fewer.label, least > 1) == (f"equal-min-count, min_count {least}", True)
    assert fewer.cost["table_bytes"] / every == pytest.approx(rows[least] / rows[1])


def test_a_setting_that_a_method_ignores_makes_no_second_run():
    plan = CompareConfig(
        methods=("none", "aefs", "sfs", "narrow"), keeps=(0.3, 0.6), aux_dims=(2, 4)
    )
    assert [one.label for one in list_contenders(Config(), plan, MIXED)] == [
        "none",
        *(f"aefs, keep {keep}, aux {aux}" for keep in (0.3, 0.6) for aux in (2, 4)),
        *(f"sfs, keep {keep}" for keep in (0.3, 0.6)),
        *(f"narrow, width {round(32 * k / 7) + aux}" for k in (2, 4) for aux in (2, 4)),
    ]


@pytest.mark.parametrize(
    "file", sorted(ROOT.glob("configs/paper/*.toml")), ids=lambda file: file.stem
)
def test_each_published_value_has_its_model(file):
    config, plan = load_config(file), load_comparison(file)
    assert (config.model.controller, config.model.backbone) == ("adafs", "mlp")
    assert config.data.count_held_out
    labels = {one.label for one in list_contenders(config, plan, MIXED)}
    assert all(set(published) == labels for published in plan.published.values())
    assert plan.published or file.stem == "figure3"
