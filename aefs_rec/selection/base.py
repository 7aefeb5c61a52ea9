"""What every method is, and the simplest one: `none`, which looks up all fields."""

from dataclasses import dataclass

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from torch import Tensor, nn

from aefs_rec.backbones import build_backbone
from aefs_rec.backbones.layers import Parts, Shape
from aefs_rec.config.model import ModelConfig
from aefs_rec.embedding.lookup import Batch
from aefs_rec.embedding.vectors import Vectors
from aefs_rec.features.schema import Schema


@dataclass(frozen=True)
class Clock:
    """Where training stands. Methods keep no counters, so a resumed run needs only this."""

    step: int = 0
    steps_per_epoch: int = 1
    total_steps: int = 1
    seed: int = 0


@dataclass(frozen=True)
class Choice:
    mask: Tensor | None
    """[samples, fields]: what to look up in the main tables. None is everything."""
    scores: Tensor | None = None
    """[samples, fields], for the method's own use."""
    aux: Tensor | None = None
    """The auxiliary vectors, if the method changed them in choosing."""


def summed_log_loss(logits: Tensor, batch: Batch) -> Tensor:
    assert batch.labels is not None
    return F.binary_cross_entropy_with_logits(logits, batch.labels, batch.weights, reduction="sum")


class Method(nn.Module):
    """The whole model but its tables: chooses fields before the main lookup, and predicts after.

    Losses are sums over the batch, so that they add up over ranks.
    """

    prior: Tensor
    shift: Tensor

    def __init__(
        self, schema: Schema, config: ModelConfig, *, aux: bool = False, fill: bool = False
    ) -> None:
        super().__init__()
        self.config = config
        self.clock = Clock()
        self.table_widths = {"main": config.dim} | ({"aux": config.aux_dim} if aux else {})
        widths = (config.dim, config.aux_dim) if fill else (config.dim,)
        self.backbone = build_backbone(config.backbone, Shape(len(schema), widths), config)
        self.register_buffer("prior", torch.zeros(()))
        self.register_buffer("shift", torch.zeros(()))  # fitted at validation; never in training

    def start_from(self, positive_rate: float) -> None:
        """Make the untrained model predict the base rate."""
        self.prior.fill_(positive_rate).logit_(eps=1e-6)

    @property
    def warmup_steps(self) -> int:
        """Steps before the model is the one that will score rows, and worth validating."""
        return 0

    @property
    def selector(self) -> nn.Module | None:
        """The part, if any, that learns from validation rows and not from training rows."""
        return None

    def trained_weights(self) -> nn.ParameterList:
        """Those that learn from training rows."""
        held_out = set() if self.selector is None else set(self.selector.parameters())
        return nn.ParameterList(weight for weight in self.parameters() if weight not in held_out)

    @property
    def gates_rows(self) -> bool:
        """If so, it needs every id's own row, and no list is summed by its owners."""
        return type(self).gate_rows is not Method.gate_rows

    def gate_rows(self, rows: Tensor, ids: NDArray[np.int64]) -> Tensor:
        """For a method that selects values: the rows of a batch's distinct ids, before pooling."""
        return rows

    def after_update(self, learning_rate: float) -> None:
        """Called after each step of the dense optimizer."""

    def choose(self, batch: Batch, aux: Tensor | None) -> Choice:
        """`aux` is [samples, fields, auxiliary width], if the method has auxiliary tables."""
        return Choice(None)

    def forward(
        self, batch: Batch, choice: Choice, main: Vectors, aux: Tensor | None
    ) -> tuple[Tensor, Tensor | None]:
        """The logits and, in training, any loss of the method's own."""
        return self.predict([main]), None

    def predict(self, parts: Parts) -> Tensor:
        offset = self.prior if self.training else self.prior + self.shift
        return self.backbone(parts).float() + offset
