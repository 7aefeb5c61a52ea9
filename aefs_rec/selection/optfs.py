"""OptFS (Lyu et al., WWW 2023): a gate for each feature value, not for each field."""

from typing import Any, NoReturn

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from aefs_rec.config.model import ModelConfig
from aefs_rec.config.run import Config
from aefs_rec.embedding.lookup import Batch, Lookup
from aefs_rec.embedding.vectors import Vectors
from aefs_rec.errors import UserError
from aefs_rec.features.schema import Schema
from aefs_rec.selection.base import (
    Choice,
    Method,
    Outcome,
    Prediction,
    Search,
    SearchRun,
    refuse_budget,
)

SEARCH_EPOCHS = 20
FIRST_LOGIT = 0.5
OPEN_GATE = 1 / torch.tensor(FIRST_LOGIT).sigmoid().item()
EARLY = "early"
"""The run, inside the search's, that repeats its first epochs and stops at the rewinding point."""
NATS_PER_VALUE = 0.4
"""The published penalty, 1e-8, times the training rows of Criteo."""


class OptFSRetraining(Method):
    """The frozen gates are folded into the table, so scoring needs none of this."""

    kept: Tensor | None

    def __init__(self, schema: Schema, config: ModelConfig) -> None:
        super().__init__(schema, config)
        self.register_buffer("kept", None, persistent=False)

    def gate_rows(self, rows: Tensor, lookup: Lookup) -> Tensor:
        """A dropped value's row gets no gradient, and so stays zero."""
        if self.kept is None:
            return rows
        return rows * self.kept[lookup.ids].unsqueeze(1)

    def take_over(self, search: SearchRun, tables: Any) -> None:
        """Rewind to the search's early weights, with its final gates folded in."""
        kept = _kept_values(search)
        if _early_epochs(search.config):
            weights = {"tables.": tables.state(), "dense.backbone.": self.backbone.state_dict()}
            search.read_last(weights, EARLY)
        gates = F.pad(OPEN_GATE * kept, (0, tables.layout.places - len(kept)))
        tables.rewrite("main", lambda ids, rows: rows * gates[ids, None].to(rows.device))
        self.kept = kept.to(self.prior.device)


class OptFSSearch(Search):
    """The gates are dense weights, on every rank, since the penalty moves all at every step."""

    retrained = OptFSRetraining
    sharpness: Tensor

    def __init__(self, schema: Schema, config: ModelConfig) -> None:
        super().__init__(schema, config)
        refuse_budget(config)
        if config.pinned:
            raise UserError("optfs selects values, not fields, so model.pinned does not apply.")
        self.logits = nn.Parameter(torch.full((schema.total_rows,), FIRST_LOGIT))
        self.register_buffer("sharpness", torch.ones(()))

    def gate_rows(self, rows: Tensor, lookup: Lookup) -> Tensor:
        if self.training:
            last = (self.config.search_epochs or SEARCH_EPOCHS) - 1
            epoch = min(self.clock.step // self.clock.steps_per_epoch, last)
            self.sharpness.fill_(self.config.optfs_sharpness ** (epoch / max(last, 1)))
        logits = self.logits[lookup.ids]
        return rows * (OPEN_GATE * (self.sharpness * logits).sigmoid()).unsqueeze(1)

    def forward(self, batch: Batch, choice: Choice, main: Vectors) -> Prediction:
        logits = self.predict([main])
        if not self.training:
            return logits, None
        if self.config.optfs_penalty is None:
            raise UserError("With model.stage search, optfs needs model.optfs_penalty.")
        open_gates = (self.sharpness * self.logits).sigmoid().sum()
        return logits, len(batch) * self.config.optfs_penalty * open_gates

    def for_export(self) -> NoReturn:
        raise UserError("This is the search stage of an optfs run. Use the folder above it.")

    @classmethod
    def schedule(cls, config: Config, train_rows: int) -> Config:
        """The gates close on a schedule, so the search runs to its end; and they must not decay."""
        epochs, penalty = config.model.search_epochs or SEARCH_EPOCHS, config.model.optfs_penalty
        if penalty is None:
            penalty = NATS_PER_VALUE / train_rows
        train = {"epochs": epochs, "patience": 0, "validations_per_epoch": 1, "weight_decay": 0.0}
        model = {"search_epochs": epochs, "optfs_penalty": penalty}
        return config.updated({"model": model, "train": train})

    @classmethod
    def conclude(cls, run: SearchRun, seconds: float) -> Outcome:
        if epochs := _early_epochs(run.config):
            run.repeat(EARLY, run.config.updated({"train": {"epochs": epochs}}))
        share = _kept_values(run).float().mean().item()
        return Outcome(seconds, run.schema.names, kept_values=share)


def _kept_values(search: SearchRun) -> Tensor:
    """[ids], a mask."""
    method = OptFSSearch(search.schema, search.config.model)
    search.read_last({"dense.": method.state_dict()})
    return method.logits > 0


def _early_epochs(search: Config) -> int:
    return min(search.model.optfs_rewind_epoch, search.train.epochs - 1)
