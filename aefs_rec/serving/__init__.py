"""Scoring and recommending from an exported bundle, with no TorchRec and no process group."""
