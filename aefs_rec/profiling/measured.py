"""What a finished run held, and how it used its tables."""

import logging
from collections.abc import Collection
from copy import copy
from pathlib import Path

import msgspec
import numpy as np
import torch
from numpy.typing import NDArray

from aefs_rec.distributed.planner import all_bytes
from aefs_rec.embedding.layout import SET_PLACES, table_rows
from aefs_rec.errors import UserError
from aefs_rec.features.block import Block, occurrences
from aefs_rec.metrics import sample
from aefs_rec.profiling.figures import (
    Activated,
    Concentration,
    Profile,
    RankFigures,
    TradePoint,
    Traffic,
)
from aefs_rec.serving.scorer import SCORING_ROWS, RowSource, Scorer
from aefs_rec.training.main_rows import most_used
from aefs_rec.training.progress import Footprint
from aefs_rec.training.saved_model import SavedModel

logger = logging.getLogger(__name__)
CURVE_POINTS, TRADE_POINTS = 48, 6


def profile_run(run: Path, backbones: Collection[str] = ()) -> Profile:
    model = SavedModel(run, backbones)
    metrics, schema, train = model.folder.metrics(), model.schema, model.config.train
    widths, cost = model.method.table_widths, metrics["cost"]
    profile = Profile.of(schema, model.method, train, metrics["device"])
    tables, fields = profile.tables, profile.fields
    if model.method.ways:
        profile.share_out(_changed_by_field(model, "wide").tolist())
    for name, table in tables.items():
        touched = _changed_by_field(model, name)
        table.touched_rows = int(touched.sum())
        table.untouched_rows = min(schema.total_rows, table.rows) - table.touched_rows
        if name == "main":
            for field, count in zip(fields.values(), touched.tolist(), strict=True):
                held = field.rows if field.main_rows is None else field.main_rows
                field.touched_rows, field.untouched_rows = count, held - count
    for field in fields.values():
        field.selected = float(np.mean([metrics["selection"]["rates"][n] for n in field.fields]))

    for one in msgspec.convert(metrics["memory"], list[Footprint]):
        profile.ranks.append(rank := RankFigures(one.weights, one.optimizer, one.peak))
        if one.device_peak is not None:
            rank.peak, rank.host_peak = one.device_peak, one.peak
    main, aux = widths["main"], widths.get("aux", 0)
    aux_ids = cost["aux_lookups_per_sample"] * metrics["samples"] / metrics["steps"]
    profile.activated = Activated(
        main=main * cost["main_rows_per_step"],
        aux=aux * cost["all_rows_per_step"],
        without_selection=main * cost["all_rows_per_step"],
        by_lookup=main * cost["main_ids_per_step"] + aux * aux_ids,
    )
    profile.total_bytes = sum(rank.weights + rank.optimizer for rank in profile.ranks)
    profile.measured, profile.traffic = True, Traffic(cost["bytes_per_step"])
    try:
        blocks = sample(model.data.batches("train", SCORING_ROWS))
    except UserError as error:
        logger.warning("Without the run's data, the lookups cannot be counted. %s", error)
        return profile
    profile.concentration = _concentration(model, blocks)
    if model.config.model.earns_rows and "valid" not in model.data.reused:
        profile.trade = _trade(model, blocks, profile)
    return profile


def _changed_by_field(model: SavedModel, name: str) -> NDArray[np.int64]:
    counts = np.zeros(len(model.schema.tables), np.int64)
    for places, _ in model.changed_rows(name, model.schema.tables):
        ids = model.layouts[name].id_of(places)
        counts += np.bincount(model.table_of(ids), minlength=len(counts))
    return counts


def _trade(model: SavedModel, blocks: list[Block], profile: Profile) -> list[TradePoint]:
    """Halves the main table again and again. `blocks` are training rows, which rank the ids."""
    valid = sample(model.data.batches("valid", SCORING_ROWS))
    scorer, method = model.scorer([*blocks, *valid]), copy(model.method)
    wide = scorer.tables.get("wide", lambda ids: torch.ones(len(ids), 1))
    ranked = most_used(model.schema, blocks)
    ranked = ranked[wide(ranked)[:, 0].numpy() > 0]
    places, points = profile.tables["aux"].rows, list[TradePoint]()

    def only(kept: NDArray[np.int64], table: RowSource) -> RowSource:
        return lambda ids: table(ids) * torch.from_numpy(np.isin(ids, kept))[:, None]

    ways, size, fewer = method.ways or SET_PLACES, profile.total_bytes, scorer
    while len(points) < TRADE_POINTS and (auc := fewer.evaluate(valid)[0].auc) is not None:
        rows = min(table_rows("main", places, ways), places)
        points.append(TradePoint(rows, size / profile.bytes_with_none, auc))
        if not (ways := ways // 2):
            break
        method.ways, kept = ways, ranked[: table_rows("main", places, ways)]
        size = all_bytes(places, method.table_widths, profile.table_optimizer, ways)
        tables = {"main": only(kept, scorer.tables["main"]), "wide": only(kept, wide)}
        fewer = Scorer(model.schema, method, {**scorer.tables, **tables})
    return points


def _concentration(model: SavedModel, blocks: list[Block]) -> Concentration | None:
    scorer, ids = model.scorer(blocks, main=False), []
    for block in blocks:
        mask, (own, slots, _) = scorer.select(block).choice.mask, occurrences(model.schema, block)
        own = own if mask is None else own[mask.numpy().ravel()[slots]]
        ids.append(own[scorer.tables["wide"](own)[:, 0].numpy() > 0] if model.method.ways else own)
    counts = np.unique(np.concatenate(ids), return_counts=True)[1]
    if not len(counts):
        return None
    shares = np.sort(counts)[::-1].cumsum() / counts.sum()
    total = table_rows("main", model.schema.total_rows, model.method.ways)

    def share_of(rows: int) -> float:
        return float(shares[min(rows, len(shares)) - 1])

    points = np.unique(np.geomspace(1, total, CURVE_POINTS).round().astype(int)).tolist()
    curve = [(rows / total, share_of(rows)) for rows in points]
    top, most = share_of(-(-total // 100)), int(shares.searchsorted(0.9)) + 1
    return Concentration(sum(map(len, blocks)), curve, top, most)
