"""Runs preparation's functions over pieces: on this host's threads, or on a Dask cluster.

Each result is stored in the scratch folder, which all workers share. So a piece that is done is
not done again, whether a worker was lost or the whole job.
"""

import hashlib
import logging
import pickle
import time
import uuid
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import cache, lru_cache
from pathlib import Path
from typing import Any, TypeVar

from aefs_rec.data.source import MAX_THREADS, map_in_order
from aefs_rec.errors import JobFailure, UserError

T = TypeVar("T")
R = TypeVar("R")
_log = logging.getLogger(__name__)
_PACKAGE = Path(__file__).parents[1]
CONNECT_SECONDS = 30


@contextmanager
def whole_file(path: Path, scratch: Path | None = None) -> Iterator[Path]:
    """Where to write it first. A worker that was given up for lost may still write the same."""
    new = (scratch or path.parent) / f"new-{uuid.uuid4().hex}"
    yield new
    new.replace(path)


def remembered(path: Path, function: Callable[..., R], *arguments: Any) -> R:
    """The function's result, which it gives only once."""
    if path.exists():
        return pickle.loads(path.read_bytes())
    result = function(*arguments)
    with whole_file(path) as new:
        new.write_bytes(pickle.dumps(result, pickle.HIGHEST_PROTOCOL))
    return result


class Workers:
    """This host's threads. Each use has a `name` of its own, which a restarted job repeats."""

    size = 1
    """How many can read the input apart. One reader shares the parsing among threads by itself."""
    parsing_threads = MAX_THREADS

    def __init__(self, scratch: Path) -> None:
        self.scratch = scratch

    def once(self, name: str, function: Callable[[], R]) -> R:
        """In this process."""
        return remembered(self.scratch / f"{name}.done", function)

    def map(
        self, name: str, function: Callable[[T], R], items: Sequence[T], parses: bool = False
    ) -> Iterator[R]:
        """In order. The function, the items and the results must all pickle."""
        tasks = [(self.scratch / f"{name}-{at}.done", item) for at, item in enumerate(items)]
        logged = time.monotonic()
        for done, result in enumerate(self._run(function, tasks, parses), 1):
            if time.monotonic() - logged > 10:
                _log.info("%s: %d of %d pieces", name.partition("-")[0], done, len(tasks))
                logged = time.monotonic()
            yield result

    def _run(self, function: Callable, tasks: list[tuple[Path, Any]], parses: bool) -> Iterator:
        threads = MAX_THREADS * (len(tasks) > 1 and not parses)
        return map_in_order(lambda task: remembered(task[0], function, task[1]), tasks, threads)


class _Cluster(Workers):
    """Dask places the tasks, and runs those of a lost worker again."""

    parsing_threads = 0

    def __init__(self, scratch: Path, client: Any) -> None:
        super().__init__(scratch)
        self._client = client
        if not client.nthreads():
            _log.info("Waiting for a worker to join the cluster")
            client.wait_for_workers(1)
        self.size = sum(client.nthreads().values())

    def _run(self, function: Callable, tasks: list[tuple[Path, Any]], parses: bool) -> Iterator:
        # A function may hold a catalogue, which would swamp the scheduler if each task carried it.
        (stored := self.scratch / f"{uuid.uuid4().hex}.task").write_bytes(pickle.dumps(function))
        pending: deque[Any] = deque()
        for task in tasks:
            arguments = str(stored), _code(), pickle.dumps(task)
            pending.append(self._client.submit(_on_worker, *arguments, pure=False))
            if len(pending) > 4 * max(self.size, 4):
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()


def _on_worker(function: str, code: str, task: bytes) -> Any:
    if code != _code():
        raise UserError("A worker has another release of aefs-rec. Install this one on all hosts.")
    if not Path(function).exists():
        raise UserError(
            f"A worker cannot see {Path(function).parents[2]}. data.cache must be on a file system "
            "that all hosts share, and the workers must run as the same user."
        )
    path, item = pickle.loads(task)
    return remembered(path, _stored_function(function), item)


@lru_cache(1)
def _stored_function(path: str) -> Callable:
    return pickle.loads(Path(path).read_bytes())


@cache
def _code() -> str:
    """A digest of the code that decides the rows."""
    files = sorted(file for part in ("data", "features") for file in _PACKAGE.glob(f"{part}/*.py"))
    return hashlib.sha256(b"".join(map(Path.read_bytes, files))).hexdigest()


@contextmanager
def workers_at(cluster: str | None, scratch: Path) -> Iterator[Workers]:
    """`cluster` is the address of a Dask scheduler."""
    scratch.mkdir(exist_ok=True)
    if cluster is None:
        yield Workers(scratch)
        return
    try:
        import distributed
    except ImportError:
        raise UserError("--cluster needs Dask: pip install 'aefs-rec[cluster]'.") from None
    try:
        client = distributed.Client(cluster, timeout=CONNECT_SECONDS, set_as_default=False)
    except (OSError, ValueError, RuntimeError) as error:
        raise JobFailure(f"Cannot reach a Dask scheduler at {cluster}: {error}") from None
    lost = distributed.KilledWorker, distributed.CancelledError, distributed.comm.CommClosedError
    try:
        with client:
            yield _Cluster(scratch, client)
    except (*lost, distributed.client.ClosedClientError) as error:
        raise JobFailure(
            f"The cluster at {cluster} failed: {error} The same command goes on from the pieces "
            "that are done."
        ) from None
