import tracemalloc

import msgspec
import numpy as np
import pytest
from scipy.special import expit
from sklearn.metrics import log_loss, roc_auc_score

from aefs_rec.health import divergence_warnings, quality_warnings
from aefs_rec.metrics import (
    calibrating_shift,
    measure_quality,
    measure_selection,
    paper_savings,
    user_imbalance,
)
from tests.harness import on_ranks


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


def scored_rows(count, decimals):
    generator = np.random.default_rng(0)
    logits = generator.standard_normal(count).round(decimals).astype(np.float32)
    labels = (generator.random(count) < expit(logits - 1)).astype(np.float32)
    return logits, labels, generator.random(count), generator.integers(0, 300, count) * 2**54


def measure_shares(world):
    """The last rank has no rows, and the first has the lowest scores."""
    found = []
    for decimals in (-1, 0, 6):
        rows = scored_rows(3000, decimals)
        own = np.split(rows[0].argsort(), [1000, 3000])[world.rank]
        logits, labels, weights, users = (one[own] for one in rows)
        quality = measure_quality(logits, labels, weights, users, world)
        found.append((quality, calibrating_shift(logits, labels, weights, 0.0, world)))
    peaks = []
    for own, ranks in ((slice(None), ()), (slice(world.rank, None, 3), (world,))):
        rows = [one[own].copy() for one in scored_rows(150_000, 6)]
        tracemalloc.start()
        measure_quality(*rows, *ranks)
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    return found, peaks[1] / peaks[0]


def test_ranks_get_the_exact_metrics_from_their_own_rows():
    found, memory = zip(*on_ranks(3, measure_shares), strict=True)
    assert found[0] == found[1] == found[2] and max(memory) < 0.55
    for decimals, (quality, shift) in zip((-1, 0, 6), found[0], strict=True):
        logits, labels, weights, _ = rows = scored_rows(3000, decimals)
        assert quality.auc == pytest.approx(
            roc_auc_score(labels, logits, sample_weight=weights), abs=1e-12
        )
        for ours, alone in (
            (quality, measure_quality(*rows)),
            (shift, calibrating_shift(*rows[:3])),
        ):
            assert msgspec.to_builtins(ours) == pytest.approx(msgspec.to_builtins(alone))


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


def shifts(rows, users, true_shift, base=-1.0, draws=100):
    """For validation rows of `users` among 1,000, whose own tastes the model does not know."""
    found = []
    for generator in map(np.random.default_rng, range(draws)):
        logits, who = generator.normal(base, 1, rows), generator.integers(users, size=rows)
        taste = generator.normal(0, 0.8 * (users < 1000), users)[who]
        labels = (generator.random(rows) < expit(logits + taste + true_shift)).astype(float)
        imbalance = user_imbalance(who, generator.integers(1000, size=20_000))
        shift = calibrating_shift(logits, labels, None, imbalance)
        assert expit(logits + shift.fitted).mean() == pytest.approx(labels.mean(), abs=1e-6)
        found.append((shift.fitted, shift.error, shift.applied))
    return np.transpose(found)


@pytest.mark.parametrize(
    ("rows", "users", "base"), [(1000, 1, -1), (1000, 3, -1), (5000, 10, -1), (2000, 1000, -6)]
)
def test_a_shift_from_few_users_or_few_positives_is_hardly_applied(rows, users, base):
    fitted, _, applied = shifts(rows, users, 0, base)
    assert np.abs(fitted).max() > 0.4
    assert np.abs(applied).max() < 0.06


@pytest.mark.parametrize(("rows", "true_shift"), [(30_000, 0.1), (30_000, -0.5), (3000, -2.5)])
def test_a_shift_that_the_rows_can_show_is_applied(rows, true_shift):
    fitted, errors, applied = shifts(rows, 1000, true_shift, draws=40)
    assert errors.mean() == pytest.approx(fitted.std(), rel=0.3)
    assert applied.mean() == pytest.approx(true_shift, rel=0.08)


@pytest.mark.parametrize(
    ("signal", "offset", "cause"),
    [(0, 0, "constant"), (1, 3, "constant"), (30, 0, "too good"), (0.5, 0, ""), (6, 0, "")],
)
def test_a_model_that_is_no_use_or_too_good_is_named(signal, offset, cause):
    for generator in map(np.random.default_rng, range(20)):
        truth = signal * generator.standard_normal(2000)
        labels = (generator.random(2000) < expit(truth)).astype(float)
        logits = truth + offset + 0.01 * generator.standard_normal(2000)
        found = quality_warnings(measure_quality(logits, labels))
        assert [cause in one for one in found] == [True] * bool(cause)


def test_a_loss_diverges_only_beyond_its_noise():
    assert not divergence_warnings([(100, 0.69), (200, 0.3), (300, 0.4), (301, 0.6)], 64, 0.5)
    assert not divergence_warnings([(10, 0.001), (20, 0.03)], 64, 0.001)
    assert "by step 100" in divergence_warnings([(100, 4.0), (200, 0.6)], 64, 0.5)[0]
    assert "by step 200" in divergence_warnings([(100, 0.2), (200, 0.6)], 64, 0.5)[0]
