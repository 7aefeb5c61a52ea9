import numpy as np
import pytest
from scipy.special import expit
from sklearn.metrics import log_loss, roc_auc_score

from aefs_rec.metrics import measure_quality, measure_selection, paper_savings


@pytest.mark.parametrize("weighted", [False, True])
@pytest.mark.parametrize("decimals", [0, 6])
def test_quality_equals_scikit_learns(weighted, decimals):
    generator = np.random.default_rng(0)
    logits = generator.standard_normal(3000).round(decimals)  # 0 decimals makes many ties
    labels = (generator.random(3000) < expit(logits - 1)).astype(np.float32)
    weights = generator.random(3000) if weighted else np.ones(3000)
    users = generator.integers(0, 300, 3000) * 2**54 - 2**62
    quality = measure_quality(logits, labels, weights if weighted else None, users)

    rate = np.average(labels, weights=weights)
    loss = log_loss(labels, expit(logits), sample_weight=weights)
    assert quality.auc == pytest.approx(roc_auc_score(labels, logits, sample_weight=weights))
    assert quality.logloss == pytest.approx(loss)
    base = log_loss(labels, np.full(3000, rate), sample_weight=weights)
    assert quality.normalized_entropy == pytest.approx(loss / base)
    assert quality.calibration == pytest.approx(np.average(expit(logits), weights=weights) / rate)
    mixed = [rows for user in set(users) if len(set(labels[rows := users == user])) == 2]
    aucs = [roc_auc_score(labels[r], logits[r], sample_weight=weights[r]) for r in mixed]
    expected = np.average(aucs, weights=[weights[rows].sum() for rows in mixed])
    assert quality.user_auc == pytest.approx(expected)


def test_one_class_has_a_log_loss_but_no_auc():
    quality = measure_quality(np.zeros(4), np.zeros(4))
    assert (quality.auc, quality.calibration, quality.normalized_entropy) == (None, None, None)
    assert quality.logloss == pytest.approx(np.log(2))


@pytest.mark.parametrize(
    ("counts", "variation", "unused"),
    [
        ([100, 100, 0, 0], 0, ["c", "d"]),
        ([50, 50, 50, 50], 0.5, []),
        ([100, 80, 20, 0], 0.1, ["d"]),
    ],
)
def test_selection_by_hand(counts, variation, unused):
    selection = measure_selection(list("abcd"), counts, 100)
    assert selection.variation == pytest.approx(variation)
    assert selection.unused == unused
    assert paper_savings(selection, {"main": 32, "aux": 4}) == {
        "main_lookups_per_sample": 2,
        "aux_lookups_per_sample": 4,
        "delta_el": 0.5,
        "delta_pae": 0.375,
    }
