"""Random numbers that belong to a sample, whatever its batch and rank."""

import torch
from torch import Tensor, nn

PATTERNS = 4096
_MULTIPLIER = 0x2545F4914F6CDD1D


def uniform_noise(digests: Tensor, fields: int, salt: int) -> Tensor:
    """[samples, fields] in (0, 1), a function of each sample's digest and the salt."""
    field_keys = _hash(torch.arange(1, fields + 1, device=digests.device), 0)
    bits = (_hash(digests, salt)[:, None] ^ field_keys).mul_(_MULTIPLIER).bitwise_right_shift_(41)
    return bits.float().add_(2**22 + 0.5).div_(2**23)


class GumbelNoise(nn.Module):
    """Each sample draws one of a few thousand fixed rows, which is cheaper than fresh noise."""

    patterns: Tensor

    def __init__(self, fields: int) -> None:
        super().__init__()
        uniform = uniform_noise(torch.arange(PATTERNS), fields, 0)
        self.register_buffer("patterns", -(-uniform.log()).log(), persistent=False)

    def forward(self, digests: Tensor, salt: int) -> Tensor:
        return self.patterns.index_select(0, _hash(digests, salt) & (PATTERNS - 1))


def _hash(values: Tensor, salt: int) -> Tensor:
    values = values + salt * _MULTIPLIER % 2**63
    for _ in range(2):
        values = values * _MULTIPLIER
        values = values ^ (values >> 29)
    return values
