"""Networks that take embeddings and give logits."""

import pkgutil
from collections.abc import Callable

from torch import nn

from aefs_rec.backbones.layers import Shape
from aefs_rec.backbones.networks import DCN, FM, MLP, AutoInt, DCNv2, DeepFM
from aefs_rec.config.model import ModelConfig
from aefs_rec.errors import UserError

BACKBONES: dict[str, Callable[[Shape, ModelConfig], nn.Module]] = {
    "mlp": MLP,
    "deepfm": DeepFM,
    "dcn": DCN,
    "dcnv2": DCNv2,
    "fm": FM,
    "autoint": AutoInt,
}


def is_capturable(backbone: nn.Module) -> bool:
    """Whether a CUDA graph may replay it. Another's code may branch on the host, so it must say."""
    return getattr(backbone, "capturable", type(backbone) in BACKBONES.values())


def build_backbone(name: str, shape: Shape, config: ModelConfig) -> nn.Module:
    """`name` is one of ours, or the import path of a module class that takes the same arguments."""
    try:
        kind = BACKBONES.get(name) or pkgutil.resolve_name(name)
    except (ImportError, AttributeError, ValueError) as error:
        raise UserError(f"Cannot import the backbone {name}: {error}. Check PYTHONPATH.") from None
    if not (isinstance(kind, type) and issubclass(kind, nn.Module)):
        raise UserError(f"The backbone {name} is not a subclass of torch.nn.Module.")
    return kind(shape, config)
