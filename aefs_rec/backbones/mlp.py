"""A multilayer perceptron over all embeddings."""

from torch import Tensor, nn

from aefs_rec.backbones.layers import FieldLinear, Parts, Shape, Tower
from aefs_rec.config.model import ModelConfig


class MLP(nn.Module):
    def __init__(self, shape: Shape, config: ModelConfig) -> None:
        super().__init__()
        self.first = FieldLinear(shape, config.hidden[0])
        self.tower = Tower(config)

    def forward(self, parts: Parts) -> Tensor:
        return self.tower(self.first(parts))
