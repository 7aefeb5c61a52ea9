"""How many fields a sample may have: a fixed number, or what a cost budget allows."""

import math

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from aefs_rec.config.model import ModelConfig
from aefs_rec.embedding.lookup import Batch
from aefs_rec.errors import UserError
from aefs_rec.features.schema import Schema
from aefs_rec.ranks import sum_over_ranks

FINITE = torch.finfo(torch.float32).max


class TopK(nn.Module):
    """From the logarithm of each slot's worth, [samples, fields], to a mask of the k worthiest.

    Of equals, the earlier field wins.
    """

    pins: Tensor
    lowest: Tensor

    def __init__(self, schema: Schema, config: ModelConfig) -> None:
        super().__init__()
        # A field that a warm start adds is selected on top, to learn without displacing another.
        # So is a computed one: skipping it would spare no rows.
        added = {field.name for field in schema.fields if field.added or field.is_computed}
        others = len(schema) - len(added)
        self.k = min(max(1, math.floor(others * config.kept_share + 1e-9)), others) + len(added)
        if unknown := [name for name in config.pinned if name not in schema.names]:
            raise UserError(
                f"model.pinned names {unknown[0]!r}, but the fields are: {', '.join(schema.names)}."
            )
        if len(pinned := {*config.pinned, *added}) > self.k:
            raise UserError(
                f"{len(pinned)} fields are pinned, but model.keep {config.kept_share} "
                f"selects only {self.k} of {len(schema)}. Raise model.keep."
            )
        pins = [math.inf if name in pinned else 0.0 for name in schema.names]
        self.pinned = len(pinned)
        self.register_buffer("pins", torch.tensor(pins), persistent=False)
        # They all differ, since ties take longer.
        self.register_buffer("lowest", -1e6 - torch.arange(len(schema)), persistent=False)

    def forward(self, worth: Tensor, batch: Batch) -> Tensor:
        if batch.has_wide is not None and batch.list_lengths.shape[1]:  # a list costs many rows
            worth = worth - self._ids(batch).clamp(min=1).float().log()
        return self.best(worth, batch.has_wide)

    def best(self, worth: Tensor, allowed: Tensor | None = None) -> Tensor:
        worth = self._pinned(worth)
        if allowed is not None:
            return self._top(worth.where(allowed, self.lowest)) & allowed
        return self._top(worth)

    def _top(self, worth: Tensor) -> Tensor:
        if torch.compiler.is_exporting():  # ONNX's TopK also gives ties to the earlier field
            return torch.zeros_like(worth).scatter(1, worth.topk(self.k).indices, 1.0) > 0
        if worth.is_cpu:  # NumPy's vectorised sort takes a quarter of the time of topk
            values = worth.numpy()
            mask = values >= np.sort(values)[:, -self.k, None]
            if np.count_nonzero(mask) == self.k * len(mask):
                return torch.from_numpy(mask)
        best = worth.argsort(dim=1, descending=True, stable=True)[:, : self.k]
        return torch.zeros_like(worth, dtype=torch.bool).scatter_(1, best, True)

    def calibrate(self, worth: Tensor, batch: Batch, rate: float) -> None:
        """Move whatever scoring relies on towards this training batch. All ranks call it."""

    def _ids(self, batch: Batch) -> Tensor:
        single_fields = len(self.pins) - batch.list_lengths.shape[1]
        return F.pad(batch.list_lengths, (single_fields, 0), value=1)

    def _pinned(self, worth: Tensor) -> Tensor:
        return worth + self.pins if self.pinned else worth


class Budget(TopK):
    """Of the k worthiest slots, those whose worth per row read is above a price.

    In training, the price is the lowest that keeps the rank's batch within the budget. Scoring
    uses its running mean, so that a row's fields do not depend on the rows around it.
    """

    rows_per_id: Tensor
    price: Tensor
    never: Tensor

    def __init__(self, schema: Schema, config: ModelConfig) -> None:
        super().__init__(schema, config)
        assert config.budget is not None
        self.share = config.budget
        self.register_buffer("rows_per_id", torch.ones(len(schema)))
        self.register_buffer("price", torch.zeros(()))
        self.register_buffer("never", torch.tensor(-math.inf), persistent=False)

    def forward(self, worth: Tensor, batch: Batch) -> Tensor:
        priority = self._priority(worth, batch)
        return priority > (self._cutoff(priority, batch) if self.training else self.price)

    def calibrate(self, worth: Tensor, batch: Batch, rate: float) -> None:
        rows = batch.lookup.rows_by_field()
        rows, ids = sum_over_ranks(torch.stack([rows, self._ids(batch).sum(0)]))
        self.rows_per_id.lerp_((rows + 1) / (ids + 1), rate)
        price = self._price(self._priority(worth, batch), batch)
        total, samples = sum_over_ranks(torch.stack([price, torch.ones_like(price)]) * len(batch))
        self.price.lerp_(total / samples, rate)

    def _priority(self, worth: Tensor, batch: Batch) -> Tensor:
        cost = self._ids(batch).clamp(min=1) * self.rows_per_id
        return self._pinned(worth - cost.log()).where(self.best(worth, batch.has_wide), self.never)

    def _cutoff(self, priority: Tensor, batch: Batch) -> Tensor:
        """The highest priority that the budget refuses. Pins stay above it."""
        # A bag is fetched if any slot that holds it is selected, so its best slot decides.
        best, rows = batch.lookup.bag_costs(priority)
        if not len(best):
            return self.never
        best, order = best.sort(descending=True)
        spent = rows[order].cumsum(0)
        return best.where(spent > spent[-1] * self.share, self.never).max().clamp(max=FINITE)

    def _price(self, priority: Tensor, batch: Batch) -> Tensor:
        """Midway between what is refused and what is not, so that a mean of prices flips no tie."""
        if not len(batch):
            return torch.zeros_like(self.price)
        finite = priority.isfinite()
        least = priority.where(finite, math.inf).min()
        most = priority.where(finite, -math.inf).max()
        below = self._cutoff(priority, batch).clamp(least - 1, most)
        above = priority.where(priority > below, below + 2).where(finite, math.inf).min()
        return ((below + above) / 2).where(finite.any(), 0.0)


def top_k_rule(schema: Schema, config: ModelConfig) -> TopK:
    return (TopK if config.budget is None else Budget)(schema, config)
