"""Scoring raw rows: the Python face of a bundle."""

import logging
from collections.abc import Collection, Iterable, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import torch
from msgspec.structs import replace
from numpy.typing import ArrayLike, NDArray
from safetensors.torch import load_file
from torch import Tensor

from aefs_rec.config.model import check_named
from aefs_rec.errors import UserError
from aefs_rec.features.catalogue import CATALOGUE, Catalogue
from aefs_rec.features.encoder import Encoder
from aefs_rec.features.stacked import Rows, StackedEncoder
from aefs_rec.metrics import sigmoid
from aefs_rec.model import Selected
from aefs_rec.selection import build_method
from aefs_rec.serving.bundle import (
    DENSE,
    DESCRIPTION,
    ENCODER,
    SHORTLIST,
    TABLES,
    Bundle,
    Description,
    Table,
)
from aefs_rec.serving.recommend import Ranking, Recommender
from aefs_rec.serving.scorer import RowSource, Scorer, Task, blended, graph_inputs, task_shares

logger = logging.getLogger(__name__)


class Predictor:
    """Scores raw rows on the CPU. Threads may share one, and processes share its tables' pages.

    Rows are an Arrow table, a DataFrame or a list of dicts, with the training data's columns.
    """

    def __init__(
        self,
        bundle: Path | str,
        *,
        verify: bool = True,
        main_table: bool = True,
        backbone: str | Collection[str] = (),
    ) -> None:
        """`verify` compares every file with its checksum, which reads it once.

        Without `main_table`, that file may be absent, and rows are scored by `select` and `score`.
        A backbone of your own is imported only if `backbone` names it, as "package.module:Class".
        """
        self._bundle, files = bundle, Bundle(Path(bundle), verify)
        description = files.read(DESCRIPTION, Description.load)
        self.warnings, self.unknown = description.warnings, description.unknown
        for warning in self.warnings:
            logger.warning("Warning: %s", warning)
        model = replace(description.model, aux_backbone=None)  # It only serves training.
        check_named(model.backbones, [backbone] if isinstance(backbone, str) else backbone, bundle)
        for name in ENCODER:
            files.file(name)
        self.encoder = Encoder.load(files.folder)
        schema = self.encoder.schema
        method = build_method(schema, model, description.seed).for_export()
        files.read(DENSE, lambda path: method.load_state_dict(load_file(path)))
        tables: dict[str, RowSource] = {"main": _no_main_table}
        for name, layout in description.tables.items():
            if main_table or name != "main":
                tables[name] = files.read(TABLES[name], Table, layout)
        self.scorer = Scorer(schema, method, tables)
        self._encode = StackedEncoder(self.encoder)
        # Opened now, so that a later export to the same folder cannot mix two models.
        self._recommender = None
        if CATALOGUE in files.entries:
            catalogue, narrow = Catalogue.load(files.read, self.encoder), None
            if SHORTLIST in files.entries:
                narrow = files.read(SHORTLIST, lambda path: load_file(path)["narrow_rows"].numpy())
            self._recommender = Recommender(catalogue, self.encoder, self.scorer.score, narrow)

    @property
    def fields(self) -> list[str]:
        return self.encoder.schema.names

    @property
    def total_rows(self) -> int:
        """The ids of the main table are `range(total_rows)`."""
        return self.encoder.schema.total_rows

    @property
    def tasks(self) -> list[str]:
        return [self.encoder.recipe.label, *self.encoder.recipe.other_labels]

    def predict(self, rows: Rows, task: Task = None) -> NDArray[np.float64]:
        """Each row's rate of the first task, of the one named, or of a blend: {name: weight}."""
        return blended(self.scorer.score(self._encode(rows)), task_shares(self.tasks, task))

    def predict_tasks(self, rows: Rows) -> dict[str, NDArray[np.float64]]:
        """Each task's rates, from one pass."""
        return dict(
            zip(self.tasks, sigmoid(self.scorer.score(self._encode(rows)).by_task.T), strict=True)
        )

    def explain(self, rows: Rows) -> pa.Table:
        """Each row's `score`, its selected `fields`, and the `weights` on their main vectors.

        For each sequence, `items_NAME` are those that got a main row, and `weights_NAME` theirs.
        """
        scores = self.scorer.score(self._encode(rows), explain=True)
        return scores.table(self.encoder.schema, None, self._encode.sequences(rows))

    def select(self, rows: Rows) -> Selected:
        """The first step, which needs no main table. Fetch the main rows of the result's `ids`."""
        block = self._encode(rows)
        if not len(block):
            raise UserError("There are no rows to select fields for.")
        return self.scorer.select(block)

    def score(
        self, selected: Selected, main_rows: ArrayLike, task: Task = None
    ) -> NDArray[np.float64]:
        """The second step: click rates, given one main row for each of `selected.ids`."""
        rows = np.array(main_rows, np.float32, order="C")
        shape = len(selected.ids), self.scorer.method.table_widths["main"]
        if rows.shape != shape and (rows.size or shape[0]):
            raise UserError(f"The main rows must have the shape {shape}, not {rows.shape}.")
        scores = self.scorer.finish(selected, torch.from_numpy(rows.reshape(shape)))
        return blended(scores, task_shares(self.tasks, task))

    def main_rows(self, ids: ArrayLike) -> NDArray[np.float32]:
        """Rows of the main table, such as to fill a remote store."""
        wanted = np.asarray(ids, np.int64).ravel()
        if len(wanted) and not 0 <= wanted.min() <= wanted.max() < self.total_rows:
            raise UserError(f"Ids run from 0 to {self.total_rows - 1}.")
        return self.scorer.tables["main"](wanted).numpy()

    def onnx_inputs(self, rows: Rows) -> dict[str, NDArray]:
        """What the bundle's model.onnx takes for these rows."""
        return graph_inputs(self.encoder.schema, self._encode(rows))

    def recommend(
        self,
        user: object,
        top: int = 10,
        *,
        features: Mapping[str, Any] | None = None,
        include_seen: bool = False,
        candidates: Iterable[object] | Rows | None = None,
        exact: bool = False,
        task: Task = None,
    ) -> pa.Table:
        """The best `item`s for a user, with their `score`s. `features` override stored columns.

        For several users, the table starts with `user` and `rank`. They and the `candidates` are
        ids, or rows with the id's column. A large catalogue is shortlisted, unless `exact`.
        `task` is as for `predict`.
        """
        recommender = self.recommender.by(task_shares(self.tasks, task))
        among = None if candidates is None else recommender.candidates(candidates)
        ranking = Ranking(recommender, top, features or {}, include_seen, among, exact)
        if isinstance(user, Iterable | pa.Table) and not isinstance(user, str | bytes):
            return pa.concat_tables(ranking(recommender.users(user)))
        return next(ranking(recommender.users([user]))).select(["item", "score"])

    def knows(self, user: object) -> bool:
        """Whether the user has training rows, and so stored features."""
        return bool(self.recommender.users([user]).places[0] >= 0)

    @property
    def recommender(self) -> Recommender:
        if self._recommender is None:
            raise UserError(
                f"{self._bundle} holds no users and items. Export it again, with "
                "--catalogue, where the training data is."
            )
        return self._recommender


def _no_main_table(ids: NDArray[np.int64]) -> Tensor:
    raise UserError("This predictor has no main table: call select, and then score.")
