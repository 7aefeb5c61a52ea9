"""The settings that a run chooses for itself, from the size of its data and from one short probe.

Adagrad's best rate is in proportion to the distance that the rows must travel. Where labels are
nearly certain, logits end far from zero and a high rate pays. Where they are mostly noise, as
clicks are, the same rate memorises the noise. The probe measures which of the two holds.
"""

import dataclasses
import logging
import math
import shlex
from contextlib import closing
from functools import partial
from itertools import islice
from typing import Any

import torch
from msgspec.structs import replace

from aefs_rec.config.model import KEEP, ModelConfig
from aefs_rec.config.run import Config
from aefs_rec.config.training import PLAIN_TABLE_RATE, TrainConfig
from aefs_rec.data.prepared import Prepared
from aefs_rec.distributed.world import World
from aefs_rec.embedding.layout import SET_PLACES, RowLayout, ways_for
from aefs_rec.features.block import Block
from aefs_rec.features.schema import Schema
from aefs_rec.metrics import entropy
from aefs_rec.training import main_rows
from aefs_rec.training.attributes import find_attributes
from aefs_rec.training.pipeline import Pipeline
from aefs_rec.training.trainer import training_blocks

logger = logging.getLogger(__name__)

CHOSEN = (
    "batch_size",
    "precision",
    "metric",
    "table_learning_rate",
    "table_shrinkage",
    "rate_decay",
)
"""Settings under [train] that a run chooses once, and keeps when it resumes."""

STEPS_PER_EPOCH, STEPS_PER_WARM_EPOCH = 300, 50
"""A trained network gains nothing from more and noisier steps."""
BATCH_SIZES = (64, 4096)
ROWS_PER_RANK = {"cpu": 2048, "gpu": 8192}
"""With these, a rank spends its step on rows, and not on launches and collectives."""

PROBE_STEPS = (20, 100)
"""Fewer than the first measure nothing. The second bounds the probe's cost on any data."""
PROBE_WIDTH, PROBE_RATE = 4, 0.15
PROBE_TABLE_ROWS = 2**16
"""Larger tables are folded into this many rows, so that the probe fits wherever it runs."""
TABLE_RATES = (0.05, 0.07, 0.1, 0.15, 0.2, 0.3, 0.4)
"""Far enough apart that rounding, which differs between ranks and devices, does not choose."""
# These were fitted to validation rows: see docs/tuning.md.
OCCURRENCES, FEW_FIELDS = 48, 8
RATE_PER_SIGNAL, SHRINKAGE, RATE_DECAY = 0.28, 0.45, 0.7


def resolve(config: Config, train_rows: int, device: torch.device, ranks: int) -> Config:
    """Fills in what needs no probe. The result repeats the run on any number of ranks."""
    train, on_cpu = config.train, device.type == "cpu"
    changes: dict[str, object] = {}
    if train.batch_size is None:
        most = max(BATCH_SIZES[1], ranks * ROWS_PER_RANK["cpu" if on_cpu else "gpu"])
        steps = STEPS_PER_WARM_EPOCH if train.warm_start else STEPS_PER_EPOCH
        changes["batch_size"] = _batch_size(train_rows, most, steps)
    if train.precision is None:
        changes["precision"] = "float32" if on_cpu else "tf32"
    if train.table_optimizer == "adam" and on_cpu:
        default = TrainConfig()
        changes["table_optimizer"] = default.table_optimizer
        changes["table_learning_rate"], changes["table_eps"] = PLAIN_TABLE_RATE, default.table_eps
        logger.info(
            "FBGEMM has no Adam on CPU, so the tables use %s at rate %g with eps %g instead.",
            default.table_optimizer,
            PLAIN_TABLE_RATE,
            default.table_eps,
        )
    return config.updated({"train": changes})


def _batch_size(train_rows: int, most: int, steps: int = STEPS_PER_EPOCH) -> int:
    return min(max(2 ** round(math.log2(train_rows / steps)), BATCH_SIZES[0]), most)


def adapt(config: Config, data: Prepared, world: World) -> Config:
    """Fills in the rest, for a new run. Collective.

    Shrinkage and decay were fitted together with the rate, so they come only with the probe's.
    """
    train = config.train
    recipe: dict[str, Any] = {"metric": "logloss" if train.warm_start else "auc"}
    is_open = train.table_learning_rate is None and train.table_optimizer == "rowwise-adagrad"
    finds_share = main_rows.is_open(config, data)
    probes = (is_open or finds_share) and not train.warm_start
    explained = probe(config, data, world) if probes else None
    config = size_main_table(config, data, world, explained if finds_share else None)
    if explained is None or not is_open:
        return filled(config, recipe | {"table_learning_rate": PLAIN_TABLE_RATE})
    config = filled(config, recipe | recipe_for(explained, data.positive_rate))
    logger.info(
        "Recipe, from a probe that explained %.0f%% of the log loss: "
        "--train.table-learning-rate %g --train.table-shrinkage %g --train.rate-decay %g",
        100 * explained,
        config.train.table_learning_rate,
        config.train.table_shrinkage,
        config.train.rate_decay,
    )
    return config


