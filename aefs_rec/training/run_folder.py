"""The files of a run, and the checks that they belong to one another."""

import os
import socket
import time
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import msgspec
from filelock import FileLock, Timeout

from aefs_rec.config.data import DataConfig
from aefs_rec.config.model import check_named
from aefs_rec.config.run import Config, Settings, load_config, read_settings
from aefs_rec.data.files import check_not_input
from aefs_rec.data.history import NOTES, History
from aefs_rec.data.prepared import FieldSubset, Prepared
from aefs_rec.distributed.world import World
from aefs_rec.errors import UserError
from aefs_rec.features.encoder import Encoder
from aefs_rec.health import UnknownCounter
from aefs_rec.metrics import sample
from aefs_rec.serving.scorer import SCORING_ROWS
from aefs_rec.storage import SCRATCH, replacing, sha256, write_json, write_whole, writing
from aefs_rec.training.checkpoint import Checkpoint, Identity, saved_steps

FORMAT_VERSION = 3
MAY_CHANGE = {
    "epochs",
    "max_steps",
    "patience",
    "checkpoint_every",
    "save_memory",
    "pipeline",
    "lookup",
    "cuda_graph",
    "table_memory",
    "device",
    "timeout",
    "trace_steps",
}
"""Settings under [train] that a resumed run may change."""
Writer = Callable[[Path], None]
"""Makes a folder."""
LOCK_SECONDS = 2
"""How long a job waits for the one before it to end."""


