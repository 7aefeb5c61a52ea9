"""DeepFM (Guo et al., 2017), without a first-order term, as the AEFS authors use it."""

from torch import Tensor

from aefs_rec.backbones.layers import Parts, pairwise_products
from aefs_rec.backbones.mlp import MLP


class DeepFM(MLP):
    def forward(self, parts: Parts) -> Tensor:
        return super().forward(parts) + pairwise_products(parts)
