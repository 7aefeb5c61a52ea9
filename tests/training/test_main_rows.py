"""Runs in which ids must earn their main rows: how many do, the memory, and the stored choice."""

from collections import Counter
from contextlib import closing
from itertools import pairwise
from unittest.mock import patch

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from aefs_rec.config.run import Config
from aefs_rec.data.prepare import prepare
from aefs_rec.distributed import planner
from aefs_rec.errors import UserError
from aefs_rec.profiling.estimate import estimate
from aefs_rec.profiling.measured import profile_run
from aefs_rec.training import main_rows
from aefs_rec.training.job import train_on
from aefs_rec.training.run_folder import RunFolder
from aefs_rec.training.saved_model import SavedModel
from tests import runs
from tests.harness import Job, on_ranks
from tests.reference import LONG, LONGEST, random_block
from tests.runs import After, train, train_flags
from tests.stepping import logits, make_pipeline, shares, small_config, weights

ROWS = 30_000
FEW = ("--model.wide-share", 2 / 256)


@pytest.fixture(scope="module")
def long_tail(tmp_path_factory):
    """A training file's rows, and a config for them."""
    folder, random = tmp_path_factory.mktemp("tail"), np.random.default_rng(0)
    tables = {}
    for split, rows in (("path", ROWS), ("valid_path", 2000), ("test_path", 2000)):
        user, item = (random.zipf(1.15, rows) % 100_000 for _ in range(2))
        tags = [random.zipf(1.3, row % 4) % 1000 for row in range(rows)]
        click = random.random(rows) < 0.3 + 0.2 * (user % 2) + 0.2 * (item % 2)
        columns = {
            "click": click,
            "user": user,
            "item": item,
            "hour": random.integers(9, size=rows),
        }
        tables[split] = pa.table(columns | {"tags": tags})
        pq.write_table(tables[split], folder / f"{split}.parquet")
    fields = [{"name": name} for name in ("user", "item", "hour")]
    fields += [{"name": "tags", "kind": "multi", "combiner": "mean"}]
    data = {split: str(folder / f"{split}.parquet") for split in tables}
    data |= {"label": "click", "min_count": 1, "fields": fields, "cache": str(folder / "cache")}
    train = {"epochs": 1, "batch_size": 500, "validations_per_epoch": 1}
    return tables["path"], Config().updated(
        {"data": data, "model": {"hidden": [8]}, "train": train}
    )


def count_by_hand(table):
    counts = {name: Counter(table[name].to_pylist()) for name in ("user", "item", "hour")}
    counts["tags"] = Counter()
    for tags in table["tags"].to_pylist():
        for tag in tags:
            counts["tags"][tag] += 1 / len(tags) ** 2
    return counts


