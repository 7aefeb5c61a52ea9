"""One workload on the present ranks: train every contender, then time them in turns."""

import ctypes
import gc
import math
import statistics
import time
from collections.abc import Iterator
from dataclasses import asdict, dataclass, field, replace
from itertools import cycle, islice
from pathlib import Path

import numpy as np
import torch

from aefs_rec.data.prepared import Prepared
from aefs_rec.distributed.world import World
from aefs_rec.features.block import Block
from aefs_rec.metrics import auc
from aefs_rec.selection.base import Clock
from aefs_rec.training.evaluate import evaluate
from aefs_rec.training.main_rows import is_open
from aefs_rec.training.pipeline import Pipeline, tensor_cores
from aefs_rec.training.progress import measure_footprints, peak_resident_bytes
from aefs_rec.training.recipe import probe, size_main_table
from aefs_rec.training.trainer import training_blocks
from benchmarks.stock import CachedStock, EmptyBags, LeanStock, ReplicatedStock, Stock, table_bytes
from benchmarks.traffic import metered
from benchmarks.workloads import Workload

CONTENDERS = {
    "stock": (Stock, "none"),
    "stock-cached": (CachedStock, "none"),
    "stock-lean": (LeanStock, "none"),
    "stock-replicated": (ReplicatedStock, "none"),
    "empty-bags": (EmptyBags, "aefs"),
    "none": (Pipeline, "none"),
    "aefs": (Pipeline, "aefs"),
}
STEADY_STEP = 100_000
SETTLING_STEPS = {"cpu": 2, "cuda": 64}


@dataclass
class Result:
    auc: float
    """On held-out rows, after one epoch."""
    first_epoch_samples_per_second: float
    peak_mb: float
    """The greatest over the ranks, from building the model to the end of that epoch."""
    table_mb: float
    """The rows and their optimizer's state, on all ranks."""
    step_seconds: list[float] = field(default_factory=list)
    """One mean for each round."""
    samples_per_second: float = 0.0
    bytes_per_step: float = 0.0
    ids_per_step: float | None = None
    rows_per_step: float | None = None
    """Main ids, and the rows read for them. Only our own pipeline counts them."""
    phase_ms: dict[str, float] = field(default_factory=dict)


class Contender:
    def __init__(self, name: str, workload: Workload, rows: int, train: dict, world: World) -> None:
        self.world, self.batch_size = world, workload.batch_size * world.size
        data, schema = workload.data(rows)
        kind, method = CONTENDERS[name]
        config = workload.config(method, world.size, train)
        if kind is Pipeline and is_open(config, data):  # as a new run does
            explained = probe(config, data, world)
            config = size_main_table(config, data, world, explained, schema.total_rows)
        per_epoch = math.ceil(rows / self.batch_size)
        baseline = _reset_peak(world.device)
        hints = () if kind is Pipeline else (workload.list_lengths,)
        self.model = kind(schema, config, world, *hints)
        self.model.config = config
        self.model.method.start_from(data.positive_rate)
        self.model.method.clock = Clock(0, per_epoch, per_epoch * config.train.epochs)
        blocks = training_blocks(data, self.model, 0)
        if isinstance(self.model, Stock) and world.device.type == "cuda":
            # No loader could do better for it than to have all its batches ready and pinned.
            blocks = cycle([self.model.batch_of(block) for block in islice(blocks, per_epoch)])
        self._steps = self.model.train(islice(blocks, per_epoch))
        seconds = self._run(None)[0]
        peak = max(world.gather(_peak(world.device) - baseline))
        self.result = Result(self._auc(data), rows / seconds, peak / 1e6, self._table_bytes() / 1e6)
        # The rounds time a long run's steps, after the controller's first, eager ones.
        self.model.method.clock = replace(self.model.method.clock, step=STEADY_STEP)
        self._steps = self.model.train(blocks)
        self._run(SETTLING_STEPS[world.device.type])
        self._timed: list = []
        self._sent = 0
        if isinstance(self.model, Pipeline):
            self.model.phases.seconds.clear()

    def time_round(self, steps: int) -> None:
        with metered() as sent:
            seconds, reports = self._run(steps)
        self.result.step_seconds.append(seconds / steps)
        self._timed += reports
        if isinstance(self.model, Pipeline) and self.world.device.type == "cuda":
            sent = [step.bytes_sent / self.world.size for step in reports]  # graphs pass the meter
        self._sent += sum(sent)

    def finish(self) -> dict:
        result, steps = self.result, len(self._timed)
        result.samples_per_second = self.batch_size / statistics.median(result.step_seconds)
        result.bytes_per_step = sum(self.world.gather(self._sent)) / steps
        if isinstance(self.model, Pipeline):
            result.ids_per_step = statistics.mean(step.main_ids for step in self._timed)
            result.rows_per_step = statistics.mean(step.main_rows for step in self._timed)
            result.phase_ms = {k: 1e3 * s / steps for k, s in self.model.phases.seconds.items()}
            self.model.close()
        return asdict(result)

    def _run(self, steps: int | None) -> tuple[float, list]:
        self.world.gather(None)
        start = time.perf_counter()
        with tensor_cores(self.model.config.train.precision):  # stock's too
            reports = list(islice(self._steps, steps))
        if self.world.device.type == "cuda":
            torch.cuda.synchronize()
        return max(self.world.gather(time.perf_counter() - start)), reports

    def _table_bytes(self) -> int:
        if isinstance(model := self.model, Pipeline):
            return sum(one.weights + one.optimizer for one in measure_footprints(model))
        return table_bytes(model.model, self.world)

    def _auc(self, data: Prepared) -> float:
        if isinstance(model := self.model, Pipeline):
            with model.optimizer.averaged():
                return evaluate(model, _held_out(model, data, "valid"))[0].auc
        with model.averaged():
            return stock_auc(model, data, "valid")


def _held_out(model: Pipeline | Stock, data: Prepared, split: str) -> Iterator[Block]:
    size, world = model.config.train.batch_size, model.world
    return data.batches(split, size, rank=world.rank, world_size=world.size)


def stock_auc(model: Stock, data: Prepared, split: str) -> float:
    blocks, gather = list(_held_out(model, data, split)), model.world.gather
    logits = torch.cat(model.logits(iter(blocks))).cpu().numpy()
    labels = np.concatenate([block.labels for block in blocks])
    return auc(np.concatenate(gather(logits)), np.concatenate(gather(labels)))


def compare(
    names: list[str],
    workload: Workload,
    rows: int,
    train: dict,
    rounds: int,
    steps: int,
    world: World,
) -> dict[str, dict]:
    # What a process loads only once counts towards the first one's peak, so that is not stock.
    order = sorted(names, key=lambda name: name.startswith("stock"))
    contenders = {name: Contender(name, workload, rows, train, world) for name in order}
    for turn in range(rounds):
        for name in names[:: -1 if turn % 2 else 1]:
            contenders[name].time_round(steps)
    return {name: contenders[name].finish() for name in names}


def _reset_peak(device: torch.device) -> int:
    gc.collect()
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats()
    else:
        ctypes.CDLL(None).malloc_trim(0)
        Path("/proc/self/clear_refs").write_text("5")
    return _peak(device)


def _peak(device: torch.device) -> int:
    return torch.cuda.max_memory_allocated() if device.type == "cuda" else peak_resident_bytes()
