"""The opponents, built the way TorchRec's own examples are: one table for each field."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torchrec import EmbeddingBagCollection, EmbeddingBagConfig, KeyedJaggedTensor
from torchrec.distributed import (
    DistributedModelParallel,
    TrainPipelineBase,
    TrainPipelineSparseDist,
)
from torchrec.distributed.embeddingbag import (
    EmbeddingBagCollectionSharder,
)
from torchrec.distributed.planner import EmbeddingShardingPlanner, ParameterConstraints, Topology
from torchrec.distributed.planner.storage_reservations import FixedPercentageStorageReservation
from torchrec.distributed.types import ShardedTensor, ShardingPlan
from torchrec.optim import CombinedOptimizer, KeyedOptimizerWrapper, RowWiseAdagrad
from torchrec.optim.optimizers import in_backward_optimizer_filter
from torchrec.streamable import Pipelineable

from aefs_rec.config.run import Config
from aefs_rec.config.training import TrainConfig
from aefs_rec.distributed.dense_optimizer import DenseOptimizer, averaging_rate
from aefs_rec.distributed.planner import SelectiveSharder
from aefs_rec.distributed.world import World
from aefs_rec.embedding.host_lookup import HostBatcher
from aefs_rec.embedding.layout import SMALL_INIT
from aefs_rec.embedding.vectors import DenseVectors
from aefs_rec.features.block import Block
from aefs_rec.features.schema import Schema
from aefs_rec.selection import build_method
from aefs_rec.selection.base import Method, summed_log_loss
from aefs_rec.training.checkpoint import local_bytes

REPLICATED = {"sharding_types": ["data_parallel"]}
UNFUSED = {
    "rowwise-adagrad": RowWiseAdagrad,
    "adagrad": torch.optim.Adagrad,
    "sgd": torch.optim.SGD,
    "adam": torch.optim.Adam,
}


@dataclass
class StockBatch(Pipelineable):
    features: KeyedJaggedTensor
    labels: Tensor

    @classmethod
    def of(cls, schema: Schema, block: Block, device: torch.device) -> "StockBatch":
        lists = block.list_ids.take(block.by_field())
        values = np.concatenate([block.ids.T.ravel(), lists], dtype=np.int64)
        lengths = np.append(np.ones(block.ids.size, np.int32), block.list_lengths.T)
        features = KeyedJaggedTensor.from_lengths_sync(
            schema.names, torch.from_numpy(values), torch.from_numpy(lengths)
        )
        batch = cls(features, torch.tensor(block.labels))
        return (
            cls(features.pin_memory(), batch.labels.pin_memory())
            if device.type == "cuda"
            else batch
        )

    def to(self, device: torch.device, non_blocking: bool) -> "StockBatch":
        parts = (self.features, self.labels)
        return StockBatch(*(part.to(device, non_blocking=non_blocking) for part in parts))

    def record_stream(self, stream: torch.Stream) -> None:
        self.features.record_stream(stream)
        self.labels.record_stream(stream)


def collection(schema: Schema, width: int) -> EmbeddingBagCollection:
    tables = [
        EmbeddingBagConfig(
            name=field.name,
            feature_names=[field.name],
            num_embeddings=field.rows,
            embedding_dim=width,
            weight_init_min=-SMALL_INIT,
            weight_init_max=SMALL_INIT,
        )
        for field in schema.fields
    ]
    return EmbeddingBagCollection(tables, device=torch.device("meta"))


class FusedSharder(EmbeddingBagCollectionSharder):
    """Any placement that keeps the fused optimizer, for a loop that has no other for tables."""

    def sharding_types(self, compute_device_type: str) -> list[str]:
        allowed = ("table_wise", "row_wise", "table_row_wise")
        return [kind for kind in super().sharding_types(compute_device_type) if kind in allowed]


def plan(
    module: nn.Module,
    sharders: list,
    topology: Topology,
    train: TrainConfig,
    lengths: dict[str, int],
    cached: bool,
    replicated_rows: int = 0,
) -> ShardingPlan:
    """The planner's own choice, unless a table is to be replicated, or must be in host memory."""
    rules = {}
    if topology.compute_device == "cuda" and train.table_memory == "host":
        rules["compute_kernels"] = ["fused_uvm_caching" if cached else "fused_uvm"]
    if topology.compute_device == "cuda" and topology.world_size == 1:
        rules["sharding_types"] = ["table_wise"]  # or it may bucket the ids, for one bucket
    constraints = {
        table.name: ParameterConstraints(
            pooling_factors=[lengths.get(table.name, 1.0)],
            **(rules if table.num_embeddings > replicated_rows else REPLICATED),
        )
        for part in module.modules()
        if isinstance(part, EmbeddingBagCollection)
        for table in part.embedding_bag_configs()
    }
    planner = EmbeddingShardingPlanner(
        topology,
        batch_size=train.batch_size // topology.world_size,
        storage_reservation=FixedPercentageStorageReservation(0.1),
        constraints=constraints,
    )
    return planner.plan(module, sharders)


