"""Networks that take embeddings and give logits."""

from collections.abc import Callable

from torch import nn

from aefs_rec.backbones.autoint import AutoInt
from aefs_rec.backbones.dcn import DCN
from aefs_rec.backbones.dcnv2 import DCNv2
from aefs_rec.backbones.deepfm import DeepFM
from aefs_rec.backbones.fm import FM
from aefs_rec.backbones.layers import Shape
from aefs_rec.backbones.mlp import MLP
from aefs_rec.config.model import ModelConfig

BACKBONES: dict[str, Callable[[Shape, ModelConfig], nn.Module]] = {
    "mlp": MLP,
    "deepfm": DeepFM,
    "dcn": DCN,
    "dcnv2": DCNv2,
    "fm": FM,
    "autoint": AutoInt,
}
