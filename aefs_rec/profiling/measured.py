"""What a finished run held, and how it used its tables."""

import logging
from pathlib import Path

import msgspec
import numpy as np
from numpy.typing import NDArray

from aefs_rec.errors import UserError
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
from aefs_rec.training.footprint import Footprint
from aefs_rec.training.saved_model import SavedModel, sample

logger = logging.getLogger(__name__)
CURVE_POINTS = 48


def profile_run(run: Path) -> Profile:
    model = SavedModel(run)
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
    scorer, ids, uses = model.scorer(blocks, ["aux"]), [], []
    for block in blocks:
        selected = scorer.select(block)
        lookup = selected.lookup
        in_slots = lookup.slots.row_offsets.diff()[: sum(lookup.slot_rows[: lookup.single_fields])]
        uses += [in_slots] if lookup.lists is None else [in_slots, lookup.lists.row_offsets.diff()]
        ids.append(selected.ids)
    rows = np.unique(np.concatenate(ids), return_inverse=True)[1]
    counts = np.bincount(rows, np.concatenate(uses))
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
