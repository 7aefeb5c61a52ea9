"""OptFS (Lyu et al., WWW 2023): a gate for each feature value, not for each field."""

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from aefs_rec.config.model import ModelConfig
from aefs_rec.embedding.lookup import Batch
from aefs_rec.embedding.vectors import Vectors
from aefs_rec.errors import UserError
from aefs_rec.features.schema import Schema
from aefs_rec.selection.base import Choice, Method
from aefs_rec.selection.gating import refuse_budget

SEARCH_EPOCHS = 20
FIRST_LOGIT = 0.5
OPEN_GATE = 1 / torch.tensor(FIRST_LOGIT).sigmoid().item()


class OptFSSearch(Method):
    """The gates are dense weights, on every rank, since the penalty moves all at every step."""

    sharpness: Tensor

    def __init__(self, schema: Schema, config: ModelConfig) -> None:
        super().__init__(schema, config)
        refuse_budget(config)
        if config.pinned:
            raise UserError("optfs selects values, not fields, so model.pinned does not apply.")
        self.logits = nn.Parameter(torch.full((schema.total_rows,), FIRST_LOGIT))
        self.register_buffer("sharpness", torch.ones(()))
        self._gated = False

    def gate_rows(self, rows: Tensor, ids: NDArray[np.int64]) -> Tensor:
        if self.training:
            last = (self.config.search_epochs or SEARCH_EPOCHS) - 1
            epoch = min(self.clock.step // self.clock.steps_per_epoch, last)
            self.sharpness.fill_(self.config.optfs_sharpness ** (epoch / max(last, 1)))
        self._gated = True
        logits = self.logits[torch.from_numpy(ids).to(rows.device)]
        return rows * (OPEN_GATE * (self.sharpness * logits).sigmoid()).unsqueeze(1)

    def forward(
        self, batch: Batch, choice: Choice, main: Vectors, aux: Tensor | None
    ) -> tuple[Tensor, Tensor | None]:
        if not self._gated:
            raise UserError("This is the search stage of an optfs run. Use the folder above it.")
        logits = self.predict([main])
        if not self.training:
            return logits, None
        assert self.config.optfs_penalty is not None
        open_gates = (self.sharpness * self.logits).sigmoid().sum()
        return logits, len(batch) * self.config.optfs_penalty * open_gates

    def kept(self) -> Tensor:
        """[rows of all tables]"""
        return self.logits > 0


class OptFSRetraining(Method):
    """The frozen gates are folded into the table, so scoring needs none of this."""

    kept: Tensor | None

    def __init__(self, schema: Schema, config: ModelConfig) -> None:
        super().__init__(schema, config)
        self.register_buffer("kept", None, persistent=False)

    def gate_rows(self, rows: Tensor, ids: NDArray[np.int64]) -> Tensor:
        """A dropped value's row gets no gradient, and so stays zero."""
        if self.kept is None:
            return rows
        return rows * self.kept[torch.from_numpy(ids).to(rows.device)].unsqueeze(1)
