"""When one rank meets an error, all say how they are, agree on the cause, and end.

A failed collective says only that some peer was late or gone. So each rank keeps a thread that
answers through the job's store, even while its main thread is stuck.
"""

import sys
import threading
import time
import traceback
from pathlib import Path
from typing import Literal

import msgspec
import torch.distributed as dist

from aefs_rec.errors import JobFailure, UserError, exit_now

POLL_SECONDS = 0.5
ANSWER_SECONDS = 3.0
_PACKAGE = Path(__file__).parents[1]


class Answer(msgspec.Struct, frozen=True):
    state: Literal["mistake", "failed", "busy", "waiting"]
    """`waiting` is a rank whose collective failed; `busy` one that has noticed nothing."""
    detail: str


class RollCall:
    def __init__(self, store: dist.Store, rank: int, hosts: list[str], timeout: int) -> None:
        self._store, self._rank, self._hosts, self._timeout = store, rank, hosts, timeout
        self._watched = threading.get_ident()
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
            return JobFailure(
                f"{self._name(self._rank)} lost contact with {self._name(0)}, where the ranks "
                f"meet: that host has failed or the network is cut. {own.detail}"
            )
        return self._verdict or error

    def _watch(self) -> None:
        try:
            while not self._wake.wait(POLL_SECONDS) and not self._store.check(["alarm"]):
                pass
            if self._wake.is_set() and self._own is None:
                return
            self._verdict = verdict = self._judge(self._call())
        except RuntimeError:  # the store is gone, and the next collective will fail too
            return
        if self._own is None:
            time.sleep(1)  # the rank at fault speaks first
        if self._own is None:
            mistake = isinstance(verdict, UserError)
            exit_now(None if mistake and self._rank else str(verdict), 2 if mistake else 1)

    def _call(self) -> dict[int, Answer]:
        self._store.set("alarm", "")
        deadline = time.monotonic() + ANSWER_SECONDS
        answers: dict[int, Answer] = {}
        given = None
        while True:
            if (own := self._own or given or Answer("busy", self._position())) != given:
                self._store.set(f"answer/{self._rank}", msgspec.json.encode(own).decode())
                given = own
            open_ranks = [
                rank
                for rank in range(len(self._hosts))
                if rank not in answers or answers[rank].state == "busy"
            ]
            if not open_ranks or time.monotonic() > deadline:
                return dict(sorted(answers.items()))
            time.sleep(0.05)
            for rank in open_ranks:
                if self._store.check([key := f"answer/{rank}"]):
                    answers[rank] = msgspec.json.decode(self._store.get(key), type=Answer)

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
    # gloo raises plain RuntimeErrors, which begin with the name of its source file.
    if isinstance(error, dist.DistError) or (isinstance(error, RuntimeError) and "/gloo/" in text):
        return Answer("waiting", f"({text.partition('] ')[2].partition('. ')[0] or text})")
    at = _innermost(traceback.extract_tb(error.__traceback__))
    return Answer("failed", f"{type(error).__name__}: {text}, in {at}")


def _innermost(stack: traceback.StackSummary) -> str:
    """The last frame, and the last that is this package's."""
    ours = [frame for frame in stack if Path(frame.filename).is_relative_to(_PACKAGE)]
    places = (
        f"{frame.name} ({Path(frame.filename).name}:{frame.lineno})"
        for frame in stack[-1:] + ours[-1:]
    )
    return ", called from ".join(dict.fromkeys(places))
