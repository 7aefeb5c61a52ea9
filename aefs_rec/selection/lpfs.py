"""LPFS++ (Guo et al., 2022), as in the ERASE benchmark: a smoothed L0 gate on each field."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from aefs_rec.config.model import ModelConfig
from aefs_rec.embedding.batch import Batch
from aefs_rec.embedding.vectors import Vectors
from aefs_rec.features.schema import Schema
from aefs_rec.selection.method import Choice
from aefs_rec.selection.search import FieldSearch, Validation

FIRST_EPSILON, DECAY, DECAY_INTERVAL = 0.1, 0.9978, 100


class LPFSSearch(FieldSearch):
    epsilon: Tensor

    def __init__(self, schema: Schema, config: ModelConfig) -> None:
        super().__init__(schema, config)
        self.strengths = nn.Parameter(torch.ones(self.fields))
        self.register_buffer("epsilon", torch.tensor(FIRST_EPSILON))

    def gates(self) -> Tensor:
        x, epsilon = self.strengths, self.epsilon
        return x * x.abs() / (x.square() + epsilon) + 10 * epsilon.sqrt() * x.atan()

    def forward(
        self, batch: Batch, choice: Choice, main: Vectors, aux: Tensor | None
    ) -> tuple[Tensor, Tensor | None]:
        if self.training:
            epoch, step = divmod(self.clock.step, self.clock.steps_per_epoch)
            decays = epoch * math.ceil(self.clock.steps_per_epoch / DECAY_INTERVAL)
            decays += step // DECAY_INTERVAL + 1
            self.epsilon.fill_(max(FIRST_EPSILON * DECAY**decays, 1e-30))
        return self.predict([main.scaled(self.gates().expand(len(batch), -1))]), None

    @torch.no_grad()
    def after_update(self, learning_rate: float) -> None:
        shrinkage = self.config.lpfs_penalty * learning_rate
        self.strengths.copy_(F.softshrink(self.strengths, shrinkage))

    def importance(self, validation: Validation) -> Tensor:
        return self.strengths.detach()
