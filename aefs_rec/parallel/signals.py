"""Stopping on request, and not outliving the launcher."""

import os
import signal
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

TERMINATED = 128 + signal.SIGTERM
"""The exit code after SIGTERM. It is not 0, so that a scheduler runs the job again."""


@contextmanager
def on_sigterm(action: Callable[[], None]) -> Iterator[None]:
    """Within this, SIGTERM calls `action`. Python lets only the main thread arrange that."""
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    before = signal.signal(signal.SIGTERM, lambda *_: action())
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, signal.SIG_DFL if before is None else before)


def terminate_with_parent() -> None:
    """Launchers give their children sessions of their own, so a killed launcher orphans them."""
    parent = os.getppid()

    def watch() -> None:
        while os.getppid() == parent:
            time.sleep(0.5)
        os.kill(os.getpid(), signal.SIGTERM)

    threading.Thread(target=watch, name="aefs-parent", daemon=True).start()
