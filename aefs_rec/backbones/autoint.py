"""AutoInt (Song et al., 2019): self-attention between fields."""

import torch.nn.functional as F
from torch import Tensor, nn

from aefs_rec.backbones.layers import Parts, Shape, dense, xavier_linear
from aefs_rec.config.model import ModelConfig

HEADS = 2
WIDTH = 32


class AutoInt(nn.Module):
    def __init__(self, shape: Shape, config: ModelConfig) -> None:
        super().__init__()
        inputs = [shape.width] + [WIDTH] * (config.interaction_layers - 1)
        # Each layer gives queries, keys, values and the residual at once.
        self.layers = nn.ModuleList(xavier_linear(width, 4 * WIDTH) for width in inputs)
        self.output = xavier_linear(shape.fields * WIDTH, 1)

    def forward(self, parts: Parts) -> Tensor:
        fields = dense(parts)
        for layer in self.layers:
            heads = layer(fields).unflatten(2, (4, HEADS, WIDTH // HEADS)).permute(2, 0, 3, 1, 4)
            query, key, value, residual = heads.unbind()
            attended = F.scaled_dot_product_attention(query, key, value, scale=1.0)
            fields = F.relu(attended + residual).transpose(1, 2).flatten(2)
        return self.output(fields.flatten(1)).squeeze(1)
