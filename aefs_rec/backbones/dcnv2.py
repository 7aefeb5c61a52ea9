"""DCN V2 (Wang et al., 2021): low-rank cross layers beside an MLP."""

from torch import Tensor, nn

from aefs_rec.backbones.layers import Parts, Shape, dense, xavier_linear
from aefs_rec.backbones.mlp import MLP
from aefs_rec.config.model import ModelConfig

RANK = 64


class DCNv2(MLP):
    def __init__(self, shape: Shape, config: ModelConfig) -> None:
        super().__init__(shape, config)
        self.crosses = nn.ModuleList(
            nn.Sequential(nn.Linear(shape.size, RANK, bias=False), xavier_linear(RANK, shape.size))
            for _ in range(config.interaction_layers)
        )
        self.output = xavier_linear(shape.size, 1)

    def forward(self, parts: Parts) -> Tensor:
        crossed = first = dense(parts).flatten(1)
        for cross in self.crosses:
            crossed = crossed.addcmul(first, cross(crossed))
        return super().forward(parts) + self.output(crossed).squeeze(1)
