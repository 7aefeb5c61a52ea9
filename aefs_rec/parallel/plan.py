"""The tables as TorchRec modules, and the planner's placement of them."""

import logging

import psutil
import torch
from fbgemm_gpu.split_embedding_configs import EmbOptimType
from torch import nn
from torchrec import EmbeddingBagCollection, EmbeddingBagConfig
from torchrec.distributed.embeddingbag import EmbeddingBagCollectionSharder
from torchrec.distributed.planner import EmbeddingShardingPlanner, Topology
from torchrec.distributed.planner.storage_reservations import FixedPercentageStorageReservation
from torchrec.distributed.planner.types import PlannerError
from torchrec.distributed.types import ShardingPlan

from aefs_rec.config.training import TableOptimizer, TrainConfig
from aefs_rec.errors import UserError
from aefs_rec.parallel.world import World

TABLE = "rows"
"""Each collection holds all fields' tables end to end, under this name."""

OPTIMIZERS = {
    "rowwise-adagrad": EmbOptimType.EXACT_ROWWISE_ADAGRAD,
    "adagrad": EmbOptimType.EXACT_ADAGRAD,
    "sgd": EmbOptimType.EXACT_SGD,
    "adam": EmbOptimType.ADAM,
}

# These warn about tools and tracing modes that are not in use.
logging.getLogger("torchrec.distributed.planner").setLevel(logging.ERROR)
logging.getLogger("torch.fx._symbolic_trace").setLevel(logging.ERROR)


class RowWiseSharder(EmbeddingBagCollectionSharder):
    """Cuts tables into ranges of rows, on CPU too: the router stands in for TorchRec's exchange."""

    def __init__(self, config: TrainConfig) -> None:
        super().__init__(
            fused_params={
                "optimizer": OPTIMIZERS[config.table_optimizer],
                "learning_rate": config.table_learning_rate,
                "eps": config.table_eps,
            }
        )

    def sharding_types(self, compute_device_type: str) -> list[str]:
        return ["row_wise"]

    def compute_kernels(self, sharding_type: str, compute_device_type: str) -> list[str]:
        return ["fused"]


def stored_width(width: int) -> int:
    """FBGEMM needs a multiple of 4."""
    return -(-width // 4) * 4


def table_bytes(rows: int, width: int, optimizer: TableOptimizer) -> int:
    """Weights and optimizer state."""
    width = stored_width(width)
    state = {"sgd": 0, "rowwise-adagrad": 1, "adagrad": width, "adam": 2 * width}[optimizer]
    return 4 * rows * (width + state)


def meta_collections(rows: int, widths: dict[str, int]) -> nn.ModuleDict:
    def collection(width: int) -> EmbeddingBagCollection:
        table = EmbeddingBagConfig(
            name=TABLE,
            feature_names=[TABLE],
            num_embeddings=rows,
            embedding_dim=stored_width(width),
        )
        return EmbeddingBagCollection([table], device=torch.device("meta"))

    return nn.ModuleDict({name: collection(width) for name, width in widths.items()})


def plan_tables(
    rows: int, widths: dict[str, int], config: TrainConfig, world: World
) -> ShardingPlan:
    """The same plan on every rank, or a refusal before anything is allocated."""
    on_gpu = world.device.type == "cuda"
    host_memory = psutil.virtual_memory().available // world.local_size
    free = min(world.gather(torch.cuda.mem_get_info(world.device)[0] if on_gpu else host_memory))
    needed = sum(table_bytes(rows, width, config.table_optimizer) for width in widths.values())
    refusal = UserError(
        f"The tables ({rows:,} rows) need {needed / world.size / 2**30:.1f} GiB on each of "
        f"{world.size} ranks, and a rank has {free / 2**30:.1f} GiB free. Use more hosts, a "
        "smaller model.dim, a larger data.min_count, or hashing."
    )
    if needed > 0.9 * free * world.size:
        raise refusal
    topology = Topology(
        world_size=world.size,
        local_world_size=world.local_size,
        compute_device=world.device.type,
        hbm_cap=free if on_gpu else None,
        ddr_cap=None if on_gpu else free,
    )
    planner = EmbeddingShardingPlanner(
        topology, storage_reservation=FixedPercentageStorageReservation(0.1)
    )
    try:
        return planner.plan(meta_collections(rows, widths), [RowWiseSharder(config)])
    except PlannerError:
        raise refusal from None
