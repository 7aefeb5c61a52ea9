"""The tables as TorchRec modules, and the planner's placement of them."""

import gc
import logging
import os
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path
from typing import Any, Self

import psutil
import torch
from fbgemm_gpu.split_embedding_configs import EmbOptimType
from fbgemm_gpu.split_table_batched_embeddings_ops_common import BoundsCheckMode
from torch import nn
from torch.distributed import ProcessGroup
from torchrec import EmbeddingBagCollection, EmbeddingBagConfig
from torchrec.distributed.embeddingbag import EmbeddingBagCollectionSharder
from torchrec.distributed.planner import EmbeddingShardingPlanner, Topology
from torchrec.distributed.planner.storage_reservations import FixedPercentageStorageReservation
from torchrec.distributed.planner.types import PlannerError
from torchrec.distributed.types import ShardingPlan, ShardMetadata

from aefs_rec.config.training import TableOptimizer, TrainConfig
from aefs_rec.distributed.world import World
from aefs_rec.embedding.layout import SET_PLACES, table_rows
from aefs_rec.errors import UserError

logger = logging.getLogger(__name__)

TABLE = "rows"
"""Each collection holds all fields' tables end to end, under this name."""

OPTIMIZERS = {
    "rowwise-adagrad": EmbOptimType.EXACT_ROWWISE_ADAGRAD,
    "adagrad": EmbOptimType.EXACT_ADAGRAD,
    "sgd": EmbOptimType.EXACT_SGD,
    "adam": EmbOptimType.ADAM,
}
# UVM's cached kernel is left out: its cache would go stale when a model is loaded in place.
GPU_KERNELS = {"auto": ["fused", "fused_uvm"], "device": ["fused"], "host": ["fused_uvm"]}
RESERVED = 0.1
"""The share of free memory that is left for everything but the tables."""


class JointTable(EmbeddingBagCollection):
    """A type of its own, so that a model's other collections keep their own sharders."""

    unit = 1
    """A rank's rows are a multiple of this, so that it owns whole sets."""
    on_sharded: Callable[[nn.Module, ProcessGroup], None] | None = None
    """Called with the sharded collection, once it exists."""


class SelectiveSharder(EmbeddingBagCollectionSharder):
    """Cuts tables into ranges of rows, on CPU too: the router stands in for TorchRec's exchange."""

    def __init__(self, fused_params: dict[str, Any], table_memory: str = "auto") -> None:
        super().__init__(fused_params=fused_params)
        self._gpu_kernels = GPU_KERNELS[table_memory]

    @classmethod
    def of(cls, config: TrainConfig) -> Self:
        fused_params = {
            "optimizer": OPTIMIZERS[config.table_optimizer],
            "learning_rate": config.table_rate,
            "eps": config.table_eps,
            "bounds_check_mode": BoundsCheckMode.NONE,  # a place is a remainder by the table's size
        }
        return cls(fused_params, config.table_memory)

    @property
    def module_type(self) -> type[JointTable]:
        return JointTable

    def shard(self, module: JointTable, params: Any, env: Any, *more: Any, **named: Any) -> Any:
        if params[TABLE].sharding_type != "row_wise":
            raise ValueError(
                f"The plan shards {TABLE} {params[TABLE].sharding_type}, not row_wise."
            )
        spec, (table,) = params[TABLE].sharding_spec, module.embedding_bag_configs()
        placements = [shard.placement for shard in spec.shards]
        spec.shards = shards_of(table.num_embeddings, table.embedding_dim, module.unit, placements)
        sharded = super().shard(module, params, env, *more, **named)
        if module.on_sharded is not None:
            module.on_sharded(sharded, env.process_group)
        return sharded

    def sharding_types(self, compute_device_type: str) -> list[str]:
        return ["row_wise"]

    def compute_kernels(self, sharding_type: str, compute_device_type: str) -> list[str]:
        return self._gpu_kernels if compute_device_type == "cuda" else ["fused"]


