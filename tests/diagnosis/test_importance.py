"""Importance against scikit-learn's, and the advice that rests on it."""

import numpy as np
import pytest
from scipy.special import expit
from sklearn.inspection import permutation_importance
from sklearn.linear_model import LogisticRegression

from aefs_rec.diagnosis.closing import closing_lines
from aefs_rec.diagnosis.importance import Permuter, RowSample
from aefs_rec.features.block import Block, assemble
from aefs_rec.features.schema import Field, Schema
from aefs_rec.serving.scorer import Scores

SLOPES = np.array([1.5, 0.5, 0.0])
SCHEMA = Schema(tuple(Field(name, "dense", name, 2) for name in "abc"))


def numbers(rows, seed, weighted=False):
    """Sorted by the first field, so that a row's neighbour would tell nothing."""
    random = np.random.default_rng(seed)
    values = random.normal(size=(rows, 3)).astype(np.float32)
    values = values[values[:, 0].argsort()]
    labels = (random.random(rows) < expit(values @ SLOPES)).astype(np.float32)
    weights = (1 + 3 * labels) if weighted else None
    empty = assemble(SCHEMA, rows, [])
    return Block(
        empty.ids, values, empty.list_lengths, empty.list_ids, empty.list_scales, labels, weights
    )


def permuter(block, logits, rows=10**6):
    sample = RowSample(rows)
    for start in range(0, len(block), 700):
        sample.add(block.slice(start, start + 700))
    return Permuter(lambda some: Scores(logits(some.values)), SCHEMA, sample.rows())


@pytest.mark.parametrize("weighted", [False, True])
def test_the_losses_are_scikit_learns(weighted):
    block = numbers(20_000, 0, weighted)
    model = LogisticRegression().fit(block.values, block.labels, block.weights)
    options = {"scoring": ["neg_log_loss", "roc_auc"], "sample_weight": block.weights}
    theirs = permutation_importance(model, block.values, block.labels, random_state=0, **options)
    ours = permuter(block, model.decision_function)
    for at, name in enumerate("abc"):
        absence = ours.without([name])
        expected = theirs["neg_log_loss"].importances_mean[at]
        assert absence.logloss == pytest.approx(expected, abs=1.5 * absence.margin)
        assert absence.margin < 0.1 * expected + 1e-3
        assert absence.auc == pytest.approx(theirs["roc_auc"].importances_mean[at], abs=0.01)


def test_the_interval_holds_the_true_loss_19_times_in_20():
    def absence(rows, seed):
        return permuter(numbers(rows, seed), lambda values: values @ SLOPES).without(["b"])

    truth = absence(300_000, 0).logloss
    held = [abs(one.logloss - truth) < one.margin for one in map(absence, [700] * 300, range(300))]
    assert 0.9 < np.mean(held) < 0.985


def test_a_sample_is_even_over_a_sorted_stream_however_that_is_cut():
    block, samples = numbers(20_000, 0), []
    for size in (333, 20_000):
        sample = RowSample(1000)
        for start in range(0, len(block), size):
            sample.add(block.slice(start, start + size))
        samples.append(sample.rows().values)
    assert np.array_equal(*samples) and len(np.unique(samples[0][:, 0])) == 1000
    assert abs(samples[0][:, 0].mean()) < 0.1


@pytest.mark.parametrize(
    ("added", "margin", "advice"),
    [(0.0002, 0.0003, "can be dropped."), (0.02, 0.003, "uses some"), (0.0, 0.01, "too few rows")],
)
def test_dropping_is_advised_only_where_the_loss_is_surely_small(added, margin, advice):
    measured = {"fields": ["zip"], "rows": 9, "logloss": 0.5}
    metrics = {
        "cost": {"delta_el": 0.5},
        "selection": {"variation": 0.0, "unused": ["zip"]},
        "without_unused": measured | {"added": {"logloss": added, "margin": margin}},
    }
    line = closing_lines(metrics, "aefs")["Unused"]
    assert advice in line and ("so these columns can be dropped" in line) == (added == 0.0002)
