"""TorchX's `dist.ddp`, taking the script as its first argument and with defaults that fit."""

import shlex
import socket
import sys
from pathlib import Path
from typing import Dict, List, Optional  # noqa: UP035

import torchx
from torchx import specs
from torchx.components import dist

CPU_RANK = specs.Resource(cpu=2, gpu=0, memMB=4096)
GPU_RANK = specs.Resource(cpu=4, gpu=1, memMB=16384)


# TorchX 0.7 reads this signature and docstring from the source, and knows no `X | None`.
def ddp(
    *script_args: str,
    script: Optional[str] = None,  # noqa: UP045
    m: Optional[str] = None,  # noqa: UP045
    image: str = torchx.IMAGE,
    name: str = "/",
    h: Optional[str] = None,  # noqa: UP045
    cpu: int = 0,
    gpu: int = 0,
    memMB: int = 0,
    j: str = "1x2",
    env: Optional[Dict[str, str]] = None,  # noqa: UP006, UP045
    max_retries: int = 0,
    rdzv_port: int = 0,
    rdzv_backend: str = "c10d",
    mounts: Optional[List[str]] = None,  # noqa: UP006, UP045
    debug: bool = False,
    tee: int = 3,
) -> specs.AppDef:
    """Run a script on every rank: torchx run dist.ddp -j 2x4 aefs_rec/train.py [flags]

    Args:
        script_args: the script, unless --script or -m names it, and then its arguments
        script: the script to run
        m: the module to run
        image: container image
        name: job name, as {experiment}/{run}
        h: a named resource, instead of cpu, gpu and memMB
        cpu: cores for each replica (0 is 2 for each rank, or 4 with GPUs)
        gpu: GPUs for each replica (-1 is one for each rank)
        memMB: memory for each replica (0 is 4 GB for each rank, or 16 GB with GPUs)
        j: {replicas}x{ranks in each}
        env: environment variables, as A=1,B=2
        max_retries: restarts after a failure, each of which resumes the run
        rdzv_port: the port on which replicas meet (0 is one that is free here)
        rdzv_backend: torchrun's rendezvous backend
        mounts: volumes, as type=bind,src=/host,dst=/job
        debug: turn on torch.distributed's debug output
        tee: streams to show: 0 none, 1 stdout, 2 stderr, 3 both
    """
    if script is None and m is None and script_args:
        script, script_args = script_args[0], script_args[1:]
    ranks = dist.parse_nnodes(j)[2]
    if 0 < gpu < ranks:
        print(f"aefs: -j {j} needs {ranks} GPUs a replica, but --gpu is {gpu}.", file=sys.stderr)
        sys.exit(2)
    each = GPU_RANK if gpu else CPU_RANK
    app = dist.ddp(
        *script_args,
        script=script,
        m=m,
        image=image,
        name=name,
        h=h,
        cpu=cpu or each.cpu * ranks,
        gpu=ranks if gpu < 0 else gpu,
        memMB=memMB or each.memMB * ranks,
        j=j,
        env=env,
        max_retries=max_retries,
        rdzv_port=rdzv_port or _free_port(),
        rdzv_backend=rdzv_backend,
        mounts=mounts,
        debug=debug,
        tee=tee,
    )
    # The local scheduler never retries, so torchrun does; a cluster's also replaces lost hosts.
    launcher = f"exec python3 -m aefs_rec.launcher --max_restarts {max_retries}"
    if sys.prefix != sys.base_prefix:  # torchx may be run from an environment that is not active
        launcher = f'PATH={shlex.quote(str(Path(sys.executable).parent))}:"$$PATH" {launcher}'
    (role,) = app.roles
    role.args[-1] = launcher + role.args[-1].removeprefix("torchrun")
    return app


def _free_port() -> int:
    """Two jobs on one port would share a store without noticing."""
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]
