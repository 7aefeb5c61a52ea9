"""Attention from a target over a history, after DIN (Zhou et al., 2018) and SIM (Pi et al., 2020).

A *history* here is a [samples, 1 + items] tensor of bags: the target's, and then the items', newest
first. -1 is padding, an unknown target, or an id without a row in this table.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple
from urllib.parse import quote

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from aefs_rec.embedding.items import Items, Rows
from aefs_rec.features.schema import MAX_LIST_LENGTH, Field

PADDING = -1e4
"""The score of a position without an item. It adds nothing to Z, and its rows are zeros."""
LEAST_LOG = -30.0
"""Of a weight. CPUs are very slow on numbers that underflow."""
FIRST_MATCH, FIRST_RECENCY = 3.0, 0.05
"""What an item's score starts with if it equals the target, and loses as its age doubles."""
PACE = 10.0
"""These few numbers share the backbone's learning rate, but have much further to go."""
SHARPNESS = 8.0
SCORED_VALUES = 2**22
"""Scoring gathers about this many at a time."""


def module_name(field: Field) -> str:
    """Weights are stored by their field's name, so that a warm start finds them among others."""
    return "of_" + quote(field.name, safe="").replace(".", "%2E")


class Attended(NamedTuple):
    pooled: Tensor
    """[samples, lists, width]"""
    scores: Tensor
    weights: Tensor
    """Both [samples, items]."""


class _List(nn.Module):
    def __init__(self, field: Field, widths: dict[str, int]) -> None:
        super().__init__()
        start = float(not (field.added and field.leader))  # one that joins later changes no score
        self.match = nn.Parameter(torch.tensor(start * FIRST_MATCH / PACE))
        self.query = nn.ParameterDict({t: start * torch.eye(n) for t, n in widths.items()})
        self.bias = nn.ParameterDict({t: torch.zeros(n) for t, n in widths.items()})
        self.strength = nn.ParameterDict({t: torch.zeros(n) for t, n in widths.items()})


class TargetAttention(nn.Module):
    """Pools parallel lists with one weight for each position.

    An item's score s is a curve over its age, plus for each list a bonus if it equals the target,
    and its row's product with a linear function of the target's. Its weight is exp(s) / Z, with
    Z² = 1 + Σ exp(2s). So equal scores give the combiner `sqrtn`, and a history may have no item
    that counts. As in DIN, the strength of the interest is kept: log Z scales a learned vector.
    """

    ages: Tensor

    def __init__(self, fields: Sequence[Field], widths: dict[str, int]) -> None:
        """The leading list comes first."""
        super().__init__()
        self.lists = nn.ModuleDict({module_name(one): _List(one, widths) for one in fields})
        doublings = torch.arange(MAX_LIST_LENGTH.bit_length() + 1.0)
        self.recency = nn.Parameter(-FIRST_RECENCY / PACE * doublings)
        distances = torch.arange(1.0, fields[0].length + 1).log2().unsqueeze(1) - doublings
        self.register_buffer("ages", PACE * (1 - distances.abs()).relu(), persistent=False)

    def prior(self, histories: Sequence[Tensor]) -> Tensor:
        """[samples, items]: the part of the scores that needs no rows."""
        items = histories[0][:, 1:]
        scores = torch.where(items >= 0, self.ages[: items.shape[1]] @ self.recency, PADDING)
        for own, history in zip(self._lists, histories, strict=True):
            target = history[:, :1].masked_fill(history[:, :1] < 0, -2)
            scores = scores.addcmul((history[:, 1:] == target).float(), own.match * PACE)
        return scores

    def forward(
        self, table: str, bags: Tensor, histories: Sequence[Tensor], prior: Tensor
    ) -> Attended:
        """`bags` is [bags, width]."""
        rows = Rows(bags)

        def attend(prior: Tensor, *histories: Tensor) -> Attended:
            targets = [rows.at(history[:, :1])[:, 0] for history in histories]
            return self.pool(table, targets, [rows.items(one[:, 1:]) for one in histories], prior)

        step = max(SCORED_VALUES // (prior.shape[1] * bags.shape[1]), 1)
        if torch.is_grad_enabled() or torch.compiler.is_exporting() or len(prior) <= step:
            return attend(prior, *histories)
        parts = map(attend, *(one.split(step) for one in (prior, *histories)))
        return Attended(*map(torch.cat, zip(*parts, strict=True)))

    def pool(
        self, table: str, targets: Sequence[Tensor], items: Sequence[Items], prior: Tensor
    ) -> Attended:
        """Each list has its target's row, [samples, width], and its own."""
        scores, width = prior, targets[0].shape[1]
        gain = SHARPNESS / width**0.5
        for own, target, rows in zip(self._lists, targets, items, strict=True):
            query = own.bias[table].addmm(target, own.query[table], beta=gain, alpha=gain)
            scores = scores + rows.dot(query)
        logs = F.pad(2 * scores, (1, 0)).log_softmax(1) / 2
        weights = logs[:, 1:].clamp(min=LEAST_LOG).exp()
        count = (prior > PADDING / 2).sum(1, keepdim=True)
        strength = -logs[:, :1] - (count + 1.0).log() / 2
        pooled = [
            rows.sum(weights).addcmul(strength, own.strength[table], value=PACE / width**0.5)
            for own, rows in zip(self._lists, items, strict=True)
        ]
        return Attended(torch.stack(pooled, 1), scores, weights)

    @property
    def _lists(self) -> list[Any]:
        return [*self.lists.values()]
