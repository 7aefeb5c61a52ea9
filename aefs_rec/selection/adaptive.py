"""The default AEFS: a controller predicts, from the auxiliary rows, each main row's gain."""

import torch
from torch import Tensor, nn

from aefs_rec.backbones.layers import xavier_linear
from aefs_rec.config.model import ModelConfig
from aefs_rec.embedding.batch import Batch
from aefs_rec.features.schema import Schema
from aefs_rec.selection.method import Choice, Method
from aefs_rec.selection.published import Published
from aefs_rec.selection.static import Static

HIDDEN = 64
EXPLORATION = 0.1
GAIN_CLIP = 20.0
# The controller shares the backbone's learning rate but must learn sooner, from small rows.
INPUT_SCALE, OUTPUT_SCALE = 10.0, 10.0


class Adaptive(Static):
    """Learns each sample's departure from the static ranking, as a logarithm of a ratio."""

    def __init__(self, schema: Schema, config: ModelConfig) -> None:
        super().__init__(schema, config, aux=True)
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
        # Where the backbone trains the auxiliary rows, the controller only reads them.
        aux = aux.detach() if self.config.fill else aux
        with torch.set_grad_enabled(self.measuring):
            departures = self.controller(aux * INPUT_SCALE) * OUTPUT_SCALE
        worth = self.mean_gain.log() + departures.detach()
        return Choice(self.draw(worth, batch, EXPLORATION), departures)

    def learn(self, choice: Choice, gains: Tensor) -> Tensor:
        assert choice.scores is not None and choice.mask is not None
        super().learn(choice, gains)
        ratios = (gains / self.mean_gain).clamp(max=GAIN_CLIP)
        # Poisson regression: its optimum is the mean gain, which is what a choice should weigh.
        return (choice.scores.exp().clamp(max=GAIN_CLIP) - ratios) * choice.mask


def with_controller(schema: Schema, config: ModelConfig) -> Method:
    """AEFS with our controller, or as published."""
    return (Adaptive if config.controller == "gain" else Published)(schema, config)
