"""Exact metrics, from every row's score and selection."""

import numpy as np
from msgspec import Struct
from numpy.typing import NDArray

Floats = NDArray[np.floating]


class Quality(Struct, frozen=True):
    """A figure is None where the rows do not define it, such as AUC on one class."""

    rows: int
    auc: float | None
    logloss: float
    normalized_entropy: float | None
    """Log loss over that of always predicting these rows' click rate."""
    calibration: float | None
    """Mean predicted rate over the true rate."""
    user_auc: float | None
    """Mean AUC within the users who have both labels, weighted by their rows."""


def sigmoid(logits: Floats) -> NDArray[np.float64]:
    return np.exp(-np.logaddexp(0, -logits.astype(np.float64)))


def measure_quality(
    logits: Floats,
    labels: Floats,
    weights: Floats | None = None,
    users: NDArray[np.int64] | None = None,
) -> Quality:
    weights = np.ones(len(labels)) if weights is None else weights.astype(np.float64)
    logits = logits.astype(np.float64)
    logloss = float(np.average(np.logaddexp(0, logits) - labels * logits, weights=weights))
    rate = float(np.average(labels, weights=weights))
    mixed = 0 < rate < 1
    entropy = -float(rate * np.log(rate) + (1 - rate) * np.log1p(-rate)) if mixed else None
    return Quality(
        rows=len(labels),
        auc=auc(logits, labels, weights),
        logloss=logloss,
        normalized_entropy=logloss / entropy if entropy else None,
        calibration=float(np.average(sigmoid(logits), weights=weights)) / rate if rate else None,
        user_auc=None if users is None else auc(logits, labels, weights, users),
    )


def calibrating_shift(logits: Floats, labels: Floats, weights: Floats | None = None) -> float:
    """What to add to all logits for the least log loss; their mean rate is then the true one."""
    rate, shift = np.average(labels, weights=weights), 0.0
    for _ in range(50):
        predicted = sigmoid(logits + shift)
        slope = np.average(predicted * (1 - predicted), weights=weights) + 1e-12
        step = float(np.clip((rate - np.average(predicted, weights=weights)) / slope, -1, 1))
        shift += step
        if abs(step) < 1e-6:
            break
    return shift


def auc(
    scores: Floats,
    labels: NDArray[np.number],
    weights: Floats | None = None,
    groups: NDArray[np.int64] | None = None,
) -> float | None:
    """The chance that a positive outscores a negative of its group; a tie counts half."""
    weights = np.ones(len(scores)) if weights is None else weights
    order = scores.argsort() if groups is None else np.lexsort((scores, groups))
    starts_group = np.zeros(len(order), dtype=bool)
    starts_group[0] = True
    if groups is not None:
        starts_group[1:] = np.diff(groups[order]) != 0
    ties = np.flatnonzero(starts_group | np.append(True, np.diff(scores[order]) != 0))
    positives = np.add.reduceat((weights * labels)[order], ties)
    negatives = np.add.reduceat((weights * (1 - labels))[order], ties)
    firsts = np.flatnonzero(starts_group[ties])
    below = negatives.cumsum() - negatives
    below -= np.repeat(below[firsts], np.diff(firsts, append=len(ties)))
    wins = np.add.reduceat(positives * (below + negatives / 2), firsts)
    positives, negatives = np.add.reduceat(positives, firsts), np.add.reduceat(negatives, firsts)
    mixed = positives * negatives > 0
    if not mixed.any():
        return None
    aucs = wins[mixed] / (positives * negatives)[mixed]
    return float(np.average(aucs, weights=(positives + negatives)[mixed]))


HARDLY_VARIES = 0.1
NEVER = 0.01


class Selection(Struct, frozen=True):
    rates: dict[str, float]
    """For each field, the share of the samples that selected it."""
    variation: float
    """The share of all selections that the best-matching fixed set of fields would not make."""
    unused: list[str]
    """Fields that almost no sample selected."""

    @property
    def per_sample(self) -> float:
        return sum(self.rates.values())

    @property
    def hardly_varies(self) -> bool:
        return self.variation < HARDLY_VARIES


def measure_selection(names: list[str], counts: list[int], samples: int) -> Selection:
    rates = {name: count / samples for name, count in zip(names, counts, strict=True)}
    # The fixed set is as large as the mean selection, so its last field may count in part.
    total, matched = sum(counts), 0
    for place, count in enumerate(sorted(counts, reverse=True)):
        matched += min(count, max(total - place * samples, 0))
    return Selection(
        rates=rates,
        variation=1 - matched / total if total else 0.0,
        unused=[name for name, rate in rates.items() if rate < NEVER],
    )


def paper_savings(selection: Selection, widths: dict[str, int]) -> dict[str, float]:
    """Lookups by field, and the falls in main lookups and activated parameters (ΔEL and ΔPaE)."""
    fields, selected = len(selection.rates), round(selection.per_sample, 9)
    return {
        "main_lookups_per_sample": selected,
        "aux_lookups_per_sample": float(fields if "aux" in widths else 0),
        "delta_el": 1 - selected / fields,
        "delta_pae": 1 - selected / fields - widths.get("aux", 0) / widths["main"],
    }
