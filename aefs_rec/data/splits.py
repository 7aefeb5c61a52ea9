"""Which rows train, validate and test. The answer never depends on how the input was cut up."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Self

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from aefs_rec.config.data import DataConfig
from aefs_rec.data.permutation import permute
from aefs_rec.errors import UserError

SPLITS = ("train", "valid", "test")
_TIME_SAMPLE = 2**20


def held_out_shares(config: DataConfig) -> tuple[float, float]:
    valid = 0.0 if config.valid_path else config.valid_share
    test = 0.0 if config.test_path else config.test_share
    if valid + test >= 1:
        raise UserError("data.valid_share and data.test_share leave no rows to train on.")
    return valid, test


@dataclass(frozen=True)
class Splitter:
    """Gives each row a place in a shuffle of all rows, and cuts by that place or by time."""

    rows: int
    seed: int
    cuts: tuple[float, float]
    """Where the validation and the test rows start."""
    by_time: bool = False

    @classmethod
    def plan(
        cls, config: DataConfig, rows: int, batches: Iterable[tuple[int, pa.RecordBatch]]
    ) -> Self:
        """`batches`, each with the number of its first row, are read for a split by time only."""
        valid, test = held_out_shares(config)
        test_start = rows - int(rows * test + 1e-6)
        valid_start = test_start - int(rows * valid + 1e-6)
        random = cls(rows, config.split_seed, (valid_start, test_start))
        if not config.time:
            return random
        sample = [
            batch["time"].to_numpy()[random.assign(first, batch)[1] < _TIME_SAMPLE]
            for first, batch in batches
        ]
        times, counts = np.unique(np.concatenate(sample), return_counts=True)
        if len(times) <= bool(valid) + bool(test):
            raise UserError(
                f"{config.path}: column {config.time!r} has too few different times to split by."
            )
        # Rows of one time stay together: each cut is the change of time nearest to its share.
        before = (np.cumsum(counts) - counts) / counts.sum()

        def nearest(share: float, low: int, high: int) -> int:
            return low + int(np.abs(before[low:high] - share).argmin())

        last = nearest(1 - test, 1 + bool(valid), len(times)) if test else len(times)
        middle = nearest(1 - test - valid, 1, last) if valid else last
        times = np.append(times, np.inf)
        return cls(rows, config.split_seed, (times[middle], times[last]), by_time=True)

    def assign(
        self, first: int, batch: pa.RecordBatch
    ) -> tuple[NDArray[np.intp], NDArray[np.int64]]:
        """For each row of the batch: its index in `SPLITS`, and its place in the shuffle."""
        places = permute(np.arange(first, first + len(batch)), self.rows, self.seed)
        order = batch["time"].to_numpy() if self.by_time else places
        return np.searchsorted(self.cuts, order, "right"), places
