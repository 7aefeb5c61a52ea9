"""The built-in backbones. Each maps `Parts`, [samples, fields, width], to logits: [samples], or
with several tasks [samples, tasks]."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from aefs_rec.backbones.layers import (
    FieldLinear,
    Parts,
    Shape,
    add_pair_products,
    bottom_width,
    dense,
    towers,
    xavier_linear,
)
from aefs_rec.config.model import ModelConfig


def _as_logits(by_task: Tensor) -> Tensor:
    """Unlike torch's, ONNX's squeeze fails on an axis of several values."""
    return by_task.squeeze(1) if by_task.shape[1] == 1 else by_task


class MLP(nn.Module):
    """A multilayer perceptron over all embeddings."""

    def __init__(self, shape: Shape, config: ModelConfig) -> None:
        super().__init__()
        self.first = FieldLinear(shape, bottom_width(shape, config))
        self.tower = towers(shape, config)

    def forward(self, parts: Parts) -> Tensor:
        return self.tower(self.first(parts))


class FM(nn.Module):
    """The factorization machine (Rendle, 2010).

    The first-order term is read off the embeddings, so it needs no table of its own.
    """

    def __init__(self, shape: Shape, config: ModelConfig) -> None:
        super().__init__()
        self.first_order, self.scaled_for = FieldLinear(shape, shape.tasks), shape.scaled_for

    def forward(self, parts: Parts) -> Tensor:
        return add_pair_products(_as_logits(self.first_order(parts)), parts, self.scaled_for)


class DeepFM(MLP):
    """DeepFM (Guo et al., 2017), without a first-order term, as the AEFS authors use it."""

    def __init__(self, shape: Shape, config: ModelConfig) -> None:
        super().__init__(shape, config)
        self.scaled_for = shape.scaled_for

    def forward(self, parts: Parts) -> Tensor:
        return add_pair_products(super().forward(parts), parts, self.scaled_for)


class DCN(nn.Module):
    """The Deep & Cross Network (Wang et al., 2017).

    A cross layer is x' = x0 (w . x) + b + x, so every x is a multiple of x0 plus a constant.

    Only that multiple is tracked, and it needs only each w . x0. The constant reaches later layers
    through one dot product each, which is learned directly, as the bias of w . x0.
    """

    def __init__(self, shape: Shape, config: ModelConfig) -> None:
        super().__init__()
        self.sizes = [bottom_width(shape, config), config.interaction_layers, shape.tasks]
        self.first = FieldLinear(shape, sum(self.sizes))
        self.tower = towers(shape, config)

    def forward(self, parts: Parts) -> Tensor:
        hidden, crossed, output = self.first(parts).split(self.sizes, 1)
        _, constants, last = self.first.bias.split(self.sizes)
        multiple = torch.ones_like(crossed[:, :1])
        for product, constant in zip((crossed - constants).split(1, 1), constants, strict=True):
            multiple = multiple + multiple * product + constant
        return self.tower(hidden) + _as_logits(multiple * (output - last) + last)


RANK = 64


class DCNv2(MLP):
    """DCN V2 (Wang et al., 2021): low-rank cross layers beside an MLP."""

    def __init__(self, shape: Shape, config: ModelConfig) -> None:
        super().__init__(shape, config)
        self.crosses = nn.ModuleList(
            nn.Sequential(nn.Linear(shape.size, RANK, bias=False), xavier_linear(RANK, shape.size))
            for _ in range(config.interaction_layers)
        )
        self.output = xavier_linear(shape.size, shape.tasks)

    def forward(self, parts: Parts) -> Tensor:
        crossed = first = dense(parts).flatten(1)
        for cross in self.crosses:
            crossed = crossed.addcmul(first, cross(crossed))
        return super().forward(parts) + _as_logits(self.output(crossed))


HEADS = 2
WIDTH = 32


class AutoInt(nn.Module):
    """AutoInt (Song et al., 2019): self-attention between fields."""

    def __init__(self, shape: Shape, config: ModelConfig) -> None:
        super().__init__()
        inputs = [shape.width] + [WIDTH] * (config.interaction_layers - 1)
        # Each layer gives queries, keys, values and the residual at once.
        self.layers = nn.ModuleList(xavier_linear(width, 4 * WIDTH) for width in inputs)
        self.output = xavier_linear(shape.fields * WIDTH, shape.tasks)

    def forward(self, parts: Parts) -> Tensor:
        fields = dense(parts)
        for layer in self.layers:
            heads = layer(fields).unflatten(2, (4, HEADS, WIDTH // HEADS)).permute(2, 0, 3, 1, 4)
            query, key, value, residual = heads.unbind()
            attended = F.scaled_dot_product_attention(query, key, value, scale=1.0)
            fields = F.relu(attended + residual).transpose(1, 2).flatten(2)
        return _as_logits(self.output(fields.flatten(1)))
