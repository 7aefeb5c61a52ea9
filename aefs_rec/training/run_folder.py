"""The files of a run, and the checks that keep two different runs out of one folder."""

from pathlib import Path
from typing import Any

import msgspec

from aefs_rec.config.run import Config, load_config
from aefs_rec.data.prepared import Prepared
from aefs_rec.errors import UserError
from aefs_rec.features.encoder import Encoder

FORMAT_VERSION = 1
MAY_CHANGE = {
    "epochs",
    "max_steps",
    "patience",
    "checkpoint_every",
    "pipeline",
    "device",
    "timeout",
}
"""Settings under [train] that a resumed run may change."""


class Identity(msgspec.Struct, frozen=True):
    format_version: int
    data_fingerprint: str


class RunFolder:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.checkpoints = path / "checkpoints"
        self.models = path / "models"
        self.curves = path / "tensorboard"
        self._identity, self._config = path / "run.json", path / "config.toml"
        self._encoder, self._metrics = path / "encoder", path / "metrics.json"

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

    def claim(self, config: Config, data: Prepared) -> None:
        """Start a run here, or check that the run that is here is this one."""
        if self._identity.exists():
            self._check_same(config, data)
        elif self.path.is_dir() and any(self.path.iterdir()):
            raise UserError(f"{self.path} holds files, but no run. Choose another --out.")
        else:
            try:
                self.path.mkdir(parents=True, exist_ok=True)
            except OSError as error:
                raise UserError(f"Cannot create the run folder: {error}") from None
            identity = Identity(FORMAT_VERSION, data.fingerprint)
            _write_whole(self._identity, msgspec.json.encode(identity))
        if not self._config.exists():
            self._encoder.mkdir(exist_ok=True)
            data.encoder.save(self._encoder)
        _write_whole(self._config, config.to_toml().encode())
        self._metrics.unlink(missing_ok=True)

    def write_metrics(self, metrics: dict[str, Any]) -> None:
        _write_whole(self._metrics, msgspec.json.format(msgspec.json.encode(metrics)) + b"\n")

    def _check_same(self, config: Config, data: Prepared) -> None:
        differences = []
        if self.identity().data_fingerprint != data.fingerprint:
            differences.append("its data, or the settings that encode it, were different")
        if self._config.exists():
            stored = self.config()
            for section in ("model", "train"):
                before = msgspec.structs.asdict(getattr(stored, section))
                now = msgspec.structs.asdict(getattr(config, section))
                differences += [
                    f"{section}.{key} was {before[key]}, not {value}"
                    for key, value in now.items()
                    if value != before[key] and key not in MAY_CHANGE
                ]
        if differences:
            raise UserError(
                f"{self.path} holds another run: {'; '.join(differences)}. Choose another --out."
            )


def _write_whole(path: Path, content: bytes) -> None:
    partial = path.with_name(path.name + ".partial")
    partial.write_bytes(content)
    partial.replace(path)
