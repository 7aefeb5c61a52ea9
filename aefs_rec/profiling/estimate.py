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
from aefs_rec.profiling.figures import Profile, RankFigures, Traffic, row_bytes
from aefs_rec.selection import build_method
from aefs_rec.selection.base import Method
from aefs_rec.serving.scorer import SCORING_ROWS
from aefs_rec.text import size_text
from aefs_rec.training.checkpoint import PIECE_BYTES
from aefs_rec.training.loader import BATCHES_AHEAD
from aefs_rec.training.recipe import resolve


@dataclass(frozen=True)
class DryRun:
    """Means over the batches. Nobody knows yet what the model will select, so that is random."""

    method: Method
    selects: bool
    samples: float
    field_rows: list[float]
    """The rows read for each field."""
    all_parts: float
    main_parts: float
    """Vectors that owners answer with, before and after selection."""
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

    model, figures = Model(method, random_rows), []
    for batch in map(batcher, blocks):
        saved.clear()
        with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
            selected = model(batch)[1]
        lookup: Any = batch.lookup
        parts = (_expected_parts(one, ranks) for one in (lookup, selected.lookup))
        sizes = lookup.id_count, sum(saved.values())
        figures.append((len(batch), lookup.field_rows, *parts, *sizes))
    means = (np.mean(column, 0).tolist() for column in zip(*figures, strict=True))
    return DryRun(method, selected.choice.mask is not None, *means)


def _expected_parts(lookup: Any, ranks: int) -> float:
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


def estimate(config: Config, data: Prepared, cluster: Hardware) -> Profile:
    device = "cpu" if cluster.gpu_memory is None else "cuda"
    config = resolve(config, data.rows["train"], torch.device(device), cluster.ranks)
    train, schema, size = config.train, data.schema, cluster.ranks
    assert train.batch_size is not None
    runtime = psutil.Process().memory_info().rss  # This process has loaded what a rank loads.
    blocks = data.batches("train", train.batch_size, world_size=size)
    step = dry_run(schema, config.model, list(islice(blocks, DRY_RUN_BATCHES)), size)
    widths = step.method.table_widths
    profile = Profile.of(schema, widths, train, device)
    tables, fields = profile.tables, profile.fields
    for name, table in tables.items():
        fetched = step.main_parts if name == "main" else step.all_parts
        table.buffers = round(size * fetched * 4 * table.width * ROW_COPIES)
    row_buffers = sum(table.buffers or 0 for table in tables.values())
    for field, read in zip(schema.fields, step.field_rows, strict=True):
        own = fields[field.table]
        own.rows_per_step = (own.rows_per_step or 0) + size * read
        own.buffers = round(row_buffers * own.rows_per_step / max(size * sum(step.field_rows), 1))

    dense = DENSE_COPIES * sum(weight.nbytes for weight in step.method.parameters())
    buffers = _buffers(step, row_buffers / size, math.ceil(data.rows["valid"] / size))
    refusal, places = _plan(profile, config, cluster), tables["main"].rows
    each = math.ceil(places / size)
    for rows in (max(min(each, places - rank * each), 0) for rank in range(size)):
        weights, state = row_bytes(rows, widths.values(), train.table_optimizer)
        saving = 2 * min(PIECE_BYTES, weights)
        rank = RankFigures(weights, state, 0, rows, dense, buffers + saving, runtime)
        rank.peak = weights + state + dense + buffers + saving + runtime
        if cluster.gpu_memory is not None:
            on_host = [table.width for table in tables.values() if table.kernel == "fused_uvm"]
            stays = train.table_optimizer == "rowwise-adagrad"  # its state is always on the GPU
            moved = sum(row_bytes(rows, on_host, "sgd" if stays else train.table_optimizer))
            rank.host_peak, rank.runtime = runtime + saving + moved, CUDA_RUNTIME
            rank.peak += CUDA_RUNTIME - runtime - moved
        profile.ranks.append(rank)
    profile.limit = cluster.gpu_memory or cluster.host_memory
    fits, needs = _verdict(profile.ranks[0], cluster)
    profile.fits, profile.verdict = fits and not refusal, refusal or needs
    profile.traffic = _traffic(step, config, cluster)
    return profile


def _plan(profile: Profile, config: Config, cluster: Hardware) -> str | None:
    """Note where the planner puts each table, or return its refusal."""
    widths = {name: table.width for name, table in profile.tables.items()}
    try:
        plan = plan_for(profile.tables["main"].rows, widths, config.train, cluster)
    except UserError as refusal:
        return str(refusal)
    for name, table in profile.tables.items():
        placed = plan.get_plan_for_module(name)[TABLE]
        table.sharding, table.kernel = placed.sharding_type, placed.compute_kernel
    return None


def _buffers(step: DryRun, row_buffers: float, valid_rows: int) -> int:
    """The larger of a training step's and a validation's, which has more rows and no gradients."""
    batches = (BATCHES_AHEAD + 1) * BYTES_PER_ID * step.ids
    training = batches + row_buffers + 2 * step.activations
    growth = min(SCORING_ROWS, valid_rows) / step.samples
    return round(max(training, growth * (batches + (row_buffers + step.activations) / 2)))


def _verdict(largest: RankFigures, cluster: Hardware) -> tuple[bool, str]:
    needs = [(largest.host_peak or largest.peak, cluster.host_memory, "in host memory")]
    if cluster.gpu_memory is not None:
        needs.insert(0, (largest.peak, cluster.gpu_memory, "on its GPU"))
    parts = (f"{size_text(need)} of {size_text(room)} {where}" for need, room, where in needs)
    return all(need <= room for need, room, _ in needs), f"A rank needs {' and '.join(parts)}."


def _traffic(step: DryRun, config: Config, cluster: Hardware) -> Traffic:
    """An id goes out once. A part takes a byte of any mask, a vector in, and its gradient out."""
    others, widths = cluster.ranks - 1, step.method.table_widths
    both_ways = 2 * getattr(torch, config.train.wire_precision).itemsize

    def sent(main_parts: float, aux_width: int, masked: bool) -> float:
        each = 4 * sum(step.field_rows) + step.all_parts * (masked + both_ways * aux_width)
        return others * (each + main_parts * both_ways * widths["main"])

    lookups = sent(step.main_parts, widths.get("aux", 0), step.selects)
    return Traffic(
        lookups,
        sent(step.all_parts, widths.get("aux", 0), step.selects),
        sent(step.all_parts, 0, False),
        lookups * (cluster.ranks - cluster.ranks_per_host) / max(others, 1),
        2 * others * sum(weight.nbytes for weight in step.method.parameters()),  # by a ring
    )
