"""The errors that commands report without a traceback."""

import os
import sys
from contextlib import suppress
from typing import NoReturn

MISTAKE = 2
"""The exit code after a `UserError`. No launcher runs such a job again."""


class UserError(Exception):
    """A mistake in the user's input or settings. The message says how to mend it."""


class JobFailure(Exception):
    """A lost rank, a cut link or a full disk. The same command can be run again."""


def exit_now(message: str | None, code: int) -> NoReturn:
    """Print `message` and exit without joining threads, which may be waiting for a lost rank."""
    with suppress(OSError, ValueError):
        sys.stdout.flush()
        if message:
            sys.stderr.write(f"aefs: {message}\n")
        sys.stderr.flush()
    os._exit(code)
