"""This process's place in the job: its rank, its device and its process groups."""

import sys
from collections.abc import Callable, Iterator
from concurrent.futures import wait
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from datetime import timedelta
from typing import Any, TypeVar

import fbgemm_gpu
import torch
import torch.distributed as dist
from numpy.typing import NDArray

from aefs_rec.config.training import DeviceName
from aefs_rec.distributed.process import default_environment, in_background, quiet_dependencies
from aefs_rec.distributed.rendezvous import RankInfo, RollCall, interface_variables, rendezvous
from aefs_rec.errors import JobFailure, UserError

T = TypeVar("T")
BACKENDS = {"cpu": "gloo", "cuda": "nccl"}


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
    saver_group: dist.ProcessGroup
    """Likewise for checkpoints, which may be written in the background."""

    @property
    def readers(self) -> int:
        """Threads to read rows with. One cannot feed a GPU, and CPU ranks have no core to spare."""
        return 0 if self.device.type == "cpu" else 3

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

    def exchange(self, counts: NDArray, *columns: NDArray) -> list[NDArray]:
        """Sends each rank in turn so many rows of the columns. Returns what all have sent here."""
        sent = torch.as_tensor(counts, dtype=torch.int64)
        dist.all_to_all_single(received := torch.empty_like(sent), sent, group=self.host_group)
        sizes, arrived = (received.tolist(), sent.tolist()), []
        for column in map(torch.from_numpy, columns):
            target = column.new_empty(int(received.sum()), *column.shape[1:])
            dist.all_to_all_single(target, column, *sizes, self.host_group)
            arrived.append(target.numpy())
        return arrived

    def on_first(self, action: Callable[[], T]) -> T:
        """Run `action` on rank 0 alone; every rank gets its result, or its reported error."""
        outcome: list[Any] = [_attempt(action) if self.rank == 0 else (None, None)]
        dist.broadcast_object_list(outcome, 0, self.host_group)
        result, error = outcome[0]
        if error:
            raise error
        return result

    def on_each(self, action: Callable[[], T]) -> T:
        """Run `action`, which holds no collective. Every rank raises the first reported error."""
        result, error = _attempt(action)
        if first := next(filter(None, self.gather(error)), None):
            raise first
        return result

    def anywhere(self, condition: bool) -> bool:
        """Whether `condition` holds on any rank."""
        count = torch.tensor(int(condition))
        dist.all_reduce(count, group=self.host_group)
        return bool(count)

    def patiently(self, action: Callable[[], T]) -> T:
        """Run `action` on every rank, however long it takes, while still noticing a lost rank."""
        if self.size == 1:
            return action()
        outcome, running = in_background(action), True
        while running:
            running = self.anywhere(not wait([outcome], 0.05).done)
            error = outcome.exception() if outcome.done() else None
            if self.anywhere(error is not None):  # the roll call then names the rank and the cause
                raise error or dist.DistError("Another rank failed.")
        return outcome.result()


def _attempt(action: Callable[[], object]) -> tuple[Any, Exception | None]:
    try:
        return action(), None
    except (UserError, JobFailure) as error:
        return None, error


