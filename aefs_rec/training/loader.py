"""The pipeline's first stage: read, remove duplicates and send the ids, ahead of the step."""

from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, is_dataclass
from functools import partial
from itertools import chain, pairwise, starmap
from typing import Any, Generic, TypeVar

import torch
from torch import Tensor

from aefs_rec.data.source import map_in_order
from aefs_rec.embedding.device_lookup import DeviceBatcher, Packed
from aefs_rec.embedding.lookup import Batch, Batcher
from aefs_rec.features.block import Block

BATCHES_AHEAD = 2
PACKERS = 3
"""One thread cannot pack long lists as fast as a GPU trains on them."""
T = TypeVar("T", bound=Batch | Packed)


@dataclass(frozen=True)
class Loaded(Generic[T]):
    block: Block
    batch: T


class Loader:
    """Works ahead by exactly one batch for each that is taken.

    All ranks take batches alike, so they make the same collective calls in the same order, even
    when a validation interrupts an epoch or training stops early.

    The host's part runs on one thread. The device's runs on a side stream, but is launched by the
    caller's thread: NCCL can hang if two threads' collectives interleave differently on two ranks.
    """

    def __init__(self, device: torch.device, ahead: bool) -> None:
        self._device, self._streams = device, torch.get_device_module(device)
        # A new thread's current GPU is the first, whichever this rank uses.
        start = self._streams.set_device
        self._thread = ThreadPoolExecutor(1, "aefs-loader", start, (device,)) if ahead else None
        self._side = None if device.type == "cpu" else self._streams.Stream(device)

    def __call__(self, blocks: Iterator[Block], batcher: Batcher) -> Iterator[Loaded[Batch]]:
        if isinstance(batcher, DeviceBatcher):
            return self._to_device(blocks, batcher, batcher.route)
        return self._on_thread(Loaded(block, batcher(block)) for block in blocks)

    def unrouted(self, blocks: Iterator[Block], batcher: DeviceBatcher) -> Iterator[Loaded[Packed]]:
        """For a step that routes its own batch, so that one graph can hold all its launches."""
        threads = PACKERS if self._thread and self._side else 0
        return self._to_device(blocks, batcher, lambda packed: packed, threads)

    def start(self, make: Callable[[], tuple[Block, Batcher]]) -> Callable[[], Callable[[], Batch]]:
        """One batch, at the caller's pace. The result sends it, and what that gives takes it."""

        def on_host() -> tuple[Block, Any, Any]:
            block, batcher = make()
            return block, batcher, getattr(batcher, "pack", batcher)(block)

        def send() -> Callable[[], Batch]:
            if self._side is None:
                return lambda: future.result()[2]
            block, batcher, packed = future.result()
            sent = self._send(batcher.route, block, packed)
            return lambda: self._adopt(*sent).batch

        assert self._thread is not None
        future = self._thread.submit(on_host)
        return send

    def close(self) -> None:
        """Wait for the batches that were loaded ahead, whose ids other ranks are waiting for."""
        if self._thread is not None:
            self._thread.shutdown()

    def _on_thread(self, items: Iterator[Any]) -> Iterator[Any]:
        if self._thread is None:
            yield from items
            return
        pending = deque(self._thread.submit(next, items, None) for _ in range(BATCHES_AHEAD))
        while item := pending.popleft().result():
            pending.append(self._thread.submit(next, items, None))
            yield item

    def _to_device(
        self,
        blocks: Iterator[Block],
        batcher: DeviceBatcher,
        finish: Callable[[Packed], T],
        threads: int = 0,
    ) -> Iterator[Loaded[T]]:
        packed = map_in_order(lambda block: (block, batcher.pack(block)), blocks, threads)
        sent: Iterator[Any] = starmap(partial(self._send, finish), self._on_thread(packed))
        if self._thread is not None:
            sent = (one for one, _ in pairwise(chain(sent, [None])))
        return starmap(self._adopt, sent)

    def _send(
        self, finish: Callable[[Packed], T], block: Block, packed: Packed
    ) -> tuple[Loaded[T], Any]:
        if self._side is None:
            return Loaded(block, finish(packed)), None
        with self._streams.stream(self._side):
            return Loaded(block, finish(packed.to(self._device))), self._side.record_event()

    def _adopt(self, loaded: Loaded[T], sent: Any) -> Loaded[T]:
        if sent is not None:
            stream = self._streams.current_stream(self._device)
            stream.wait_event(sent)
            for tensor in tensors_in(loaded.batch):  # or the side stream could reuse their memory
                tensor.record_stream(stream)
        return loaded


def tensors_in(value: Any) -> Iterator[Tensor]:
    """Of nested dataclasses."""
    for item in vars(value).values():
        if isinstance(item, Tensor):
            yield item
        elif isinstance(item, list):
            yield from (one for one in item if isinstance(one, Tensor))
        elif is_dataclass(item):
            yield from tensors_in(item)
