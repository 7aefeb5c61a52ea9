"""How many ids get a main row: those that occur often enough to train one, within any cap."""

import math
from collections.abc import Sequence
from itertools import accumulate, compress, pairwise, starmap

import numpy as np
from numpy.typing import NDArray

from aefs_rec.config.model import ModelConfig
from aefs_rec.config.run import Config
from aefs_rec.data.history import History
from aefs_rec.data.prepared import Prepared
from aefs_rec.distributed.planner import all_bytes
from aefs_rec.embedding.layout import FEWEST_ROWS, SET_PLACES, RowLayout, ways_for
from aefs_rec.errors import UserError
from aefs_rec.features.block import Block, occurrences
from aefs_rec.features.schema import Schema, name_some
from aefs_rec.metrics import sample
from aefs_rec.serving.scorer import SCORING_ROWS

COUNTED_IDS, COUNTED_ENTRIES = 2**22, 2**26
"""Beyond these, ids and rows are sampled."""
LEAST_COUNT = 8
"""In a sample. Smaller counts are mostly chance."""
FEWEST_WAYS = 8
"""With fewer, chance would put more frequent ids into some sets than they have rows."""
MOST_WAYS = 208
"""With more, the rows that are spared no longer pay for the lookups that tell them apart."""


def can_earn(config: Config) -> bool:
    """Ids are ranked by row-wise Adagrad's state."""
    return config.model.earns_rows and config.train.table_optimizer == "rowwise-adagrad"


def is_open(config: Config, data: Prepared) -> bool:
    """Whether a new run has a share to find. Refuses settings that could have no effect."""
    model, can = config.model, can_earn(config)
    if not can and (model.narrow_only or min(model.memory or 1, model.wide_share or 1) < 1):
        raise UserError(
            "model.memory, model.wide_share and model.narrow_only are for aefs with its defaults "
            "for model.controller, model.fill and train.table_optimizer."
        )
    # A pinned field is promised its main rows, and a small table has nothing to spare.
    wanted = model.memory or (not model.pinned and data.schema.total_rows >= FEWEST_ROWS)
    return bool(can and wanted and model.wide_share is None)


def with_share(config: Config, places: int, ids: float | None = None) -> Config:
    """With room for so many `ids`, or for the config's own share, or all; but within the cap."""
    model, optimizer = config.model, config.train.table_optimizer
    ways = given = ways_for(model.wide_share) or SET_PLACES
    if ids is not None and (needed := math.ceil(SET_PLACES * ids / places)) <= MOST_WAYS:
        ways = max(needed, FEWEST_WAYS)
    if model.narrow_only:  # a full table has no map of who holds a row
        ways = min(ways, SET_PLACES - 1)
    if model.memory and can_earn(config):
        widths = {"main": model.dim, "aux": model.aux_dim}
        plain = all_bytes(places, {"main": model.dim}, optimizer)
        shares = [all_bytes(places, widths, optimizer, n) / plain for n in range(1, SET_PLACES)]
        if model.memory < shares[0]:
            raise UserError(
                f"model.memory is {model.memory:g}, but at these widths the tables take at least "
                f"{math.ceil(1000 * shares[0]) / 1000} of none's. Raise it, or lower model.aux_dim."
            )
        ways = min(ways, sum(share <= model.memory for share in shares))
    if ways == given:
        return config
    return config.updated({"model": {"wide_share": ways / SET_PLACES}})


def grown(config: Config, data: Prepared, least: float) -> Config:
    """For a warm start: its share, or more if more of today's ids occur so often, at today's
    rate, in all the days' rows."""
    days = History(data.encoder, data.folder).notes.trained
    places = RowLayout.of(data.schema.total_rows).places
    today = min(data.rows["train"] / max(sum(rows for _, rows in days), 1), 1)
    ids = frequent_ids(data, least * today)[may_earn(data.schema, config.model)].sum()
    if SET_PLACES * ids / places <= (ways_for(config.model.wide_share) or SET_PLACES):
        return config
    return with_share(config.updated({"model": {"wide_share": 1.0}}), places, ids)


