"""The memory that each rank of a job holds, as measured."""

import re
from pathlib import Path
from typing import Any

import torch
from msgspec import Struct
from torch.distributed._shard.sharded_tensor import ShardedTensor

from aefs_rec.training.pipeline import Pipeline
from aefs_rec.training.shard_files import flatten, local_rows


class Footprint(Struct, frozen=True):
    """One rank's bytes."""

    weights: int
    optimizer: int
    """Both of the tables alone."""
    peak: int
    """Resident host memory of the whole process."""
    device_peak: int | None = None
    """What torch allocated on the GPU."""


def peak_resident_bytes() -> int:
    """Not `getrusage`, whose figure a process inherits from its parent."""
    found = re.search(r"VmHWM:\s*(\d+) kB", Path("/proc/self/status").read_text())
    return 1024 * int(found[1]) if found else 0


def measure_footprints(pipeline: Pipeline) -> list[Footprint]:
    """Of all ranks. Collective."""
    tables, device = pipeline.tables, pipeline.world.device
    own = Footprint(
        _local_bytes(tables.state()),
        _local_bytes(tables.optimizer_state()),
        peak_resident_bytes(),
        torch.cuda.max_memory_allocated(device) if device.type == "cuda" else None,
    )
    return pipeline.world.gather(own)


def _local_bytes(state: dict[str, Any]) -> int:
    tensors = flatten(state).values()
    return sum(local_rows(one)[1].nbytes for one in tensors if isinstance(one, ShardedTensor))
