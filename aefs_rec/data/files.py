"""The data files at a location: a file, a folder, a glob or a URI."""

import glob
import hashlib
import json
import os
import re
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path, PurePosixPath
from urllib.parse import unquote

import pyarrow as pa
import pyarrow.parquet as pq
from fsspec.implementations.arrow import ArrowFSWrapper
from fsspec.utils import glob_translate
from pyarrow import dataset, fs

from aefs_rec.errors import UserError

_NOT_DATA = re.compile(r"/(\.|_|README)[^/=]*(/|$)")
"""Markers, checksums and unfinished output, as Spark and Hadoop leave them."""
_COMPRESSIONS = {".gz": "gzip", ".bz2": "bz2", ".zst": "zstd", ".lz4": "lz4"}
_SIGNED_BYTES = 2**18
_EXPORT = "Its folder also holds superseded rows: export the table to plain Parquet files."


@dataclass(frozen=True)
class File:
    system: fs.FileSystem
    path: str
    below: str = ""
    """The part of the path that the location did not spell out."""

    @cached_property
    def partitions(self) -> dict[str, str]:
        """Columns that `key=value` folders stand for, as text: 007 is not 7.

        Folders by year, month and day also give a `date`, by which the rows can be split.
        """
        keys = [unquote(key) for key in re.findall(r"/([^/=]+)=[^/]*(?=/)", self.below)]
        hive = dataset.HivePartitioning(pa.schema(dict.fromkeys(keys, pa.string())))
        values = dataset.get_partition_keys(hive.parse(self.below))
        found = {key: values[key] or "" for key in keys}
        date = [found.get(key, "") for key in ("year", "month", "day")]
        return ({"date": "-".join(date)} if all(map(str.isdecimal, date)) else {}) | found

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

    @property
    def size(self) -> int:
        return self.system.get_file_info(self.path).size or 0

    def sibling(self, name: str) -> "File":
        return File(self.system, str(PurePosixPath(self.path).with_name(name)))

    @cached_property
    def signature(self) -> str:
        """Of its size, its two ends and its partition: the same after a move or a copy."""
        try:
            with self.system.open_input_file(self.path) as file:
                digest = hashlib.sha256(repr((size := file.size(), self.partitions)).encode())
                for start in (0, max(size - _SIGNED_BYTES, 0)):
                    digest.update(file.read_at(min(size, _SIGNED_BYTES), start))
        except (OSError, pa.ArrowException) as error:
            raise UserError(f"{self.path} cannot be read: {error}") from error
        return digest.hexdigest()[:32]

    def identity(self) -> tuple:
        """Changes whenever the content may have."""
        info = self.system.get_file_info(self.path)
        # Unlike the modification time, the change time is not kept by `cp -p` or an archive.
        local = self.system.type_name == "local" and info.is_file
        changed = Path(self.path).stat().st_ctime_ns if local else None
        return self.system.type_name, self.path, info.size, info.mtime_ns, changed, self.partitions


def find_files(location: str) -> list[File]:
    """The files at `location`, in the order of their paths. A folder is taken whole."""
    try:
        system, root, pattern = _resolve(location)
        if pattern and not glob.has_magic(pattern):
            raise UserError(f"{location}: no such file or folder.")
        tops = ArrowFSWrapper(system).glob(f"{glob.escape(root)}/{pattern}") if pattern else [root]
        found = [info.path for info in system.get_file_info(tops) if info.is_file]
        found += [path for top in set(tops) - set(found) for path in _files_in(system, top, True)]
    except (OSError, ValueError, pa.ArrowException) as error:
        raise UserError(f"{location}: {error}") from error
    files = [File(system, path, path.removeprefix(root)) for path in sorted(set(found))]
    if not (files := [file for file in files if not _NOT_DATA.search(file.below)]):
        raise UserError(f"{location}: no data files there.")
    return files


def exists(location: str) -> bool:
    with suppress(UserError):
        return bool(find_files(location))
    return False


