"""From the `[data]` section to prepared data, built now or found in the cache."""

import logging
import os
from hashlib import sha256
from pathlib import Path
from tempfile import TemporaryDirectory

import msgspec
import pyarrow as pa

from aefs_rec.config.data import DataConfig
from aefs_rec.data.build import build
from aefs_rec.data.cache import cached
from aefs_rec.data.prepared import Prepared
from aefs_rec.data.settings import open_source, with_format_defaults
from aefs_rec.data.source import Source
from aefs_rec.data.splits import held_out_shares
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

    def write(folder: Path) -> None:
        _log.info("Preparing %s in %s", config.path, folder.with_suffix(""))
        with TemporaryDirectory(dir=folder) as scratch:
            build(config, sources, folder, Path(scratch), earlier)
        pa.default_memory_pool().release_unused()  # Training follows in the same process.

    return cached(cache_folder(config), _identity(config, sources, earlier), write, Prepared.open)


def _identity(config: DataConfig, sources: dict[str, Source], earlier: Encoder | None) -> bytes:
    settings = msgspec.structs.replace(
        config, path=None, valid_path=None, test_path=None, cache=None
    )
    files = {split: source.identity() for split, source in sources.items()}
    parts = [msgspec.json.encode([_CACHE_VERSION, FORMAT_VERSION, settings, files])]
    if earlier:
        sizes = {table: known.rows for table, known in earlier.vocabularies.items()}
        fitted = [earlier.recipe, earlier.transforms, earlier.slots, sizes]
        parts.append(msgspec.json.encode(fitted))
        parts += [sha256(known.keys.data).digest() for known in earlier.vocabularies.values()]
    return b"".join(parts)
