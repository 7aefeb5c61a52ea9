"""How much memory a rank may take."""

import gc
import os
from contextlib import suppress
from pathlib import Path

import psutil
import torch


def free_memory(device: torch.device, ranks_on_host: int) -> tuple[int, int | None]:
    """On the host and on any GPU, once the tables of this process's earlier models are released."""
    gc.collect()  # TorchRec's modules hold reference cycles
    torch.cuda.empty_cache()
    gpu = torch.cuda.mem_get_info(device)[0] if device.type == "cuda" else None
    return _free_host_memory(ranks_on_host), gpu


def _free_host_memory(ranks_on_host: int) -> int:
    """Its share of what the host has free, and of what Slurm or Kubernetes grants its replica."""
    replica = int(os.environ.get("LOCAL_WORLD_SIZE", 1))
    shares = [psutil.virtual_memory().available // ranks_on_host]
    with suppress(OSError):
        group = Path("/proc/self/cgroup").read_text().rpartition("::/")[2].strip()
        shares += [limit // replica for limit in group_limits(Path("/sys/fs/cgroup"), Path(group))]
    return min(shares)


def group_limits(root: Path, group: Path) -> list[int]:
    """The memory limits of a control group (version 2) and of those that contain it."""
    files = (root / folder / "memory.max" for folder in (group, *group.parents))
    limits = (file.read_text().strip() for file in files if file.exists())
    return [int(limit) for limit in limits if limit != "max"]
