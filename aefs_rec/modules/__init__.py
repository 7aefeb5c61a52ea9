"""The selective lookup as a module, for TorchRec models that have their own trainer."""
