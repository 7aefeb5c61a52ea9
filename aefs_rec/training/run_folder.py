"""The files of a run, and the checks that keep two different runs out of one folder."""

import os
import socket
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import msgspec
from filelock import FileLock, Timeout

from aefs_rec.config.run import Config, load_config
from aefs_rec.data.prepared import Prepared
from aefs_rec.distributed.world import World
from aefs_rec.errors import UserError
from aefs_rec.features.encoder import Encoder
from aefs_rec.storage import PARTIAL, sync, write_whole, writing

FORMAT_VERSION = 1
MAY_CHANGE = {
    "epochs",
    "max_steps",
    "patience",
    "checkpoint_every",
    "pipeline",
    "table_memory",
    "device",
    "timeout",
    "trace_steps",
}
"""Settings under [train] that a resumed run may change."""
LOCK_SECONDS = 2
"""How long a job waits for the one before it to end."""


class Identity(msgspec.Struct, frozen=True):
    format_version: int
    data_fingerprint: str
    """Of the vocabularies, the fitted transforms and every encoded row."""


class RunFolder:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.checkpoints = path / "checkpoints"
        self.models = path / "models"
        self.search = path / "search"
        self.curves = path / "tensorboard"
        self._identity, self._config = path / "run.json", path / "config.toml"
        self._encoder, self._metrics = path / "encoder", path / "metrics.json"
        self._lock, self._holder = path / ".lock", path / ".holder"

    def is_run(self) -> bool:
        return self._identity.is_file()

    def identity(self) -> Identity:
        try:
            identity = msgspec.json.decode(self._identity.read_bytes(), type=Identity)
        except (OSError, msgspec.DecodeError) as error:
            raise UserError(f"{self.path} is not a run folder: {error}") from None
        if identity.format_version > FORMAT_VERSION:
            raise UserError(
                f"{self.path} has format version {identity.format_version}, and this aefs-rec "
                f"reads up to {FORMAT_VERSION}. Upgrade aefs-rec."
            )
        return identity

    def config(self) -> Config:
        self.identity()
        return load_config(self._config)

    def encoder(self) -> Encoder:
        return Encoder.load(self._encoder)

    def metrics(self) -> dict[str, Any]:
        try:
            return msgspec.json.decode(self._metrics.read_bytes())
        except (OSError, msgspec.DecodeError) as error:
            raise UserError(f"{self.path} is not a finished run: {error}") from None

    @contextmanager
    def held_by(self, world: World, config: Config, data: Prepared) -> Iterator[None]:
        """Start a run here, or check that the one here is this one; and keep other jobs out."""
        lock = FileLock(self._lock, timeout=LOCK_SECONDS)
        try:
            holder = world.on_first(lambda: self._claim(lock, config, data))
            seen = world.gather(self._read_holder() == holder)
            if not all(seen):
                raise UserError(
                    f"Rank {seen.index(False)} does not see the run folder {self.path} that rank 0 "
                    "wrote. --out must be on a file system that all hosts share."
                )
            yield
        finally:
            if lock.is_locked:
                self._holder.unlink(missing_ok=True)
                lock.release()

    def begin(self, config: Config) -> None:
        """Record the settings now in force. The run is unfinished until it has metrics again."""
        write_whole(self._config, config.to_toml().encode())
        self._metrics.unlink(missing_ok=True)

    def write_metrics(self, metrics: dict[str, Any]) -> None:
        write_whole(self._metrics, msgspec.json.format(msgspec.json.encode(metrics)) + b"\n")

    def check_vacant(self) -> None:
        """Refuse a folder with files that are not a run's."""
        own = {self._lock.name, self._identity.name + PARTIAL, self.search.name}
        if {path.name for path in self.path.glob("*")} - own and not self.is_run():
            raise UserError(f"{self.path} holds files, but no run. Choose another --out.")

    def _claim(self, lock: FileLock, config: Config, data: Prepared) -> str:
        try:
            self.path.mkdir(parents=True, exist_ok=True)
            self.check_vacant()
            lock.acquire()
        except Timeout:
            raise UserError(
                f"Another job is writing {self.path}: {self._read_holder() or 'it is starting'}. "
                "Stop it, or choose another --out."
            ) from None
        except OSError as error:
            raise UserError(f"Cannot use {self.path} as the run folder: {error}") from None
        if self.is_run():
            self._check_same(config, data)
        else:
            identity = Identity(FORMAT_VERSION, data.fingerprint)
            write_whole(self._identity, msgspec.json.encode(identity))
        if not self._config.exists():
            with writing(self._encoder):
                data.encoder.save(self._encoder)
                sync(*self._encoder.iterdir(), self._encoder)
            self.begin(config)
        holder = f"process {os.getpid()} on {socket.gethostname()}, since {time.ctime()}"
        write_whole(self._holder, holder.encode())
        return holder

    def _read_holder(self) -> str | None:
        try:
            # Listing the folder makes a network file system drop what it has cached of it.
            return self._holder.read_text() if self._holder in self.path.iterdir() else None
        except OSError:
            return None

    def _check_same(self, config: Config, data: Prepared) -> None:
        stored = self.config() if self._config.exists() else config
        found = differences(stored, config, "model") | differences(stored, config, "train")
        lines = [line for key, line in found.items() if key not in MAY_CHANGE]
        if self.identity().data_fingerprint != data.fingerprint:
            changed = differences(stored, config, "data")
            changed.pop("cache", None)
            lines += changed.values() or ["the rows in its data files were different"]
        if lines:
            raise UserError(
                f"{self.path} holds another run: {'; '.join(lines)}. Choose another --out."
            )


def differences(before: Config, now: Config, section: str) -> dict[str, str]:
    """A phrase for each setting of a section that has changed."""
    old, new = (msgspec.structs.asdict(getattr(config, section)) for config in (before, now))

    def shown(value: object) -> str:
        return "unset" if value is None else msgspec.json.encode(value).decode()

    return {
        key: f"{section}.{key} was {shown(old[key])}, not {shown(value)}"
        for key, value in new.items()
        if value != old[key]
    }
