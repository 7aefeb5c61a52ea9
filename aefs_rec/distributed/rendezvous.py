"""The job's key-value store: the rendezvous that starts a job, and the roll call that ends one."""

import ipaddress
import os
import socket
import sys
import threading
import time
import traceback
import uuid
from contextlib import suppress
from datetime import timedelta
from hashlib import sha256
from itertools import count
from pathlib import Path
from typing import Literal

import msgspec
import psutil
import torch.distributed as dist

from aefs_rec.errors import MISTAKE, JobFailure, UserError, exit_now

STORE_VARIABLE = "AEFS_STORE_FILE"
"""Set by the launcher of a single-host job to the path of the ranks' `FileStore`."""
MIN_RENDEZVOUS_SECONDS = 60
POLL_SECONDS = 0.5
ANSWER_SECONDS = 3.0
BEAT_POLLS, SILENT_BEATS = 10, 6
"""A rank that misses so many heartbeats is lost. Not seconds: a whole job may be suspended."""
_DONE = 2**40
_PACKAGE = Path(__file__).parents[1]


class RankInfo(msgspec.Struct, frozen=True):
    """What a rank tells the others at the rendezvous."""

    host: str
    gpus: tuple[str, ...]
    """UUIDs of its usable GPUs. Indices are ambiguous: each container numbers its own from 0."""
    current_gpu: int = 0
    network: str = ""
    """Equal for ranks that share a loopback interface."""
    address: str | None = None
    """Its address on the route to rank 0's host."""


def rendezvous(
    url: str | None, timeout: int, gpus: tuple[str, ...], current_gpu: int
) -> tuple[dist.Store, int, list[RankInfo]]:
    """Returns a store that only this attempt of the job uses, this rank, and all ranks' info."""
    limit = timedelta(seconds=max(timeout, MIN_RENDEZVOUS_SECONDS))
    address = _address_towards(os.environ.get("MASTER_ADDR"))
    own = RankInfo(socket.gethostname(), gpus, current_gpu, _network(), address)
    try:
        store, rank, size = _open_store(url, limit)
        store, infos = _meet(store, rank, size, msgspec.json.encode(own).decode(), limit)
        return store, rank, [msgspec.json.decode(info, type=RankInfo) for info in infos]
    except RuntimeError as error:
        raise JobFailure(
            f"Rank {os.environ.get('RANK', 0)} on {own.host} could not complete the rendezvous "
            f"within {limit.total_seconds():.0f} s: {str(error).splitlines()[0]}"
        ) from None


def interface_variables(rank: int, ranks: list[RankInfo]) -> dict[str, str]:
    """Where to listen. By default gloo follows the host's name, be that public or loopback."""
    if len({info.network for info in ranks}) == 1:
        return {"GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo"}
    others = (info.address for info in ranks if info.network != ranks[rank].network)
    address = ranks[rank].address or _address_towards(next(filter(None, others), None))
    for name, addresses in psutil.net_if_addrs().items():
        if any(one.address == address for one in addresses):
            return {"GLOO_SOCKET_IFNAME": name}
    return {}


def _open_store(url: str | None, limit: timedelta) -> tuple[dist.Store, int, int]:
    if (group := dist.group.WORLD) is not None:
        return dist.PrefixStore("aefs", group.get_group_store()), group.rank(), group.size()
    if not url and "RANK" not in os.environ:
        return dist.HashStore(), 0, 1
    if not url and STORE_VARIABLE in os.environ:
        rank, size = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
        store: dist.Store = dist.FileStore(os.environ[STORE_VARIABLE], -1)
    else:
        store, rank, size = next(dist.rendezvous(url or "env://", timeout=limit))
    store.set_timeout(limit)
    return store, rank, size


def _meet(
    store: dist.Store, rank: int, size: int, info: str, limit: timedelta
) -> tuple[dist.Store, list[bytes]]:
    """Swap `info` under a prefix made of all ranks' random tokens, and so new to the store.

    The store may hold an earlier attempt's keys, and torchrun's count of restarts differs between
    hosts. A rank that reads a stale token is alone under its prefix, and reads them again.
    """
    keys, deadline = [str(one) for one in range(size)], time.monotonic() + limit.total_seconds()
    attempt = tokens = dist.PrefixStore("token", store)
    tokens.set(keys[rank], uuid.uuid4().hex)
    while time.monotonic() < deadline:
        if tokens.check(keys):
            attempt = dist.PrefixStore(sha256(b"".join(tokens.multi_get(keys))).hexdigest(), store)
            attempt.set(keys[rank], info)
            if attempt.check(keys):
                return attempt, attempt.multi_get(keys)
        time.sleep(0.02)
    missing = (key for key in keys if not attempt.check([key]))
    raise dist.DistStoreError(f"no word from rank {', '.join(missing)}.")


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


class Answer(msgspec.Struct, frozen=True):
    state: Literal["mistake", "failed", "busy", "waiting"]
    """`waiting` is a rank whose collective failed; `busy` one that has noticed nothing."""
    detail: str