def test_frequent_ids_are_counted_or_else_estimated_from_a_sample(long_tail, monkeypatch):
    table, config = long_tail
    data, counts = prepare(config.data), count_by_hand(table)
    expected = [sum(count >= 9.9 for count in counts[name].values()) for name in data.schema.tables]
    assert main_rows.frequent_ids(data, 9.9).tolist() == expected
    monkeypatch.setattr(main_rows, "COUNTED_ENTRIES", 1)  # one block, of 8,192 rows
    assert main_rows.frequent_ids(data, 9.9).sum() == pytest.approx(sum(expected), rel=0.25)
    monkeypatch.undo()
    monkeypatch.setattr(main_rows, "COUNTED_IDS", data.schema.total_rows // 2)
    assert main_rows.frequent_ids(data, 9.9).sum() == pytest.approx(sum(expected), rel=0.25)


def train_with_little_memory(world, config, folder):
    data, results = prepare(config.data), {}
    plain = 4 * 33 * data.schema.total_rows
    models = {"found": {}, "capped": {"wide_share": 0.9, "memory": 0.4}, "none": {"method": "none"}}
    cluster = planner.Hardware(world.size, world.size, 10**9)
    for name, model in models.items():
        one = config.updated({"model": model})
        results[name] = train_on(world, one, data, folder / name)
        results[name]["profiles"] = estimate(one, data, cluster), profile_run(folder / name)
        assert train_on(world, one, data, folder / name)["test"] == results[name]["test"]
    # The rate is given, so no probe needs room.
    tight = {"train": {"table_learning_rate": 0.05, "max_steps": 2}}
    with patch.object(planner, "free_memory", return_value=(plain // world.size // 2, None)):
        with pytest.raises(UserError, match="The tables"):
            train_on(world, config.updated(tight | {"model": models["none"]}), data, folder / "no")
        fits = config.updated(tight | {"model": {"wide_share": 0.05}})
        assert train_on(world, fits, data, folder / "fits")["steps"] == 2
    return results, plain


@pytest.fixture(scope="module")
def trained(long_tail, tmp_path_factory):
    folder = tmp_path_factory.mktemp("runs")
    config = long_tail[1].updated({"train": {"device": "cpu"}})
    return folder, *on_ranks(2, train_with_little_memory, config, folder, device="cpu")[0]


def test_a_run_finds_a_small_share_and_keeps_the_accuracy(trained):
    folder, results, plain = trained
    found, none = results["found"], results["none"]
    assert 0 < RunFolder(folder / "found").config().model.wide_share < 0.05
    held = sum(rank["weights"] + rank["optimizer"] for rank in found["memory"])
    assert found["cost"]["table_memory"] == held / plain < 0.2
    assert found["cost"]["main_rows_per_step"] < 0.5 * none["cost"]["main_rows_per_step"]
    assert found["test"]["auc"] > none["test"]["auc"] - 0.005 > 0.55


def test_the_cap_is_used_up_and_not_passed(trained):
    assert 0.39 < trained[1]["capped"]["cost"]["table_memory"] <= 0.4


def test_the_most_frequent_ids_hold_the_rows(trained, long_tail):
    model, counts = SavedModel(trained[0] / "found"), count_by_hand(long_tail[0])["item"]
    places = np.concatenate([places for places, _ in model.changed_rows("wide", ["item"])])
    ranked = [str(item) for item, _ in counts.most_common()]
    ids = model.encoder.vocabularies["item"].ids(pa.array(ranked)) + model.schema.first_rows[1]
    wide = np.isin(ids, model.layouts["wide"].id_of(places))
    assert wide[:20].all() and wide[1000:].mean() < 0.01


@pytest.mark.parametrize("name", ["found", "capped"])
def test_the_profile_estimates_the_bytes_and_measures_the_trade(trained, name):
    planned, measured = trained[1][name]["profiles"]
    for key in ("weights", "optimizer"):
        estimated, real = ([getattr(r, key) for r in one.ranks] for one in (planned, measured))
        assert estimated == real
    assert planned.total_bytes == measured.total_bytes
    assert measured.fields["hour"].main_rows == 9
    first, *rest = measured.trade
    assert first.auc == pytest.approx(trained[1][name]["valid"]["auc"], abs=1e-4)
    assert first.memory == trained[1][name]["cost"]["table_memory"] > rest[0].memory
    assert rest[-1].auc != first.auc


def test_a_share_or_a_cap_that_cannot_hold_is_refused(log, tmp_path):
    flags = ("--model.dim", 32, "--model.memory", 0.1)
    assert "at least 0.164 of none's" in train(1, log, tmp_path / "a", *flags, expect=2)
    for other in (("--model.method", "static"), ("--train.table-optimizer", "sgd")):
        assert "are for aefs" in train(1, log, tmp_path / "b", *FEW, *other, expect=2)


def test_the_choice_survives_a_kill_and_other_numbers_of_ranks(log, tmp_path):
    whole, killed, moved = (tmp_path / name for name in ("whole", "killed", "moved"))
    train(2, log, whole, *FEW, sabotage=runs.small_pieces)
    with Job(2, "train", *train_flags(log, killed, *FEW), sabotage=After(17, runs.die)) as job:
        job.wait()
    fades = runs.stored(killed)["table_optimizer.fades"]
    assert fades.any(), "some rows were being given up"
    assert "from step 10" in train(2, log, killed, *FEW)
    runs.assert_same_outcome(killed, whole)
    train(3, log, moved, *FEW, sabotage=After(11, runs.terminate, rank=0), expect=143)
    train(1, log, moved, *FEW)
    assert runs.stored(moved)["tables.ways"].equal(runs.stored(whole)["tables.ways"])
    assert runs.metrics(moved)["test"] == pytest.approx(runs.metrics(whole)["test"], abs=2e-3)


def scores_around_reviews(world):
    """With every field selected, so that only the rows can move a score."""
    config = small_config({"wide_share": 3 / 256, "keep": 1.0}, {"table_learning_rate": 0.2})
    blocks = [random_block(LONG, 40, seed, LONGEST) for seed in range(9)]
    with closing(make_pipeline(world, LONG, config)) as pipeline:
        list(pipeline.train(shares(world, blocks)))
        own, seen = pipeline.tables.admission, []
        merit = pipeline.tables.squares("aux")
        merit.copy_(1e3 * (own.way_of.flatten()[: len(merit)] == 255) * (merit > 0))  # an upheaval
        own.fades.zero_()
        for _ in range(5):
            seen.append(
                (logits(pipeline, blocks[:1]), weights(pipeline)["main"], own.way_of.cpu() + 0)
            )
            pipeline.tables.review(merit.new_zeros(()), merit)
        return seen


def test_a_row_is_given_up_by_thirds_and_a_new_one_changes_no_score():
    scores, rows, ways = zip(*on_ranks(1, scores_around_reviews)[0], strict=True)
    lost = rows[0].any(1) & ~rows[3].any(1)
    assert lost.sum() > 20 and (ways[3] != ways[2]).any()
    for review in (1, 2):
        assert rows[review][lost] == pytest.approx(rows[0][lost] * (3 - review) / 3, abs=1e-6)
    moves = [(after - before).abs().mean() for before, after in pairwise(scores)]
    assert max(moves[:3]) < 0.6 * (scores[3] - scores[0]).abs().mean()
    assert moves[3] == 0
