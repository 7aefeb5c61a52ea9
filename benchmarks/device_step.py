"""What a steady AEFS step would launch and wait for on two GPUs, and what it costs the host.

It needs no GPU: the counts are from simulated ones, and the times from the same ops on CPU. Where
there is one, the host's time for a step is measured on it, and so with CUDA graphs.
"""

import json
import tempfile
import time
from collections import Counter
from collections.abc import Callable
from contextlib import closing
from itertools import cycle, islice
from pathlib import Path
from statistics import median

import msgspec
import numpy as np
import torch
import torch.multiprocessing
import tyro

from aefs_rec.config.run import Config
from aefs_rec.distributed.process import keep_freed_memory
from aefs_rec.distributed.world import World, join_world
from aefs_rec.embedding.device_lookup import DeviceBatcher
from aefs_rec.features.block import Block
from aefs_rec.features.schema import Field, Schema
from aefs_rec.selection.base import Clock
from aefs_rec.training.pipeline import Pipeline
from benchmarks import simulated_gpu
from benchmarks.stock import Stock, StockBatch
from benchmarks.workloads import WORKLOADS, Workload

CASES = {"single": WORKLOADS["paper"], "multi-hot": WORKLOADS["multi-hot"]}
"""Their fields and budgets, under the default model: DeepFM at width 32."""
STEADY_STEP = 100_001
"""The first of the 15 between two steps at which the controller learns."""
SETTLING_STEPS, COUNTED_STEPS, FEW_ROWS = 6, 4, 8


def schema_of(workload: Workload) -> Schema:
    lengths = workload.lengths or (1,) * len(workload.sizes)
    return Schema.of(
        [
            Field(f"{length}-{at}", "multi" if length > 1 else "sparse", str(at), rows)
            for at, (rows, length) in enumerate(zip(workload.sizes, lengths, strict=True))
        ]
    )


def blocks_of(schema: Schema, rows: int, count: int, seed: int) -> list[Block]:
    """Zipf(1.1) ids. A field's name starts with its length."""
    random, singles = np.random.default_rng(seed), schema.count("sparse")
    lengths = np.array([int(name.partition("-")[0]) for name in schema.names], np.int32)
    sizes = np.repeat([field.rows for field in schema.fields], lengths)
    blocks = []
    for _ in range(count):
        ids = (random.zipf(1.1, (rows, len(sizes))) % sizes).astype(np.int32)
        list_lengths = np.tile(lengths[singles:], (rows, 1))
        lists = list_lengths, ids[:, singles:].ravel(), np.ones(list_lengths.shape, np.float32)
        labels = (random.random(rows) < 0.25).astype(np.float32)
        blocks.append(
            Block(ids[:, :singles].copy(), np.empty((rows, 0), np.float32), *lists, labels)
        )
    return blocks


def config_of(workload: Workload, rows: int, wide_share: float = 0.1, **train: object) -> Config:
    train = {"batch_size": rows, "lookup": "device", "cuda_graph": True} | train
    model = {"budget": workload.budget, "wide_share": wide_share, "direct": False}
    return Config().updated({"model": model, "train": train})


def count_step(world: World, workload: Workload, rows: int, **train: object) -> dict:
    """Over both streams. A launch is an ATen op that computes, or a call of FBGEMM."""
    schema, config = schema_of(workload), config_of(workload, rows * world.size, **train)
    blocks = blocks_of(schema, rows, SETTLING_STEPS + COUNTED_STEPS + 3, world.rank)
    logs = []
    with closing(Pipeline(schema, config, simulated_gpu.simulate(world))) as pipeline:
        pipeline.method.clock = Clock(STEADY_STEP)
        for _ in pipeline.train(iter(blocks)):
            logs.append(simulated_gpu.LOG.copy())
            simulated_gpu.LOG.clear()
    counted = logs[SETTLING_STEPS : SETTLING_STEPS + COUNTED_STEPS]

    def most(kind: str) -> int:
        return max(sum(one.kind == kind for one in log) for log in counted)

    return {
        "launches": most("launch"),
        "waits": most("wait"),
        "collectives": most("collective"),
        "copies": most("copy"),
        "late_reads": most("late read"),
        "same_ops_and_shapes": all(log == counted[0] for log in counted),
        "ops": dict(Counter(one.name for one in counted[0] if one.kind == "launch")),
    }