def stored_width(width: int) -> int:
    """FBGEMM needs a multiple of 4."""
    return -(-width // 4) * 4


def table_bytes(rows: int, width: int, optimizer: TableOptimizer) -> int:
    """Weights and optimizer state."""
    width = stored_width(width)
    state = {"sgd": 0, "rowwise-adagrad": 1, "adagrad": width, "adam": 2 * width}[optimizer]
    return 4 * rows * (width + state)


def all_bytes(
    places: int, widths: dict[str, int], optimizer: TableOptimizer, ways: int | None = None
) -> int:
    """Of all tables, with what says which ids hold the main rows."""
    sizes = (table_bytes(table_rows(n, places, ways), w, optimizer) for n, w in widths.items())
    # A byte for each place and, with the optimizer's state, one for each row.
    each_set = ways and SET_PLACES + ways * (optimizer != "sgd")
    return sum(sizes) + (table_rows("main", places, each_set) if ways else 0)


def meta_collections(
    places: int, widths: dict[str, int], ways: int | None = None, **options: Any
) -> nn.ModuleDict:
    def collection(name: str, width: int) -> JointTable:
        rows = table_rows(name, places, ways)
        table = EmbeddingBagConfig(rows, stored_width(width), TABLE, **options)
        joint = JointTable([table], device=torch.device("meta"))
        joint.unit = table_rows(name, SET_PLACES, ways) if ways else 1
        return joint

    return nn.ModuleDict({name: collection(name, width) for name, width in widths.items()})


@dataclass(frozen=True)
class Hardware:
    """What the planner knows of the job. Memory is the free bytes of the rank with the least."""

    ranks: int
    ranks_per_host: int
    host_memory: int
    gpu_memory: int | None = None


def plan_tables(
    rows: int, widths: dict[str, int], config: TrainConfig, world: World, ways: int | None = None
) -> ShardingPlan:
    """The same plan on every rank, or a refusal before anything is allocated."""
    own = (*free_memory(world.device, world.ranks_on_host), world.local_size, world.device)
    hosts, gpus, local_sizes, devices = zip(*world.gather(own), strict=True)
    hardware = Hardware(world.size, min(local_sizes), min(hosts), gpus[0] and min(gpus))
    plan = plan_for(rows, widths, config, hardware, ways)
    # The planner takes a rank's GPU to be rank % ranks_per_host, and a shard refuses any other.
    for name in widths:
        spec = plan.get_plan_for_module(name)[TABLE].sharding_spec
        spec.shards = [
            ShardMetadata(shard.shard_offsets, shard.shard_sizes, f"rank:{rank}/{devices[rank]}")
            for rank, shard in enumerate(spec.shards)
        ]
    return plan


def shards_of(rows: int, width: int, unit: int, placements: Sequence[Any]) -> list[ShardMetadata]:
    """Equal ranges of whole units, until the rows end."""
    each = -(-rows // (unit * len(placements))) * unit
    starts = [min(rank * each, rows) for rank in range(len(placements) + 1)]
    return [
        ShardMetadata([start, 0], [stop - start, width], placement)
        for (start, stop), placement in zip(pairwise(starts), placements, strict=True)
    ]


def plan_for(
    rows: int,
    widths: dict[str, int],
    config: TrainConfig,
    hardware: Hardware,
    ways: int | None = None,
) -> ShardingPlan:
    on_gpu = hardware.gpu_memory is not None
    room = {}
    if hardware.gpu_memory is not None and config.table_memory != "host":
        room["on its GPU"] = hardware.gpu_memory
    if not on_gpu or config.table_memory != "device":
        room["in host memory"] = hardware.host_memory
    needed = all_bytes(rows, widths, config.table_optimizer, ways)
    free = " and ".join(f"{size / 2**30:.1f} GiB free {where}" for where, size in room.items())
    refusal = UserError(
        f"The tables ({rows:,} rows) need {needed / hardware.ranks / 2**30:.1f} GiB on each of "
        f"{hardware.ranks} ranks, and a rank has {free}. Use more hosts, a smaller model.dim, "
        "a larger data.min_count, or hashing."
    )
    if needed > (1 - RESERVED) * sum(room.values()) * hardware.ranks:
        raise refusal
    weights = all_bytes(rows, widths, "sgd", ways)
    topology = _room_for_weights(hardware, config.table_optimizer, weights, needed - weights)
    planner = EmbeddingShardingPlanner(
        topology, storage_reservation=FixedPercentageStorageReservation(RESERVED)
    )
    try:
        plan = planner.plan(meta_collections(rows, widths, ways), [SelectiveSharder.of(config)])
    except PlannerError:
        raise refusal from None
    for name in widths:
        if plan.get_plan_for_module(name)[TABLE].compute_kernel == "fused_uvm":
            logger.info("The %s tables are in host memory (UVM), which is slower.", name)
    return plan


def _room_for_weights(
    hardware: Hardware, optimizer: TableOptimizer, weights: int, state: int
) -> Topology:
    """The planner does not count a fused optimizer's state, so it is told of less memory.

    FBGEMM keeps the state where the weights are, but row-wise state always on the GPU.
    """
    host, gpu = hardware.host_memory, hardware.gpu_memory
    if gpu is not None:
        if optimizer == "rowwise-adagrad":
            gpu, state = gpu - state // hardware.ranks, 0
        share = weights / (weights + state)
        host, gpu = int(share * (1 - RESERVED) * host), int(share * gpu)
    return Topology(
        world_size=hardware.ranks,
        local_world_size=hardware.ranks_per_host,
        compute_device="cpu" if gpu is None else "cuda",
        hbm_cap=gpu,
        ddr_cap=host,
    )


def free_memory(device: torch.device, ranks_on_host: int) -> tuple[int, int | None]:
    """On the host and on any GPU, once the tables of this process's earlier models are released."""
    gc.collect()  # TorchRec's modules hold reference cycles
    torch.cuda.empty_cache()
    gpu = torch.cuda.mem_get_info(device)[0] if device.type == "cuda" else None
    return _free_host_memory(ranks_on_host, 0), gpu


def spare_host_memory(ranks_on_host: int) -> int:
    """What a rank that holds its tables could still take."""
    return _free_host_memory(ranks_on_host, psutil.Process().memory_info().rss)


def _free_host_memory(ranks_on_host: int, held: int) -> int:
    """Its share of what the host has free, and of what Slurm or Kubernetes grants its replica."""
    replica = int(os.environ.get("LOCAL_WORLD_SIZE", 1))
    shares = [psutil.virtual_memory().available // ranks_on_host]
    with suppress(OSError):
        group = Path("/proc/self/cgroup").read_text().rpartition("::/")[2].strip()
        limits = group_limits(Path("/sys/fs/cgroup"), Path(group))
        shares += [limit // replica - held for limit in limits]
    return min(shares)


def group_limits(root: Path, group: Path) -> list[int]:
    """The memory limits of a control group (version 2) and of those that contain it."""
    files = (root / folder / "memory.max" for folder in (group, *group.parents))
    limits = (file.read_text().strip() for file in files if file.exists())
    return [int(limit) for limit in limits if limit != "max"]
