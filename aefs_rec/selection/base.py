"""What every method is, and the simplest one: `none`, which looks up all fields."""

import hashlib
from collections.abc import Callable, Hashable, Iterator
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, ClassVar, Literal, Protocol, Self

import torch
import torch.nn.functional as F
from msgspec import Struct
from torch import Tensor, nn

from aefs_rec.backbones import build_backbone
from aefs_rec.backbones.inputs import ComputedFields
from aefs_rec.backbones.layers import Parts, Shape
from aefs_rec.config.model import ModelConfig
from aefs_rec.config.run import Config
from aefs_rec.embedding.lookup import Batch, Lookup
from aefs_rec.embedding.vectors import Vectors
from aefs_rec.errors import UserError
from aefs_rec.features.schema import Schema

MOST_BALANCE = 10.0
Advice = Literal["aefs", "fixed fields"] | None
Prediction = tuple[Tensor, Tensor | None]
"""The logits, [samples] or [samples, tasks], and in training any loss of the method's own."""


@dataclass(frozen=True)
class Clock:
    """Where training stands. Methods keep no counters, so a resumed run needs only this."""

    step: int = 0
    steps_per_epoch: int = 1
    total_steps: int = 1
    seed: int = 0
    held_salt: Tensor | None = None
    """`salt` on the device, where a CUDA graph replays the step."""
    inherited: int = 0
    """The steps of the runs before a warm start. Their warm-up does not repeat."""

    @property
    def age(self) -> int:
        return self.inherited + self.step

    @property
    def salt(self) -> int | Tensor:
        """An odd 64-bit number that is new at each step."""
        if self.held_salt is not None:
            return self.held_salt
        digest = hashlib.blake2b(b"%d %d" % (self.seed, self.step), digest_size=8).digest()
        return int.from_bytes(digest, signed=True) | 1


@dataclass(frozen=True)
class Choice:
    mask: Tensor | None
    """[samples, fields]: what to look up in the main tables. None is everything."""
    scores: Tensor | None = None
    """[samples, fields], for the method's own use."""
    aux: Tensor | None = None
    """[samples, fields, auxiliary width]: the auxiliary vectors, as `forward` will need them."""


def summed_log_loss(logits: Tensor, batch: Batch) -> Tensor:
    assert batch.labels is not None
    return F.binary_cross_entropy_with_logits(logits, batch.labels, batch.weights, reduction="sum")


