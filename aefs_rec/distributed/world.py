"""This process's place in the job: its rank, its device and its process groups."""

import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import timedelta
from typing import Any, TypeVar

import fbgemm_gpu
import torch
import torch.distributed as dist

from aefs_rec.config.training import DeviceName
from aefs_rec.distributed.rendezvous import Place, choose_interface, meet
from aefs_rec.distributed.roll_call import RollCall
from aefs_rec.errors import JobFailure, UserError

T = TypeVar("T")


@dataclass(frozen=True)
class World:
    """The default group carries tensors on `device`: NCCL on GPUs, gloo on CPU."""

    rank: int
    size: int
    device: torch.device
    local_size: int
    """Ranks that see the same devices."""
    ranks_on_host: int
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
        """Run `action` on rank 0 alone; every rank gets its result, or its reported error."""
        outcome: list[Any] = [None]
        if self.rank == 0:
            try:
                outcome[0] = action()
            except (UserError, JobFailure) as error:
                outcome[0] = error
        dist.broadcast_object_list(outcome, 0, self.host_group)
        if isinstance(outcome[0], UserError | JobFailure):
            raise outcome[0]
        return outcome[0]

    def anywhere(self, condition: bool) -> bool:
        """Whether `condition` holds on any rank."""
        count = torch.tensor(int(condition))
        dist.all_reduce(count, group=self.host_group)
        return bool(count)

    def patiently(self, action: Callable[[], T]) -> T:
        """Run `action` on every rank, however long it takes, while still noticing a lost rank."""
        if self.size == 1:
            return action()
        outcome: Future[T] = Future()

        def work() -> None:
            try:
                outcome.set_result(action())
            except Exception as error:
                outcome.set_exception(error)

        threading.Thread(target=work, name="aefs-patient", daemon=True).start()
        while self.anywhere(not outcome.done()):
            if outcome.done():
                outcome.result()  # an error need not wait for the slowest rank
            time.sleep(0.05)
        return outcome.result()


@contextmanager
def join_world(
    device: DeviceName = "auto", timeout: int = 600, url: str | None = None
) -> Iterator[World]:
    """Join the job at a rendezvous `url`, or the one that torchrun started, or else work alone.

    An error that leaves this block on one rank ends the job on all, with its cause.
    """
    store, rank, places = meet(url, timeout, () if device == "cpu" else _usable_gpus())
    choose_interface(rank, places)
    hosts = [place.host for place in places]
    roll_call = RollCall(store, rank, hosts, timeout)
    limit, size, intact = timedelta(seconds=timeout), len(places), True
    try:
        chosen = choose_devices(device, places)[rank]
        if chosen.type == "cuda":
            torch.cuda.set_device(chosen)
        backend = "nccl" if chosen.type == "cuda" else "gloo"
        dist.init_process_group(backend, store=store, rank=rank, world_size=size, timeout=limit)
        host_group, loader_group = (dist.new_group(backend="gloo", timeout=limit) for _ in range(2))
        near = [place.gpus for place in places if place.host == hosts[rank]]
        local_size = near.count(places[rank].gpus)
        yield World(rank, size, chosen, local_size, len(near), host_group, loader_group)
    except Exception as error:
        cause = roll_call.explain(error)
        intact = size == 1 or isinstance(cause, UserError)
        if intact and (group := dist.group.WORLD) is not None:
            group.abort()  # or closing NCCL would wait for the ranks that made no mistake
        if cause is error:
            raise
        raise cause from None
    finally:
        roll_call.close()
        if intact and dist.is_initialized():  # a broken group would wait for its lost rank
            dist.destroy_process_group()


def choose_devices(wanted: DeviceName, places: list[Place]) -> list[torch.device]:
    """For each rank, the first of its GPUs that no earlier rank has taken."""
    if wanted != "cuda" and not any(place.gpus for place in places):
        return [torch.device("cpu")] * len(places)
    # LOCAL_RANK will not do: two replicas on one host both count from 0.
    taken: list[str] = []
    for here in places:
        if not (free := [gpu for gpu in here.gpus if gpu not in taken]):
            near = sum((place.host, place.gpus) == (here.host, here.gpus) for place in places)
            raise UserError(
                f"{near} rank(s) share {here.host}, which has {len(here.gpus)} GPU(s) that this "
                "torch and FBGEMM can use. Start one rank for each GPU, or pass --train.device cpu."
            )
        taken.append(free[0])
    indices = (place.gpus.index(gpu) for place, gpu in zip(places, taken, strict=True))
    return [torch.device("cuda", index) for index in indices]


def _usable_gpus() -> tuple[str, ...]:
    if fbgemm_gpu.__variant__ == "cpu" or not torch.cuda.is_available():
        return ()
    indices = range(torch.cuda.device_count())
    return tuple(str(torch.cuda.get_device_properties(index).uuid) for index in indices)
