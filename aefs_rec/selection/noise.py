"""Random numbers that belong to a sample, whatever its batch and rank."""

import torch
from torch import Tensor

_MULTIPLIER = 0x2545F4914F6CDD1D


def uniform_noise(digests: Tensor, fields: int, salt: int) -> Tensor:
    """[samples, fields] in (0, 1), a function of each sample's digest and the salt."""
    keys = _mix(_mix(digests + salt * _MULTIPLIER % 2**63))
    field_keys = _mix(_mix(torch.arange(1, fields + 1, device=digests.device)))
    bits = (keys[:, None] ^ field_keys).mul_(_MULTIPLIER).bitwise_right_shift_(41)
    return bits.float().add_(2**22 + 0.5).div_(2**23)


def _mix(values: Tensor) -> Tensor:
    values = values * _MULTIPLIER
    return values ^ (values >> 29)