def shard(
    module: nn.Module,
    config: Config,
    world: World,
    lengths: dict[str, int],
    sharder: type,
    cached: bool = False,
    replicated_rows: int = 0,
    **options,
) -> DistributedModelParallel:
    sharders = [sharder(fused_params=SelectiveSharder.of(config.train).fused_params)]
    topology = Topology(world.size, world.device.type, local_world_size=world.local_size)
    placement = plan(module, sharders, topology, config.train, lengths, cached, replicated_rows)
    return DistributedModelParallel(
        module, device=world.device, plan=placement, sharders=sharders, **options
    )


def unfused_optimizer(model: nn.Module, train: TrainConfig) -> CombinedOptimizer:
    """Adam for the backbone, and the tables' optimizer for those that the planner replicated."""
    weights = dict(in_backward_optimizer_filter(model.named_parameters()))
    tables = {name: weights.pop(name) for name in list(weights) if ".embedding_bags." in name}
    adam = partial(torch.optim.Adam, lr=train.learning_rate, fused=True)
    optimizers = [KeyedOptimizerWrapper(weights, adam)]
    if tables:
        eps = {} if train.table_optimizer == "sgd" else {"eps": train.table_eps}
        kind = partial(UNFUSED[train.table_optimizer], lr=train.table_rate, **eps)
        optimizers.append(KeyedOptimizerWrapper(tables, kind))
    return CombinedOptimizer(optimizers)


def table_bytes(model: DistributedModelParallel, world: World) -> int:
    """The rows on all ranks, and their state in the fused optimizers. Collective."""
    weights = model.state_dict()
    sharded = local_bytes({"rows": weights, "state": model.fused_optimizer.state_dict()["state"]})
    tables = (one for name, one in weights.items() if ".embedding_bags." in name)
    replicated = sum(one.nbytes for one in tables if not isinstance(one, ShardedTensor))
    return sum(world.gather(sharded + replicated))


