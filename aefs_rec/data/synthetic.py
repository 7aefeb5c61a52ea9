"""A synthetic click log in which each row's context decides which fields matter."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from itertools import chain
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from msgspec.structs import replace
from numpy.typing import NDArray

from aefs_rec.config.data import DataConfig, FieldConfig
from aefs_rec.data.prepare import SPLITS
from aefs_rec.data.prepared import cached_files

LABEL = "click"
CONTEXT = "context"
BLOCK_ROWS = 1 << 15
_SIZES = (12, 20, 30, 50, 80, 120, 200, 400, 1000, 3000, 10_000, 30_000, 100_000)
_FILES = [f"{split}.parquet" for split in SPLITS]


@dataclass(frozen=True)
class SyntheticLog:
    """Each context has a few planted fields, and each of their ids has an effect in that context.

    An id's effects in different contexts are independent, so they do not fit in a narrow row: a
    sample needs the wide rows of its planted fields, and no others. Every field is planted about
    equally often, so no fixed choice serves all samples.
    """

    sizes: tuple[int, ...] = _SIZES
    """Ids of each field but the context."""
    lengths: tuple[int, ...] = ()
    """List lengths of the first fields. A field with none, or 1, holds a single id."""
    contexts: int = 24
    """With 1 there is no context column, and the same fields matter in every row."""
    planted: int = 5
    """Fields that matter in each context."""
    skew: float = 1.3
    """The exponent of the ids' Zipf law. 0 is uniform."""
    strength: float = 2.0
    """Standard deviation of the true logit."""
    rows: int = 400_000
    """Training rows. Validation and test have an eighth as many each."""
    seed: int = 0

    @property
    def names(self) -> list[str]:
        return [f"field_{index:02d}" for index in range(len(self.sizes))]

    @cached_property
    def planted_fields(self) -> NDArray[np.bool_]:
        """[contexts, fields]"""
        generator = np.random.default_rng([self.seed, 0])
        mask = np.zeros((self.contexts, len(self.sizes)), dtype=bool)
        for context in mask:
            rarest = np.argsort(mask.sum(0) + generator.random(len(self.sizes)))
            context[rarest[: self.planted]] = True
        return mask

    @cached_property
    def _effects(self) -> list[NDArray[np.float32]]:
        """For each field: [contexts in which it is planted, ids]."""
        generator = np.random.default_rng([self.seed, 1])
        scale = self.strength / self.planted**0.5
        return [
            scale * generator.standard_normal((uses, size), dtype=np.float32)
            for uses, size in zip(self.planted_fields.sum(0), self.sizes, strict=True)
        ]

    @cached_property
    def _cumulative_shares(self) -> list[NDArray[np.float64]]:
        totals = [np.cumsum(np.arange(1.0, size + 1) ** -self.skew) for size in self.sizes]
        return [total / total[-1] for total in totals]

    def blocks(self, split: str) -> Iterator[tuple[pa.Table, NDArray[np.float64]]]:
        """The rows of a split, with their true click rates."""
        generator = np.random.default_rng([self.seed, 2 + SPLITS.index(split)])
        rows = self.rows if split == "train" else self.rows // 8
        for start in range(0, rows, BLOCK_ROWS):
            yield self._draw(generator, min(BLOCK_ROWS, rows - start))

    def _draw(
        self, generator: np.random.Generator, rows: int
    ) -> tuple[pa.Table, NDArray[np.float64]]:
        contexts = generator.integers(self.contexts, size=rows)
        columns = {CONTEXT: pa.array(contexts)} if self.contexts > 1 else {}
        logits = np.full(rows, -1.5)
        for field, name in enumerate(self.names):
            length = self.lengths[field] if field < len(self.lengths) else 1
            ids = self._cumulative_shares[field].searchsorted(generator.random((rows, length)))
            planted = self.planted_fields[:, field]
            matters = planted[contexts]
            use = (planted.cumsum() - 1)[contexts[matters], None]
            logits[matters] += self._effects[field][use, ids[matters]].sum(1) / length**0.5
            flat = pa.array(ids.ravel())
            offsets = np.arange(rows + 1) * length
            columns[name] = flat if length == 1 else pa.ListArray.from_arrays(offsets, flat)
        rates = 1 / (1 + np.exp(-logits))
        clicks = (generator.random(rows) < rates).astype(np.int8)
        return pa.table({LABEL: clicks, **columns}), rates

    def truth(self, split: str) -> tuple[NDArray[np.int8], NDArray[np.float64]]:
        """Labels and true rates. No model can expect a better AUC than these rates have."""
        tables, rates = zip(*self.blocks(split), strict=True)
        return pa.concat_tables(tables)[LABEL].to_numpy(), np.concatenate(rates)

    def write(self, cache: Path, config: DataConfig) -> DataConfig:
        """Write the splits into `cache` unless they are there; returns `config` reading them."""
        recipe = repr(self).encode() + Path(__file__).read_bytes()
        train, valid, test = cached_files(cache, recipe, self._write_splits, _FILES)
        lists = {name for name, length in zip(self.names, self.lengths, strict=False) if length > 1}
        fields = config.fields or tuple(
            FieldConfig(name, "multi" if name in lists else "sparse", known_in_advance=True)
            for name in [CONTEXT] * (self.contexts > 1) + self.names
        )
        paths = {"path": train, "valid_path": valid, "test_path": test}
        return replace(config, **paths, label=LABEL, format="parquet", fields=fields)

    def _write_splits(self, folder: Path) -> None:
        for split, name in zip(SPLITS, _FILES, strict=True):
            tables = (table for table, _ in self.blocks(split))
            first = next(tables)
            with pq.ParquetWriter(folder / name, first.schema) as writer:
                for table in chain([first], tables):
                    writer.write_table(table)