def may_earn(schema: Schema, model: ModelConfig) -> NDArray[np.bool_]:
    """For each of the schema's tables: whether its ids may hold main rows."""
    tables = {field.name: field.table for field in schema.fields}
    if unknown := [name for name in model.narrow_only or () if name not in tables]:
        raise UserError(
            f"model.narrow_only names {unknown[0]!r}, but the fields are: {name_some([*tables])}."
        )
    barred = {tables[name] for name in model.narrow_only or ()}
    if both := [name for name in model.pinned if tables.get(name) in barred]:
        raise UserError(f"{both[0]!r} is pinned, but model.narrow_only denies it main rows.")
    return np.array([table not in barred for table in schema.tables])


def narrow_only_ids(schema: Schema, model: ModelConfig) -> list[range]:
    tables = starmap(range, pairwise(accumulate(schema.tables.values(), initial=0)))
    return [*compress(tables, ~may_earn(schema, model))]


def ids_within_budget(data: Prepared, model: ModelConfig, batch_rows: float) -> float:
    """How many of the most frequent ids a rank can read whenever they occur, within the budget.

    An id that is wide in one sample and narrow in the next serves neither, so the budget is better
    met with fewer ids. What lists read is left to its price, which skips a whole list.
    """
    assert model.budget is not None
    schema, blocks = data.schema, sample(data.batches("train", SCORING_ROWS, shuffle_seed=0))
    used = np.concatenate([occurrences(schema, block)[0] for block in blocks])
    ids, counts = np.unique(used, return_counts=True)
    reads = -np.expm1(-counts * batch_rows / sum(map(len, blocks)))
    table = np.cumsum([*schema.tables.values()]).searchsorted(ids, "right")
    listed = np.isin([*schema.tables], [f.table for f in schema.fields if f.kind == "multi"])
    order = np.argsort(-counts, kind="stable")
    order = order[may_earn(schema, model)[table[order]]]
    over = (reads * ~listed[table])[order].cumsum() > model.budget * reads.sum()
    return int(over.argmax()) if over.any() else math.inf


def most_used(schema: Schema, blocks: Sequence[Block]) -> NDArray[np.int64]:
    """The ids that occur, the most frequent first."""
    used = np.concatenate([occurrences(schema, block)[0] for block in blocks])
    ids, counts = np.unique(used, return_counts=True)
    return ids[np.argsort(-counts, kind="stable")]


def frequent_ids(data: Prepared, least: float) -> NDArray[np.float64]:
    """For each of the schema's tables: how many ids occur at least so often in the training rows.

    In a list, an occurrence counts as its squared gradient does: by the combiner's factor, squared.
    """
    schema, stride = data.schema, -(-data.schema.total_rows // COUNTED_IDS)
    counts, rows, entries = np.zeros(schema.total_rows // stride + 1), 0, 0
    for block in data.batches("train", SCORING_ROWS, shuffle_seed=0):
        ids, _, factors = occurrences(schema, block)
        counted = slice(None) if stride == 1 else ids % stride == 0
        np.add.at(counts, ids[counted] // stride, factors[counted] ** 2)
        rows, entries = rows + len(block), entries + len(ids)
        if entries >= COUNTED_ENTRIES:
            break
    sizes = np.array([*schema.tables.values()])

    def with_count(count: float) -> NDArray:
        bounds = -(-np.append(0, sizes.cumsum()) // stride)
        return stride * np.diff(np.flatnonzero(counts >= count).searchsorted(bounds))

    wanted = least * rows / data.rows["train"]
    seen = max(wanted, min(least, LEAST_COUNT))
    many, fewer = with_count(seen), with_count(2 * seen)
    # Below what the sample can see, each halving of the count is taken to add as many times more.
    return np.minimum(many * (many / fewer.clip(min=1)) ** math.log2(seen / wanted), sizes)
