"""The intervals: against scikit-learn, SciPy and a bootstrap, and how often they are wrong."""

import numpy as np
import pytest
from scipy import stats
from sklearn.metrics import log_loss, roc_auc_score

from aefs_rec.compare.paired import Measured, difference, estimate, measure
from aefs_rec.metrics import ScoredRows, sigmoid


def measured(logits, labels, weights=None):
    return measure(ScoredRows(logits, labels.astype(np.float32), weights, None, None))


def seeds_only(values):
    return [Measured(one, [0.0]) for one in values]


@pytest.mark.parametrize("weighted", [False, True])
def test_the_error_of_a_difference_on_the_same_rows_is_a_bootstraps(weighted):
    random, rows = np.random.default_rng(0), 3000
    truth = random.normal(-1, 1.5, rows)
    labels = random.logistic(size=rows) < truth
    weights = random.lognormal(0, 0.7, rows) if weighted else np.ones(rows)
    models = [(truth + random.normal(0, noise, rows)).round(1) for noise in (0.3, 0.6)]  # with ties
    first, second = (measured(one, labels, weights if weighted else None) for one in models)
    for metric, score in (("auc", roc_auc_score), ("logloss", log_loss)):

        def scores(counts, score=score):
            return [score(labels, sigmoid(one), sample_weight=weights * counts) for one in models]

        assert [first[metric].value, second[metric].value] == pytest.approx(scores(1))
        drawn = np.array([scores(random.poisson(size=rows)) for _ in range(200)])
        found = difference([first[metric]] * 2, [second[metric]] * 2)
        assert found.high - found.mean == pytest.approx(found.row_margin)
        assert found.row_margin == pytest.approx(1.96 * np.diff(drawn).std(), rel=0.15)
        assert found.row_margin < 1.96 * drawn[:, 0].std()  # pairing cancels most of it


@pytest.mark.parametrize("seeds", [2, 3, 8])
def test_on_endless_rows_the_intervals_are_scipys(seeds):
    random = np.random.default_rng(seeds)
    values, others = random.normal(0.8, 0.001, seeds), random.normal(0.803, 0.003, seeds)
    found = difference(seeds_only(values), seeds_only(others))
    paired = stats.ttest_rel(values, others)
    assert (found.p, found.low, found.high) == pytest.approx(
        (paired.pvalue, *paired.confidence_interval())
    )
    mean = estimate(values)
    assert (mean.low, mean.high) == pytest.approx(
        stats.ttest_1samp(values, 0).confidence_interval()
    )


def test_one_seed_has_no_interval_and_equal_runs_have_no_spread():
    assert estimate([0.8]).low is difference(seeds_only([0.8]), seeds_only([0.7])).p is None
    same = seeds_only([0.5, 0.5])
    assert [difference(same, seeds_only([other] * 2)).p for other in (0.5, 0.7)] == [1, 0]


def false_alarms(model_noise, seed_noise, seed_quality, comparisons=500, rows=1000):
    """How often two equal models are told apart: by our interval, and by the seeds' alone.

    A run's logits are the true ones, plus noise that its model has in all seeds, plus noise of
    its own, whose size may vary with the seed.
    """
    random, alarms = np.random.default_rng(0), []
    for _ in range(comparisons):
        truth = random.normal(-1, 1.5, rows)
        labels = random.logistic(size=rows) < truth
        sizes = seed_noise * random.lognormal(0, seed_quality, (2, 3, 1))
        noise = random.normal(0, model_noise, (2, 1, rows)) + sizes * random.normal(
            size=(2, 3, rows)
        )
        runs = [[measured(truth + one, labels)["auc"] for one in model] for model in noise]
        alone = (seeds_only(one.value for one in model) for model in runs)
        alarms.append([difference(*runs).p < 0.05, difference(*alone).p < 0.05])
    return np.mean(alarms, 0)


def test_equal_models_are_told_apart_about_one_time_in_twenty():
    paired, by_seeds_alone = false_alarms(0.4, 0.1, 0)
    assert 0.025 < paired < 0.075 and by_seeds_alone > 0.4
    assert 0.01 < false_alarms(0.3, 0.3, 0.2)[0] < 0.08
    assert 0.005 < false_alarms(0, 1, 0.3)[0] < 0.08
