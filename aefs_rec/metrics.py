"""Exact metrics from every row's score, and the calibrating shift."""

import math
from collections.abc import Iterable, Sequence
from copy import deepcopy
from dataclasses import dataclass
from typing import Any, Protocol, Self, TypeVar

import numpy as np
from msgspec import Struct
from msgspec.structs import replace
from numpy.typing import NDArray

from aefs_rec.features.block import Block

Floats = NDArray[np.floating]
T = TypeVar("T")
Figures = TypeVar("Figures", "Quality", "Shift")


class Quality(Struct, frozen=True, omit_defaults=True):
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
    positives: int | None = None
    tasks: "dict[str, Quality] | None" = None
    """If there are several: each one's, on the rows with its label. The rest is the first's."""


def sigmoid(logits: Floats) -> NDArray[np.float64]:
    return np.exp(-np.logaddexp(0, -logits.astype(np.float64)))


def entropy(rate: float) -> float:
    """The log loss of always predicting the click rate."""
    return -rate * math.log(rate) - (1 - rate) * math.log1p(-rate)


def log_losses(logits: Floats, labels: Floats) -> NDArray[np.float64]:
    logits = logits.astype(np.float64)
    return np.logaddexp(0, logits) - labels * logits


Z95 = 1.959964


def mean_and_margin(values: Floats, weights: Floats | None = None) -> tuple[float, float]:
    """The mean, and half of its 95% interval."""
    weights = np.ones(len(values)) if weights is None else weights.astype(np.float64)
    mean = float(np.average(values, weights=weights))
    return mean, Z95 * float(np.linalg.norm(weights * (values - mean)) / weights.sum())


class Ranks(Protocol):
    """Processes that each hold some of the rows, possibly none, and call a metric together."""

    @property
    def size(self) -> int: ...

    def gather(self, value: T) -> list[T]: ...

    def exchange(self, counts: NDArray, *columns: NDArray) -> list[NDArray]: ...


class _Alone:
    size = 1

    def gather(self, value: T) -> list[T]:
        return [value]

    def exchange(self, counts: NDArray, *columns: NDArray) -> list[NDArray]:
        return list(columns)


ALONE = _Alone()


def _totals(ranks: Ranks, *sums: Any) -> list[float]:
    """Added in the ranks' order, so that all get the same bits and take the same decisions."""
    return np.sum(ranks.gather(np.array(sums, np.float64)), 0).tolist()


def measure_quality(
    logits: Floats,
    labels: Floats,
    weights: Floats | None = None,
    users: NDArray[np.int64] | None = None,
    ranks: Ranks = ALONE,
) -> Quality:
    weights = np.ones(len(labels)) if weights is None else weights.astype(np.float64)
    sums = [(weights * one).sum() for one in (log_losses(logits, labels), labels, sigmoid(logits))]
    *sums, weight, rows, positives = _totals(
        ranks, *sums, weights.sum(), len(labels), np.count_nonzero(labels)
    )
    logloss, rate, predicted = (one / weight for one in sums)
    return Quality(
        rows=int(rows),
        auc=auc(logits, labels, weights, None, ranks),
        logloss=logloss,
        normalized_entropy=logloss / entropy(rate) if 0 < rate < 1 else None,
        calibration=predicted / rate if rate else None,
        user_auc=None if users is None else auc(logits, labels, weights, users, ranks),
        positives=int(positives),
    )


def auc(
    scores: Floats,
    labels: NDArray[np.number],
    weights: Floats | None = None,
    groups: NDArray[np.int64] | None = None,
    ranks: Ranks = ALONE,
) -> float | None:
    """The chance that a positive outscores a negative of its group; a tie counts half.

    Over several ranks it is a sample sort: each gets a range of the groups, or else of the scores.
    """
    weights = np.ones(len(scores)) if weights is None else weights
    keys = [scores] if groups is None else [groups, scores]
    ties = _ties(*keys, weights * labels, weights * (1 - labels))
    if ranks.size > 1:
        ties = _ties(*ranks.exchange(_ranges(ties[0], ranks), *ties))
    positives, negatives = ties[-2:]
    if groups is None:
        wins = (positives * (negatives.cumsum() - negatives / 2)).sum()
        own = np.array([wins, positives.sum(), negatives.sum()])
        wins, positives, negatives = np.transpose(ranks.gather(own))
        pairs = positives.sum() * negatives.sum()
        wins += positives * (negatives.cumsum() - negatives)
        return float(wins.sum() / pairs) if pairs else None
    firsts = _firsts(ties[0])
    below = negatives.cumsum() - negatives
    below -= np.repeat(below[firsts], np.diff(firsts, append=len(below)))
    wins = np.add.reduceat(positives * (below + negatives / 2), firsts)
    positives, negatives = np.add.reduceat(positives, firsts), np.add.reduceat(negatives, firsts)
    mixed = positives * negatives > 0
    aucs, sizes = wins[mixed] / (positives * negatives)[mixed], (positives + negatives)[mixed]
    total, weight = _totals(ranks, (aucs * sizes).sum(), sizes.sum())
    return total / weight if weight else None