@contextmanager
def join_world(
    device: DeviceName = "auto", timeout: int = 600, url: str | None = None
) -> Iterator[World]:
    """Use the default process group, or else create one for the length of this block.

    A new group's ranks are those at the rendezvous `url`, or torchrun's, or this process alone.
    An error that leaves the block on one rank ends the job on all, with its cause.
    """
    borrowed = dist.is_initialized()
    store, rank, ranks = rendezvous(url, timeout, *_usable_gpus(device))
    hosts = [info.host for info in ranks]
    variables = interface_variables(rank, ranks)
    if borrowed:
        variables.pop("NCCL_SOCKET_IFNAME", None)  # NCCL would keep it, for the caller too
    roll_call = RollCall(store, rank, hosts, timeout, may_exit=not borrowed)
    limit, size, intact = timedelta(seconds=timeout), len(ranks), True
    excepthook = sys.excepthook  # which init_process_group replaces
    with default_environment(variables), quiet_dependencies(), ExitStack() as stack:
        try:
            if not _can_use(kind := _device_type(device, ranks)):
                raise UserError(
                    f"Ranks on {kind} need a process group with {BACKENDS[kind]}, and this one has "
                    f"{dist.get_backend_config()}. Change its backend, or train.device."
                )
            chosen = choose_devices(device, ranks)[rank]
            if kind == "cuda":
                stack.enter_context(torch.cuda.device(chosen))
            if not borrowed:
                dist.init_process_group(
                    BACKENDS[kind], store=store, rank=rank, world_size=size, timeout=limit
                )
            groups = [dist.new_group(backend="gloo", timeout=limit) for _ in range(3)]
            for group in groups if borrowed else ():
                stack.callback(dist.destroy_process_group, group)
            near = [info.gpus for info in ranks if info.host == hosts[rank]]
            yield World(rank, size, chosen, near.count(ranks[rank].gpus), len(near), *groups)
        except Exception as error:
            cause = roll_call.explain(error)
            intact = size == 1 or isinstance(cause, UserError)
            if intact and not borrowed and dist.group.WORLD is not None:
                dist.group.WORLD.abort()  # or closing NCCL would wait for the other ranks
            if cause is error:
                raise
            raise cause from None
        finally:
            roll_call.close()
            # Destroying a broken group would wait for its lost rank.
            if intact and not borrowed and dist.is_initialized():
                dist.destroy_process_group()
                sys.excepthook = excepthook


def choose_devices(wanted: DeviceName, ranks: list[RankInfo]) -> list[torch.device]:
    """Each rank's current GPU if those all differ, or else the first that no earlier rank took."""
    if _device_type(wanted, ranks) == "cpu":
        return [torch.device("cpu")] * len(ranks)
    if len({info.gpus[info.current_gpu] for info in ranks if info.gpus}) == len(ranks):
        return [torch.device("cuda", info.current_gpu) for info in ranks]
    # LOCAL_RANK cannot serve: two replicas on one host both count from 0.
    taken: list[str] = []
    for own in ranks:
        if not (free := [gpu for gpu in own.gpus if gpu not in taken]):
            near = sum((info.host, info.gpus) == (own.host, own.gpus) for info in ranks)
            raise UserError(
                f"{near} rank(s) share {own.host}, which has {len(own.gpus)} GPU(s) that this "
                "torch and FBGEMM can use. Start one rank for each GPU, or pass --train.device cpu."
            )
        taken.append(free[0])
    indices = (info.gpus.index(gpu) for info, gpu in zip(ranks, taken, strict=True))
    return [torch.device("cuda", index) for index in indices]


def _device_type(wanted: DeviceName, ranks: list[RankInfo]) -> str:
    return "cuda" if wanted == "cuda" or any(info.gpus for info in ranks) else "cpu"


def _can_use(kind: str) -> bool:
    """Whether the caller's process group, if there is one, has our backend for a device type."""
    return not dist.is_initialized() or f"{kind}:{BACKENDS[kind]}" in dist.get_backend_config()


def _usable_gpus(wanted: DeviceName) -> tuple[tuple[str, ...], int]:
    """Their UUIDs, and the index of the one that the caller works on."""
    allowed = wanted != "cpu" and fbgemm_gpu.__variant__ != "cpu" and _can_use("cuda")
    if not (allowed and torch.cuda.is_available()):
        return (), 0
    indices = range(torch.cuda.device_count())
    uuids = tuple(str(torch.cuda.get_device_properties(index).uuid) for index in indices)
    bound = dist.group.WORLD and dist.group.WORLD.bound_device_id
    return uuids, bound.index if bound else torch.cuda.current_device()
