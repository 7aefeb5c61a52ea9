"""Steps a pipeline on hand-made blocks, and reads its sharded state back."""

from contextlib import closing

import torch

from aefs_rec.config.run import Config
from aefs_rec.selection.base import Clock
from aefs_rec.training.pipeline import Pipeline


def small_config(model=None, train=None):
    small = {"backbone": "mlp", "dim": 8, "aux_dim": 2, "hidden": [8, 4], "warmup_steps": 1}
    small["direct"] = False
    # Large rows and a large eps keep rounding errors small beside the values that are compared.
    steady = {"table_init": "xavier", "table_eps": 0.1, "table_learning_rate": 0.05}
    steady |= {"precision": "float32"}
    return Config().updated({"model": small | (model or {}), "train": steady | (train or {})})


def make_pipeline(world, schema, config):
    pipeline = Pipeline(schema, config, world)
    pipeline.method.clock = Clock(0, 4, 100, config.train.seed)
    return pipeline


def shares(world, blocks):
    """This rank's part of each global batch."""
    for block in blocks:
        start, stop = (len(block) * rank // world.size for rank in (world.rank, world.rank + 1))
        yield block.slice(start, stop)


def whole_table(pipeline, name):
    """All ranks' rows, by id and without padding. An id without a main row has zeros."""
    tables = pipeline.tables

    def gathered(tensor):
        return torch.cat(pipeline.world.gather(tensor.cpu().clone()))

    stored = gathered(tables._shard(name))[:, : tables.widths[name]]
    places = torch.arange(pipeline.schema.total_rows) * tables.layout.stride % tables.layout.places
    if name == "aux" or tables.admission is None:
        return stored[places]
    ways, way = tables.admission.ways, gathered(tables.admission.way_of).flatten()[places].long()
    return stored[places // 256 * ways + way % ways] * (way < ways)[:, None]


def weights(pipeline):
    dense = {name: value.cpu().clone() for name, value in pipeline.method.state_dict().items()}
    return dense | {name: whole_table(pipeline, name) for name in pipeline.tables.widths}


def logits(pipeline, blocks):
    """Of all ranks' rows, in order."""
    scored = pipeline.score(shares(pipeline.world, blocks))
    mine = [one.logits.cpu() for one in scored]
    return torch.cat(
        [part for step in zip(*pipeline.world.gather(mine), strict=True) for part in step]
    )


def train_from(first_step, world, schema, config, blocks, after_step=lambda: None):
    """The losses, what changed in each weight, and then the averaged model's logits."""
    losses = []
    with closing(make_pipeline(world, schema, config)) as pipeline:
        pipeline.method.clock = Clock(first_step, 4, first_step + 100)
        before = weights(pipeline)
        for step in pipeline.train(shares(world, blocks)):
            losses.append(step.loss)
            after_step()
        updates = {name: value - before[name] for name, value in weights(pipeline).items()}
        with pipeline.optimizer.averaged():
            return {"losses": losses, "updates": updates, "logits": logits(pipeline, blocks[:1])}
