"""`aefs profile`"""

import re
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import msgspec
import psutil
import tyro

from aefs_rec.cli.flags import ConfigFlags, parse_with_config
from aefs_rec.cli.main import is_first_rank
from aefs_rec.cli.scoring import check_run
from aefs_rec.compatibility import check_installation
from aefs_rec.config.run import Config
from aefs_rec.errors import UserError

if TYPE_CHECKING:
    from aefs_rec.profiling.figures import Profile

MOST_RANKS = 4096


class ProfileFlags(ConfigFlags, kw_only=True):
    """Estimate a config's memory and traffic from train's flags, or report a finished run's."""

    run: Annotated[Path | None, tyro.conf.Positional, tyro.conf.arg(metavar="RUN")] = None
    """A finished run. Without it, the config is estimated."""
    cluster: Annotated[str | None, tyro.conf.arg(metavar="HOSTSxRANKS")] = None
    """As for TorchX's -j: 2x4 is two hosts with four ranks each. Without it, one rank."""
    gpu_memory: Annotated[float | None, tyro.conf.arg(metavar="GB")] = None
    """Of each rank's GPU. Without it, the ranks use CPUs."""
    host_memory: Annotated[float | None, tyro.conf.arg(metavar="GB")] = None
    """Of each host. Without it, this host's."""
    json: bool = False
    """Print JSON."""
    plot: Path | None = None
    """Also draw the profile, into a .png, .svg or .pdf file."""
    out: Path | None = None
    """As for train, so that its command can be profiled as it is. Nothing is written."""


def profile_command(arguments: list[str]) -> None:
    flags = parse_with_config("profile", ProfileFlags, arguments)
    if flags.plot and flags.plot.suffix not in (".png", ".svg", ".pdf"):
        raise UserError(f"--plot must end in .png, .svg or .pdf, and {flags.plot} does not.")
    if not is_first_rank():
        return
    if flags.plot:
        from aefs_rec.data.files import check_not_input

        config = str(flags.config) if flags.config else None
        check_not_input(flags.plot, config, *flags.settings.data.locations)
    profile = _estimate(flags) if flags.run is None else _measure(flags, flags.run)
    if flags.plot:
        from aefs_rec.profiling.plot import plot

        plot(profile, flags.plot)
    if flags.json:
        print(msgspec.json.encode(profile).decode())
    else:
        from aefs_rec.profiling.figures import profile_text

        print(profile_text(profile))


def _measure(flags: ProfileFlags, run: Path) -> "Profile":
    check_run(run, "a run folder (a config goes after --config)")
    model = flags.settings.model
    named = {"model": {"backbone": model.backbone, "aux_backbone": model.aux_backbone}}
    hardware = flags.cluster or flags.gpu_memory or flags.host_memory
    if hardware or flags.settings != Config().updated(named):
        raise UserError(
            "A run is profiled as it ran. To estimate it with other settings or on another "
            f"cluster, pass --config {run / 'config.toml'} in its place."
        )
    from aefs_rec.profiling.measured import profile_run

    return profile_run(run, model.backbones)


def _estimate(flags: ProfileFlags) -> "Profile":
    shape = re.fullmatch(r"(?:([1-9]\d{0,3})x)?([1-9]\d{0,3})", flags.cluster or "1")
    if not shape or int(shape[1] or 1) * int(shape[2]) > MOST_RANKS:
        raise UserError(f"--cluster is hosts x ranks, as in 2x4, and at most {MOST_RANKS} in all.")
    sizes = flags.gpu_memory, flags.host_memory
    if not all(size is None or 0.001 <= size <= 1e6 for size in sizes):
        raise UserError("--gpu-memory and --host-memory are numbers of GB, above 0.")
    if flags.settings.train.device == ("cpu" if flags.gpu_memory else "cuda"):
        raise UserError("--gpu-memory goes with train.device cuda, and not with cpu.")
    check_installation()
    from aefs_rec.distributed.planner import Hardware
    from aefs_rec.profiling.estimate import estimate
    from aefs_rec.training.job import data_of_run

    gpu, host = (None if size is None else round(size * 1e9) for size in sizes)
    each = (host or psutil.virtual_memory().total) // int(shape[2])
    cluster = Hardware(int(shape[1] or 1) * int(shape[2]), int(shape[2]), each, gpu)
    data = data_of_run(flags.settings, flags.out)
    return estimate(flags.settings, data, cluster)
