"""What a finished run held, and how it used its tables."""

import logging
from collections.abc import Collection
from pathlib import Path

import msgspec
import numpy as np
from numpy.typing import NDArray

from aefs_rec.errors import UserError
from aefs_rec.metrics import sample
from aefs_rec.profiling.figures import (
    Activated,
    Concentration,
    Profile,
    RankFigures,
    Traffic,
    field_figures,
    table_figures,
)
from aefs_rec.serving.scorer import SCORING_ROWS
from aefs_rec.training.progress import Footprint
from aefs_rec.training.saved_model import SavedModel

logger = logging.getLogger(__name__)
CURVE_POINTS = 48


def profile_run(run: Path, backbones: Collection[str] = ()) -> Profile:
    model = SavedModel(run, backbones)
    metrics, schema, train = model.folder.metrics(), model.schema, model.config.train
    widths, cost = model.method.table_widths, metrics["cost"]
    assert train.batch_size is not None
    tables = table_figures(schema, widths, train.table_optimizer)
    fields = field_figures(schema, widths, train.table_optimizer)
    for name, table in tables.items():
        touched = np.zeros(len(fields), np.int64)
        for _, ids, _ in model.changed_rows(name):
            touched += np.bincount(model.table_of(ids), minlength=len(fields))
        table.touched_rows = int(touched.sum())
        table.untouched_rows = schema.total_rows - table.touched_rows
        if name == "main":
            for field, count in zip(fields.values(), touched.tolist(), strict=True):
                field.touched_rows, field.untouched_rows = count, field.rows - count
    for field in fields.values():
        field.selected = float(np.mean([metrics["selection"]["rates"][n] for n in field.fields]))

    ranks = [
        RankFigures(one.weights, one.optimizer, one.peak)
        if one.device_peak is None
        else RankFigures(one.weights, one.optimizer, one.device_peak, host_peak=one.peak)
        for one in msgspec.convert(metrics["memory"], list[Footprint])
    ]
    main, aux = widths["main"], widths.get("aux", 0)
    return Profile(
        measured=True,
        device=metrics["device"],
        total_bytes=sum(rank.weights + rank.optimizer for rank in ranks),
        table_optimizer=train.table_optimizer,
        batch_size=train.batch_size,
        tables=tables,
        fields=fields,
        ranks=ranks,
        traffic=Traffic(cost["bytes_per_step"]),
        activated=Activated(
            main=main * cost["main_rows_per_step"],
            aux=aux * cost["all_rows_per_step"],
            without_selection=main * cost["all_rows_per_step"],
            by_lookup=main * cost["main_ids_per_step"]
            + aux * cost["aux_lookups_per_sample"] * metrics["samples"] / metrics["steps"],
        ),
        concentration=_concentration(model),
    )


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
    return concentration_of(counts, model.schema.total_rows, sum(map(len, blocks)))


def concentration_of(counts: NDArray, table_rows: int, sampled_rows: int) -> Concentration:
    """`counts` are the lookups of the rows that had any."""
    shares = np.sort(counts)[::-1].cumsum() / counts.sum()

    def share_of(rows: int) -> float:
        return float(shares[min(rows, len(shares)) - 1])

    points = np.unique(np.geomspace(1, table_rows, CURVE_POINTS).round().astype(int)).tolist()
    return Concentration(
        sampled_rows,
        [(rows / table_rows, share_of(rows)) for rows in points],
        share_of(-(-table_rows // 100)),
        int(shares.searchsorted(0.9)) + 1,
    )
