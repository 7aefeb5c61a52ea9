"""A whole config: its sections, the presets, and reading and writing it as TOML."""

import tomllib
from pathlib import Path
from typing import Any

import msgspec

from aefs_rec.config.data import DataConfig
from aefs_rec.config.model import ModelConfig
from aefs_rec.config.section import Section, checked
from aefs_rec.config.training import TrainConfig
from aefs_rec.errors import UserError

Settings = dict[str, Any]

PRESETS: dict[str, Settings] = {
    "paper": {
        "model": {
            "controller": "adafs",
            "backbone": "mlp",
            "hidden": [16, 8],
            "dropout": 0.2,
            "batch_norm": True,
            "fill": False,
            "pretrain_epochs": 2,
        },
        "train": {
            "batch_size": 2048,
            "epochs": 50,
            "metric": "logloss",
            "validations_per_epoch": 1,
            "learning_rate": 1e-3,
            "weight_decay": 1e-6,
            "averaging": 0.0,
            "calibrate": False,
            "table_optimizer": "adam",
            "table_learning_rate": 1e-3,
            "table_eps": 1e-8,
            "table_init": "xavier",
        },
    },
}


class Config(Section, frozen=True):
    """Everything that decides a run."""

    data: DataConfig = DataConfig()
    model: ModelConfig = ModelConfig()
    train: TrainConfig = TrainConfig()

    def settings(self) -> Settings:
        """Plain tables and lists, without the settings that are unset."""
        return _without_none(msgspec.to_builtins(self))

    def updated(self, settings: Settings, source: str = "settings") -> "Config":
        """A checked copy, with `settings` laid over this config section by section."""
        merged = self.settings()
        for name, section in settings.items():
            merged[name] = merged.get(name, {}) | section if isinstance(section, dict) else section
        return checked(merged, Config, source)

    def to_toml(self) -> str:
        return msgspec.toml.encode(self.settings()).decode()


def load_config(file: Path | None = None, preset: str | None = None) -> Config:
    """The defaults, under the preset, under the file. The file may name the preset."""
    config, settings = Config(), read_settings(file) if file else {}
    settings.pop("compare", None)  # only `aefs compare` reads it
    named = settings.pop("preset", None)
    preset = preset or (None if named is None else str(named))
    if preset is not None:
        if preset not in PRESETS:
            raise UserError(f"There is no preset {preset!r}. Choose from: {', '.join(PRESETS)}.")
        config = config.updated(PRESETS[preset])
    return config.updated(settings, str(file))


def read_settings(file: Path) -> Settings:
    try:
        return tomllib.loads(file.read_text(encoding="utf-8-sig"))
    except (OSError, ValueError) as error:
        raise UserError(f"Cannot read {file} as UTF-8 TOML: {error}") from None


def _without_none(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _without_none(item) for key, item in value.items() if item is not None}
    if isinstance(value, list | tuple):
        return [_without_none(item) for item in value]
    return value
