"""torchrun, with its flags. On one host, the rendezvous is a private file and no port is public."""

import os
import signal
import sys
import tempfile
import threading
import time
from argparse import Namespace
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import psutil
from torch.distributed import run as torchrun
from torch.distributed.elastic.agent.server.local_elastic_agent import LocalElasticAgent
from torch.distributed.elastic.multiprocessing import SignalException
from torch.distributed.elastic.multiprocessing.errors import ChildFailedError
from torch.distributed.elastic.rendezvous import RendezvousError
from torch.distributed.launcher import api

from aefs_rec.distributed.process import terminate_with_parent
from aefs_rec.distributed.rendezvous import STORE_VARIABLE
from aefs_rec.errors import MISTAKE, exit_now

STUCK_SECONDS = 5


class _Agent(LocalElasticAgent):
    """Does not restart after a user's mistake. Ending closes the rendezvous for other hosts too."""

    def _monitor_workers(self, worker_group: Any) -> Any:
        result = super()._monitor_workers(worker_group)
        if any(failure.exitcode == MISTAKE for failure in result.failures.values()):
            self._remaining_restarts = 0
        return result


def main(arguments: list[str]) -> int:
    flags = torchrun.parse_args(arguments)
    vars(api)["LocalElasticAgent"] = _Agent  # torchrun has no setting for its agent
    with ExitStack() as stack:
        if os.environ.get("TORCHX_JOB_ID", "").startswith("local_cwd:"):
            terminate_with_parent()
            # TorchX gives all replicas of a local job the same folder for logs.
            _rendezvous_in(Path(os.environ["PET_LOG_DIR"], flags.rdzv_id), flags)
        elif flags.nnodes in ("1", "1:1"):
            _rendezvous_in(Path(stack.enter_context(tempfile.TemporaryDirectory())), flags)
        else:
            patience = flags.monitor_interval + STUCK_SECONDS
            threading.Thread(target=_exit_if_cut_off, args=(patience,), daemon=True).start()
        try:
            torchrun.run(flags)
        except SignalException as stop:
            return 128 + stop.sigval
        except ChildFailedError as error:
            return _report(error)
        except RendezvousError as error:
            cause = str(error) or type(error).__name__
            print(f"aefs: another host has ended, or cannot be reached: {cause}", file=sys.stderr)
            return 1
    return 0


def _rendezvous_in(folder: Path, flags: Namespace) -> None:
    folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    flags.standalone, flags.local_addr = False, "127.0.0.1"
    flags.rdzv_backend, flags.rdzv_endpoint = "c10d", str(folder / "launchers.store")
    flags.rdzv_conf = ",".join(filter(None, [flags.rdzv_conf, "store_type=file"]))
    os.environ[STORE_VARIABLE] = str(folder / "ranks.store")
    # Or torchrun would serve a store to its ranks, on every interface.
    os.environ["TORCH_DISABLE_SHARE_RDZV_TCP_STORE"] = "1"


def _exit_if_cut_off(patience: float) -> None:
    """Exit if the ranks end unnoticed, as when torchrun waits for its store over a cut link."""
    noticed = time.monotonic()
    while time.monotonic() < noticed + patience:
        time.sleep(1)
        try:
            states = {rank.status() for rank in psutil.Process().children()}
        except psutil.NoSuchProcess:
            states = set()
        if states != {psutil.STATUS_ZOMBIE}:
            noticed = time.monotonic()
    exit_now("This host's ranks have ended, and it cannot reach the rendezvous host.", 1)


def _report(error: ChildFailedError) -> int:
    """The first failed rank's exit code. Names the signal that killed it, if one did."""
    if any(failure.exitcode == MISTAKE for failure in error.failures.values()):
        return MISTAKE
    rank, failure = error.get_first_failure()
    if failure.exitcode >= 0:
        return failure.exitcode
    killer = signal.Signals(-failure.exitcode)
    hint = " The system does that when memory runs out." if killer == signal.SIGKILL else ""
    print(f"aefs: rank {rank} was killed by {killer.name}.{hint}", file=sys.stderr)
    return 128 + killer


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
