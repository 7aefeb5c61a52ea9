"""What a config will need on a cluster, from a dry run with no GPU and no table."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import islice
from typing import Any

import numpy as np
import psutil
import torch
from msgspec.structs import replace
from numpy.typing import NDArray
from torch import Tensor

from aefs_rec.config.model import ModelConfig
from aefs_rec.config.run import Config
from aefs_rec.data.prepared import Prepared
from aefs_rec.distributed.planner import TABLE, Hardware, plan_for
from aefs_rec.embedding.host_lookup import HostBatcher, HostLookup
from aefs_rec.errors import UserError
from aefs_rec.features.block import Block
from aefs_rec.features.schema import Schema
from aefs_rec.model import Model
from aefs_rec.profiling.figures import (
    Profile,
    RankFigures,
    TableFigures,
    Traffic,
    field_figures,
    row_bytes,
    table_figures,
)
from aefs_rec.selection import build_method
from aefs_rec.selection.base import Method
from aefs_rec.serving.scorer import SCORING_ROWS
from aefs_rec.text import size_text
from aefs_rec.training.checkpoint import PIECE_BYTES
from aefs_rec.training.job import resolve
from aefs_rec.training.loader import BATCHES_AHEAD


@dataclass(frozen=True)
class DryRun:
    """Means over the batches. Nobody knows yet what the model will select, so that is random."""

    method: Method
    samples: float
    field_rows: NDArray[np.float64]
    """The rows read for each field."""
    main_rows: float
    all_parts: float
    main_parts: float
    """Vectors that owners answer with, before and after selection."""
    selects: bool
    ids: float
    activations: float
    """Bytes that the forward pass keeps for the backward pass."""


def dry_run(schema: Schema, config: ModelConfig, blocks: Sequence[Block], ranks: int) -> DryRun:
    """Of a method that searches and then retrains, the search, which needs more."""
    config = replace(config, warmup_steps=1, pretrain_epochs=0, stage="search", optfs_penalty=0.0)
    method = build_method(schema, config, 0).train()
    batcher = HostBatcher(schema, None if method.gates_rows else ranks)
    generator = torch.Generator().manual_seed(0)
    weights = {weight.untyped_storage().data_ptr() for weight in method.parameters()}
    saved: dict[int, int] = {}

    def note(tensor: Tensor) -> Tensor:
        if (storage := tensor.untyped_storage()).data_ptr() not in weights:
            saved[storage.data_ptr()] = storage.nbytes()
        return tensor.detach()

    def random_rows(name: str, lookup: HostLookup) -> Callable[[], Tensor]:
        shape = sum(lookup.field_bags), method.table_widths[name]
        return torch.randn(shape, generator=generator).requires_grad_

    model, field_rows, figures = Model(method, random_rows), [], []
    for block in blocks:
        saved.clear()
        batch = batcher(block)
        with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
            selected = model(batch)[1]
        lookup: Any = selected.lookup
        field_rows.append(batch.lookup.field_rows)
        parts = (_expected_parts(one, ranks) for one in (batch.lookup, lookup))
        sizes = (len(block), sum(lookup.field_rows), *parts)
        figures.append((*sizes, batch.lookup.id_count, sum(saved.values())))
    samples, main_rows, all_parts, main_parts, id_count, activations = np.mean(figures, 0).tolist()
    return DryRun(
        method=method,
        samples=samples,
        field_rows=np.mean(field_rows, 0),
        main_rows=main_rows,
        all_parts=all_parts,
        main_parts=main_parts,
        selects=selected.choice.mask is not None,
        ids=id_count,
        activations=activations,
    )


def _expected_parts(lookup: HostLookup, ranks: int) -> float:
    """Each id falls on any rank alike."""
    if lookup.bag_sizes is None:
        return sum(lookup.field_bags)
    return ranks * float((1 - (1 - 1 / ranks) ** lookup.bag_sizes.numpy()).sum())


DRY_RUN_BATCHES = 3
DENSE_COPIES = 7
"""Weights, average, two moments, gradients, their reduced copy, and a copy during validation."""
ROW_COPIES = 6
"""A fetched row and its gradient, each at the owner, in transit and at the asking rank."""
BYTES_PER_ID = 32
"""In a batch's index, both ways."""
CUDA_RUNTIME = 10**9
"""An allowance for the CUDA context and NCCL."""


@dataclass(frozen=True)
class Cluster:
    hosts: int = 1
    ranks_per_host: int = 1
    gpu_memory: int | None = None
    """Of each GPU. Without it, the ranks use CPUs."""
    host_memory: int | None = None
    """Of each host. Without it, as on this one."""

    @property
    def ranks(self) -> int:
        return self.hosts * self.ranks_per_host


