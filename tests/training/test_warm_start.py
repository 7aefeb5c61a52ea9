"""A new day's run starts from the rows of the day before."""

import shutil

import pytest
import torch

from aefs_rec.embedding.layout import RowLayout
from aefs_rec.training.run_folder import RunFolder
from tests.runs import metrics, small_pieces, stored, train, write_log

FROZEN = ("--train.learning-rate", 1e-30, "--train.table-learning-rate", 1e-30)


@pytest.fixture(scope="module")
def monday(log, tmp_path_factory):
    run = tmp_path_factory.mktemp("monday") / "run"
    train(2, log, run, sabotage=small_pieces)
    return run


@pytest.fixture(scope="module")
def later_log(tmp_path_factory):
    """Users 0 to 9 have left, and users 60 to 69 are new."""
    return write_log(tmp_path_factory.mktemp("later"), first_user=10)


def rows_by_value(run, table):
    encoder, rows = RunFolder(run).encoder(), {}
    for field, first in zip(encoder.schema.fields, encoder.schema.first_rows, strict=True):
        known = encoder.vocabularies.get(field.table)
        values = [None, *known.tokens.to_pylist()] if known else range(field.rows)
        for at, value in enumerate(values, first):
            rows[field.name, value] = table[at * RowLayout.of(len(table)).stride % len(table)]
    return rows


def test_old_ids_keep_their_rows_and_new_ones_are_added(monday, later_log, tmp_path):
    run = tmp_path / "run"
    train(3, later_log, run, "--train.warm-start", monday, "--train.max-steps", 1, *FROZEN)
    before, after = stored(monday, "models"), stored(run, "models")
    for name in (name for name in before if name.startswith("tables.")):
        old, new = rows_by_value(monday, before[name]), rows_by_value(run, after[name])
        assert new.keys() - old.keys() == {("user", str(user)) for user in range(60, 70)}
        assert old.keys() < new.keys()
        for key, row in new.items():
            assert torch.equal(row, old[key]) if key in old else row.abs().max() <= 0.01
    for name in (name for name in before if name.startswith("dense.backbone")):
        torch.testing.assert_close(after[name], before[name])
    before, after = stored(monday), stored(run)
    squares = next(name for name in before if name.startswith("table_optimizer.main"))
    old, new = rows_by_value(monday, before[squares]), rows_by_value(run, after[squares])
    assert all(new[key] >= old[key] for key in old.keys() & new.keys())


def test_a_warm_run_beats_a_cold_one_and_resumes_by_itself(monday, later_log, tmp_path):
    warm, cold = tmp_path / "warm", tmp_path / "cold"
    earlier = shutil.copytree(monday, tmp_path / "earlier")
    train(1, later_log, warm, "--train.warm-start", earlier, "--train.max-steps", 2)
    train(1, later_log, cold, "--train.max-steps", 2)
    assert metrics(warm)["test"]["logloss"] < metrics(cold)["test"]["logloss"] - 0.02
    shutil.rmtree(earlier)
    assert "from step 2" in train(1, later_log, warm, "--train.warm-start", earlier)


def test_dropout_may_come_and_go(monday, later_log, tmp_path):
    earlier, weights = monday, stored(monday, "models")["dense.backbone.tower.1.weight"]
    for dropout, position in ((0.2, 2), (0, 1)):
        flags = "--train.warm-start", earlier, "--model.dropout", dropout, "--train.max-steps", 1
        train(1, later_log, earlier := tmp_path / str(position), *flags, *FROZEN)
        carried = stored(earlier, "models")[f"dense.backbone.tower.{position}.weight"]
        torch.testing.assert_close(carried, weights)


def test_another_model_is_refused_before_a_folder_is_made(monday, later_log, tmp_path):
    refusals = {
        "model.dim was 4, not 8": ("--train.warm-start", monday, "--model.dim", 8),
        "not a run folder": ("--train.warm-start", later_log),
    }
    for cause, flags in refusals.items():
        assert cause in train(1, later_log, tmp_path / "run", *flags, expect=2)
    assert not (tmp_path / "run").exists()


def main_rows_by_value(run):
    """Of the ids that hold one."""
    model = stored(run, "models")
    way, rows = model["tables.ways"].long(), model["tables.main.embedding_bags.rows.weight"]
    ways = len(rows) // len(way)
    by_place = rows[torch.arange(len(way))[:, None] * ways + way % ways].flatten(0, 1)
    by_place = by_place.where(way.view(-1, 1) < ways, torch.nan)
    return {key: row for key, row in rows_by_value(run, by_place).items() if not row.isnan().any()}


def test_earned_rows_carry_over_and_a_full_table_can_be_cut(log, monday, later_log, tmp_path):
    first, second, cut = (tmp_path / name for name in ("first", "second", "cut"))
    train(2, log, first, "--model.wide-share", 4 / 256, sabotage=small_pieces)
    one_step = ("--train.max-steps", 1, *FROZEN)
    train(3, later_log, second, "--train.warm-start", first, *one_step)
    old, new = main_rows_by_value(first), main_rows_by_value(second)
    both = [key for key in old.keys() & new.keys() if old[key].any()]
    assert len(both) > 0.7 * len(old) and len(new) <= 4 * 16
    # The step's review may have begun to fade a row.
    factors = [round((new[key].norm() / old[key].norm()).item(), 3) for key in both]
    assert set(factors) <= {1, 0.667} and factors.count(1) > 0.7 * len(both)
    assert all(torch.allclose(new[k], f * old[k], 1e-2) for k, f in zip(both, factors, strict=True))
    assert not any(new[key].any() for key in new.keys() - old.keys())

    train(2, later_log, cut, "--train.warm-start", monday, "--model.wide-share", 2 / 256, *one_step)
    full = rows_by_value(monday, stored(monday, "models")["tables.main.embedding_bags.rows.weight"])
    held = main_rows_by_value(cut)
    assert len(held) == 2 * 16
    assert sum(torch.equal(row, full[key]) for key, row in held.items()) > 28
