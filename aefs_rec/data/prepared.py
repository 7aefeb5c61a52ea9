"""A prepared data set, and its batches."""

from collections.abc import Iterator
from pathlib import Path
from typing import Self

import msgspec
import numpy as np
from numpy.typing import NDArray

from aefs_rec.data.cache import mark_used
from aefs_rec.data.permutation import permute
from aefs_rec.data.store import RowStore, record_type
from aefs_rec.errors import UserError
from aefs_rec.features.block import Block, ranges
from aefs_rec.features.encoder import Encoder

MANIFEST = "manifest.json"
_READ_BYTES = 4 * 2**20
"""About how much a rank reads at a time, if its batches are smaller."""


class Manifest(msgspec.Struct):
    rows: dict[str, int]
    positive_rate: float
    mean_weight: float
    fingerprint: str
    assumptions: list[str]
    file_sizes: dict[str, int]


class Prepared:
    def __init__(self, folder: Path, encoder: Encoder, manifest: Manifest) -> None:
        self.folder = folder
        self.encoder = encoder
        self.schema = encoder.schema
        self.rows = manifest.rows
        self.positive_rate = manifest.positive_rate
        self.mean_weight = manifest.mean_weight
        self.fingerprint = manifest.fingerprint
        self.assumptions = manifest.assumptions
        self._file_sizes = manifest.file_sizes

    @classmethod
    def open(cls, folder: Path | str) -> Self:
        folder = Path(folder)
        try:
            manifest = msgspec.json.decode((folder / MANIFEST).read_bytes(), type=Manifest)
            for name, size in manifest.file_sizes.items():
                if (folder / name).stat().st_size != size:
                    raise OSError(f"{name} has changed in size")
        except (OSError, msgspec.MsgspecError) as error:
            raise UserError(f"{folder} holds no complete prepared data: {error}") from error
        return cls(folder, Encoder.load(folder), manifest)

    def batches(
        self,
        split: str,
        batch_size: int,
        *,
        rank: int = 0,
        world_size: int = 1,
        shuffle_seed: int | None = None,
        start_row: int = 0,
    ) -> Iterator[Block]:
        """One pass: this rank's contiguous share, possibly empty, of each global batch.

        The global batches do not depend on `world_size`. `start_row` resumes a pass.
        """
        rows = self.rows[split]
        if batch_size < 1 or not 0 <= rank < world_size:
            raise ValueError(f"batch size {batch_size}, rank {rank} of {world_size}")
        if start_row < 0 or (start_row < rows and start_row % batch_size):
            raise ValueError(f"row {start_row} does not start a batch of {batch_size}")
        mark_used(self.folder)
        store = RowStore(self.folder / split, record_type(self.encoder))
        row_bytes = sum(self._file_sizes[path.name] for path in store.paths) / rows
        step = batch_size * max(int(_READ_BYTES / row_bytes * world_size / batch_size), 1)
        for first in range(start_row, rows, step):
            starts = np.arange(first, min(first + step, rows), batch_size)
            each, extra = np.divmod(np.minimum(batch_size, rows - starts), world_size)
            starts += rank * each + np.minimum(rank, extra)
            shares = each + (rank < extra)
            runs = starts[shares > 0], shares[shares > 0]
            if shuffle_seed is not None:
                runs = _shuffle_runs(*runs, rows, shuffle_seed)
            block = store.read(*runs)
            for stop, share in zip(np.cumsum(shares).tolist(), shares.tolist(), strict=True):
                yield block.slice(stop - share, stop)


def _shuffle_runs(
    starts: NDArray[np.int64], lengths: NDArray[np.int64], rows: int, seed: int
) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
    """The stored runs behind runs of a pass that visits the pages of the file in a seeded order.

    The rows were fully shuffled when stored, so a page is a random sample and is read in one go.
    """
    page = min(max(rows // 4096, 1), 256)
    counts = (starts + lengths - 1) // page - starts // page + 1
    pages = ranges(starts // page, counts)
    low = np.maximum(np.repeat(starts, counts), pages * page)
    high = np.minimum(np.repeat(starts + lengths, counts), (pages + 1) * page)
    full = pages < rows // page  # A last, short page stays last.
    pages[full] = permute(pages[full], rows // page, seed)
    return pages * page + low % page, high - low
