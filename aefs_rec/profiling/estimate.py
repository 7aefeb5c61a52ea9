"""What a config will need on a cluster, from a dry run with no GPU and no table."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
import psutil
import torch
from msgspec.structs import replace
from torch import Tensor

from aefs_rec.config.model import ModelConfig
from aefs_rec.config.run import Config
from aefs_rec.data.prepared import Prepared
from aefs_rec.distributed.planner import (
    TABLE,
    Hardware,
    all_bytes,
    plan_for,
    shards_of,
    table_bytes,
)
from aefs_rec.distributed.world import join_world
from aefs_rec.embedding.host_lookup import HostBatcher, HostLookup
from aefs_rec.embedding.layout import SET_PLACES, RowLayout, table_rows
from aefs_rec.errors import UserError
from aefs_rec.features.block import Block
from aefs_rec.features.schema import Schema
from aefs_rec.model import Model
from aefs_rec.profiling.figures import Profile, RankFigures, Traffic
from aefs_rec.selection import build_method
from aefs_rec.selection.base import Method
from aefs_rec.text import size_text
from aefs_rec.training import main_rows
from aefs_rec.training.checkpoint import PIECE_BYTES
from aefs_rec.training.job import resolve_in
from aefs_rec.training.loader import BATCHES_AHEAD
from aefs_rec.training.recipe import OCCURRENCES, probe, resolve, size_main_table
from aefs_rec.training.trainer import validation_batch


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
    wide = main_rows.most_used(schema, blocks)[: table_rows("main", schema.total_rows, method.ways)]

    def note(tensor: Tensor) -> Tensor:
        if (storage := tensor.untyped_storage()).data_ptr() not in weights:
            saved[storage.data_ptr()] = storage.nbytes()
        return tensor.detach()

    def random_rows(name: str, lookup: HostLookup) -> Callable[[], Tensor]:
        if name == "wide":
            sizes = np.ones(len(lookup.ids), int) if lookup.bag_sizes is None else lookup.bag_sizes
            bags = np.arange(len(sizes)).repeat(sizes)
            counts = np.bincount(bags, np.isin(lookup.ids, wide), len(sizes))
            return torch.from_numpy(counts[:, None]).float
        shape = lookup.bag_count, method.table_widths[name]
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
        return lookup.bag_count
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
    runtime = psutil.Process().memory_info().rss  # This process has loaded what a rank loads.
    config = _with_main_rows(config, data)
    train, schema, size = config.train, data.schema, cluster.ranks
    assert train.batch_size is not None
    blocks = data.batches("train", train.batch_size, world_size=size)
    step = dry_run(schema, config.model, list(islice(blocks, DRY_RUN_BATCHES)), size)
    widths, ways = step.method.table_widths, step.method.ways
    profile = Profile.of(schema, step.method, train, device)
    tables, fields = profile.tables, profile.fields
    if ways:
        frequent = main_rows.frequent_ids(data, OCCURRENCES) + 1
        frequent *= main_rows.may_earn(schema, config.model)
        shares = tables["main"].rows * frequent / max(frequent.sum(), 1)
        profile.share_out(np.minimum(shares, [*schema.tables.values()]).tolist())
    for name, table in tables.items():
        fetched = step.main_parts if name == "main" else step.all_parts
        table.buffers = round(size * fetched * 4 * table.width * ROW_COPIES)
    row_buffers = sum(table.buffers or 0 for table in tables.values())
    for field, read in zip(schema.fields, step.field_rows, strict=True):
        own = fields[field.table]
        own.rows_per_step = (own.rows_per_step or 0) + size * read
        own.buffers = round(row_buffers * own.rows_per_step / max(size * sum(step.field_rows), 1))

    dense = DENSE_COPIES * sum(weight.nbytes for weight in step.method.parameters())
    scored = min(data.rows["valid"], validation_batch(train, device, size))
    buffers = _buffers(step, row_buffers / size, math.ceil(scored / size))
    places, optimizer = RowLayout.of(schema.total_rows).places, train.table_optimizer
    refusal = _plan(profile, config, cluster, places, ways)
    for shard in shards_of(places, 1, SET_PLACES if ways else 1, [None] * size):
        rows = shard.shard_sizes[0]
        state = all_bytes(rows, widths, optimizer, ways)
        state -= (weights := all_bytes(rows, widths, "sgd", ways))
        saving = 2 * min(PIECE_BYTES, weights)
        rank = RankFigures(weights, state, 0, rows, dense, buffers + saving, runtime)
        rank.peak = weights + state + dense + buffers + saving + runtime
        if cluster.gpu_memory is not None:
            moves = "sgd" if optimizer == "rowwise-adagrad" else optimizer  # that state never does
            moved = sum(
                table_bytes(table_rows(name, rows, ways), table.width, moves)
                for name, table in tables.items()
                if table.kernel == "fused_uvm"
            )
            rank.host_peak, rank.runtime = runtime + saving + moved, CUDA_RUNTIME
            rank.peak += CUDA_RUNTIME - runtime - moved
        profile.ranks.append(rank)
    profile.limit = cluster.gpu_memory or cluster.host_memory
    fits, needs = _verdict(profile.ranks[0], cluster)
    profile.fits, profile.verdict = fits and not refusal, refusal or needs
    profile.traffic = _traffic(step, config, cluster)
    return profile


def _with_main_rows(config: Config, data: Prepared) -> Config:
    """What a new run would find. Its probe runs here, on this process alone."""
    is_open = main_rows.is_open(config, data)
    if not config.model.earns_rows:
        return config
    alone = "file://{}/store?rank=0&world_size=1"
    with TemporaryDirectory() as folder, join_world("cpu", url=alone.format(folder)) as world:
        if config.train.warm_start:  # it has no probe, and takes over the earlier run's choices
            config, is_open = resolve_in(Path(folder), config, data, world), False
        explained = probe(config, data, world) if is_open else None
        return size_main_table(config, data, world, explained)


def _plan(
    profile: Profile, config: Config, cluster: Hardware, places: int, ways: int | None
) -> str | None:
    """Note where the planner puts each table, or return its refusal."""
    widths = {name: table.width for name, table in profile.tables.items()}
    try:
        plan = plan_for(places, widths, config.train, cluster, ways)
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
    growth = valid_rows / step.samples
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
