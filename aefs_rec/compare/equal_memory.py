"""Controls with the table memory that an AEFS run reported: narrower tables, and fewer ids."""

from collections.abc import Callable
from functools import cache

import numpy as np
from msgspec.structs import replace
from numpy.typing import NDArray

from aefs_rec.compare.contenders import Contender, with_all_fields
from aefs_rec.compare.verdict import LEAST_SAVING, Trial
from aefs_rec.config.commands import CompareConfig
from aefs_rec.config.data import DataConfig
from aefs_rec.config.model import EQUAL_MEMORY
from aefs_rec.config.run import Config
from aefs_rec.data.infer_config import with_defaults
from aefs_rec.data.prepare import SPLITS
from aefs_rec.data.prepared import Prepared
from aefs_rec.distributed.planner import table_bytes
from aefs_rec.embedding.layout import RowLayout
from aefs_rec.serving.scorer import SCORING_ROWS


def equal_memory_controls(
    plan: CompareConfig, data: Prepared, runs: list[tuple[Config, Trial]]
) -> tuple[list[Contender], dict[str, str]]:
    """For each of the runs that is AEFS's. Also returns the reason for any that is left out."""
    found: dict[str, Contender] = {}
    reasons: dict[str, str] = {}
    names = [name for name in EQUAL_MEMORY if name in plan.methods]
    counts = cache(lambda: _value_counts(data, runs[0][0].data))
    for config, trial in runs:
        for name in names if config.model.method == "aefs" else ():
            made = _control(name, config, trial, plan, data, counts)
            if isinstance(made, str):
                reasons[name] = made
            else:
                found[made.folder] = made
    missing = set(names) - {one.name for one in found.values()}
    unmatched = "no AEFS model is compared"
    return [*found.values()], {one: reasons.get(one, unmatched) for one in names if one in missing}


def _control(
    name: str,
    config: Config,
    trial: Trial,
    plan: CompareConfig,
    data: Prepared,
    counts: Callable[[], NDArray[np.int64]],
) -> Contender | str:
    dim, optimizer, rows = config.model.dim, trial.recipe["table_optimizer"], data.schema.total_rows
    places, memory = RowLayout.of(rows).places, trial.cost["table_bytes"]
    share = memory / table_bytes(places, dim, optimizer)
    if share > 1 - LEAST_SAVING:
        return f"AEFS holds {share:.0%} of the table memory of all fields"
    if config.train.warm_start:
        return "a warm start keeps the earlier run's tables"
    if name == "equal-dim":
        # Rows are stored in multiples of 4 values, so of widths as large the widest comes first.
        widths = range(dim, 0, -1)
        width = min(widths, key=lambda one: abs(table_bytes(places, one, optimizer) - memory))
        if width == dim:
            return f"no width below {dim} is nearer to AEFS's table memory"
        return with_all_fields(
            name, config.updated({"model": {"dim": width}}), plan, "width", width
        )
    # Under a min_count of one more than levels[i], the rows up to that level go.
    levels, sizes = np.unique(counts(), return_counts=True)
    left = rows - np.append(0, sizes.cumsum())
    nearest = int(np.abs(left * table_bytes(1, dim, optimizer) - memory).argmin())
    if not nearest:
        return "no higher min_count is nearer to AEFS's table memory"
    least = int(levels[nearest - 1]) + 1
    fewer = replace(config, data=_with_min_count(config.data, least))
    return replace(with_all_fields(name, fewer, plan, "min_count", least), min_count=least)


def _value_counts(data: Prepared, config: DataConfig) -> NDArray[np.int64]:
    """How often preparation met each value that has a row in a vocabulary."""
    schema = data.schema
    counts, starts = np.zeros(schema.total_rows, np.int64), np.array(schema.first_rows)
    singles = len(schema) - schema.count("multi")
    for split in SPLITS if config.count_held_out else SPLITS[:1]:
        for block in data.batches(split, SCORING_ROWS):
            lists = np.repeat(np.tile(starts[singles:], len(block)), block.list_lengths.ravel())
            np.add.at(counts, (block.ids + starts[:singles]).ravel(), 1)
            np.add.at(counts, block.list_ids + lists, 1)
    known = np.zeros(len(counts), bool)
    for field, start in zip(schema.fields, starts, strict=True):
        known[start + 1 : start + field.rows] = field.table in data.encoder.vocabularies
    return counts[known]


def _with_min_count(config: DataConfig, least: int) -> DataConfig:
    fields = tuple(
        replace(one, min_count=one.min_count and max(one.min_count, least)) for one in config.fields
    )
    return replace(
        config, min_count=max(with_defaults(config).min_count or 1, least), fields=fields
    )
