"""AutoField (Wang et al., WWW 2022): each field has a logit for keeping and one for dropping it."""

import torch
from torch import Tensor, nn

from aefs_rec.config.model import ModelConfig
from aefs_rec.embedding.batch import Batch
from aefs_rec.embedding.vectors import Vectors
from aefs_rec.features.schema import Schema
from aefs_rec.selection.method import Choice
from aefs_rec.selection.noise import uniform_noise
from aefs_rec.selection.search import FieldSearch, Validation


class AutoFieldSearch(FieldSearch):
    temperature: Tensor

    def __init__(self, schema: Schema, config: ModelConfig) -> None:
        super().__init__(schema, config)
        self.logits = nn.ParameterDict(
            {choice: torch.full((self.fields,), 0.5) for choice in ("keep", "drop")}
        )
        self.register_buffer("temperature", torch.ones(()))

    @property
    def selector(self) -> nn.Module:
        return self.logits

    def gates(self) -> Tensor:
        """[fields]. In training, all rows of a step share one draw, on all ranks."""
        preference = self.logits["keep"] - self.logits["drop"]
        if self.training:
            self.temperature.fill_(max(0.01, 1 - 0.00005 * self.clock.step))
            step = torch.tensor([self.clock.step], device=preference.device)
            # The difference of two Gumbel noises is the logit of a uniform one.
            preference = preference + uniform_noise(step, self.fields, self.clock.seed)[0].logit()
        return (preference / self.temperature).sigmoid()

    def forward(
        self, batch: Batch, choice: Choice, main: Vectors, aux: Tensor | None
    ) -> tuple[Tensor, Tensor | None]:
        return self.predict([main.scaled(self.gates().expand(len(batch), -1))]), None

    def importance(self, validation: Validation) -> Tensor:
        return self.logits["keep"].detach()