def size_main_table(
    config: Config, data: Prepared, world: World, explained: float | None, ids: int | None = None
) -> Config:
    """Fills in [model]: which fields and how many ids get main rows.

    The more that a label tells, the fewer occurrences an id needs to train one.
    """
    config = _with_selection(config, data, world)
    places, given = RowLayout.of(ids or data.schema.total_rows).places, config.model
    frequent = None
    if explained is not None:
        rate = recipe_for(explained, data.positive_rate)["table_learning_rate"]
        least = OCCURRENCES * PLAIN_TABLE_RATE / rate
        frequent = world.on_first(lambda: main_rows.frequent_ids(data, least))

    def sized(config: Config) -> Config:
        if frequent is None:
            return main_rows.with_share(config, places)
        wanted = frequent[main_rows.may_earn(data.schema, config.model)].sum()
        if given.budget:
            batch = config.train.batch_size or _batch_size(data.rows["train"], BATCH_SIZES[1])
            within = partial(main_rows.ids_within_budget, data, config.model, batch / world.size)
            wanted = min(wanted, world.on_first(within))
        return main_rows.with_share(config, places, wanted)

    if given.narrow_only is None and main_rows.can_earn(config) and not config.train.warm_start:
        found = world.on_first(lambda: find_attributes(data)).repeats
        repeats = [name for name in found if name not in given.pinned]
        fewer = config.updated({"model": {"narrow_only": repeats}})
        # They alone are no reason to give up a full table.
        if (ways_for(sized(fewer).model.wide_share) or SET_PLACES) <= main_rows.MOST_WAYS:
            config = fewer
    config = sized(config)
    if config.model.wide_share != given.wide_share:
        logger.info(
            "Main rows for a share of the ids: --model.wide-share %s", config.model.wide_share
        )
    if config.model.narrow_only and not given.narrow_only:
        names = shlex.join(config.model.narrow_only)
        logger.info("No main rows for what repeats another field: --model.narrow-only %s", names)
    return config


def share_to_keep(data: Prepared, world: World) -> float:
    """For the default AEFS. An id's attributes learn sooner than the id, and so look more useful.
    Among few fields they would take every place, and the id would never be trained."""
    few = len(data.schema) < FEW_FIELDS
    return 1.0 if few and world.on_first(lambda: find_attributes(data)).fields else KEEP


def _with_selection(config: Config, data: Prepared, world: World) -> Config:
    model, chosen = config.model, dict[str, object]()
    if model.direct is None and model.fills and not config.train.warm_start:
        chosen["direct"] = bool(data.schema.tasks)  # it gives each task a linear term of its own
    if model.keep is None:
        chosen["keep"] = keep = share_to_keep(data, world) if model.earns_rows else KEEP
        if keep != KEEP:
            logger.info("Few fields, of which some describe an id: --model.keep %g", keep)
    return config.updated({"model": chosen})


def filled(config: Config, recipe: dict[str, Any]) -> Config:
    """With the recipe's values for those settings under [train] that are unset."""
    unset = {key: value for key, value in recipe.items() if getattr(config.train, key) is None}
    return config.updated({"train": unset})


def recipe_for(explained: float, positive_rate: float) -> dict[str, float]:
    """`explained` is the share of a constant's log loss that the probe removed."""
    # A label that is seldom positive says less, however well it is predicted.
    bits = entropy(positive_rate) / math.log(2)
    signal = bits * explained / max(1 - explained, 1e-6)
    wanted = max(RATE_PER_SIGNAL * signal, TABLE_RATES[0])
    rate = min(TABLE_RATES, key=lambda one: abs(math.log(one / wanted)))
    shrinkage = round(SHRINKAGE / math.sqrt(rate), 1)
    decay = RATE_DECAY if rate > PLAIN_TABLE_RATE else 1.0
    return {"table_learning_rate": rate, "table_shrinkage": shrinkage, "rate_decay": decay}


def probe(config: Config, data: Prepared, world: World) -> float | None:
    """The share of a constant's log loss that a small model removes, within a third of an epoch.

    It is measured on training rows, each before the model learns from it. The model, its seed and
    its batches are always the same, so all methods and seeds get one recipe on any ranks.
    """
    rows = data.rows["train"]
    batch_size = _batch_size(rows, BATCH_SIZES[1])
    steps = min(rows // batch_size // 3, PROBE_STEPS[1])
    if steps < PROBE_STEPS[0]:
        return None
    small = Config(
        model=ModelConfig(method="none", dim=min(config.model.dim, PROBE_WIDTH)),
        train=TrainConfig(
            batch_size=batch_size,
            table_learning_rate=PROBE_RATE,
            precision="float32",
            cuda_graph=False,
        ),
    )
    schema = Schema(
        tuple(replace(f, rows=min(f.rows, PROBE_TABLE_ROWS)) for f in data.schema.fields)
    )
    with closing(Pipeline(schema, small, world)) as pipeline:
        pipeline.method.start_from(data.positive_rate)
        last = list(pipeline.train(map(_folded, islice(training_blocks(data, pipeline, 0), steps))))
    last = last[steps * 2 // 3 :]
    loss = sum(step.loss for step in last) / sum(step.samples for step in last)
    return max(1 - loss / entropy(data.positive_rate), 0.0)


def _folded(block: Block) -> Block:
    ids, list_ids = block.ids % PROBE_TABLE_ROWS, block.list_ids % PROBE_TABLE_ROWS
    return dataclasses.replace(block, ids=ids, list_ids=list_ids)
