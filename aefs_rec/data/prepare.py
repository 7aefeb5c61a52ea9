"""The cache of prepared data: an entry is complete or absent, and is built by one process."""

import hashlib
import logging
import os
import shutil
from contextlib import suppress
from pathlib import Path

import msgspec
import pyarrow as pa
from filelock import FileLock

from aefs_rec.config.data import DataConfig
from aefs_rec.data.build import build
from aefs_rec.data.prepared import Prepared
from aefs_rec.data.settings import open_source, with_format_defaults
from aefs_rec.data.source import Source
from aefs_rec.data.splits import held_out_shares
from aefs_rec.errors import UserError
from aefs_rec.features.encoder import FORMAT_VERSION, Encoder

_log = logging.getLogger(__name__)
_CACHE_VERSION = 3
"""Raise it with any change to what preparation writes for the same input and settings."""


def cache_folder(config: DataConfig) -> Path:
    if config.cache:
        return Path(config.cache).expanduser().absolute()
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "aefs-rec"


def prepare(config: DataConfig, earlier: Encoder | None = None) -> Prepared:
    """Encode the input, or reuse the result of an earlier call with the same files and settings.

    The encoder extends `earlier`, if that is given.
    """
    config = with_format_defaults(config)
    held_out_shares(config)
    sources = {"train": open_source(config, config.path)}
    for split, location in (("valid", config.valid_path), ("test", config.test_path)):
        if location:
            sources[split] = open_source(config, location)
    root = cache_folder(config)
    folder = root / _key(config, sources, earlier)
    with suppress(UserError):
        return Prepared.open(folder)
    try:
        root.mkdir(mode=0o700, parents=True, exist_ok=True)
        with FileLock(folder.with_suffix(".lock"), mode=0o600):
            with suppress(UserError):  # The process that held the lock may have built it.
                return Prepared.open(folder)
            _build_entry(config, sources, folder, earlier)
    except OSError as error:
        raise UserError(
            f"Cannot write prepared data to {root}: {error}. Set data.cache to another folder."
        ) from error
    prepared = Prepared.open(folder)
    _log.info("Prepared %s rows in %s", f"{sum(prepared.rows.values()):,}", folder)
    return prepared


def _key(config: DataConfig, sources: dict[str, Source], earlier: Encoder | None) -> str:
    settings = msgspec.structs.replace(
        config, path=None, valid_path=None, test_path=None, cache=None
    )
    files = {split: source.identity() for split, source in sources.items()}
    text = msgspec.json.encode([_CACHE_VERSION, FORMAT_VERSION, settings, files])
    digest = hashlib.sha256(text)
    if earlier:
        sizes = {table: known.rows for table, known in earlier.vocabularies.items()}
        digest.update(
            msgspec.json.encode([earlier.recipe, earlier.transforms, earlier.slots, sizes])
        )
        for known in earlier.vocabularies.values():
            digest.update(known.keys.data)
    return digest.hexdigest()[:24]


def _build_entry(
    config: DataConfig, sources: dict[str, Source], folder: Path, earlier: Encoder | None
) -> None:
    partial = folder.with_suffix(".partial")
    for stale in (folder, partial):
        shutil.rmtree(stale, ignore_errors=True)
    try:
        partial.mkdir(mode=0o700)
        scratch = partial / "scratch"
        scratch.mkdir()
        build(config, sources, partial, scratch, earlier)
        shutil.rmtree(scratch)
        for path in partial.iterdir():
            path.chmod(0o600)
        partial.rename(folder)
    finally:
        shutil.rmtree(partial, ignore_errors=True)
        pa.default_memory_pool().release_unused()  # Training follows in the same process.