def _resolve(location: str) -> tuple[fs.FileSystem, str, str]:
    """The file system, the longest start of the path that exists, and the rest."""
    if "://" in location:
        system, path = fs.FileSystem.from_uri(location)
    else:
        system, path = fs.LocalFileSystem(), str(Path(location).expanduser().absolute())
    whole = PurePosixPath(path)
    for root in (whole, *whole.parents):
        if system.get_file_info(str(root)).type != fs.FileType.NotFound:
            break
    return system, str(root), "/".join(whole.relative_to(root).parts)


def _files_in(system: fs.FileSystem, folder: str, recursive: bool = False) -> list[str]:
    if system.get_file_info(folder).type != fs.FileType.Directory:
        return []
    found = system.get_file_info(fs.FileSelector(folder, recursive=recursive))
    return sorted(info.path for info in found if info.is_file)


def current_files(files: list[File]) -> list[File]:
    """Without those that a table's log has superseded, which stay in its folder."""
    system, live = files[0].system, {}
    tables = {file.path: re.sub(r"(/[^/=]+=[^/]*)*/[^/]*$", "", file.path) for file in files}
    for table in {tables[one.path] for one in files if one.below and one.extension == ".parquet"}:
        metadata = _files_in(system, f"{table.removesuffix('/data')}/metadata")
        if _files_in(system, f"{table}/.hoodie") or any(".metadata.json" in at for at in metadata):
            raise UserError(f"{table} is a Hudi or Iceberg table. {_EXPORT}")
        try:
            if log := _files_in(system, f"{table}/_delta_log"):
                live[table] = {f"{table}/{unquote(path)}" for path in _replay(system, log)}
        except (OSError, ValueError, LookupError, AttributeError) as error:
            raise UserError(
                f"Cannot read the Delta Lake table {table}: {error}. {_EXPORT}"
            ) from None
    return [file for file in files if file.path in live.get(tables[file.path], [file.path])]


def _replay(system: fs.FileSystem, log: list[str]) -> set[str]:
    """The files of a Delta Lake table: those of its last checkpoint, changed by later commits."""
    checkpoints = [path for path in log if re.search(r"/\d{20}\.checkpoint.*\.parquet$", path)]
    last = checkpoints[-1].rpartition(".checkpoint")[0] if checkpoints else ""
    commits = [path for path in log if re.search(r"/\d{20}\.json$", path) and path[:-5] > last]
    if not checkpoints and int(commits[0][-25:-5]):
        raise ValueError("its first commits are missing")
    actions, live = [], set()
    for path in (path for path in checkpoints if path.startswith(last)):
        actions += pq.read_table(path, filesystem=system).to_pylist()
    for path in commits:
        actions += map(json.loads, system.open_input_stream(path).read().splitlines())
    for action in actions:
        added, renamed = action.get("add") or {}, "physicalName" in str(action.get("metaData"))
        if added.get("deletionVector") or action.get("sidecar") or renamed:
            raise ValueError("it has deletion vectors, sidecar files or renamed columns")
        if added:
            live.add(added["path"])
        elif action.get("remove"):
            live.discard(action["remove"]["path"])
    return live


def check_not_input(out: Path, *locations: str | None) -> None:
    """Refuse a file or folder to write that is or holds an input, or would be read as one."""
    target = Path(os.path.realpath(out))
    for location in filter(None, locations):
        files = [file.path for file in find_files(location) if file.system.type_name == "local"]
        if not files:
            continue
        same = out.exists() and any(
            out.samefile(file) or Path(file).resolve().is_relative_to(target) for file in files
        )
        _, root, pattern = _resolve(location)
        inside = target.is_relative_to(real := Path(root).resolve())
        if inside and not same:
            below = target.relative_to(real)
            wanted = re.compile(glob_translate(pattern or "*")).match
            inside = any(wanted(str(path)) for path in [below, *below.parents][:-1])
            inside = inside and not _NOT_DATA.search(f"/{below}")
        if same or inside:
            raise UserError(f"--out {out} would be part of the input. Choose another place.")
