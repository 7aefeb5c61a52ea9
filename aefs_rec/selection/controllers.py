"""The published controllers: [samples, fields, width] to positive scores, [samples, fields]."""

import torch
from torch import Tensor, nn

from aefs_rec.backbones.layers import BatchNorm, xavier_linear


def _scorer(inputs: int, fields: int, dropout: float) -> nn.Sequential:
    return nn.Sequential(
        nn.Flatten(),
        xavier_linear(inputs, fields),
        BatchNorm(fields),
        nn.ReLU(),
        nn.Dropout(dropout),
        nn.Softmax(dim=1),
    )


class AdaFSController(nn.Module):
    """Lin et al., 2022. Its scores sum to 1."""

    def __init__(self, fields: int, width: int, dropout: float) -> None:
        super().__init__()
        self.scorer = _scorer(fields * width, fields, dropout)

    def forward(self, embeddings: Tensor, step: Tensor) -> Tensor:
        return self.scorer(embeddings)


class MvFSController(nn.Module):
    """Lee et al., 2023: a mixture of views, through a gate that sharpens with the step."""

    def __init__(self, fields: int, width: int, dropout: float, views: int = 4) -> None:
        super().__init__()
        self.views = nn.ModuleList(_scorer(fields * width, fields, 0.0) for _ in range(views))
        self.mixer = xavier_linear(views * fields, views)

    def forward(self, embeddings: Tensor, step: Tensor) -> Tensor:
        views = torch.stack([view(embeddings) for view in self.views], 1)
        shares = self.mixer(views.flatten(1)).sigmoid()
        importance = (views * shares.unsqueeze(2)).sum(1)
        sharpness = (1 + 0.001 * step).clamp(max=5)
        return 0.5 * (1 + torch.tanh(sharpness * (importance - 0.1)))


CONTROLLERS = {"adafs": AdaFSController, "mvfs": MvFSController}
