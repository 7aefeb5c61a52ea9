"""How the ranks find each other, and the network interface on which they then listen."""

import ipaddress
import os
import socket
import time
import uuid
from contextlib import suppress
from datetime import timedelta
from pathlib import Path

import msgspec
import psutil
import torch.distributed as dist

from aefs_rec.errors import JobFailure

STORE_VARIABLE = "AEFS_STORE_FILE"
"""How the launcher tells the ranks of a single-host job where to meet."""
LEAST_PATIENCE = 60
"""Seconds. Ranks start further apart than they ever are later."""


class Place(msgspec.Struct, frozen=True):
    host: str
    gpus: tuple[str, ...]
    """The UUIDs of those that it can use. Containers and Slurm steps each number theirs from 0."""
    network: str
    """The same for ranks that share a loopback interface."""
    address: str | None
    """From which this rank reaches rank 0's host."""


def meet(
    url: str | None, timeout: int, gpus: tuple[str, ...]
) -> tuple[dist.Store, int, list[Place]]:
    """A store that only this attempt of the job uses, this rank, and where all ranks are."""
    patience = timedelta(seconds=max(timeout, LEAST_PATIENCE))
    here = Place(
        socket.gethostname(), gpus, _network(), _address_towards(os.environ.get("MASTER_ADDR"))
    )
    try:
        store, rank, size = _open_store(url, patience)
        store.set_timeout(patience)
        attempt = _greet(store, rank, size, patience)
        attempt.set(f"place/{rank}", msgspec.json.encode(here).decode())
        places = [attempt.get(f"place/{other}") for other in range(size)]
    except RuntimeError as error:
        raise JobFailure(
            f"Rank {os.environ.get('RANK', 0)} on {here.host} could not meet the other ranks "
            f"within {patience.total_seconds():.0f} s: {str(error).splitlines()[0]}"
        ) from None
    return attempt, rank, [msgspec.json.decode(place, type=Place) for place in places]


def choose_interface(rank: int, places: list[Place]) -> None:
    """Left alone, gloo listens wherever the host's name points, be that public or loopback."""
    if len({place.network for place in places}) == 1:
        os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
        os.environ.setdefault("NCCL_SOCKET_IFNAME", "lo")
        return
    others = (place.address for place in places if place.network != places[rank].network)
    address = places[rank].address or _address_towards(next(filter(None, others), None))
    for name, addresses in psutil.net_if_addrs().items():
        if any(one.address == address for one in addresses):
            os.environ.setdefault("GLOO_SOCKET_IFNAME", name)


def _open_store(url: str | None, patience: timedelta) -> tuple[dist.Store, int, int]:
    if not url and "RANK" not in os.environ:
        return dist.HashStore(), 0, 1
    if not url and STORE_VARIABLE in os.environ:
        store = dist.FileStore(os.environ[STORE_VARIABLE], -1)
        return store, int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
    return next(dist.rendezvous(url or "env://", timeout=patience))


def _greet(store: dist.Store, rank: int, size: int, patience: timedelta) -> dist.Store:
    """Rank 0 gives the others a new prefix, since the store may hold an earlier attempt's keys.

    torchrun's count of restarts will not do, because it differs between hosts.
    """
    token = uuid.uuid4().hex
    if rank:
        store.set(f"hello/{rank}", token)
        prefix = store.get(f"welcome/{token}").decode()
        store.set(f"{prefix}-arrived/{rank}", "")
        return dist.PrefixStore(prefix, store)
    deadline, missing = time.monotonic() + patience.total_seconds(), list(range(1, size))
    welcomed = set()
    while missing := [one for one in missing if not store.check([f"{token}-arrived/{one}"])]:
        if time.monotonic() > deadline:
            raise dist.DistStoreError(f"no word from rank {', '.join(map(str, missing))}.")
        for key in (f"hello/{one}" for one in missing):
            if store.check([key]) and (guest := store.get(key).decode()) not in welcomed:
                store.set(f"welcome/{guest}", token)
                welcomed.add(guest)
        time.sleep(0.02)
    return dist.PrefixStore(token, store)


def _network() -> str:
    with suppress(OSError):
        boot = Path("/proc/sys/kernel/random/boot_id").read_text()
        return f"{boot} {Path('/proc/self/ns/net').readlink()}"
    return socket.gethostname()


def _address_towards(host: str | None) -> str | None:
    """This host's address on the route to `host`, unless that is loopback. Nothing is sent."""
    if host is None:
        return None
    with suppress(OSError):
        family, kind, _, _, target = socket.getaddrinfo(host, 1, type=socket.SOCK_DGRAM)[0]
        with socket.socket(family, kind) as probe:
            probe.connect(target)
            address = probe.getsockname()[0]
        return None if ipaddress.ip_address(address).is_loopback else address
    return None
