"""What AEFS as published shares with the two methods that it builds on, AdaFS and MvFS."""

import torch
from torch import Tensor

from aefs_rec.config.model import ModelConfig
from aefs_rec.errors import UserError
from aefs_rec.features.schema import Schema
from aefs_rec.selection.method import Method


def refuse_budget(config: ModelConfig) -> None:
    if config.budget is not None:
        raise UserError(
            "model.budget is for static, random, and aefs with model.controller gain. "
            "The published methods select by model.keep."
        )


class Pretrained(Method):
    """Trains on all fields for `pretrain_epochs`, and then with a controller."""

    trained_steps: Tensor
    """The controller's. Scoring has no clock, so it is stored with the model."""

    def __init__(self, schema: Schema, config: ModelConfig, *, aux: bool = False) -> None:
        super().__init__(schema, config, aux=aux)
        refuse_budget(config)
        self.register_buffer("trained_steps", torch.zeros(()))

    @property
    def warmup_steps(self) -> int:
        wanted = self.config.pretrain_epochs * self.clock.steps_per_epoch
        return min(wanted, self.clock.total_steps // 2)

    def controller_active(self) -> bool:
        """Also brings `trained_steps` up to the clock."""
        if self.training:
            self.trained_steps.fill_(max(self.clock.step - self.warmup_steps, 0))
        return not self.training or self.clock.step >= self.warmup_steps

    def selected_weights(self, scores: Tensor, mask: Tensor) -> Tensor:
        weights = scores * mask
        return weights / weights.sum(1, keepdim=True) if self.config.reweight else weights
