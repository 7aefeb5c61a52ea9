"""Long histories: pooling, attention and selection, and stock TorchRec's `EmbeddingCollection`.

python -m aefs_rec.launcher --nnodes=1 --nproc-per-node=2 -m -- benchmarks.histories --table speed
"""

import logging
import statistics
import time
from collections.abc import Iterator
from contextlib import closing
from dataclasses import dataclass, replace
from itertools import cycle, islice
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Literal

import msgspec
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import torch
import torch.nn.functional as F
import tyro
from tabulate import tabulate
from torch import Tensor, nn
from torchrec import EmbeddingCollection, EmbeddingConfig, KeyedJaggedTensor
from torchrec.distributed import DistributedModelParallel, TrainPipelineSparseDist
from torchrec.distributed.embedding import EmbeddingCollectionSharder
from torchrec.distributed.planner import EmbeddingShardingPlanner, ParameterConstraints, Topology
from torchrec.optim import CombinedOptimizer, KeyedOptimizerWrapper, RowWiseAdagrad
from torchrec.optim.optimizers import in_backward_optimizer_filter

from aefs_rec.config.data import DataConfig, FieldConfig
from aefs_rec.config.run import Config
from aefs_rec.data.prepare import SPLITS, cache_folder, prepare
from aefs_rec.data.prepared import Prepared, cached_files
from aefs_rec.distributed.planner import SelectiveSharder
from aefs_rec.distributed.process import keep_freed_memory, own_cores
from aefs_rec.distributed.world import World, join_world
from aefs_rec.embedding.items import Items
from aefs_rec.embedding.layout import SMALL_INIT
from aefs_rec.embedding.vectors import DenseVectors
from aefs_rec.features.block import Block
from aefs_rec.features.schema import Schema
from aefs_rec.metrics import auc
from aefs_rec.selection.base import Clock, Method
from aefs_rec.training.job import train_on
from aefs_rec.training.pipeline import Pipeline
from aefs_rec.training.recipe import adapt, resolve
from aefs_rec.training.trainer import training_blocks
from benchmarks.stock import StockBatch

CATEGORIES, ITEMS_EACH, USERS, MOST_RELATED, SKEW = 200, 500, 1000, 4, 1.1
SINGLES = tuple(map(FieldConfig, ("user", "item", "category")))
POOLED = (
    FieldConfig("items", "multi", table="item"),
    FieldConfig("categories", "multi", table="category"),
)
SEQUENCES = (
    FieldConfig("items", "sequence", target="item"),
    FieldConfig("categories", "sequence", target="category", parallel_to="items"),
)
MODELS = {
    "pooling": (POOLED, {"method": "none"}),
    "attention": (SEQUENCES, {"method": "none"}),
    "aefs, all items": (SEQUENCES, {"history_top": 0}),
    "aefs": (SEQUENCES, {}),
}


@dataclass(frozen=True)
class HistoryLog:
    """Up to four items of a history have the target's category, and the sum of their hidden
    tastes is the logit. Within a category, items are Zipf-distributed."""

    rows: int = 40_000
    length: int = 500

    def table(self, rows: int, seed: int) -> pa.Table:
        random = np.random.default_rng(seed)
        shares = np.arange(1, ITEMS_EACH + 1) ** -SKEW
        target = random.integers(CATEGORIES, size=(rows, 1), dtype=np.int32)
        others = random.integers(1, CATEGORIES, (rows, self.length), dtype=np.int32)
        related = np.arange(self.length) < random.integers(MOST_RELATED + 1, size=(rows, 1))
        related = random.permuted(related, axis=1)
        categories = np.hstack([target, (target + others * ~related) % CATEGORIES])
        ranks = random.choice(ITEMS_EACH, categories.shape, p=shares / shares.sum())
        items = categories + CATEGORIES * ranks.astype(np.int32)
        tastes = np.random.default_rng(0).normal(0.3, 1.5, CATEGORIES * ITEMS_EACH)
        rates = 1 / (1 + np.exp(1 - (tastes[items[:, 1:]] * related).sum(1)))
        offsets = np.arange(rows + 1, dtype=np.int32) * self.length
        return pa.table(
            {
                "click": random.random(rows) < rates,
                "rate": rates,
                "user": random.integers(USERS, size=rows),
                "item": items[:, 0],
                "category": categories[:, 0],
                "items": pa.ListArray.from_arrays(offsets, items[:, 1:].ravel()),
                "categories": pa.ListArray.from_arrays(offsets, categories[:, 1:].ravel()),
            }
        )

    def config(self, lists: tuple[FieldConfig, ...]) -> DataConfig:
        def write(folder: Path) -> None:
            sizes = self.rows, self.rows // 10, self.rows // 2
            for seed, (split, rows) in enumerate(zip(SPLITS, sizes, strict=True), 1):
                pq.write_table(self.table(rows, seed), folder / split, row_group_size=4096)

        identity = msgspec.json.encode([self, CATEGORIES, ITEMS_EACH, USERS, MOST_RELATED, SKEW])
        train, valid, test = cached_files(cache_folder(DataConfig()), identity, write, SPLITS)
        return DataConfig(
            train, "parquet", "click", valid_path=valid, test_path=test, fields=SINGLES + lists
        )


