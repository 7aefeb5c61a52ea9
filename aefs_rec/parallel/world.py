"""This process's place in the job: its rank, its device and its process groups."""

import os
import socket
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import timedelta
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from aefs_rec.config.training import DeviceName
from aefs_rec.errors import UserError

T = TypeVar("T")


@dataclass(frozen=True)
class World:
    """The default group carries tensors on `device`: NCCL on GPUs, gloo on CPU."""

    rank: int
    size: int
    device: torch.device
    local_size: int
    """Ranks that share this host's devices."""
    host_group: dist.ProcessGroup
    """For objects and CPU tensors, from the main thread."""
    loader_group: dist.ProcessGroup
    """For the loader's thread alone, whose calls interleave freely with the main thread's."""

    def gather(self, value: T) -> list[T]:
        """Every rank's value, on every rank."""
        values: list[Any] = [None] * self.size
        dist.all_gather_object(values, value, self.host_group)
        return values

    def gather_on_first(self, value: T) -> list[T]:
        """Every rank's value on rank 0, and nothing on the others."""
        if self.size == 1:
            return [value]
        values: list[Any] = [None] * self.size if self.rank == 0 else []
        dist.gather_object(value, values or None, 0, self.host_group)
        return values

    def on_first(self, action: Callable[[], T]) -> T:
        """Run `action` on rank 0 alone; every rank gets its result, or its `UserError`."""
        outcome: list[Any] = [None]
        if self.rank == 0:
            try:
                outcome[0] = action()
            except UserError as error:
                outcome[0] = error
        dist.broadcast_object_list(outcome, 0, self.host_group)
        if isinstance(outcome[0], UserError):
            raise outcome[0]
        return outcome[0]


@contextmanager
def join_world(
    device: DeviceName = "auto", timeout: int = 600, url: str | None = None
) -> Iterator[World]:
    """Join the job at a rendezvous `url`, or the one that torchrun started, or else work alone."""
    limit = timedelta(seconds=timeout)
    store: dist.Store
    if url or "RANK" in os.environ:
        store, rank, size = next(dist.rendezvous(url or "env://", timeout=limit))
        # A restarted job meets in the store that its earlier attempt wrote to.
        store = dist.PrefixStore(os.environ.get("TORCHELASTIC_RESTART_COUNT", "0"), store)
    else:
        store, rank, size = dist.HashStore(), 0, 1

    # LOCAL_RANK will not do: two replicas on one host both count from 0.
    place = f"{socket.gethostname()} {os.environ.get('CUDA_VISIBLE_DEVICES', '')}"
    store.set(f"place/{rank}", place)
    places = [store.get(f"place/{other}").decode() for other in range(size)]
    local_size = places.count(place)
    chosen = _choose_device(device, places[:rank].count(place), local_size)
    if size == 1:
        os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")

    backend = "nccl" if chosen.type == "cuda" else "gloo"
    dist.init_process_group(backend, store=store, rank=rank, world_size=size, timeout=limit)
    try:
        host_group, loader_group = (dist.new_group(backend="gloo", timeout=limit) for _ in range(2))
        yield World(rank, size, chosen, local_size, host_group, loader_group)
    finally:
        dist.destroy_process_group()


def _choose_device(wanted: DeviceName, local_rank: int, local_size: int) -> torch.device:
    gpus = torch.cuda.device_count()
    if wanted == "cpu" or (wanted == "auto" and not gpus):
        return torch.device("cpu")
    if local_size > gpus:
        raise UserError(
            f"{local_size} ranks share this host, which has {gpus} GPUs. "
            "Start one rank for each GPU, or pass --train.device cpu."
        )
    torch.cuda.set_device(local_rank)
    return torch.device("cuda", local_rank)
