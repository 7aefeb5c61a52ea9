"""The factorization machine (Rendle, 2010)."""

from torch import Tensor, nn

from aefs_rec.backbones.layers import FieldLinear, Parts, Shape, pairwise_products
from aefs_rec.config.model import ModelConfig


class FM(nn.Module):
    """The first-order term is read off the embeddings, so it needs no table of its own."""

    def __init__(self, shape: Shape, config: ModelConfig) -> None:
        super().__init__()
        self.first_order = FieldLinear(shape, 1)

    def forward(self, parts: Parts) -> Tensor:
        return self.first_order(parts).squeeze(1) + pairwise_products(parts)