class RunFolder:
    def __init__(self, path: Path, backbones: Collection[str] = ()) -> None:
        """`backbones` are those that the caller has named, and that the run may so import."""
        self.path, self.backbones = path, backbones
        self.checkpoints = path / "checkpoints"
        self.models = path / "models"
        self.search = path / "search"
        self.start, self._history = path / "start", path / "history"
        self.curves = path / "tensorboard"
        self._identity, self._config = path / "run.json", path / "config.toml"
        self._encoder, self._metrics = path / "encoder", path / "metrics.json"
        self._last_metrics = self.models / "metrics.json"
        self._lock, self._holder = path / ".lock", path / ".holder"

    def is_run(self) -> bool:
        return self._identity.is_file()

    def has_begun(self) -> bool:
        return self._config.exists() or self.models.exists() or self.checkpoints.exists()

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
        config = self._checked_config()
        check_named(config.model.backbones, self.backbones, self.path)
        return config

    def _checked_config(self) -> Config:
        trained, config = self.identity().settings, load_config(self._config)
        if trained and (changed := _fixed_changes(trained, read_settings(self._config))):
            raise UserError(
                f"{self._config} is not what the model was trained with: "
                f"{'; '.join(changed)}. Put the run's own back."
            )
        return config

    def encoder(self) -> Encoder:
        for name, recorded in self.identity().encoder.items():
            with suppress(OSError):  # Loading names a missing file.
                if sha256(self._encoder / name) != recorded:
                    raise UserError(
                        f"{self._encoder / name} is damaged, or belongs to another run. "
                        "Put the run's own back."
                    )
        return Encoder.load(self._encoder, lazily=True)

    def history(self) -> History:
        """What it hands on. Runs of 0.1.0 kept their encoder alone."""
        return History(self.encoder(), self._history if self._history.exists() else None)

    def started_from(self) -> History:
        """What a warm start was handed. For one of 0.1.0, its own encoder gives the same rows."""
        if not self.start.exists():
            return History(self.encoder())
        return History(
            Encoder.load(self.start, lazily=True),
            self.start if (self.start / NOTES).exists() else None,
        )

    def repeats_its_preparation(self, data: DataConfig) -> bool:
        """Whether it is a run of 0.1.0 with these data settings. Its files may have moved."""
        if not (self.is_run() and self._config.exists()) or self._history.exists():
            return False
        before, now = load_config(self._config).settings(), Config(data).settings()
        free = {"path", "valid_path", "test_path", "cache", "decimal"}
        return not (self.start.exists() or changes(before, now, "data", free))

    def best_step(self) -> int:
        if not (steps := saved_steps(self.models)):
            raise UserError(f"{self.path} is unfinished, and has no model yet.")
        return steps[-1]

    def best_model(self) -> Checkpoint:
        identity = self.identity()
        return Checkpoint(self.models, self.best_step(), identity)

    def last_checkpoint(self) -> Checkpoint | None:
        steps = saved_steps(self.checkpoints)
        return Checkpoint(self.checkpoints, steps[-1], self.identity()) if steps else None

    def metrics(self) -> dict[str, Any]:
        metrics = _read_metrics(self._metrics)
        if metrics.get("best_step") != self.best_step():
            raise UserError(f"{self.path} is not a finished run: it has no metrics of its model.")
        return metrics

    def last_metrics(self) -> dict[str, Any]:
        """Those of the last time that it finished, if it ever did."""
        return _read_metrics(self._metrics) or _read_metrics(self._last_metrics)

    def warnings(self) -> list[str]:
        """What a user of its model should know."""
        with suppress(UserError):
            return self.metrics().get("warnings", [])
        return [
            f"The run is unfinished: this is its best model so far, of step {self.best_step():,}. "
            "Its training command resumes it."
        ]

    @contextmanager
    def held_by(
        self, world: World, config: Config, data: Prepared, start: Writer | None = None
    ) -> Iterator[None]:
        """Start a run here, or check that the one here is this one; and keep other jobs out."""
        lock = FileLock(self._lock, timeout=LOCK_SECONDS)
        try:
            holder = world.on_first(lambda: self._claim(lock, config, data, start))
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

    def record(self, config: Config, source: Path | None) -> None:
        """Update `config.toml` where a resumed run may change, unless it is the job's `source`."""
        if config == load_config(self._config) or (source and self._config.samefile(source)):
            return
        stored, now = read_settings(self._config), config.settings()
        train = {key: one for key, one in stored.get("train", {}).items() if key not in MAY_CHANGE}
        train |= {key: one for key, one in now["train"].items() if key in MAY_CHANGE}
        stored |= {"data": now["data"], "train": train}
        write_whole(self._config, msgspec.toml.encode(stored))

    def reopen(self) -> None:
        """The run is unfinished until it has metrics again. Its models keep the last ones."""
        with writing(self._metrics), suppress(FileNotFoundError):
            self._metrics.replace(self._last_metrics)

    def write_metrics(self, metrics: dict[str, Any]) -> None:
        write_json(self._last_metrics, metrics)
        write_json(self._metrics, metrics)

    def check_place(self, data: DataConfig) -> None:
        """Refuse a folder that has another use, holds the input, or would be read as input."""
        names = {path.name for path in self.path.glob("*") if not path.name.startswith(SCRATCH)}
        if names - {self._lock.name, self.search.name} and not self.is_run():
            raise UserError(f"{self.path} holds files, but no run. Choose another --out.")
        for path in (self.path, self._encoder / "vocabularies.parquet"):
            check_not_input(path, *data.locations)

    def _claim(self, lock: FileLock, config: Config, data: Prepared, start: Writer | None) -> str:
        try:
            self.path.mkdir(parents=True, exist_ok=True)
            lock.acquire()
        except Timeout:
            raise UserError(
                f"Another job is writing {self.path}: {self._read_holder() or 'it is starting'}. "
                "Stop it, or choose another --out."
            ) from None
        except OSError as error:
            raise UserError(f"Cannot use {self.path} as the run folder: {error}") from None
        if self.has_begun():
            self._check_same(config, data)
            self._check_resumable()
        else:
            self._create(config, data, start)
        holder = f"process {os.getpid()} on {socket.gethostname()}, since {time.ctime()}"
        write_whole(self._holder, holder.encode())
        return holder

    def _create(self, config: Config, data: Prepared, start: Writer | None) -> None:
        """`config.toml` comes last, so that a job killed within this is simply started again."""
        rows = sample(data.batches("train", SCORING_ROWS))
        unknown = UnknownCounter(data.encoder, rows).as_training(data.rows["train"])
        with writing(self._encoder), replacing(self._encoder) as new:
            data.encoder.save(new)
            checksums = {path.name: sha256(path) for path in sorted(new.iterdir())}
            settings = {name: config.settings()[name] for name in ("model", "train")}
            identity = Identity(FORMAT_VERSION, data.fingerprint, checksums, settings, unknown)
            write_json(self._identity, identity)
        # A search's kept fields are not those of the data's history, and have no warm start.
        own = None if isinstance(data, FieldSubset) else History(data.encoder, data.folder).copy_to
        for folder, write in ((self._history, own), (self.start, start)):
            if write:
                with writing(folder), replacing(folder) as new:
                    write(new)
        write_whole(self._config, config.to_toml().encode())

    def _read_holder(self) -> str | None:
        try:
            # Listing the folder makes a network file system drop what it has cached of it.
            return self._holder.read_text() if self._holder in self.path.iterdir() else None
        except OSError:
            return None

    def _check_same(self, config: Config, data: Prepared) -> None:
        before, now = self._checked_config().settings(), config.settings()
        lines = _fixed_changes(before, now)
        if self.identity().data_fingerprint != data.fingerprint:
            changed = changes(before, now, "data", {"cache"})
            lines += changed or ["the rows in its data files were different"]
        if lines:
            onward = f" With --train.warm-start {self.path}, that carries on from its best model."
            can = saved_steps(self.models) and not changes(before, now, "model")
            raise UserError(
                f"{self.path} holds another run: {'; '.join(lines)}. Choose another --out."
                + onward * bool(can and self.identity().data_fingerprint != data.fingerprint)
            )
        self.encoder()

    def _check_resumable(self) -> None:
        """Resuming discards the models after the checkpoint, which must spare a finished one."""
        records = [path for path in (self._metrics, self._last_metrics) if path.exists()]
        if not records or not saved_steps(self.models):
            return
        finished = _read_metrics(records[0]).get("best_step", self.best_step())
        if max(saved_steps(self.checkpoints), default=-1) < finished:
            raise UserError(
                f"{self.path} holds a finished model, but not the checkpoint to go on from. To "
                f"train it further, pass --train.warm-start {self.path} and another --out."
            )


def _read_metrics(file: Path) -> dict[str, Any]:
    try:
        return msgspec.json.decode(file.read_bytes(), type=dict)
    except (OSError, msgspec.DecodeError):
        return {}


def changes(before: Settings, now: Settings, section: str, but: Collection[str] = ()) -> list[str]:
    """A phrase for each setting of a section that has changed."""

    def shown(value: object) -> str:
        return "unset" if value is None else msgspec.json.encode(value).decode()

    old, new = before.get(section, {}), now.get(section, {})
    return [
        f"{section}.{key} was {shown(old.get(key))}, not {shown(new.get(key))}"
        for key in new | old
        if key not in but and old.get(key) != new.get(key)
    ]


def _fixed_changes(before: Settings, now: Settings) -> list[str]:
    """In the settings that a run keeps for life. Its data is known by the fingerprint instead."""
    return changes(before, now, "model") + changes(before, now, "train", MAY_CHANGE)
