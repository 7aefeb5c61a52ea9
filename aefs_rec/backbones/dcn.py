"""The Deep & Cross Network (Wang et al., 2017)."""

import torch
from torch import Tensor, nn

from aefs_rec.backbones.layers import FieldLinear, Parts, Shape, Tower
from aefs_rec.config.model import ModelConfig


class DCN(nn.Module):
    """A cross layer is x' = x0 (w . x) + b + x, so every x is a multiple of x0 plus a constant.

    Only that multiple is tracked, and it needs only each w . x0. The constant reaches later layers
    through one dot product each, which is learned directly, as the bias of w . x0.
    """

    def __init__(self, shape: Shape, config: ModelConfig) -> None:
        super().__init__()
        self.sizes = [config.hidden[0], config.interaction_layers + 1]
        self.first = FieldLinear(shape, sum(self.sizes))
        self.tower = Tower(config)

    def forward(self, parts: Parts) -> Tensor:
        hidden, crossed = self.first(parts).split(self.sizes, 1)
        constants = self.first.bias[self.sizes[0] :]
        *products, output = (crossed - constants).unbind(1)
        multiple = torch.ones_like(output)
        for product, constant in zip(products, constants[:-1], strict=True):
            multiple = multiple + multiple * product + constant
        return self.tower(hidden) + multiple * output + constants[-1]