class Head(nn.Module):
    """Our attention and backbone on TorchRec's rows. Histories are all full, so it pads nothing."""

    def __init__(self, schema: Schema, config: Config, ranks: int, by_hand: bool) -> None:
        super().__init__()
        self.method, self.ranks = Method(schema, config.model), ranks
        categories = torch.empty(schema.tables["category"], config.model.dim)
        # TorchRec's own replicated tables only pool on a CPU.
        self.categories = (
            nn.Parameter(categories.uniform_(-SMALL_INIT, SMALL_INIT)) if by_hand else None
        )

    def forward(self, rows: dict, histories: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
        (attention,) = self.method.computed.histories.values()
        values = {name: own.values() for name, own in rows.items()}
        if self.categories is not None:
            values["category"] = self.categories.index_select(0, histories[1, :, 0])
            values["categories"] = self.categories.index_select(0, histories[1, :, 1:].flatten())
        singles = [values[field.name] for field in SINGLES]
        items = [Items(values[field.name].unflatten(0, (len(labels), -1))) for field in SEQUENCES]
        pooled = attention.pool("main", singles[1:], items, attention.prior(histories)).pooled
        logits = self.method.predict(
            [DenseVectors(torch.cat([torch.stack(singles, 1), pooled], 1))]
        )
        loss = F.binary_cross_entropy_with_logits(logits, labels, reduction="sum")
        return loss * self.ranks, loss.detach()  # TorchRec divides gradients by the ranks


class StockModel(nn.Module):
    def __init__(self, schema: Schema, config: Config, ranks: int, by_hand: bool) -> None:
        super().__init__()
        tables = [
            EmbeddingConfig(
                rows,
                config.model.dim,
                name,
                feature_names=[field.name for field in schema.fields if field.table == name],
                weight_init_min=-SMALL_INIT,
                weight_init_max=SMALL_INIT,
            )
            for name, rows in schema.tables.items()
            if not (by_hand and name == "category")
        ]
        self.tables = EmbeddingCollection(tables, device=torch.device("meta"))
        self.head = Head(schema, config, ranks, by_hand)

    def forward(self, batch: "HistoryBatch") -> tuple[Tensor, Tensor]:
        return self.head(self.tables(batch.features), batch.histories, batch.labels)


@dataclass
class HistoryBatch(StockBatch):
    histories: Tensor
    """[lists, samples, 1 + items] ids, from which the attention tells the target's equals."""

    @classmethod
    def of(cls, schema: Schema, block: Block, device: torch.device) -> "HistoryBatch":
        lists = block.list_ids.reshape(len(block), 2, -1)[:, :, ::-1].transpose(1, 0, 2)
        values = np.concatenate([block.ids.T.ravel(), lists.ravel()], dtype=np.int64)
        lengths = np.append(np.ones(block.ids.size, np.int32), block.list_lengths.T)
        features = KeyedJaggedTensor.from_lengths_sync(
            schema.names, torch.from_numpy(values), torch.from_numpy(lengths)
        )
        histories = np.concatenate([block.ids.T[1:, :, None], lists], 2)
        return cls(features, torch.tensor(block.labels), torch.from_numpy(histories))

    def to(self, device: torch.device, non_blocking: bool) -> "HistoryBatch":
        return HistoryBatch(
            *(one.to(device, non_blocking=non_blocking) for one in vars(self).values())
        )

    def record_stream(self, stream: torch.Stream) -> None:
        super().record_stream(stream)
        self.histories.record_stream(stream)


def stock_steps(
    data: Prepared, config: Config, world: World, blocks: list[Block], by_hand: bool
) -> Iterator[Tensor]:
    """With fused optimizers, `TrainPipelineSparseDist`, and its batches made beforehand.

    `by_hand` shards the items row-wise and replicates the categories, in place of the planner.
    """
    schema, train, length = data.schema, config.train, data.schema.sequences[0].length
    model = StockModel(schema, config, world.size, by_hand)
    model.head.method.to(world.device).start_from(data.positive_rate)
    sharders = [EmbeddingCollectionSharder(fused_params=SelectiveSharder.of(train).fused_params)]
    kinds = ["row_wise"] if by_hand else None
    constraints = {
        name: ParameterConstraints(sharding_types=kinds, pooling_factors=[1.0, length])
        for name in ("item", "category")
    }
    topology = Topology(world.size, world.device.type, local_world_size=world.local_size)
    planner = EmbeddingShardingPlanner(topology, len(blocks[0]), constraints=constraints)
    plan = planner.plan(model, sharders)
    sharded = DistributedModelParallel(model, device=world.device, plan=plan, sharders=sharders)
    weights = dict(in_backward_optimizer_filter(sharded.named_parameters()))
    tables = [name for name in weights if ".embeddings." in name or name.endswith(".categories")]
    replicated = {name: weights.pop(name) for name in tables}
    adam = KeyedOptimizerWrapper(
        weights, lambda own: torch.optim.Adam(own, train.learning_rate, fused=True)
    )
    adagrad = (
        [KeyedOptimizerWrapper(replicated, lambda own: RowWiseAdagrad(own, train.table_rate))]
        if replicated
        else []
    )
    pipeline = TrainPipelineSparseDist(sharded, CombinedOptimizer([adam, *adagrad]), world.device)
    made = [HistoryBatch.of(schema, block, world.device) for block in blocks]
    sent = [
        at for at, field in enumerate(schema.fields) if not by_hand or field.table != "category"
    ]
    batches = cycle([replace(batch, features=batch.features.permute(sent)) for batch in made])
    while True:
        yield pipeline.progress(batches)


def our_steps(data: Prepared, config: Config, world: World) -> Iterator[object]:
    with closing(Pipeline(data.schema, config, world)) as pipeline:
        pipeline.method.start_from(data.positive_rate)
        pipeline.method.clock = Clock(0, data.rows["train"] // config.train.batch_size, 10**6)
        yield from pipeline.train(training_blocks(data, pipeline, 0))


@dataclass
class Flags:
    table: Literal["accuracy", "speed"] = "accuracy"
    log: HistoryLog = HistoryLog()
    models: tuple[str, ...] = tuple(MODELS)
    """For the accuracy table."""
    seeds: tuple[int, ...] = (0,)
    batch_size: int = 256
    """Over all ranks."""
    rounds: int = 3
    steps: int = 6
    """Of each round, for the speed table. The contenders take turns."""

    def config(self, name: str, seed: int = 0) -> Config:
        lists, model = MODELS[name]
        train = {
            "batch_size": self.batch_size,
            "seed": seed,
            "epochs": 1,
            "validations_per_epoch": 1,
        }
        return Config(self.log.config(lists)).updated(
            {"model": {"dim": 64} | model, "train": train}
        )


def accuracy(flags: Flags, world: World) -> Iterator[dict]:
    for name, seed in ((name, seed) for seed in flags.seeds for name in flags.models):
        config = world.patiently(lambda: flags.config(name, seed))  # noqa: B023
        with TemporaryDirectory() as folder:
            out = Path(world.gather(folder)[0], "run")
            metrics = train_on(world, config, prepare(config.data), out)
        figures = {split: metrics[split]["auc"] for split in ("valid", "test")}
        ids = metrics["cost"]["main_ids_per_step"] * metrics["steps"] / metrics["samples"]
        yield {"Model": name, "Seed": seed} | figures | {"Main ids a sample": round(ids)}
    truth = pq.read_table(config.data.test_path, columns=["rate", "click"])
    yield {"Model": "the true rates", "test": auc(*(np.array(one, float) for one in truth.columns))}


def speed(flags: Flags, world: World) -> Iterator[dict]:
    config = world.patiently(lambda: flags.config("aefs"))
    data = prepare(config.data)
    config = adapt(resolve(config, data.rows["train"], world.device, world.size), data, world)
    plain = config.updated({"model": {"method": "none", "wide_share": None}})
    share = data.batches("train", flags.batch_size, rank=world.rank, world_size=world.size)
    blocks = [*islice(share, (flags.rounds + 1) * flags.steps)]
    contenders: dict[str, Iterator] = {
        "stock, as planned": stock_steps(data, plain, world, blocks, False),
        "stock, by hand": stock_steps(data, plain, world, blocks, True),
        "attention": our_steps(data, plain, world),
        "aefs": our_steps(data, config, world),
    }
    times: dict[str, list[float]] = {name: [] for name in contenders}
    for _ in range(flags.rounds + 1):
        for name, steps in contenders.items():
            world.gather(None)
            start = time.perf_counter()
            list(islice(steps, flags.steps))
            if world.device.type == "cuda":
                torch.cuda.synchronize()
            times[name].append(max(world.gather(time.perf_counter() - start)) / flags.steps)
    medians = {name: statistics.median(own[1:]) for name, own in times.items()}
    stock = min(own for name, own in medians.items() if name.startswith("stock"))
    for name, seconds in medians.items():
        yield {
            "Model": name,
            "Samples/s": round(flags.batch_size / seconds),
            "Over stock": stock / seconds,
        }


def main() -> None:
    flags = tyro.cli(Flags, description=__doc__)
    logging.disable(logging.WARNING)
    keep_freed_memory()
    with join_world(timeout=3600) as world, own_cores(world):
        rows = [*{"accuracy": accuracy, "speed": speed}[flags.table](flags, world)]
        if world.rank == 0:
            print(tabulate(rows, "keys", "github", floatfmt=".4g"))


if __name__ == "__main__":
    main()