class Method(nn.Module):
    """The whole model but its tables: chooses fields before the main lookup, and predicts after.

    Losses are sums over the batch, so that they add up over ranks.
    """

    keeps_share: ClassVar[bool] = False
    """Whether `model.keep`, `budget` and `pinned` mean anything to it."""
    advice: ClassVar[Advice] = None
    """What a comparison that it wins advises. None is a control, or saves no lookups."""
    prior: Tensor
    shift: Tensor
    task_weights: Tensor

    def __init__(
        self, schema: Schema, config: ModelConfig, *, aux: bool = False, fill: bool = False
    ) -> None:
        super().__init__()
        self.config = config
        self.clock = Clock()
        self.autocast = False
        """Whether the backbone multiplies in bfloat16."""
        self.table_widths = {"main": config.dim} | ({"aux": config.aux_dim} if aux else {})
        self.ways: int | None = None
        """If ids must earn their main rows: how many there are for each set of places."""
        widths = (config.dim, config.aux_dim) if fill else (config.dim,)
        self.tasks = len(schema.tasks) or 1
        if len(config.task_weights) not in (0, self.tasks):
            raise UserError(
                f"model.task_weights needs one weight for each of {self.tasks} label(s)."
            )
        shape = Shape(len(schema), widths, schema.scaled_for, self.tasks)
        self.backbone = build_backbone(config.backbone, shape, config)
        self.computed = ComputedFields(schema, self.table_widths, config.history_top)
        by_task = (self.tasks,) if schema.tasks else ()
        self.register_buffer("prior", torch.zeros(by_task))
        self.register_buffer("shift", torch.zeros(by_task))  # fitted at validation; not in training
        weights = torch.tensor(config.task_weights or [1.0] * self.tasks)
        self.register_buffer("task_weights", weights / weights[0], persistent=False)

    def start_from(self, *positive_rates: float) -> None:
        """Make the untrained model predict each task's base rate, and balance the tasks."""
        rates = torch.tensor(positive_rates)
        self.prior.copy_(rates.view_as(self.prior)).logit_(eps=1e-6)
        if self.tasks > 1 and not self.config.task_weights:
            # A rare label's gradients are small, and the shared rows would follow the others'.
            spreads = (rates * (1 - rates)).sqrt()
            self.task_weights.copy_((spreads[0] / spreads).clamp(1 / MOST_BALANCE, MOST_BALANCE))

    def weighted(self, batch: Batch) -> Batch:
        """With the tasks' weights in those of its labels. The first task's is 1."""
        if batch.weights is None or self.tasks == 1:
            return batch
        return replace(batch, weights=batch.weights * self.task_weights)

    @property
    def warmup_steps(self) -> int:
        """Steps before the model is the one that will score rows, and worth validating."""
        return 0

    @property
    def selector(self) -> nn.Module | None:
        """The part, if any, that learns from validation rows and not from training rows."""
        return None

    @property
    def phase(self) -> Hashable | None:
        """All that this step takes from the clock, besides its salt. Steps of one phase can share a
        CUDA graph. None is a step that no graph may replay."""
        return () if type(self) is Method else None

    @cached_property
    def statistics(self) -> list[Tensor]:
        """The stored buffers, which a forward or backward pass may change in place."""
        stored = self.state_dict(keep_vars=True).values()
        return [one for one in stored if not isinstance(one, nn.Parameter)]

    def trained_weights(self) -> nn.ParameterList:
        """Those that learn from training rows."""
        held_out = set() if self.selector is None else set(self.selector.parameters())
        return nn.ParameterList(weight for weight in self.parameters() if weight not in held_out)

    @property
    def gates_rows(self) -> bool:
        """If so, it needs every id's own row, and no list is summed by its owners."""
        return type(self).gate_rows is not Method.gate_rows

    def gate_rows(self, rows: Tensor, lookup: Lookup) -> Tensor:
        """For a method that selects values: changes a lookup's [ids, width] before pooling."""
        return rows

    def after_update(self, learning_rate: float, applied: Tensor) -> None:
        """Called after each step of the dense optimizer. It changes nothing unless `applied`."""

    def choose(self, batch: Batch, aux: Tensor | None) -> Choice:
        """`aux` is [samples, fields, auxiliary width], if the method has auxiliary tables."""
        return Choice(None)

    def forward(self, batch: Batch, choice: Choice, main: Vectors) -> Prediction:
        return self.predict([main]), None

    def predict(self, parts: Parts) -> Tensor:
        """The logits."""
        offset = self.prior if self.training else self.prior + self.shift
        with torch.autocast(offset.device.type, torch.bfloat16) if self.autocast else nullcontext():
            logits = self.backbone(parts)
        if self.tasks > 1 and logits.shape[1:] != offset.shape:
            raise UserError(
                f"With {self.tasks} labels, the backbone {self.config.backbone} must give "
                "[samples, shape.tasks] logits."
            )
        return logits.float() + offset

    def explain(self, batch: Batch, choice: Choice, main: Vectors) -> Tensor:
        """[samples, fields]: the factor on each main vector, or NaN if it was not selected."""
        weights = torch.ones(len(batch), main.fields)
        return weights if choice.mask is None else weights.where(choice.mask, torch.nan)

    def for_export(self) -> Self:
        """Drops the parts that only training needs."""
        return self

    def fixed_choice(self) -> Tensor | None:
        """[fields]: the mask, if every sample is scored with the same."""
        return None

    def take_over(self, search: "SearchRun", tables: Any) -> None:
        """Start from what the method's search left. `tables` is this model's `TrainerStore`."""


class Outcome(Struct, omit_defaults=True):
    """What a search found."""

    seconds: float
    """In its training steps."""
    kept: list[str]
    importance: dict[str, float] = {}
    kept_values: float | None = None
    """The share of the tables' rows, where values were searched for."""


Validation = Callable[[], Iterator[tuple[Batch, Vectors]]]
"""Starts a pass over this rank's share of the validation batches, with all fields' vectors."""


class SearchRun(Protocol):
    """A finished search, as the method that ran it sees it. Every method is collective."""

    schema: Schema

    @property
    def config(self) -> Config: ...

    def best(self) -> AbstractContextManager[tuple[Any, Validation]]:
        """Its best model, in evaluation mode."""

    def repeat(self, name: str, config: Config) -> None:
        """Train another run, inside this one."""

    def read_last(self, states: dict[str, Any], name: str = "") -> None:
        """Fill states, by their prefixes, from where this run, or one inside it, ended."""


class Search(Method):
    """The first stage of a method that searches, and then trains a new model on what it found."""

    retrained: ClassVar[type[Method]] = Method

    @classmethod
    def schedule(cls, config: Config, train_rows: int) -> Config:
        """The settings of the search's own run."""
        epochs = config.model.search_epochs or config.train.epochs
        return config.updated({"train": {"epochs": epochs}})

    @classmethod
    def conclude(cls, run: SearchRun, seconds: float) -> Outcome:
        raise NotImplementedError


def refuse_budget(config: ModelConfig) -> None:
    if config.budget is not None:
        raise UserError(
            "model.budget is for static, random, and aefs with model.controller gain. "
            "The published methods select by model.keep."
        )