def estimate(config: Config, data: Prepared, cluster: Cluster) -> Profile:
    device = "cpu" if cluster.gpu_memory is None else "cuda"
    config = resolve(config, data.rows["train"], torch.device(device), cluster.ranks)
    train, schema, size = config.train, data.schema, cluster.ranks
    assert train.batch_size is not None
    runtime = psutil.Process().memory_info().rss  # This process has loaded what a rank loads.
    blocks = data.batches("train", train.batch_size, world_size=size)
    step = dry_run(schema, config.model, list(islice(blocks, DRY_RUN_BATCHES)), size)
    widths = step.method.table_widths

    tables = table_figures(schema, widths, train.table_optimizer)
    fields = field_figures(schema, widths, train.table_optimizer)
    for name, table in tables.items():
        fetched = step.main_parts if name == "main" else step.all_parts
        table.buffers = round(size * fetched * 4 * table.width * ROW_COPIES)
    row_buffers = sum(table.buffers or 0 for table in tables.values())
    for field, read in zip(schema.fields, step.field_rows.tolist(), strict=True):
        own = fields[field.table]
        own.rows_per_step = (own.rows_per_step or 0) + size * read
        own.buffers = round(row_buffers * own.rows_per_step / max(size * step.field_rows.sum(), 1))

    host_memory = (cluster.host_memory or psutil.virtual_memory().total) // cluster.ranks_per_host
    hardware = Hardware(size, cluster.ranks_per_host, host_memory, cluster.gpu_memory)
    shard_rows, refusal = _plan(tables, config, hardware)
    dense = DENSE_COPIES * sum(weight.nbytes for weight in step.method.parameters())
    buffers = _buffers(step, row_buffers / size, math.ceil(data.rows["valid"] / size))
    ranks = []
    for rows in shard_rows:
        weights, state = row_bytes(rows, [*widths.values()], train.table_optimizer)
        saving = 2 * min(PIECE_BYTES, weights)
        rank = RankFigures(weights, state, 0, rows, dense, buffers + saving, runtime)
        rank.peak = weights + state + dense + buffers + saving + runtime
        if cluster.gpu_memory is not None:
            on_host = [table.width for table in tables.values() if table.kernel == "fused_uvm"]
            stays = train.table_optimizer == "rowwise-adagrad"  # its state is always on the GPU
            moved = sum(row_bytes(rows, on_host, "sgd" if stays else train.table_optimizer))
            rank.host_peak, rank.runtime = runtime + saving + moved, CUDA_RUNTIME
            rank.peak += CUDA_RUNTIME - runtime - moved
        ranks.append(rank)

    limit = cluster.gpu_memory or host_memory
    fits, verdict = (False, refusal) if refusal else _verdict(ranks[0], limit, host_memory)
    return Profile(
        measured=False,
        device=device,
        total_bytes=sum(table.weights + table.optimizer for table in tables.values()),
        table_optimizer=train.table_optimizer,
        batch_size=train.batch_size,
        tables=tables,
        fields=fields,
        ranks=ranks,
        traffic=_traffic(step, config, cluster),
        fits=fits,
        verdict=verdict,
        limit=limit,
    )


def _plan(
    tables: dict[str, TableFigures], config: Config, hardware: Hardware
) -> tuple[list[int], str | None]:
    """Each rank's rows and, if the planner finds no plan, its refusal."""
    rows, widths = tables["main"].rows, {name: table.width for name, table in tables.items()}
    try:
        plan = plan_for(rows, widths, config.train, hardware)
    except UserError as refusal:
        each = math.ceil(rows / hardware.ranks)
        return [max(min(each, rows - at * each), 0) for at in range(hardware.ranks)], str(refusal)
    for name, table in tables.items():
        placed = plan.get_plan_for_module(name)[TABLE]
        table.sharding, table.kernel = placed.sharding_type, placed.compute_kernel
    return [shard.shard_sizes[0] for shard in placed.sharding_spec.shards], None


def _buffers(step: DryRun, row_buffers: float, valid_rows: int) -> int:
    """The larger of a training step's and a validation's, which has more rows and no gradients."""
    batches = (BATCHES_AHEAD + 1) * BYTES_PER_ID * step.ids
    training = batches + row_buffers + 2 * step.activations
    growth = min(SCORING_ROWS, valid_rows) / step.samples
    return round(max(training, growth * (batches + (row_buffers + step.activations) / 2)))


def _verdict(largest: RankFigures, limit: int, host_memory: int) -> tuple[bool, str]:
    needs = [(largest.peak, limit, "in host memory")]
    if largest.host_peak is not None:
        needs = [(largest.peak, limit, "on its GPU"), (largest.host_peak, host_memory, needs[0][2])]
    parts = (f"{size_text(need)} of {size_text(room)} {where}" for need, room, where in needs)
    return all(need <= room for need, room, _ in needs), f"A rank needs {' and '.join(parts)}."


def _traffic(step: DryRun, config: Config, cluster: Cluster) -> Traffic:
    """An id goes out once. A part takes a byte of any mask, a vector in, and its gradient out."""
    others, widths = cluster.ranks - 1, step.method.table_widths
    both_ways = 2 * getattr(torch, config.train.wire_precision).itemsize

    def sent(main_parts: float, aux_width: int, masked: bool) -> float:
        each = 4 * float(step.field_rows.sum()) + step.all_parts * (masked + both_ways * aux_width)
        return others * (each + main_parts * both_ways * widths["main"])

    lookups = sent(step.main_parts, widths.get("aux", 0), step.selects)
    return Traffic(
        lookups,
        sent(step.all_parts, widths.get("aux", 0), step.selects),
        sent(step.all_parts, 0, False),
        lookups * (cluster.ranks - cluster.ranks_per_host) / max(others, 1),
        2 * others * sum(weight.nbytes for weight in step.method.parameters()),  # by a ring
    )
