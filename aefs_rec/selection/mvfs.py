"""MvFS (Lee et al., CIKM 2023): several views weigh each sample's fields, after the lookup."""

from torch import Tensor

from aefs_rec.config.model import ModelConfig
from aefs_rec.embedding.batch import Batch
from aefs_rec.embedding.vectors import DenseVectors, Vectors
from aefs_rec.features.schema import Schema
from aefs_rec.selection.controllers import MvFSController
from aefs_rec.selection.method import Choice
from aefs_rec.selection.pretrained import Pretrained

VIEWS = 5


class MvFS(Pretrained):
    def __init__(self, schema: Schema, config: ModelConfig) -> None:
        super().__init__(schema, config)
        self.controller = MvFSController(len(schema), config.dim, config.dropout, VIEWS)

    def forward(
        self, batch: Batch, choice: Choice, main: Vectors, aux: Tensor | None
    ) -> tuple[Tensor, Tensor | None]:
        if self.controller_active():
            embeddings = main.dense()
            main = DenseVectors(embeddings).scaled(self.controller(embeddings, self.trained_steps))
        return self.predict([main]), None