class Head(nn.Module):
    """Our backbone, on the pooled embeddings in whatever order the plan gives them."""

    def __init__(self, schema: Schema, config: Config, ranks: int) -> None:
        super().__init__()
        self.method = Method(schema, config.model)
        self.shape, self.ranks = (len(schema), config.model.dim), ranks
        self.reduced = config.train.precision == "bfloat16"

    def forward(self, pooled: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
        with torch.autocast(pooled.device.type, torch.bfloat16, enabled=self.reduced):
            logits = self.method.predict([DenseVectors(pooled.unflatten(1, self.shape))])
        loss = F.binary_cross_entropy_with_logits(logits, labels, reduction="sum")
        return loss * self.ranks, logits.detach()  # TorchRec divides gradients by the ranks


class StockModel(nn.Module):
    def __init__(self, schema: Schema, config: Config, ranks: int) -> None:
        super().__init__()
        self.tables = collection(schema, config.model.dim)
        self.head = Head(schema, config, ranks)

    def forward(self, batch: StockBatch) -> tuple[Tensor, Tensor]:
        return self.head(self.tables(batch.features).values(), batch.labels)


class Stock:
    """All fields, with the planner, fused optimizers and `TrainPipelineSparseDist`."""

    cached, pipelined, replicated_rows = False, True, 0

    def __init__(
        self, schema: Schema, config: Config, world: World, lengths: dict[str, int]
    ) -> None:
        torch.manual_seed(config.train.seed)
        self.schema, self.world = schema, world
        model = StockModel(schema, config, world.size)
        self.method = model.head.method.to(world.device)
        sharding = EmbeddingBagCollectionSharder, self.cached, self.replicated_rows
        with_ddp = self.pipelined or world.size > 1
        self.model = shard(model, config, world, lengths, *sharding, init_data_parallel=with_ddp)
        optimizer = unfused_optimizer(self.model, config.train)
        kind = TrainPipelineSparseDist if self.pipelined else TrainPipelineBase
        self.pipeline = kind(self.model, optimizer, world.device)
        self._weights = [weight.detach() for weight in self.method.parameters()]
        self._average = [weight.clone() for weight in self._weights]
        self._averaging, self._steps = config.train.averaging, 0

    def batch_of(self, block: Block | StockBatch) -> StockBatch:
        made = isinstance(block, StockBatch)
        return block if made else StockBatch.of(self.schema, block, self.world.device)

    def train(self, blocks: Iterator[Block | StockBatch]) -> Iterator[Tensor]:
        self.model.train()
        for logits in self._progress(blocks):
            rate = averaging_rate(self._averaging, self._steps)
            torch._foreach_lerp_(self._average, self._weights, rate)
            self._steps += 1
            yield logits

    @torch.no_grad()
    def logits(self, blocks: Iterator[Block]) -> list[Tensor]:
        self.model.eval()
        return list(self._progress(blocks))

    @contextmanager
    def averaged(self) -> Iterator[None]:
        trained = [weight.clone() for weight in self._weights]
        torch._foreach_copy_(self._weights, self._average)
        yield
        torch._foreach_copy_(self._weights, trained)

    def _progress(self, blocks: Iterator[Block | StockBatch]) -> Iterator[Tensor]:
        batches = map(self.batch_of, blocks)
        with suppress(StopIteration):
            while True:
                yield self.pipeline.progress(batches)


class CachedStock(Stock):
    """Tables in host memory get TorchRec's cache on the GPU, by default a fifth of their rows."""

    cached = True


class ReplicatedStock(Stock):
    """Small tables are on every rank, so that their vectors need not travel."""

    replicated_rows = 2048


class LeanStock(Stock):
    """With less work for the host: a pipeline that only uploads ahead, and no DDP on one rank."""

    pipelined = False

    def _progress(self, blocks: Iterator[Block | StockBatch]) -> Iterator[Tensor]:
        self.pipeline.reset()  # or it would stay at the end of the last pass
        return super()._progress(blocks)


class EmptyBags:
    """Our AEFS on stock lookups, the obvious way: a skipped field is an empty bag. CPU only."""

    def __init__(
        self, schema: Schema, config: Config, world: World, lengths: dict[str, int]
    ) -> None:
        torch.manual_seed(config.train.seed)
        self.schema, self.world, self.batcher = schema, world, HostBatcher(schema)
        self.method = build_method(schema, config.model, config.train.seed).to(world.device)
        widths = self.method.table_widths
        tables = nn.ModuleDict({name: collection(schema, width) for name, width in widths.items()})
        self.model = shard(tables, config, world, lengths, FusedSharder, init_data_parallel=False)
        self.optimizer = DenseOptimizer(self.method, config.train, world)
        self.averaged = self.optimizer.averaged

    def train(self, blocks: Iterator[Block]) -> Iterator[None]:
        self.method.train()
        for block in blocks:
            batch, logits = self._forward(block)
            loss = summed_log_loss(logits, batch)
            loss.backward()
            self.optimizer.reduce([])
            self.optimizer.step()
            self.optimizer.average(self.method.clock.step, halted=torch.zeros(()))
            self.method.clock = replace(self.method.clock, step=self.method.clock.step + 1)
            yield

    @torch.no_grad()
    def logits(self, blocks: Iterator[Block]) -> list[Tensor]:
        self.method.eval()
        return [self._forward(block)[1] for block in blocks]

    def _forward(self, block: Block):
        device, names = self.world.device, self.schema.names
        batch = self.batcher(block)
        features = StockBatch.of(self.schema, block, device).features.to(device)
        aux = self._look_up("aux", features)
        choice = self.method.choose(batch, aux)
        bags, lengths = choice.mask.T.flatten(), features.lengths()
        kept = KeyedJaggedTensor.from_lengths_sync(
            names, features.values()[bags.repeat_interleave(lengths)], lengths * bags
        )
        return batch, self.method(batch, choice, DenseVectors(self._look_up("main", kept)))[0]

    def _look_up(self, table: str, features: KeyedJaggedTensor) -> Tensor:
        pooled = self.model.module[table](features).to_dict()
        vectors = torch.stack([pooled[name] for name in self.schema.names], 1)
        if vectors.requires_grad:
            vectors.register_hook(lambda gradient: gradient * self.world.size)
        return vectors
