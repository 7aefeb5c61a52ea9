"""Turns flags into typed values, laid over the preset and the config file."""

import argparse
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any, Self, TypeVar

import msgspec
import tyro

from aefs_rec.config.run import PRESETS, Config, load_config
from aefs_rec.storage import local_path

T = TypeVar("T")

_registry = tyro.constructors.ConstructorRegistry()


@_registry.primitive_rule
def _booleans_as_in_toml(
    info: tyro.constructors.PrimitiveTypeInfo,
) -> tyro.constructors.PrimitiveConstructorSpec[bool] | None:
    if info.type is not bool or tyro.conf.FlagConversionOff not in info.markers:
        return None
    return tyro.constructors.PrimitiveConstructorSpec(
        nargs=1,
        metavar="{true,false}",
        choices=("true", "false", "True", "False"),
        instance_from_str=lambda words: words[0].lower() == "true",
        is_instance=lambda value: isinstance(value, bool),
        str_from_instance=lambda value: [str(value).lower()],
    )


@_registry.primitive_rule
def _paths_not_uris(
    info: tyro.constructors.PrimitiveTypeInfo,
) -> tyro.constructors.PrimitiveConstructorSpec[Path] | None:
    if info.type is not Path:
        return None
    return tyro.constructors.PrimitiveConstructorSpec(
        nargs=1,
        metavar="PATH",
        instance_from_str=lambda words: local_path(words[0]),
        is_instance=lambda value: isinstance(value, Path),
        str_from_instance=lambda value: [str(value)],
    )


def parse(
    command: str, kind: Callable[..., T], arguments: list[str], pairs: bool = False, **options: Any
) -> T:
    """Build `kind` from the flags; its fields' docstrings are the help. `pairs` adds --no-FLAG."""
    markers = [tyro.conf.AvoidSubcommands, *[tyro.conf.FlagCreatePairsOff] * (not pairs)]
    return tyro.cli(
        kind, prog=f"aefs {command}", args=arguments, config=markers, registry=_registry, **options
    )


class ConfigFlags(msgspec.Struct, kw_only=True):
    """The flags of every command that takes a config."""

    settings: Annotated[tyro.conf.FlagConversionOff[Config], tyro.conf.arg(name="")]
    config: Path | None = None
    """A TOML file of settings. Flags override it."""
    preset: Annotated[str | None, tyro.conf.arg(metavar=f"{{{','.join(PRESETS)}}}")] = None
    """Settings to start from. The file overrides them."""

    @classmethod
    def defaults(cls, file: Path | None, preset: str | None) -> Self:
        return cls(settings=load_config(file, preset))


F = TypeVar("F", bound=ConfigFlags)


def parse_with_config(command: str, kind: type[F], arguments: list[str]) -> F:
    early = argparse.ArgumentParser(f"aefs {command}", add_help=False, allow_abbrev=False)
    early.add_argument("--config", type=local_path)
    early.add_argument("--preset")
    sources, _ = early.parse_known_args(arguments)
    flags = parse(command, kind, arguments, default=kind.defaults(sources.config, sources.preset))
    flags.settings = flags.settings.updated({}, "flags")
    return flags