def in_turns(calls: dict[str, Callable[[], object]], repeats: int, clock=time.thread_time) -> dict:
    """Each call's median milliseconds, over rounds in which they take turns."""
    times = {name: [] for name in calls}
    for _ in range(9):
        for name, call in calls.items():
            start = clock()
            for _ in range(repeats):
                call()
            times[name].append(1e3 * (clock() - start) / repeats)
    return {name: median(values) for name, values in times.items()}


def time_loaders(world: World, workload: Workload, rows: int) -> dict:
    """Ours packs a batch, and launches its routing: on a few rows, that takes the host's time."""
    schema = schema_of(workload)
    with closing(Pipeline(schema, config_of(workload, rows), world)) as pipeline:
        many, few = (
            DeviceBatcher(schema, pipeline.tables.router, world.device, False) for _ in "ab"
        )
        blocks, (small,) = cycle(blocks_of(schema, rows, 4, 0)), blocks_of(schema, FEW_ROWS, 1, 0)
        calls = {
            "pack": lambda: many.pack(next(blocks)),
            "route": lambda: few(small),
            "stock": lambda: StockBatch.of(schema, next(blocks), world.device),
        }
        times = in_turns(calls, 8)
    return {"loader_ms": times["pack"] + times["route"], "stock_loader_ms": times["stock"]}


def time_small_steps(world: World) -> dict:
    """With so few rows the kernels take no time. The controller learns at one step in 16."""
    schema, config = schema_of(CASES["single"]), config_of(CASES["single"], FEW_ROWS)
    blocks = blocks_of(schema, FEW_ROWS, 64, 0)
    with closing(Pipeline(schema, config, world)) as pipeline:
        pipeline.method.clock = Clock(STEADY_STEP)
        stock = Stock(schema, config, world, {})
        steps = {
            "host_ms": pipeline.train(cycle(blocks)),
            "stock_host_ms": stock.train(cycle([stock.batch_of(block) for block in blocks])),
        }
        for one in steps.values():
            list(islice(one, 64))
        times = in_turns(
            {name: one.__next__ for name, one in steps.items()}, 128, time.perf_counter
        )
    return times | {"host_time_over_stock": times["host_ms"] / times["stock_host_ms"]}


def _count_on_rank(rank: int, folder: str, rows: int) -> None:
    torch.set_num_threads(1)
    with join_world("cpu", 600, f"file://{folder}/store?rank={rank}&world_size=2") as world:
        counts = {name: count_step(world, workload, rows) for name, workload in CASES.items()}
        for name, workload in CASES.items():
            counts[name]["without_cuda_graph"] = count_step(world, workload, rows, cuda_graph=False)
            counts[name]["without_it_and_with_all_rows"] = count_step(
                world, workload, rows, cuda_graph=False, wide_share=1
            )
    Path(folder, str(rank)).write_text(json.dumps(counts))


def measure(rows: int) -> dict:
    with tempfile.TemporaryDirectory() as folder:
        torch.multiprocessing.spawn(_count_on_rank, (folder, rows), nprocs=2)
        results = json.loads(Path(folder, "0").read_text())
    keep_freed_memory()
    torch.set_num_threads(1)
    with join_world("cpu") as world:
        for name, workload in CASES.items():
            results[name] |= time_loaders(world, workload, rows)
    with join_world() as world:
        return results | time_small_steps(world) | {"host_time_on": world.device.type}


def main(rows: int = 8192, json: bool = False) -> None:
    """`rows` is for each rank."""
    results = measure(rows)
    print(msgspec.json.encode(results).decode() if json else msgspec.toml.encode(results).decode())


if __name__ == "__main__":
    tyro.cli(main, description=__doc__)
