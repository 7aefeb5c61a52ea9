"""Writes that survive a killed process or a lost host."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from aefs_rec.errors import JobFailure

PARTIAL = ".partial"


def cannot_write(path: Path, cause: object) -> JobFailure:
    return JobFailure(
        f"Cannot write {path}: {cause}. What was saved before is whole: mend this, and run again."
    )


@contextmanager
def writing(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise cannot_write(path, error.strerror or error) from None


def sync(*paths: Path) -> None:
    """Put files, or the names in folders, on the disk."""
    for path in paths:
        descriptor = os.open(path, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


def write_whole(path: Path, content: bytes) -> None:
    partial = path.with_name(path.name + PARTIAL)
    with writing(path):
        partial.write_bytes(content)
        sync(partial)
        partial.replace(path)
        sync(path.parent)
