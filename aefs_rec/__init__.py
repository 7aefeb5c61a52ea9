"""Click-through-rate training with adaptive early feature selection, on TorchRec."""
