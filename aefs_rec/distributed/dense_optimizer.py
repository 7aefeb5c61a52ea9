"""Adam for the replicated weights: one buffer, one all-reduce and one kernel a step."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.optim.adam import adam

from aefs_rec.config.training import TrainConfig
from aefs_rec.distributed.world import World


def take_gradient(leaf: Tensor) -> Tensor:
    """The gradient of the last backward pass, zero if it did not reach the leaf."""
    gradient, leaf.grad = leaf.grad, None
    return torch.zeros_like(leaf) if gradient is None else gradient


def averaging_rate(averaging: float, step: int) -> float:
    """A young average forgets faster, or it would be mostly the initial weights."""
    return 1 - min(averaging, step / (step + 9))


class DenseOptimizer:
    """Also keeps the running average of the weights that scores rows."""

    def __init__(self, module: nn.Module, config: TrainConfig, world: World) -> None:
        self._parameters = list(module.parameters())
        self._config, self._world = config, world
        self.rate = config.learning_rate
        # Matrix products and fused kernels are fastest on weights that start at whole 16 bytes.
        self._sizes = [weight.numel() for weight in self._parameters]
        self._spans = [size + -size % 4 for size in self._sizes]
        self._weights, self._average, mean, square = (
            torch.zeros(sum(self._spans), device=world.device) for _ in range(4)
        )
        for weight, view in zip(self._parameters, self._unpadded(self._weights), strict=True):
            weight.data = view.view_as(weight).copy_(weight.detach())
        self._average.copy_(self._weights)
        self._flat_state = {"average": self._average, "exp_avg": mean, "exp_avg_sq": square}
        self._moments, self._steps = (mean, square), self._weights.new_zeros(())
        zeros = self._weights.new_zeros(max(self._spans))
        self._no_gradient = [zeros[:span] for span in self._spans]
        self._gaps = [[zeros[: -size % 4]] * (size % 4 > 0) for size in self._sizes]
        self._gradient = self._weights.new_empty(0)

    def state(self) -> dict[str, Tensor]:
        """A copy, without the padding between the weights."""
        return {"step": self._steps.clone()} | {
            name: torch.cat(self._unpadded(flat)) for name, flat in self._flat_state.items()
        }

    def load(self, state: dict[str, Tensor]) -> None:
        self._steps.copy_(state["step"])
        for name, flat in self._flat_state.items():
            stored = state[name].split(self._sizes)
            for view, values in zip(self._unpadded(flat), stored, strict=True):
                view.copy_(values)

    def reduce(self, figures: list[Tensor]) -> Tensor:
        """Sum the gradients over the ranks, and with them some figures, which are returned flat."""
        pieces = []
        for weight, none, gap in zip(self._parameters, self._no_gradient, self._gaps, strict=True):
            pieces += [none] if weight.grad is None else [weight.grad.reshape(-1), *gap]
            weight.grad = None
        buffer = torch.cat([*pieces, *(one if one.dim() else one.view(1) for one in figures)])
        if self._world.size > 1:
            dist.all_reduce(buffer)
        self._gradient = buffer[: len(self._weights)]
        return buffer[len(self._weights) :]

    def step(self, halted: Tensor | None = None) -> None:
        """Nothing changes if `halted`, a float on the device, is 1."""
        config, (mean, square) = self._config, self._moments
        rows = config.batch_size or 1  # gradients are sums; this puts them on the scale of a mean
        adam(
            [self._weights], [self._gradient], [mean], [square], [], [self._steps],
            fused=True, found_inf=halted, amsgrad=False, maximize=False, beta1=0.9, beta2=0.999,
            lr=self.rate, eps=1e-8 * rows, weight_decay=config.weight_decay * rows,
        )  # fmt: skip

    def average(self, step: int, halted: Tensor) -> None:
        if self._config.averaging:
            rate = averaging_rate(self._config.averaging, step)
            self._average.lerp_(self._weights, torch.rsub(halted, rate, alpha=rate))

    def _unpadded(self, flat: Tensor) -> list[Tensor]:
        spans = flat.split(self._spans)
        return [span[:size] for span, size in zip(spans, self._sizes, strict=True)]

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
