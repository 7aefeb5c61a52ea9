"""What a finished run held, and how it used its tables."""

import logging
from collections.abc import Collection
from pathlib import Path

import msgspec
import numpy as np

from aefs_rec.errors import UserError
from aefs_rec.metrics import sample
from aefs_rec.profiling.figures import Activated, Concentration, Profile, RankFigures, Traffic
from aefs_rec.serving.scorer import SCORING_ROWS
from aefs_rec.training.progress import Footprint
from aefs_rec.training.saved_model import SavedModel

logger = logging.getLogger(__name__)
CURVE_POINTS = 48


def profile_run(run: Path, backbones: Collection[str] = ()) -> Profile:
    model = SavedModel(run, backbones)
    metrics, schema, train = model.folder.metrics(), model.schema, model.config.train
    widths, cost = model.method.table_widths, metrics["cost"]
    profile = Profile.of(schema, widths, train, metrics["device"])
    tables, fields = profile.tables, profile.fields
    for name, table in tables.items():
        touched = np.zeros(len(fields), np.int64)
        for places, _ in model.changed_rows(name, fields):
            ids = model.layouts[name].id_of(places)
            touched += np.bincount(model.table_of(ids), minlength=len(fields))
        table.touched_rows = int(touched.sum())
        table.untouched_rows = schema.total_rows - table.touched_rows
        if name == "main":
            for field, count in zip(fields.values(), touched.tolist(), strict=True):
                field.touched_rows, field.untouched_rows = count, field.rows - count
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
    profile.concentration = _concentration(model)
    return profile


def _concentration(model: SavedModel) -> Concentration | None:
    try:
        blocks = sample(model.data.batches("train", SCORING_ROWS))
    except UserError as error:
        logger.warning("Without the run's data, the lookups cannot be counted. %s", error)
        return None
    scorer, first_rows, ids = model.scorer(blocks, ["aux"]), np.array(model.schema.first_rows), []
    for block in blocks:
        mask, singles = scorer.select(block).choice.mask, block.ids.shape[1]
        chosen = np.ones((len(block), len(first_rows)), bool) if mask is None else mask.numpy()
        lengths = block.list_lengths.ravel()
        in_lists = block.list_ids + np.tile(first_rows[singles:], len(block)).repeat(lengths)
        ids.append((block.ids + first_rows[:singles])[chosen[:, :singles]])
        ids.append(in_lists[chosen[:, singles:].ravel().repeat(lengths)])
    counts = np.unique(np.concatenate(ids), return_counts=True)[1]
    if not len(counts):
        return None
    shares, total = np.sort(counts)[::-1].cumsum() / counts.sum(), model.schema.total_rows

    def share_of(rows: int) -> float:
        return float(shares[min(rows, len(shares)) - 1])

    points = np.unique(np.geomspace(1, total, CURVE_POINTS).round().astype(int)).tolist()
    curve = [(rows / total, share_of(rows)) for rows in points]
    top, most = share_of(-(-total // 100)), int(shares.searchsorted(0.9)) + 1
    return Concentration(sum(map(len, blocks)), curve, top, most)
