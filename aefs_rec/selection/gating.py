"""AdaFS and MvFS, which weigh each sample's fields after the lookup, and their controllers."""

from typing import cast

import torch
from torch import Tensor, nn

from aefs_rec.backbones.layers import BatchNorm, xavier_linear
from aefs_rec.config.model import ModelConfig
from aefs_rec.embedding.lookup import Batch
from aefs_rec.embedding.vectors import DenseVectors, Vectors
from aefs_rec.features.schema import Schema
from aefs_rec.selection.base import Choice, Method, Prediction, refuse_budget
from aefs_rec.selection.top_k import TopK


def _scorer(inputs: int, fields: int, dropout: float) -> nn.Sequential:
    return nn.Sequential(
        nn.Flatten(),
        xavier_linear(inputs, fields),
        BatchNorm(fields),
        nn.ReLU(),
        nn.Dropout(dropout),
        nn.Softmax(dim=1),
    )


class AdaFSController(nn.Module):
    """Lin et al., 2022. Its scores sum to 1."""

    def __init__(self, fields: int, width: int, dropout: float) -> None:
        super().__init__()
        self.scorer = _scorer(fields * width, fields, dropout)

    def forward(self, embeddings: Tensor, step: Tensor) -> Tensor:
        return self.scorer(embeddings)


class MvFSController(nn.Module):
    """Lee et al., 2023: a mixture of views, through a gate that sharpens with the step."""

    def __init__(self, fields: int, width: int, dropout: float, views: int = 4) -> None:
        super().__init__()
        self.views = nn.ModuleList(_scorer(fields * width, fields, 0.0) for _ in range(views))
        self.mixer = xavier_linear(views * fields, views)

    def forward(self, embeddings: Tensor, step: Tensor) -> Tensor:
        views = torch.stack([view(embeddings) for view in self.views], 1)
        shares = self.mixer(views.flatten(1)).sigmoid()
        importance = (views * shares.unsqueeze(2)).sum(1)
        sharpness = (1 + 0.001 * step).clamp(max=5)
        return 0.5 * (1 + torch.tanh(sharpness * (importance - 0.1)))


CONTROLLERS = {"adafs": AdaFSController, "mvfs": MvFSController}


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
        return 0 if self.clock.inherited else min(wanted, self.clock.total_steps // 2)

    def controller_active(self) -> bool:
        """Also brings `trained_steps` up to the clock."""
        if self.training:
            self.trained_steps.fill_(max(self.clock.age - self.warmup_steps, 0))
        return not self.training or self.clock.step >= self.warmup_steps

    def selected_weights(self, scores: Tensor, mask: Tensor) -> Tensor:
        weights = scores * mask
        return weights / weights.sum(1, keepdim=True) if self.config.reweight else weights


class SoftAdaFS(Pretrained):
    """AdaFS (Lin et al., KDD 2022): a controller weighs each sample's fields, after the lookup."""

    def __init__(self, schema: Schema, config: ModelConfig) -> None:
        super().__init__(schema, config)
        self.norm = BatchNorm(config.dim)
        self.controller = AdaFSController(len(schema), config.dim, config.dropout)
        # Scores start nearly even. At the usual scale they are a random function of all fields,
        # which the network learns to read, so that a useless field's weight carries the signal.
        scores = cast(BatchNorm, self.controller.scorer[2])
        nn.init.constant_(scores.weight, 0.125)
        nn.init.ones_(scores.bias)

    @property
    def selector(self) -> nn.Module:
        return self.controller

    def gates(self, batch: Batch, embeddings: Tensor) -> Tensor:
        return self.controller(embeddings, self.trained_steps)

    def forward(self, batch: Batch, choice: Choice, main: Vectors) -> Prediction:
        vectors = DenseVectors(self.norm(main.dense()))
        if self.controller_active():
            vectors = vectors.scaled(self.gates(batch, vectors.values))
        return self.predict([vectors]), None

    def explain(self, batch: Batch, choice: Choice, main: Vectors) -> Tensor:
        weights = self.gates(batch, self.norm(main.dense()))
        return weights.where(weights > 0, torch.nan)  # it selects by weights of zero


class HardAdaFS(SoftAdaFS):
    """Only the k highest scores stay."""

    keeps_share = True

    def __init__(self, schema: Schema, config: ModelConfig) -> None:
        super().__init__(schema, config)
        self.quota = TopK(schema, config)

    def gates(self, batch: Batch, embeddings: Tensor) -> Tensor:
        scores = super().gates(batch, embeddings).float()
        weights = self.selected_weights(scores, self.quota(scores.detach(), batch))
        # Straight through: top-k's own gradient never says that a skipped field would have helped.
        return weights.detach() + (scores - scores.detach()) if self.training else weights


VIEWS = 5


class MvFS(Pretrained):
    """MvFS (Lee et al., CIKM 2023): several views weigh each sample's fields, after the lookup."""

    def __init__(self, schema: Schema, config: ModelConfig) -> None:
        super().__init__(schema, config)
        self.controller = MvFSController(len(schema), config.dim, config.dropout, VIEWS)

    def forward(self, batch: Batch, choice: Choice, main: Vectors) -> Prediction:
        if self.controller_active():
            embeddings = main.dense()
            main = DenseVectors(embeddings).scaled(self.controller(embeddings, self.trained_steps))
        return self.predict([main]), None

    def explain(self, batch: Batch, choice: Choice, main: Vectors) -> Tensor:
        return self.controller(main.dense(), self.trained_steps)
