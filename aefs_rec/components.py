"""TorchX's `dist.ddp`, with our launcher and defaults for our jobs, and unchanged for others."""

import shlex
import socket
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Dict, List, Optional

import torchx
from torchx import specs
from torchx.components import dist
from torchx.schedulers.slurm_scheduler import SlurmBatchRequest

from aefs_rec.errors import MISTAKE

CPU_RANK = specs.Resource(cpu=2, gpu=0, memMB=4096)
GPU_RANK = specs.Resource(cpu=4, gpu=1, memMB=16384)
IMAGE_GROUP = 1000
"""That of the user in `launch/Containerfile`."""


# TorchX 0.7 reads this signature and docstring from the source, and knows no `X | None`.
# ruff: noqa: UP006, UP035, UP045
def ddp(
    *script_args: str,
    script: Optional[str] = None,
    m: Optional[str] = None,
    image: str = torchx.IMAGE,
    name: str = "/",
    h: Optional[str] = None,
    cpu: Optional[int] = None,
    gpu: int = 0,
    memMB: Optional[int] = None,
    j: str = "1x2",
    env: Optional[Dict[str, str]] = None,
    max_retries: int = 0,
    rdzv_port: Optional[int] = None,
    rdzv_backend: str = "c10d",
    mounts: Optional[List[str]] = None,
    debug: bool = False,
    tee: int = 3,
    grace: int = 300,
) -> specs.AppDef:
    """Run a script on every rank: torchx run dist.ddp -j 2x4 aefs_rec/train.py [flags]

    Other projects' jobs, named by --script or -m, get TorchX's own dist.ddp and its defaults.

    Args:
        script_args: the script, unless --script or -m names it, and then its arguments
        script: the script to run
        m: the module to run
        image: container image
        name: job name, as {experiment}/{run}
        h: a named resource, instead of cpu, gpu and memMB
        cpu: cores for each replica (2; in aefs jobs 2 a rank, or 4 with GPUs)
        gpu: GPUs for each replica (-1 is one for each rank, and makes it an aefs job)
        memMB: memory for each replica (1024; in aefs jobs 4 GB a rank, or 16 GB with GPUs)
        j: {replicas}x{ranks in each}
        env: environment variables, as A=1,B=2
        max_retries: restarts after a failure (in aefs jobs, not after a user's mistake)
        rdzv_port: the rendezvous port (29500; in aefs jobs one that is free here)
        rdzv_backend: torchrun's rendezvous backend
        mounts: volumes, as type=bind,src=/host,dst=/job
        debug: turn on torch.distributed's debug output
        tee: streams to show: 0 none, 1 stdout, 2 stderr, 3 both
        grace: in aefs jobs, the seconds that a stopped job has to save
    """
    options = {key: value for key, value in locals().items() if value is not None}
    del options["script_args"], options["grace"]
    for key in options.keys() & {"cpu", "memMB", "rdzv_port"}:  # TorchX parses these as text
        options[key] = int(options[key])
    if script is None and m is None and script_args:  # a form that TorchX itself refuses
        options["script"], script_args = script_args[0], script_args[1:]
    elif gpu >= 0 and not _is_ours(Path(script or (m or "").replace(".", "/"))):
        return dist.ddp(*script_args, **options)
    ranks = dist.parse_nnodes(j)[2]
    if 0 < gpu < ranks:
        print(f"aefs: -j {j} needs {ranks} GPUs a replica, but --gpu is {gpu}.", file=sys.stderr)
        sys.exit(MISTAKE)
    each = GPU_RANK if gpu else CPU_RANK
    defaults = {"cpu": each.cpu * ranks, "memMB": each.memMB * ranks, "rdzv_port": _free_port()}
    options |= {key: options.get(key) or default for key, default in defaults.items()}
    app = dist.ddp(*script_args, **options | {"gpu": ranks if gpu < 0 else gpu})
    launcher = "exec python3 -m aefs_rec.launcher"
    if sys.prefix != sys.base_prefix:  # torchx may be run from an environment that is not active
        launcher = f'PATH={shlex.quote(str(Path(sys.executable).parent))}:"$$PATH" {launcher}'
    (role,) = app.roles
    role.args[-1] = launcher + role.args[-1].removeprefix("torchrun")
    role.env.setdefault("TORCH_ELASTIC_SHUTDOWN_TIMEOUT", str(grace))
    app.roles = [_Role(**vars(role), grace=grace)]
    return app


@dataclass
class _Role(specs.Role):
    """Adds to a scheduler's request what TorchX 0.7 has no setting for."""

    grace: int = 0

    def pre_proc(self, scheduler: str, dryrun_info: Any) -> Any:
        request = dryrun_info.request
        if scheduler == "local":  # It never retries, so torchrun does. On a cluster only one may.
            for replica in request.role_params[self.name]:
                replica.env["PET_MAX_RESTARTS"] = str(self.max_retries)
        elif scheduler == "slurm":
            for replica in request.replicas.values():
                # Since 23.11, Slurm refuses --gpus-per-task without --ntasks.
                replica.sbatch_opts |= {"ntasks": "1", "signal": f"TERM@{self.grace}"}
                # A host that is killed for another's exit would hide that exit's code.
                replica.srun_opts |= {"kill-on-bad-exit": "0", "open-mode": "append"}
                replica.sbatch_opts["open-mode"] = "append"
            dryrun_info.request = _SlurmRequest(**vars(request))
        elif scheduler == "kubernetes":
            for task in request.resource["spec"]["tasks"]:
                pod = task["template"].spec
                pod.termination_grace_period_seconds = self.grace
                # A new volume belongs to root.
                pod.security_context = {
                    "fsGroup": IMAGE_GROUP,
                    "fsGroupChangePolicy": "OnRootMismatch",
                }
                final = {"exitCode": MISTAKE, "action": "TerminateJob"}
                task["policies"] = [final, *task.get("policies", ())]  # the first that fits counts
        return dryrun_info


class _SlurmRequest(SlurmBatchRequest):
    def materialize(self) -> str:
        retry = "if [ $exitcode -ne 0 ]; then"
        final = f"if [ $exitcode -eq {MISTAKE} ]; then exit {MISTAKE}; fi\n"
        return super().materialize().replace(retry, final + retry)


def _is_ours(program: Path) -> bool:
    """Whether a script, or a module written as a path, is in the package or its checkout."""
    top = program.parts[0] if program.parts else ""
    in_checkout = top in ("benchmarks", "examples") and Path("aefs_rec/train.py").is_file()
    return in_checkout or "aefs_rec" in (top, program.parent.name)


def _free_port() -> int:
    """A port for the rendezvous: two jobs on a fixed one would share a store without noticing."""
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]
