"""Adam for the replicated weights: one buffer, one all-reduce and one kernel a step."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from aefs_rec.config.training import TrainConfig
from aefs_rec.distributed.world import World


def take_gradient(leaf: Tensor) -> Tensor:
    """The gradient of the last backward pass, zero if it did not reach the leaf."""
    gradient, leaf.grad = leaf.grad, None
    return torch.zeros_like(leaf) if gradient is None else gradient


class DenseOptimizer:
    """Also keeps the running average of the weights that scores rows."""

    def __init__(self, module: nn.Module, config: TrainConfig, world: World) -> None:
        self._parameters = list(module.parameters())
        self._config, self._world = config, world
        self._weights = nn.utils.parameters_to_vector(self._parameters).detach()
        nn.utils.vector_to_parameters(self._weights, self._parameters)  # they become views of it
        self._average = self._weights.clone()
        self._buffer = self._weights.new_empty(0)
        # Gradients are sums over the batch; this puts the settings on the usual scale of a mean.
        rows = config.batch_size or 1
        self._adam = torch.optim.Adam(
            [self._weights],
            lr=config.learning_rate,
            eps=1e-8 * rows,
            weight_decay=config.weight_decay * rows,
            fused=True,
        )
        # Adam would create its state at the first step, too late for a checkpoint to load into.
        self._adam.state[self._weights] = {
            "step": self._weights.new_zeros(()),
            "exp_avg": torch.zeros_like(self._weights),
            "exp_avg_sq": torch.zeros_like(self._weights),
        }

    def state(self) -> dict[str, Any]:
        """In place, so that loading into it restores the optimizer."""
        return {"average": self._average, **self._adam.state[self._weights]}

    def reduce(self, figures: Tensor) -> list[float]:
        """Sum the gradients over the ranks, and with them some figures, which are returned."""
        pieces = [*(take_gradient(weight).reshape(-1) for weight in self._parameters), figures]
        buffer = torch.cat(pieces, out=self._buffer.resize_(len(self._weights) + len(figures)))
        if self._world.size > 1:
            dist.all_reduce(buffer)
        self._weights.grad, totals = buffer.split([len(self._weights), len(figures)])
        return totals.tolist()

    def step(self, index: int) -> None:
        self._adam.step()
        if self._config.averaging:
            # A young average forgets faster, or it would be mostly the initial weights.
            self._average.lerp_(self._weights, 1 - min(self._config.averaging, index / (index + 9)))

    @contextmanager
    def averaged(self) -> Iterator[None]:
        """Within this, the module holds the averaged weights."""
        trained = self._weights.clone()
        if self._config.averaging:
            self._weights.copy_(self._average)
        try:
            yield
        finally:
            self._weights.copy_(trained)
