"""A method as it scores rows: built without its training state, and asked what it selected."""

from typing import Any, NoReturn

import numpy as np
import torch
from numpy.typing import NDArray

from aefs_rec.config.model import ModelConfig
from aefs_rec.embedding.batch import Batch
from aefs_rec.embedding.vectors import Vectors
from aefs_rec.features.schema import Schema
from aefs_rec.selection import METHODS
from aefs_rec.selection.adafs import SoftAdaFS
from aefs_rec.selection.method import Choice, Clock, Method
from aefs_rec.selection.mvfs import MvFS
from aefs_rec.selection.published import Published

TRAINING_ONLY = ("aux_backbone", "widen")
"""The published method's auxiliary model, and the layer of its alignment loss."""


def build_method(schema: Schema, config: ModelConfig, seed: int) -> Method:
    """With untrained weights, in evaluation mode."""
    with torch.random.fork_rng(devices=[]):  # The caller's random numbers stay as they were.
        method = METHODS[config.method](schema, config)
    method.clock = Clock(seed=seed)
    return method.eval()


def drop_training_parts(method: Method) -> Method:
    for name in TRAINING_ONLY:
        if hasattr(method, name):
            delattr(method, name)
    return method


def field_weights(
    method: Method, batch: Batch, choice: Choice, main: Vectors
) -> NDArray[np.float32]:
    """[rows, fields]: the factor on each field's main vector, or NaN if it was not selected."""
    weights, selected = torch.ones(len(batch), main.fields), choice.mask
    if isinstance(method, Published) and choice.scores is not None:
        weights = choice.scores
    elif isinstance(method, MvFS):
        weights = method.controller(main.dense(), method.trained_steps)
    elif isinstance(method, SoftAdaFS):  # It selects after the lookup, by weights of zero.
        weights = method.gates(batch, method.norm(main.dense()))
        selected = weights > 0
    return (weights if selected is None else weights.where(selected, torch.nan)).numpy()


@torch.no_grad()
def selectable_fields(method: Method, fields: int) -> list[bool]:
    """False for the fields that no row at all can select.

    That is certain only if the method chooses without a look at the row, which this tries.
    """
    hidden: Any = _HiddenRow()
    try:
        mask = method.choose(hidden, hidden).mask
    except _Looked:
        mask = None
    return [True] * fields if mask is None else mask[0].tolist()


class _Looked(Exception):
    pass


class _HiddenRow:
    """Stands for a batch of one row, or for its auxiliary vectors, and tells only its length."""

    def __len__(self) -> int:
        return 1

    def __getattr__(self, name: str) -> NoReturn:
        raise _Looked

    def __getitem__(self, index: object) -> NoReturn:
        raise _Looked

    @classmethod
    def __torch_function__(cls, *arguments: object, **named: object) -> NoReturn:
        raise _Looked
