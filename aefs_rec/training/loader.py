"""The pipeline's first stage: read, remove duplicates, send the ids and copy to the device."""

from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, fields, replace
from typing import Any

import torch
from torch import Tensor

from aefs_rec.embedding.lookup import Batch, Batcher
from aefs_rec.features.block import Block

BATCHES_AHEAD = 2


@dataclass(frozen=True)
class Loaded:
    block: Block
    batch: Batch


class Loader:
    """Works ahead on one thread, by exactly one batch for each that is taken.

    All ranks take batches alike, so their threads make the same collective calls in the same
    order, even when a validation interrupts an epoch or training stops early.
    """

    def __init__(self, batcher: Batcher, device: torch.device, ahead: bool) -> None:
        self._batcher, self._device = batcher, device
        self._thread = ThreadPoolExecutor(1, "aefs-loader") if ahead else None
        self._stream = torch.cuda.Stream(device) if device.type == "cuda" else None

    def __call__(self, blocks: Iterator[Block]) -> Iterator[Loaded]:
        if self._thread is None:
            while loaded := self._load(blocks):
                yield self._adopt(loaded)
            return
        pending: deque[Future[Loaded | None]] = deque(
            self._thread.submit(self._load, blocks) for _ in range(BATCHES_AHEAD)
        )
        while loaded := pending.popleft().result():
            pending.append(self._thread.submit(self._load, blocks))
            yield self._adopt(loaded)

    def close(self) -> None:
        """Wait for the batches that were loaded ahead, whose ids other ranks are waiting for."""
        if self._thread is not None:
            self._thread.shutdown()

    def _load(self, blocks: Iterator[Block]) -> Loaded | None:
        block = next(blocks, None)
        if block is None:
            return None
        loaded = Loaded(block, self._batcher(block))
        if self._stream is None:
            return loaded
        with torch.cuda.device(self._device), torch.cuda.stream(self._stream):
            loaded = map_tensors(
                loaded, lambda host: host.pin_memory().to(self._device, non_blocking=True)
            )
            self._stream.synchronize()
        return loaded

    def _adopt(self, loaded: Loaded) -> Loaded:
        """Tell the allocator that this stream, too, uses what the copying stream allocated."""
        if self._stream is not None:
            stream = torch.cuda.current_stream(self._device)
            map_tensors(loaded, lambda tensor: tensor.record_stream(stream))
        return loaded


def map_tensors(value: Any, change: Callable[[Tensor], Any]) -> Any:
    """Apply `change` to every tensor in nested dataclasses."""
    if isinstance(value, Tensor):
        return change(value)
    if hasattr(value, "__dataclass_fields__"):
        items = {field.name: getattr(value, field.name) for field in fields(value)}
        return replace(value, **{name: map_tensors(item, change) for name, item in items.items()})
    return value
