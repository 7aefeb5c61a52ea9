"""The end of a job through no mistake of the user's."""

import os
import sys
from contextlib import suppress
from typing import NoReturn


class JobFailure(Exception):
    """A lost rank, a cut link or a full disk. The same command can be run again."""


def exit_now(message: str | None, code: int) -> NoReturn:
    """Python's own exit would wait for threads that are waiting for a lost rank."""
    with suppress(OSError, ValueError):
        sys.stdout.flush()
        if message:
            sys.stderr.write(f"aefs: {message}\n")
        sys.stderr.flush()
    os._exit(code)
