"""Groups of rows against pandas, scikit-learn and SciPy."""

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from scipy.special import expit
from scipy.stats import binomtest
from sklearn.calibration import calibration_curve as their_curve
from sklearn.metrics import log_loss, roc_auc_score

from aefs_rec.config.data import FieldConfig
from aefs_rec.diagnosis.groups import by_column, calibration_curve
from aefs_rec.errors import UserError
from aefs_rec.features.encoder import Recipe
from aefs_rec.metrics import ScoredRows

ROWS = 1000
RANDOM = np.random.default_rng(0)
LOGITS = RANDOM.normal(size=ROWS)
LABELS = (RANDOM.random(ROWS) < expit(LOGITS)).astype(np.float32)
NUMBER = np.arange(ROWS)


def groups(values, name="column", most=None, weights=None, fields=()):
    """The column comes in two pieces."""
    scored = ScoredRows(LOGITS, LABELS, weights, None, np.zeros((1, 0)))
    pieces = (
        values if isinstance(values, tuple) else (pa.array(values[:300]), pa.array(values[300:]))
    )
    return by_column(scored, name, pieces, Recipe(fields, "click"), most)


def sizes(*arguments, **options):
    return [(one.value, one.rows) for one in groups(*arguments, **options)]


@pytest.mark.parametrize("weights", [None, RANDOM.random(ROWS)])
def test_each_values_metrics_are_scikit_learns(weights):
    values = np.array(["de", "fr", "de", None], object)[NUMBER % 4]
    found = groups(values, weights=weights)
    assert [one.value for one in found] == ["de", "fr", "(missing)"]
    for one, rows in zip(found, (NUMBER % 2 == 0, NUMBER % 4 == 1, NUMBER % 4 == 3), strict=True):
        labels, scores = LABELS[rows], expit(LOGITS[rows])
        own = None if weights is None else weights[rows]
        assert one.auc == pytest.approx(roc_auc_score(labels, scores, sample_weight=own))
        assert one.logloss == pytest.approx(log_loss(labels, scores, sample_weight=own))
        assert one.predicted == pytest.approx(np.average(scores, weights=own))
        assert one.rate == pytest.approx(np.average(labels, weights=own))
        if weights is None:
            wilson = binomtest(int(labels.sum()), len(labels)).proportion_ci(method="wilson")
            assert one.rate_interval == pytest.approx(wilson)


def test_the_calibration_curve_is_scikit_learns():
    curve = calibration_curve(ScoredRows(LOGITS, LABELS, None, None, np.zeros((1, 0))))
    true, predicted = their_curve(LABELS, expit(LOGITS), n_bins=10, strategy="quantile")
    assert [one.rate for one in curve] == pytest.approx(true)
    assert [one.predicted for one in curve] == pytest.approx(predicted)


def test_few_numbers_are_listed_in_order_and_many_in_ranges():
    assert sizes(np.array([10, 2.5, -1, 10])[NUMBER % 4]) == [
        ("-1", 250),
        ("2.5", 250),
        ("10", 500),
    ]
    assert sizes(NUMBER, most=2) == [("0 to 499", 500), ("500 to 999", 500)]
    assert len(sizes(NUMBER / 7)) == 10
    close = [name for name, _ in sizes(1 + NUMBER / 1e6, most=2)]
    assert close == ["1 to 1.000499", "1.0005 to 1.000999"]
    mostly_zero = np.where(NUMBER < 900, 0, np.where(NUMBER < 990, NUMBER, np.nan))
    assert sizes(mostly_zero, most=4) == [("0", 900), ("900 to 989", 90), ("(missing)", 10)]
    assert sizes(np.full(ROWS, np.nan)) == [("(missing)", ROWS)]


def test_files_may_spell_a_column_differently():
    pieces = pa.array(NUMBER[:300] % 2), pa.array([f"{one % 2}.0" for one in range(700)])
    for name in ("slot", "item_id"):
        assert sizes(pieces, name) == [("0", 500), ("1", 500)]


def test_times_are_cut_into_ranges_of_dates():
    hours = pd.date_range("2024-01-01", periods=ROWS, freq="h")
    expected = ["2024-01-01 to 2024-01-21 19:00:00", "2024-01-21 20:00:00 to 2024-02-11 15:00:00"]
    for values in (hours, hours.astype(str)):
        assert sizes(values, "at", 2) == [(name, 500) for name in expected]


def test_of_many_ids_the_most_frequent_stand_alone():
    ids = np.where(NUMBER < 100, 7, np.where(NUMBER < 150, 3, NUMBER))
    expected = [("7", 100), ("3", 50), ("(850 other values)", 850)]
    assert sizes(ids, "user_id", 2) == expected
    assert sizes(ids, "shop", 2, fields=(FieldConfig("shop"),)) == expected
    assert len(sizes(ids, "user_id")) == 51


def test_a_row_counts_once_for_each_value_of_its_list():
    lists = [[["a", "b", "a"], ["a"], [], ["c", "d"]][at % 4] for at in NUMBER]
    expected = [("a", 500), ("b", 250), ("(2 other values)", 250), ("(missing)", 250)]
    assert sizes(lists, most=2) == sizes(["|".join(one) for one in lists], most=2) == expected
    with pytest.raises(UserError, match="neither single values nor lists"):
        groups([{"a": 1}] * ROWS)
