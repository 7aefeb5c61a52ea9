"""Folders that are complete or absent, built by one process, and removed once out of use."""

import hashlib
import os
import shutil
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import TypeVar

from filelock import FileLock

from aefs_rec.errors import UserError

T = TypeVar("T")

_NAME_LENGTH = 24
_KEPT_SECONDS = 30 * 24 * 3600


def cached(
    root: Path, identity: bytes, write: Callable[[Path], None], load: Callable[[Path], T]
) -> T:
    """`load` the entry for `identity`. If that fails, `write` the entry first."""
    folder = root / hashlib.sha256(identity).hexdigest()[:_NAME_LENGTH]
    mark_used(folder)
    with suppress(UserError, OSError):
        return load(folder)
    try:
        root.mkdir(mode=0o700, parents=True, exist_ok=True)
        _remove_unused(root)
        with FileLock(folder.with_suffix(".lock"), mode=0o600):
            with suppress(UserError, OSError):  # The process that held the lock may have built it.
                return load(folder)
            _build(folder, write)
    except OSError as error:
        raise UserError(
            f"Cannot write prepared data to {root}: {error}. Set data.cache to another folder."
        ) from error
    return load(folder)


def cached_files(
    root: Path, identity: bytes, write: Callable[[Path], None], names: Sequence[str]
) -> list[str]:
    """The paths of the files that `write` makes."""

    def paths(folder: Path) -> list[str]:
        return [str((folder / name).resolve(strict=True)) for name in names]

    return cached(root, identity, write, paths)


def mark_used(folder: Path) -> None:
    with suppress(OSError):  # A read-only cache still serves.
        os.utime(folder)


def _build(folder: Path, write: Callable[[Path], None]) -> None:
    _remove(folder)
    partial = folder.with_suffix(".partial")
    try:
        partial.mkdir(mode=0o700)
        write(partial)
        for path in partial.iterdir():
            path.chmod(0o600)
        partial.rename(folder)
    finally:
        shutil.rmtree(partial, ignore_errors=True)


def _remove_unused(root: Path) -> None:
    """Old entries, and what killed builds left. A running build holds its lock."""
    for lock in root.glob("[0-9a-f]" * _NAME_LENGTH + ".lock"):
        folder = lock.with_suffix("")
        if not _recently_used(folder):
            with suppress(OSError), FileLock(lock, timeout=0, mode=0o600):
                if not _recently_used(folder):
                    _remove(folder)
                    lock.unlink()


def _recently_used(folder: Path) -> bool:
    try:
        return time.time() - folder.stat().st_mtime < _KEPT_SECONDS
    except FileNotFoundError:
        return False


def _remove(folder: Path) -> None:
    for path in (folder, folder.with_suffix(".partial")):
        shutil.rmtree(path, ignore_errors=True)
