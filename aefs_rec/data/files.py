"""From a path, folder, glob or URI to the files that it names."""

from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from glob import has_magic
from pathlib import Path, PurePosixPath
from typing import Self
from urllib.parse import unquote

import pyarrow as pa
from pyarrow import fs

from aefs_rec.errors import UserError

_COMPRESSIONS = {".gz": "gzip", ".bz2": "bz2", ".zst": "zstd", ".lz4": "lz4"}


@dataclass(frozen=True)
class File:
    system: fs.FileSystem
    path: str
    partitions: dict[str, str] = field(default_factory=dict)
    """Columns that `key=value` folders stand for."""

    @property
    def name(self) -> str:
        return PurePosixPath(self.path).name

    @property
    def compression(self) -> str | None:
        """Arrow's own detection knows lower-case extensions only."""
        return _COMPRESSIONS.get(PurePosixPath(self.path.lower()).suffix)

    @property
    def extension(self) -> str:
        """That of the content, if the file is compressed."""
        name = PurePosixPath(self.path.lower())
        return PurePosixPath(name.stem).suffix if self.compression else name.suffix

    def sibling(self, name: str) -> Self:
        return type(self)(self.system, str(PurePosixPath(self.path).with_name(name)))

    def exists(self) -> bool:
        return self.system.get_file_info(self.path).is_file

    def identity(self) -> tuple:
        """Changes whenever the content may have."""
        info = self.system.get_file_info(self.path)
        # Unlike the modification time, the change time is not kept by `cp -p` or an archive.
        changed = Path(self.path).stat().st_ctime_ns if self.system.type_name == "local" else None
        return self.system.type_name, self.path, info.size, info.mtime_ns, changed, self.partitions


def find_files(location: str) -> list[File]:
    """The files at `location`, in the order of their paths."""
    try:
        system, path = _resolve(location)
        info = system.get_file_info(path)
        if info.is_file:
            return [File(system, path)]
        parts = PurePosixPath(path).parts
        if info.type == fs.FileType.Directory:
            fixed = len(parts)
        elif has_magic(path):
            fixed = next(depth for depth, part in enumerate(parts) if has_magic(part))
        else:
            raise UserError(f"{location}: no such file or folder.")
        root = system.get_file_info(str(PurePosixPath(*parts[:fixed])))
        paths = sorted(set(_expand(system, root, parts[fixed:])))
    except (OSError, pa.ArrowException) as error:
        raise UserError(f"{location}: {error}") from error
    if not paths:
        raise UserError(f"{location}: no data files there.")
    return [File(system, path, _partitions(PurePosixPath(path).parts[fixed:-1])) for path in paths]


def _resolve(location: str) -> tuple[fs.FileSystem, str]:
    if "://" in location:
        return fs.FileSystem.from_uri(location)
    return fs.LocalFileSystem(), str(Path(location).expanduser().absolute())


def _expand(system: fs.FileSystem, info: fs.FileInfo, patterns: tuple[str, ...]) -> list[str]:
    """The files below `info` that match `patterns`. A folder that matches is taken whole."""
    if info.is_file:
        return [] if set(patterns) - {"**"} else [info.path]
    if info.type != fs.FileType.Directory:
        return []
    pattern = patterns[0] if patterns else "*"
    found = _expand(system, info, patterns[1:]) if pattern == "**" else []
    for child in system.get_file_info(fs.FileSelector(info.path)):
        name = child.base_name
        # Markers, checksums and unfinished output, as Spark and Hadoop leave them.
        if name.startswith((".", "_", "README")) and "=" not in name:
            continue
        if fnmatchcase(name, pattern):
            found += _expand(system, child, patterns if pattern == "**" else patterns[1:])
    return found


def _partitions(folders: tuple[str, ...]) -> dict[str, str]:
    pairs = (map(unquote, folder.split("=", 1)) for folder in folders if "=" in folder)
    return {key: "" if value == "__HIVE_DEFAULT_PARTITION__" else value for key, value in pairs}