def _ties(*columns: NDArray) -> list[NDArray]:
    """The distinct keys, ascending, each with its sums of the last two columns."""
    keys = columns[:-2]
    order = keys[0].argsort() if len(keys) == 1 else np.lexsort(keys[::-1])
    firsts = _firsts(*(key[order] for key in keys))
    sums = (np.add.reduceat(one[order], firsts, dtype=np.float64) for one in columns[-2:])
    return [*(key[order[firsts]] for key in keys), *sums]


def _firsts(*keys: NDArray) -> NDArray[np.intp]:
    """Where a run of equal keys starts."""
    starts = np.ones(len(keys[0]), bool)
    starts[1:] = np.any([key[1:] != key[:-1] for key in keys], 0)
    return np.flatnonzero(starts)


def _ranges(keys: NDArray, ranks: Ranks) -> NDArray[np.intp]:
    """How many of these ascending keys go to each rank, so that all get about as many."""
    samples = np.sort(np.concatenate(ranks.gather(keys[:: len(keys) // 256 + 1].copy())))
    edges = np.append(samples, 0)[np.arange(1, ranks.size) * len(samples) // ranks.size]
    return np.diff(keys.searchsorted(edges), prepend=0, append=len(keys))


NEVER = 0.01


class Selection(Struct, frozen=True):
    rates: dict[str, float]
    """For each field, the share of the samples that selected it."""
    variation: float
    """The share of all selections that the best-matching fixed set of fields would not make."""
    unused: list[str]
    """Fields that almost no sample selected."""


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
    fields, selected = len(selection.rates), round(sum(selection.rates.values()), 9)
    return {
        "main_lookups_per_sample": selected,
        "aux_lookups_per_sample": float(fields if "aux" in widths else 0),
        "delta_el": 1 - selected / fields,
        "delta_pae": 1 - selected / fields - widths.get("aux", 0) / widths["main"],
    }


@dataclass(frozen=True)
class ScoredRows:
    """Labelled rows with a model's logits: all that evaluating needs of them."""

    logits: Floats
    labels: Floats
    weights: Floats | None
    users: NDArray[np.int64] | None
    selected: NDArray[np.int64]
    """[blocks, fields]: how many of a block's rows selected each field."""
    other_logits: Floats | None = None
    other_labels: Floats | None = None
    """Both [rows, tasks - 1]."""

    @classmethod
    def of(
        cls, block: Block, logits: Floats, mask: Any = None, others: Floats | None = None
    ) -> Self:
        """`mask` is [rows, fields] on the host, or None if all fields were selected."""
        fields = block.ids.shape[1] + block.list_lengths.shape[1]
        selected = np.full(fields, len(block)) if mask is None else np.asarray(mask).sum(0)
        # Copies, since a view would keep the whole of what the reader read.
        labels, weights, users = deepcopy((block.labels, block.weights, block.users))
        assert labels is not None
        return cls(
            logits, labels, weights, users, selected[None], others, deepcopy(block.other_labels)
        )

    def quality(self, ranks: Ranks = ALONE, tasks: Sequence[str] = ()) -> Quality:
        if tasks:
            return with_tasks(
                {n: one.quality(ranks) for n, one in self.by_task(tasks, ranks).items()}
            )
        return measure_quality(self.logits, self.labels, self.weights, self.users, ranks)

    def by_task(self, tasks: Sequence[str], ranks: Ranks = ALONE) -> dict[str, "ScoredRows"]:
        """The rows that have each one's label. A task that none has is left out."""
        found = {tasks[0]: self}
        for at, task in enumerate(tasks[1:]):
            assert self.other_logits is not None and self.other_labels is not None
            columns = self.other_logits[:, at], self.other_labels[:, at], self.weights, self.users
            known = self.other_labels[:, at] >= 0
            own: list[Any] = [None if one is None else one[known] for one in columns]
            if _totals(ranks, (known if self.weights is None else own[2]).sum())[0]:
                found[task] = ScoredRows(own[0], own[1], own[2], own[3], self.selected)
        return found

    def selection(self, names: list[str], ranks: Ranks = ALONE) -> Selection:
        rows, *counts = map(int, _totals(ranks, len(self.labels), *self.selected.sum(0)))
        return measure_selection(names, counts, rows)


def with_tasks(figures: dict[str, Figures]) -> Figures:
    """The first task's, which also hold each one's if they have names."""
    name, first = next(iter(figures.items()))
    return replace(first, tasks=figures) if name else first


def join(parts: Iterable[T]) -> T:
    """Dataclasses of arrays, row after row."""
    every = list(parts)
    columns = zip(*(vars(part).values() for part in every), strict=True)
    return type(every[0])(*(None if one[0] is None else np.concatenate(one) for one in columns))


SAMPLE_IDS = 2_000_000
"""A sample of rows ends when it holds this many ids, which bounds the memory that it takes."""


def sample(blocks: Iterable[Block]) -> list[Block]:
    """The first blocks, up to `SAMPLE_IDS`."""
    taken, ids = [], 0
    for block in blocks:
        ends = np.arange(len(block) + 1) * block.row_size + block.list_offsets
        taken.append(block.slice(0, int(ends.searchsorted(SAMPLE_IDS - ids))))
        if (ids := ids + int(ends[-1])) >= SAMPLE_IDS:
            break
    return taken


USUAL_SHIFT = 0.07
"""The standard deviation of the shift that a model needs, if its rows are like training's."""
USER_SPREAD = 1.0
"""That of the shift that a single user may need."""


class Shift(Struct, frozen=True, omit_defaults=True):
    """A number to add to all logits."""

    fitted: float
    """What makes the rows' mean prediction their click rate."""
    error: float
    """The standard error of `fitted`, for a sample of rows and of users."""
    applied: float
    tasks: "dict[str, Shift] | None" = None


def calibrating_shift(
    logits: Floats,
    labels: Floats,
    weights: Floats | None = None,
    imbalance: float = 0.0,
    ranks: Ranks = ALONE,
) -> Shift:
    """The fitted shift, shrunk by its error. `imbalance` is the rows' `user_imbalance`.

    A small shift gets its posterior mean under `USUAL_SHIFT`. A large one, as after sampling the
    training rows' negatives, is kept in so far as it exceeds its 99.9% interval.
    """
    from scipy.special import stdtrit  # Serving does without SciPy's import time.

    weights = np.ones(len(labels)) if weights is None else weights.astype(np.float64)
    fitted = 0.0
    for _ in range(50):
        predicted = sigmoid(logits + fitted)
        spread = predicted * (1 - predicted) + 1e-12
        sums = weights @ (labels - predicted), weights @ spread, weights**2 @ spread
        error, slope, noise, rows = _totals(ranks, *sums, len(labels))
        fitted += (step := float(np.clip(error / slope, -1, 1)))
        if abs(step) < 1e-6:
            break
    variance = noise / slope**2 + USER_SPREAD**2 * imbalance
    users = 1 / max(imbalance, 1 / rows)
    bound = float(stdtrit(max(users - 1, 1), 0.9995)) ** 2 * variance
    share = max(USUAL_SHIFT**2 / (USUAL_SHIFT**2 + variance), 1 - bound / max(fitted**2, bound))
    return Shift(fitted, variance**0.5, share * fitted)


def user_imbalance(held_out: NDArray[np.integer], training: NDArray[np.integer]) -> float:
    """The squared distance between two samples' shares of each user: 1/k if one has just k."""
    users, index = np.unique(np.concatenate([held_out, training]), return_inverse=True)
    parts = np.split(index, [len(held_out)])
    ours, theirs = (np.bincount(part, minlength=len(users)) / len(part) for part in parts)
    by_chance = 1 / len(held_out) + 1 / len(training)
    return max(float(np.square(ours - theirs).sum()) - by_chance, 0.0)
