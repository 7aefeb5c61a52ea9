"""AEFS: with our gain controller, and as published."""

from typing import Self, cast

import torch
from torch import Tensor, nn

from aefs_rec.backbones import build_backbone
from aefs_rec.backbones.layers import BatchNorm, Shape, xavier_linear
from aefs_rec.config.model import ModelConfig
from aefs_rec.embedding.layout import ways_for
from aefs_rec.embedding.lookup import Batch
from aefs_rec.embedding.vectors import DenseVectors, Vectors
from aefs_rec.features.schema import ITEM_NAMES, USER_NAMES, Schema, fold
from aefs_rec.selection.base import Choice, Prediction, summed_log_loss
from aefs_rec.selection.controls import Static
from aefs_rec.selection.gating import CONTROLLERS, Pretrained
from aefs_rec.selection.top_k import TopK

HIDDEN = 64
EXPLORATION = 0.1
"""Without fill, a field that is always skipped would never reach the backbone again."""
GAIN_CLIP = 20.0
KEY_WEIGHT = 16.0
"""On the gain of the user's and the item's ids. Their coarser attributes learn sooner, and would
look so much more useful that the ids never got their turn."""
# The controller shares the backbone's learning rate but must learn sooner, from small rows.
INPUT_SCALE, OUTPUT_SCALE = 10.0, 10.0


class Adaptive(Static):
    """The default AEFS: a controller predicts, from the auxiliary rows, each main row's gain.

    Learns each sample's departure from the static ranking, as a logarithm of a ratio.
    """

    advice = "aefs"
    weights: Tensor

    def __init__(self, schema: Schema, config: ModelConfig) -> None:
        super().__init__(schema, config, aux=True)
        self.ways = ways_for(config.wide_share)
        keys = [fold(name) in (*USER_NAMES, *ITEM_NAMES) for name in schema.names]
        self.register_buffer("weights", torch.where(torch.tensor(keys), KEY_WEIGHT, 1.0), False)
        output = xavier_linear(HIDDEN, len(schema))
        nn.init.zeros_(output.weight)
        self.controller = nn.Sequential(
            nn.Flatten(), xavier_linear(len(schema) * config.aux_dim, HIDDEN), nn.ReLU(), output
        )

    @property
    def measuring(self) -> bool:
        return self.probing

    def choose(self, batch: Batch, aux: Tensor | None) -> Choice:
        assert aux is not None
        with torch.set_grad_enabled(self.measuring):
            departures = self.departures(aux)
        worth = self.mean_gain.log() + departures.detach()
        exploration = 0.0 if self.config.fill else EXPLORATION
        return Choice(self.draw(worth, batch, exploration), departures, aux)

    def departures(self, aux: Tensor) -> Tensor:
        # Where the backbone trains the auxiliary rows, the controller only reads them.
        rows = (aux.detach() if self.config.fill else aux).flatten(1)
        first, second = (cast(nn.Linear, self.controller[at]) for at in (1, 3))
        # The products apply the scales for free.
        hidden = first.bias.addmm(rows, first.weight.T, alpha=INPUT_SCALE).relu_()
        return second.bias.addmm(hidden, second.weight.T, beta=OUTPUT_SCALE, alpha=OUTPUT_SCALE)

    def fixed_choice(self) -> None:
        return None

    def learn(self, choice: Choice, gains: Tensor) -> Tensor:
        assert choice.scores is not None and choice.mask is not None
        super().learn(choice, gains := gains * self.weights)
        ratios = (gains / self.mean_gain).clamp(max=GAIN_CLIP)
        # Poisson regression: its optimum is the mean gain, which is what a choice should weigh.
        return (choice.scores.exp().clamp(max=GAIN_CLIP) - ratios) * choice.mask


class Published(Pretrained):
    """AEFS as published (Hu et al., "Adaptive Early Feature Selection", Algorithm 1).

    An auxiliary model scores the fields, and is pulled towards the main one by two losses.

    Where the paper is silent this follows the authors' code: a field keeps its position, skipped
    slots count in the normalisation, and the alignment losses move only the auxiliary side.
    """

    keeps_share, advice = True, "aefs"

    def __init__(self, schema: Schema, config: ModelConfig) -> None:
        super().__init__(schema, config, aux=True)
        fields, width = len(schema), config.aux_dim
        self.quota = TopK(schema, config)
        self.controller = CONTROLLERS[config.controller](fields, width, config.dropout)
        self.aux_backbone = build_backbone(
            config.aux_backbone or config.backbone,
            Shape(fields, (width,), tasks=self.tasks),
            config,
        )
        self.widen = xavier_linear(width, config.dim)
        self.aux_norm = BatchNorm(width) if config.batch_norm else nn.Identity()
        self.main_norm = BatchNorm(config.dim) if config.batch_norm else nn.Identity()

    def choose(self, batch: Batch, aux: Tensor | None) -> Choice:
        assert aux is not None
        aux = self.aux_norm(aux)
        if not self.controller_active():
            return Choice(None, aux=aux)
        scores = self.controller(aux, self.trained_steps)
        mask = self.quota(scores.detach(), batch)
        return Choice(mask, self.selected_weights(scores, mask), aux)

    def forward(self, batch: Batch, choice: Choice, main: Vectors) -> Prediction:
        assert choice.aux is not None
        narrow: Vectors = DenseVectors(choice.aux)
        if self.config.batch_norm:
            main = DenseVectors(self.main_norm(main.dense()))
        if choice.scores is not None:
            main, narrow = main.scaled(choice.scores), narrow.scaled(choice.scores)
        logits = self.predict([main])
        if not self.training:
            return logits, None
        aux_logits = self.aux_backbone([narrow]).float() + self.prior
        errors = (self.widen(narrow.dense()) - main.dense().detach()).square().mean(2)
        if choice.mask is None:
            embedding_error = errors.mean(1).sum()
        else:
            embedding_error = (errors * choice.mask).sum() / self.quota.k
        prediction_error = (aux_logits.sigmoid() - logits.detach().sigmoid()).square().sum()
        return logits, (
            summed_log_loss(aux_logits, batch)
            + self.config.embedding_alignment * embedding_error
            + self.config.prediction_alignment * prediction_error
        )

    def explain(self, batch: Batch, choice: Choice, main: Vectors) -> Tensor:
        assert choice.scores is not None
        return choice.scores * super().explain(batch, choice, main)

    def for_export(self) -> Self:
        for name in ("aux_backbone", "widen"):
            setattr(self, name, None)
        return self