class RollCall:
    """After an error on any rank, all ranks report their state and agree on the cause.

    A failed collective says only that some peer was late or gone. So each rank keeps a thread that
    answers through the store. If `may_exit`, it also ends a process whose main thread is stuck.
    NCCL may not notice a dead peer at all, so that thread also listens for the next rank's.
    """

    def __init__(
        self, store: dist.Store, rank: int, hosts: list[str], timeout: int, may_exit: bool
    ) -> None:
        self._store, self._rank, self._hosts, self._timeout = store, rank, hosts, timeout
        self._watched, self._may_exit = threading.get_ident(), may_exit
        self._own: Answer | None = None
        self._verdict: Exception | None = None
        self._wake = threading.Event()
        self._thread = threading.Thread(target=self._watch, name="aefs-roll-call", daemon=True)
        if len(hosts) > 1:
            self._thread.start()

    def close(self) -> None:
        self._wake.set()
        if self._thread.is_alive():
            self._thread.join(POLL_SECONDS)

    def explain(self, error: Exception) -> Exception:
        """Tell the other ranks of `error`; returns what to raise, which is `error` for a bug."""
        if len(self._hosts) == 1:
            return error
        self._own = own = _answer_for(error)
        self._wake.set()
        self._thread.join(ANSWER_SECONDS + 2)  # over a cut link, the store never answers
        if own.state == "failed" and not isinstance(error, JobFailure):
            return error
        if self._verdict is None and own.state == "waiting":
            return self._lost_contact(own.detail)
        return self._verdict or error

    def _lost_contact(self, detail: str = "") -> Exception:
        return JobFailure(
            f"{self._name(self._rank)} lost contact with the rendezvous at {self._name(0)}: "
            f"that host has failed or the network is cut. {detail}"
        )

    def _listen(self) -> None:
        """Until this rank has an error or is done, or another has an error or is silent."""
        own, neighbour = (f"beat/{(self._rank + at) % len(self._hosts)}" for at in (0, 1))
        last, silent, polls = 0, 0, count(1)
        while not self._wake.wait(POLL_SECONDS) and not self._store.check(["alarm"]):
            if next(polls) % BEAT_POLLS == 0:
                self._store.add(own, 1)
                beats = self._store.add(neighbour, 0)
                last, silent = beats, silent + 1 if last == beats < _DONE else 0
                if silent >= SILENT_BEATS and self._may_exit:
                    return
        if self._wake.is_set() and self._own is None:
            self._store.add(own, _DONE)

    def _watch(self) -> None:
        try:
            self._listen()
            if self._wake.is_set() and self._own is None:
                return
            self._verdict = verdict = self._judge(self._call())
        except RuntimeError:  # the store is gone, which gloo will notice and NCCL may not
            if self._wake.wait(SILENT_BEATS * BEAT_POLLS * POLL_SECONDS):
                return
            verdict = self._lost_contact()
        if self._may_exit and not self._wake.wait(1):  # the rank at fault prints first
            mistake = isinstance(verdict, UserError)
            exit_now(None if mistake and self._rank else str(verdict), MISTAKE if mistake else 1)

    def _call(self) -> dict[int, Answer]:
        self._store.set("alarm", "")
        deadline = time.monotonic() + ANSWER_SECONDS
        self._wake.wait(ANSWER_SECONDS / 2)  # for this rank's own error, if one is coming
        own = self._own or Answer("busy", self._position())
        keys = [f"answer/{rank}" for rank in range(len(self._hosts))]
        self._store.set(keys[self._rank], msgspec.json.encode(own).decode())
        while not self._store.check(keys) and time.monotonic() < deadline:
            time.sleep(0.05)
        return {
            rank: msgspec.json.decode(self._store.get(key), type=Answer)
            for rank, key in enumerate(keys)
            if self._store.check([key])
        }

    def _judge(self, answers: dict[int, Answer]) -> Exception:
        def having(state: str) -> dict[int, str]:
            return {rank: one.detail for rank, one in answers.items() if one.state == state}

        for state, kind in (("mistake", UserError), ("failed", JobFailure)):
            for rank, detail in (found := having(state)).items():
                everywhere = len(found) == len(self._hosts)
                return kind(detail if everywhere else f"{self._name(rank)} failed: {detail}")
        if silent := [self._name(rank) for rank in range(len(self._hosts)) if rank not in answers]:
            return JobFailure(
                f"No answer from {', '.join(silent)}: killed, frozen or cut off from the network."
            )
        if busy := [f"{self._name(rank)} is stuck in {at}" for rank, at in having("busy").items()]:
            return JobFailure(
                f"{'; '.join(busy)}. The others waited {self._timeout} s (train.timeout)."
            )
        return JobFailure(f"All ranks run, but cannot reach each other. {answers[0].detail}")

    def _name(self, rank: int) -> str:
        return f"rank {rank} on {self._hosts[rank]}"

    def _position(self) -> str:
        frame = sys._current_frames().get(self._watched)
        return _innermost(traceback.extract_stack(frame)) if frame else "its exit"


def _answer_for(error: Exception) -> Answer:
    if isinstance(error, UserError | JobFailure):
        return Answer("mistake" if isinstance(error, UserError) else "failed", str(error))
    text = str(error).partition("\n")[0]
    # gloo's errors have no type of their own: only the source file in their text tells them apart.
    if isinstance(error, dist.DistError) or (isinstance(error, RuntimeError) and "/gloo/" in text):
        return Answer("waiting", f"({text.partition('] ')[2].partition('. ')[0] or text})")
    at = _innermost(traceback.extract_tb(error.__traceback__))
    return Answer("failed", f"{type(error).__name__}: {text}, in {at}")


def _innermost(stack: traceback.StackSummary) -> str:
    """Names the innermost frame of `stack`, and the innermost one in this package."""
    ours = [frame for frame in stack if Path(frame.filename).is_relative_to(_PACKAGE)]
    places = (
        f"{frame.name} ({Path(frame.filename).name}:{frame.lineno})"
        for frame in stack[-1:] + ours[-1:]
    )
    return ", called from ".join(dict.fromkeys(places))
