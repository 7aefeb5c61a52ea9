"""Scoring and recommending from an exported bundle, with no TorchRec and no process group."""

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from aefs_rec.serving.predictor import Predictor

__all__ = ["Predictor"]


def __getattr__(name: str) -> Any:
    """Only the predictor needs torch, so it is imported when it is asked for."""
    if name != "Predictor":
        raise AttributeError(name)
    from aefs_rec.serving.predictor import Predictor

    return Predictor
