"""Numbers as a factor on a learned row, or as buckets. Every result is finite."""

from statistics import NormalDist
from typing import Self

import numpy as np
import pyarrow as pa
from msgspec import Struct
from numpy.typing import NDArray

from aefs_rec.config.data import FieldConfig, Transform

_HUGE = 1e100  # Its square still fits a float64.
_RANK_KNOTS = 256
_MAX_DEVIATIONS = 10.0
_MAX_UNSCALED = 1e6


def log_squared_tokens(numbers: NDArray[np.float64]) -> pa.Array:
    """Criteo's customary buckets: floor(ln(v)^2) above 2, else v - 2; "" for a missing number."""
    finite = np.clip(np.nan_to_num(numbers), -(2.0**53), _HUGE)
    buckets = np.where(finite > 2, np.log(np.maximum(finite, 2)) ** 2, finite - 2)
    integers = pa.array(np.floor(buckets).astype(np.int64), mask=np.isnan(numbers))
    return integers.cast(pa.string()).fill_null("")


class FittedTransform(Struct, frozen=True):
    """A dense field's transform. Row 0 of its table stands for a missing number."""

    transform: Transform
    knots: tuple[float, ...] = ()
    """The edges of `quantiles`; for `rank` and `standard`, where the curve bends."""
    heights: tuple[float, ...] = ()
    """The curve at each knot. It is flat beyond the first and the last."""
    missing: float = 0.0
    """The factor on row 0: zero if training met no missing number, and so never fitted it."""

    @classmethod
    def fit(cls, field: FieldConfig, sample: NDArray[np.float64]) -> Self:
        transform = field.transform or "rank"
        finite = np.sort(np.clip(sample[np.isfinite(sample)], -_HUGE, _HUGE))
        if not len(finite):
            finite = np.zeros(1)
        knots = heights = np.zeros(0)
        if transform == "quantiles":
            buckets = field.buckets or 32
            knots = np.unique(finite[np.arange(1, buckets) * len(finite) // buckets])
            # A bucket starts at its edge. The smallest value needs none, but the next one
            # does if the smallest is common, as zero is in counts.
            above = finite[finite > finite[0]][:1]
            knots = np.unique([*knots[1:], *above]) if knots[0] == finite[0] else knots
        elif transform == "rank":
            knots = np.unique(finite[np.linspace(0, len(finite) - 1, _RANK_KNOTS).astype(int)])
            ranks = np.searchsorted(finite, knots) + np.searchsorted(finite, knots, "right")
            heights = np.array([NormalDist().inv_cdf(rank / 2 / len(finite)) for rank in ranks])
        elif transform == "standard":
            heights = np.array([-_MAX_DEVIATIONS, _MAX_DEVIATIONS])
            knots = finite.mean() + heights * (finite.std() or max(abs(finite[0]), 1.0))
        missing = float(np.isnan(sample).any())
        return cls(transform, tuple(knots.tolist()), tuple(heights.tolist()), missing)

    @property
    def bucketed(self) -> bool:
        return self.transform == "quantiles"

    @property
    def rows(self) -> int:
        return len(self.knots) + 2 if self.bucketed else 2

    def ids(self, numbers: NDArray[np.float64]) -> NDArray[np.int64]:
        rows = np.searchsorted(self.knots, numbers, "right") + 1 if self.bucketed else 1
        return np.where(np.isnan(numbers), 0, rows)

    def factors(self, numbers: NDArray[np.float64]) -> NDArray[np.float64]:
        bounded = np.clip(numbers, -_HUGE, _HUGE)
        if self.transform == "none":
            factors = np.clip(bounded, -_MAX_UNSCALED, _MAX_UNSCALED)
        elif self.transform == "log":
            factors = np.sign(bounded) * np.log1p(np.abs(bounded))
        else:
            factors = np.interp(bounded, self.knots, self.heights)
        return np.where(np.isnan(numbers), self.missing, np.nan_to_num(factors, posinf=0, neginf=0))
