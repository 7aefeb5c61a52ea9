"""A run's best model, read from its files by one process that never holds a whole table."""

from collections.abc import Collection, Iterator, Sequence
from functools import cached_property
from pathlib import Path

import numpy as np
import torch
from numpy.typing import NDArray

from aefs_rec.data.prepared import FieldSubset, Prepared
from aefs_rec.distributed.store import BLOCK_ROWS
from aefs_rec.embedding.host_lookup import HostBatcher
from aefs_rec.embedding.layout import InitialRows, RowLayout, initial_rows
from aefs_rec.errors import UserError
from aefs_rec.features.block import Block
from aefs_rec.selection import build_method
from aefs_rec.serving.bundle import TableLayout
from aefs_rec.serving.scorer import RowSource, Scorer
from aefs_rec.training.job import data_of_run
from aefs_rec.training.run_folder import RunFolder
from aefs_rec.training.stored_tables import StoredTable, weights_key

Ids = NDArray[np.int64]


class SavedModel:
    def __init__(self, run: Path, backbones: Collection[str] = ()) -> None:
        self.folder = RunFolder(run, backbones)
        self.config, self.encoder = self.folder.config(), self.folder.encoder()
        self.schema, self._stored = self.encoder.schema, self.folder.best_model()
        self.method = build_method(self.schema, self.config.model, self.config.train.seed)
        self._stored.read(self.method.state_dict(), "dense.")
        layout = RowLayout.of(self.schema.total_rows)
        ways = self.method.ways
        initial = initial_rows(layout, self.method.table_widths, self.config.train, ways)
        initial |= {"wide": InitialRows(0, 1, 0.0)} if ways else {}
        self.layouts = {
            name: TableLayout(layout.places, layout.stride, rows) for name, rows in initial.items()
        }

    @cached_property
    def data(self) -> Prepared:
        """The run's own data, if its files are still there and unchanged."""
        try:
            data = data_of_run(self.config, self.folder.path)
        except UserError as error:
            relative = not Path(self.config.data.path or "/").is_absolute()
            hint = " Its path is relative to the folder in which it was trained." * relative
            raise UserError(f"The run's training data cannot be read. {error}{hint}") from None
        if set(self.schema.names) < set(data.schema.names):  # A search dropped the others.
            data = FieldSubset(data, self.schema.names)
        if data.fingerprint != self.folder.identity().data_fingerprint:
            raise UserError(f"{self.config.data.path} has changed since the run.")
        return data

    def table_of(self, ids: Ids) -> Ids:
        """Positions in `schema.tables`. The rows that only pad a small model come after them."""
        return np.cumsum([*self.schema.tables.values()]).searchsorted(ids, "right")

    def changed_rows(self, name: str, tables: Collection[str]) -> Iterator[tuple[Ids, NDArray]]:
        """The places, ascending, and the values of these fields' rows that training changed."""
        layout = self.layouts[name]
        wanted = np.array([*(table in tables for table in self.schema.tables), False])
        for places, rows in self._blocks(name):
            ids = layout.id_of(places)
            changed = (rows != layout.initial(ids)).any(1) & wanted[self.table_of(ids)]
            yield places[changed], rows[changed]

    def scorer(self, blocks: Sequence[Block], main: bool = True) -> Scorer:
        """The trained model, with the rows of these blocks alone. Without `main`, to select."""
        batcher = HostBatcher(self.schema)
        ids = np.unique(np.concatenate([batcher.lookup(block).ids for block in blocks]))
        rows = {name: self._rows_of(name, ids) for name in self.layouts if main or name != "main"}
        return Scorer(self.schema, self.method, rows)

    def _rows_of(self, name: str, ids: Ids) -> RowSource:
        layout = self.layouts[name]
        places = np.sort(layout.place_of(ids))
        picked = np.zeros((len(ids), layout.initial.width), np.float32)
        for stored, rows in self._blocks(name):
            start, stop = places.searchsorted([stored[0], stored[-1] + 1])
            at = stored.searchsorted(places[start:stop])
            picked[start:stop] = rows[at] * (stored[at] == places[start:stop])[:, None]
        return lambda some: torch.from_numpy(picked[places.searchsorted(layout.place_of(some))])

    def _blocks(self, name: str) -> Iterator[tuple[Ids, NDArray[np.float32]]]:
        table, width = (
            StoredTable(self._stored, weights_key(name)),
            self.layouts[name].initial.width,
        )
        for places, rows in map(table.read, table.blocks):
            for start in range(0, len(rows), BLOCK_ROWS):
                part = slice(start, start + BLOCK_ROWS)
                yield places[part], rows.numpy()[part, :width]
