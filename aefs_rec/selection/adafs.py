"""AdaFS (Lin et al., KDD 2022): a controller weighs each sample's fields, after the lookup."""

from torch import Tensor, nn

from aefs_rec.backbones.layers import BatchNorm
from aefs_rec.config.model import ModelConfig
from aefs_rec.embedding.batch import Batch
from aefs_rec.embedding.vectors import DenseVectors, Vectors
from aefs_rec.features.schema import Schema
from aefs_rec.selection.controllers import AdaFSController
from aefs_rec.selection.method import Choice
from aefs_rec.selection.pretrained import Pretrained
from aefs_rec.selection.quota import TopK


class SoftAdaFS(Pretrained):
    def __init__(self, schema: Schema, config: ModelConfig) -> None:
        super().__init__(schema, config)
        self.norm = BatchNorm(config.dim)
        self.controller = AdaFSController(len(schema), config.dim, config.dropout)

    @property
    def selector(self) -> nn.Module:
        return self.controller

    def gates(self, batch: Batch, embeddings: Tensor) -> Tensor:
        return self.controller(embeddings, self.trained_steps)

    def forward(
        self, batch: Batch, choice: Choice, main: Vectors, aux: Tensor | None
    ) -> tuple[Tensor, Tensor | None]:
        vectors = DenseVectors(self.norm(main.dense()))
        if self.controller_active():
            vectors = vectors.scaled(self.gates(batch, vectors.values))
        return self.predict([vectors]), None


class HardAdaFS(SoftAdaFS):
    """Only the k highest scores stay."""

    def __init__(self, schema: Schema, config: ModelConfig) -> None:
        super().__init__(schema, config)
        self.quota = TopK(schema, config)

    def gates(self, batch: Batch, embeddings: Tensor) -> Tensor:
        scores = super().gates(batch, embeddings).float()
        return self.selected_weights(scores, self.quota(scores.detach(), batch))
