"""Atomic writes: a file or folder is whole or absent, even after a killed process or a lost host.

It is written in a hidden scratch folder beside its place, and then renamed. A writer holds a lock
in that folder, by which the next one tells a killed writer's scratch from a running one's.
"""

import fcntl
import hashlib
import os
import re
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from urllib.parse import unquote

import msgspec

from aefs_rec.errors import JobFailure, UserError

SCRATCH = ".aefs-scratch-"


def local_path(place: Path | str) -> Path:
    """A path, or a `file:` URI's. Any other URI is refused, even if `Path` has eaten a slash."""
    text = str(place)
    if not (scheme := re.match(r"[A-Za-z][A-Za-z0-9+.-]*:(/?)", text)):
        return Path(place)
    if not scheme[1]:  # Arrow would take a relative path such as day-16:05 for a URI.
        return Path(place).absolute()
    if file := re.fullmatch(r"(?i)file:(?://(?:localhost)?)?(/(?!/).*)", text):
        return Path(unquote(file[1]))
    raise UserError(
        f"{text} is a URI, which only input data may be. Give a path on a mounted file system."
    )


@contextmanager
def scratch_beside(path: Path) -> Iterator[Path]:
    """A private folder, which is removed after the block or else by the next writer there."""
    path.parent.mkdir(parents=True, exist_ok=True)
    for other in path.parent.glob(f"{SCRATCH}*"):
        with suppress(OSError):
            if name := (other / "lock").read_bytes():  # Empty until its writer holds it.
                with (other / "lock").open("r+b") as lock:
                    fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
                _clear(other, path.parent / Path(os.fsdecode(name)).name)
    folder = Path(tempfile.mkdtemp(prefix=SCRATCH, dir=path.parent))
    try:
        with (folder / "lock").open("wb", buffering=0) as lock:
            with suppress(OSError):  # A file system without locks can still be written.
                fcntl.flock(lock, fcntl.LOCK_EX)
                lock.write(os.fsencode(path.name))
            yield folder
    finally:
        _clear(folder, path)


def _clear(scratch: Path, path: Path) -> None:
    if (scratch / "old").exists() and not path.exists():  # It ended between its two renames.
        (scratch / "old").rename(path)
    shutil.rmtree(scratch, ignore_errors=True)


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Where to make a file or a flat folder, which takes `path`'s place if the block succeeds."""
    with scratch_beside(path) as scratch:
        new = scratch / f"new{path.suffix}"
        yield new
        _sync(*new.glob("*"), new)
        if new.is_dir() and path.is_dir():
            path.rename(scratch / "old")
        new.replace(path)
        _sync(path.parent)


def remove(folder: Path) -> None:
    """Renames it first, so that a part of it never looks whole."""
    with scratch_beside(folder) as scratch:
        folder.rename(scratch / "removed")


def _sync(*paths: Path) -> None:
    """Put files, or the names in folders, on the disk."""
    for path in paths:
        descriptor = os.open(path, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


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


def write_whole(path: Path, content: bytes) -> None:
    with writing(path), replacing(path) as new:
        new.write_bytes(content)


def write_json(path: Path, value: object) -> None:
    write_whole(path, msgspec.json.format(msgspec.json.encode(value)) + b"\n")


def sha256(path: Path, last: int | None = None) -> str:
    """Of the file, or of its `last` bytes."""
    with path.open("rb") as file:
        file.seek(max(path.stat().st_size - last, 0) if last else 0)
        return hashlib.file_digest(file, "sha256").hexdigest()
