"""One rank's training step on real batches, with random rows in the place of the tables."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from msgspec.structs import replace
from numpy.typing import NDArray
from torch import Tensor

from aefs_rec.config.model import ModelConfig
from aefs_rec.embedding.batch import Batcher
from aefs_rec.embedding.lookup import Lookup
from aefs_rec.features.block import Block
from aefs_rec.features.schema import Schema
from aefs_rec.selection.method import Method
from aefs_rec.serving.method import build_method


@dataclass(frozen=True)
class Rehearsal:
    """Means over the batches. Nobody knows yet what the model will select, so that is random."""

    method: Method
    samples: float
    field_rows: NDArray[np.float64]
    """The rows read for each field."""
    main_rows: float
    all_parts: float
    main_parts: float
    """Vectors that owners answer with, before and after selection."""
    selects: bool
    ids: float
    activations: float
    """Bytes that the forward pass keeps for the backward pass."""


def rehearse(schema: Schema, config: ModelConfig, blocks: Sequence[Block], ranks: int) -> Rehearsal:
    """Of a method that searches and then retrains, the search, which needs more."""
    config = replace(config, warmup_steps=1, pretrain_epochs=0, stage="search", optfs_penalty=0.0)
    method = build_method(schema, config, 0).train()
    batcher = Batcher(schema, None if method.gates_rows else ranks)
    generator = torch.Generator().manual_seed(0)
    weights = {weight.untyped_storage().data_ptr() for weight in method.parameters()}
    saved: dict[int, int] = {}

    def note(tensor: Tensor) -> Tensor:
        if (storage := tensor.untyped_storage()).data_ptr() not in weights:
            saved[storage.data_ptr()] = storage.nbytes()
        return tensor.detach()

    def rows(name: str, count: int) -> Tensor:
        return torch.randn(count, method.table_widths[name], generator=generator).requires_grad_()

    field_rows, figures = [], []
    for block in blocks:
        saved.clear()
        batch, ids = batcher(block)
        lookup, aux = batch.lookup, None
        with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
            if "aux" in method.table_widths:
                aux = lookup.embed(rows("aux", sum(lookup.field_bags))).dense()
            choice = method.choose(batch, aux)
            if choice.mask is not None:
                lookup = lookup.keep(choice.mask)[0]
            main = rows("main", sum(lookup.field_bags))
            method(batch, choice, lookup.embed(method.gate_rows(main, ids)), aux)
        field_rows.append(batch.lookup.field_rows)
        parts = (_expected_parts(one, ranks) for one in (batch.lookup, lookup))
        sizes = (len(block), sum(lookup.field_rows), *parts)
        figures.append((*sizes, batch.lookup.id_count, sum(saved.values())))
    samples, main_rows, all_parts, main_parts, id_count, activations = np.mean(figures, 0).tolist()
    return Rehearsal(
        method=method,
        samples=samples,
        field_rows=np.mean(field_rows, 0),
        main_rows=main_rows,
        all_parts=all_parts,
        main_parts=main_parts,
        selects=choice.mask is not None,
        ids=id_count,
        activations=activations,
    )


def _expected_parts(lookup: Lookup, ranks: int) -> float:
    """Each id falls on any rank alike."""
    if lookup.bag_sizes is None:
        return sum(lookup.field_bags)
    return ranks * float((1 - (1 - 1 / ranks) ** lookup.bag_sizes.numpy()).sum())
