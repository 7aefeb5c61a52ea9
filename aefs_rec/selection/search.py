"""The first stage of a method that ranks the fields once, and then retrains on the best."""

from collections.abc import Callable, Iterator

import torch
import torch.nn.functional as F
from torch import Tensor

from aefs_rec.config.model import ModelConfig
from aefs_rec.embedding.batch import Batch
from aefs_rec.embedding.vectors import DenseVectors, Vectors
from aefs_rec.features.schema import Schema
from aefs_rec.selection.method import Method
from aefs_rec.selection.pretrained import refuse_budget
from aefs_rec.selection.quota import TopK

Validation = Callable[[], Iterator[tuple[Batch, Vectors]]]
"""Starts a pass over this rank's share of the validation batches, with all fields' vectors."""


class FieldSearch(Method):
    def __init__(self, schema: Schema, config: ModelConfig) -> None:
        super().__init__(schema, config)
        refuse_budget(config)
        self.fields = len(schema)
        self.quota = TopK(schema, config)

    def importance(self, validation: Validation) -> Tensor:
        """[fields], from the trained model in evaluation mode. All ranks call it, and agree."""
        raise NotImplementedError

    def best_fields(self, importance: Tensor) -> list[int]:
        ranked = (importance + self.quota.pins).argsort(descending=True, stable=True)
        return sorted(ranked[: self.quota.k].tolist())

    def row_losses(self, batch: Batch, embeddings: Tensor) -> Tensor:
        """[samples], from [samples, fields, width]."""
        assert batch.labels is not None
        logits = self.predict([DenseVectors(embeddings)])
        return F.binary_cross_entropy_with_logits(
            logits, batch.labels, batch.weights, reduction="none"
        )

    def loss_gradient(self, batch: Batch, embeddings: Tensor) -> Tensor:
        """Each sample's own: in evaluation mode, no sample's loss depends on another's vectors."""
        leaf = embeddings.detach().requires_grad_()
        return torch.autograd.grad(self.row_losses(batch, leaf).sum(), leaf)[0]
