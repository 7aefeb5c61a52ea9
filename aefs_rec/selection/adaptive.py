"""The default AEFS: a controller predicts, from the auxiliary rows, each main row's gain."""

import torch
from torch import Tensor, nn

from aefs_rec.backbones.layers import xavier_linear
from aefs_rec.config.model import ModelConfig
from aefs_rec.embedding.batch import Batch
from aefs_rec.features.schema import Schema
from aefs_rec.selection.at_random import AtRandom
from aefs_rec.selection.method import Choice
from aefs_rec.selection.static import Static

HIDDEN = 32
EXPLORATION = 0.1
GAIN_CLIP = 20.0
# The controller shares the backbone's learning rate but must learn sooner, from small rows.
INPUT_SCALE, OUTPUT_SCALE = 10.0, 3.0


class Adaptive(Static):
    """Learns each sample's departure from the static ranking, as a logarithm of a ratio."""

    probing = AtRandom.probing  # the fields are measured throughout, not only in the warm-up

    def __init__(self, schema: Schema, config: ModelConfig) -> None:
        super().__init__(schema, config, aux=True)
        output = xavier_linear(HIDDEN, len(schema))
        nn.init.zeros_(output.weight)
        self.controller = nn.Sequential(
            nn.Flatten(), xavier_linear(len(schema) * config.aux_dim, HIDDEN), nn.ReLU(), output
        )

    def choose(self, batch: Batch, aux: Tensor | None) -> Choice:
        assert aux is not None
        with torch.set_grad_enabled(self.probing):
            departures = self.controller(aux.detach() * INPUT_SCALE) * OUTPUT_SCALE
        worth = self.mean_gain.log() + departures.detach()
        return Choice(self.draw(worth, batch, EXPLORATION), departures)

    def learn(self, choice: Choice, gains: Tensor) -> Tensor:
        assert choice.scores is not None and choice.mask is not None
        super().learn(choice, gains)
        ratios = (gains / self.mean_gain).clamp(max=GAIN_CLIP)
        # Poisson regression: its optimum is the mean gain, which is what a choice should weigh.
        return (choice.scores.exp().clamp(max=GAIN_CLIP) - ratios) * choice.mask
