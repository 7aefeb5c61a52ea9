"""The layers that backbones share."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise

import torch
from torch import Tensor, nn

from aefs_rec.config.model import ModelConfig
from aefs_rec.embedding.vectors import Vectors
from aefs_rec.ranks import sum_over_ranks

FULL_PAIRS = 16
"""Up to this many pairs of fields count in full; more share that weight."""

Parts = Sequence[Vectors]
"""A backbone's input. A field's embedding is its vectors in all parts, end to end."""


@dataclass(frozen=True)
class Shape:
    fields: int
    widths: tuple[int, ...]
    """One for each part."""
    scaled_for: int | None = None
    """The number of fields that the model began with, if it has since gained or lost some."""
    tasks: int = 1
    """With several, a backbone gives [samples, tasks] logits."""

    @property
    def width(self) -> int:
        return sum(self.widths)

    @property
    def size(self) -> int:
        return self.fields * self.width


def dense(parts: Parts) -> Tensor:
    """[samples, fields, width]"""
    return torch.cat([part.dense() for part in parts], 2) if len(parts) > 1 else parts[0].dense()


def add_pair_products(logits: Tensor, parts: Parts, scaled_for: int | None = None) -> Tensor:
    """Adds the sum of the dot products of all pairs of fields, times a constant, to each logit.

    The constant only rescales the embeddings. Without it the sum's spread grows with the fields,
    and a table rate that suits 8 of them ruins a model of 39.
    """
    if logits.dim() == 2:
        zeros = logits.new_zeros(logits.shape[0])
        return logits + add_pair_products(zeros, parts, scaled_for).unsqueeze(1)
    scale = FULL_PAIRS / max(math.comb(scaled_for or parts[0].fields, 2), FULL_PAIRS)
    for part in parts:
        logits = part.pair_products(scale, logits)
    return logits


class FieldLinear(nn.Module):
    """A linear layer over all embeddings, which never has to lay them side by side."""

    def __init__(self, shape: Shape, outputs: int) -> None:
        super().__init__()
        bound = (6 / (shape.size + outputs)) ** 0.5
        self.weights = nn.ParameterList(
            torch.empty(shape.fields, width, outputs).uniform_(-bound, bound)
            for width in shape.widths
        )
        self.bias = nn.Parameter(torch.zeros(outputs))

    def forward(self, parts: Parts) -> Tensor:
        """[samples, outputs]"""
        total: Tensor = self.bias
        for part, weight in zip(parts, self.weights, strict=True):
            total = part.linear(weight, total)
        return total


class BatchNorm(nn.Module):
    """Normalises the last dimension over all ranks' rows; PyTorch's does that on CUDA only."""

    mean: Tensor
    variance: Tensor
    batches: Tensor

    def __init__(self, channels: int) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.ones(channels))
        self.bias = nn.Parameter(torch.zeros(channels))
        self.register_buffer("mean", torch.zeros(channels))
        self.register_buffer("variance", torch.ones(channels))
        self.register_buffer("batches", torch.zeros(()))

    def forward(self, values: Tensor) -> Tensor:
        mean, variance = self._measure(values) if self.training else (self.mean, self.variance)
        scale = self.weight * torch.rsqrt(variance + 1e-5)
        return torch.addcmul(self.bias - mean * scale, values, scale)

    def _measure(self, values: Tensor) -> tuple[Tensor, Tensor]:
        rows = values.flatten(0, -2).float()
        totals = sum_over_ranks(torch.cat([rows.sum(0), rows.new_full((1,), len(rows))]))
        count = totals[-1].detach()
        mean = totals[:-1] / count
        variance = sum_over_ranks((rows - mean).square().sum(0)) / count
        with torch.no_grad():
            # The first batches replace the initial statistics, which are far from an embedding's.
            rate = self.batches.add_(1).reciprocal().clamp(min=0.1)
            self.mean.lerp_(mean, rate)
            self.variance.lerp_(variance, rate)
        return mean, variance


def xavier_linear(inputs: int, outputs: int) -> nn.Linear:
    layer = nn.Linear(inputs, outputs)
    nn.init.xavier_uniform_(layer.weight)
    nn.init.zeros_(layer.bias)
    return layer


class Tower(nn.Sequential):
    """An MLP after its first linear layer: [samples, hidden[0]] to [samples]."""

    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        for inputs, outputs in pairwise((*config.hidden, 1)):
            if config.batch_norm:
                self.append(BatchNorm(inputs))
            self.append(nn.ReLU())
            if config.dropout:
                self.append(nn.Dropout(config.dropout))
            self.append(xavier_linear(inputs, outputs))
        self.append(nn.Flatten(0))


class Towers(nn.Module):
    """A `Tower` for each task: [samples, `bottom_width`] to [samples, tasks].

    They share one first layer, or each gates its own mixture of several, as in MMoE (Ma et al.,
    2018). The input holds those experts side by side, and then the gates' logits.
    """

    def __init__(self, tasks: int, config: ModelConfig) -> None:
        super().__init__()
        self.experts = config.experts if config.multi_task == "mmoe" else 1
        self.width = config.hidden[0]
        self.tasks = nn.ModuleList(Tower(config) for _ in range(tasks))

    def forward(self, bottom: Tensor) -> Tensor:
        inputs: Sequence[Tensor] = [bottom] * len(self.tasks)
        if self.experts > 1:
            experts, gates = bottom.split(
                [self.experts * self.width, self.experts * len(self.tasks)], 1
            )
            gates = gates.unflatten(1, (-1, self.experts)).softmax(2)
            inputs = (gates @ experts.relu().unflatten(1, (self.experts, -1))).unbind(1)
        return torch.stack([tower(own) for tower, own in zip(self.tasks, inputs, strict=True)], 1)


def bottom_width(shape: Shape, config: ModelConfig) -> int:
    """Of the first linear layer's output, which `towers` takes."""
    mixes = shape.tasks > 1 and config.multi_task == "mmoe"
    return config.experts * (config.hidden[0] + shape.tasks) if mixes else config.hidden[0]


def towers(shape: Shape, config: ModelConfig) -> nn.Module:
    return Tower(config) if shape.tasks == 1 else Towers(shape.tasks, config)
