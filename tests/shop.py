"""A small generated shop log that has every kind of field, and models trained on it."""

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from aefs_rec.config.commands import ExportOptions
from aefs_rec.config.run import Config

USERS, ITEMS = 60, 40
FIELDS = [
    {"name": "user"},
    {"name": "item"},
    {"name": "country"},
    {"name": "ip", "hash_rows": 300},
    {"name": "price", "kind": "dense"},
    {"name": "band", "kind": "dense", "columns": ["price"], "transform": "quantiles", "buckets": 4},
    {"name": "visits", "kind": "dense", "transform": "log_squared"},
    {"name": "history", "kind": "multi", "table": "item", "combiner": "mean"},
    {"name": "tags", "kind": "multi"},
    {"name": "slot", "kind": "multi", "columns": ["slot_a", "slot_b"], "combiner": "normal"},
]


def item_columns(item):
    return {
        "item": f"i{item}",
        "price": None if item % 9 == 0 else 1.5 * (item * 7 % ITEMS),
        "tags": "|".join(f"t{tag}" for tag in range(5) if (item + 1) >> tag & 1),
    }


def rows(count, seed, users=USERS, addresses=50):
    """Dicts. Low items are liked by all, and odd items in the country `c1`."""
    generator = np.random.default_rng(seed)
    made = []
    for number in range(count):
        user, item, visits, ip = generator.integers([users, ITEMS, 30, addresses]).tolist()
        liking = 2 - 4 * item / ITEMS + 3 * (user % 3 == 1) * (item % 2 - 0.5)
        made.append(
            {
                "row": number,
                "click": int(generator.logistic() < liking),
                "user": user,
                "country": f"c{user % 3}",
                "ip": f"address {ip}",
                "visits": visits or None,
                "history": [f"i{one}" for one in generator.integers(ITEMS, size=visits % 4)],
                "slot_a": f"s{visits % 3}",
                "slot_b": f"s{ip % 4}" if ip % 2 else None,
                **item_columns(item),
            }
        )
    return made


def write(folder):
    """The new rows have users and addresses that training never met."""
    splits = {"train": rows(1500, 0), "valid": rows(200, 1), "new": rows(300, 2, 80, 5000)}
    for name, made in splits.items():
        pq.write_table(pa.Table.from_pylist(made), folder / f"{name}.parquet")
    return folder


def config(folder, model=None, train=None):
    paths = {"path": "train", "valid_path": "valid", "test_path": "new"}
    data = {key: str(folder / f"{name}.parquet") for key, name in paths.items()}
    schedule = {"batch_size": 250, "epochs": 1, "validations_per_epoch": 1, "seed": 3}
    return Config().updated(
        {
            "data": data | {"label": "click", "fields": FIELDS, "cache": str(folder / "cache")},
            "model": {"dim": 8, "aux_dim": 2, "hidden": [8, 4], "search_epochs": 1} | (model or {}),
            # Large initial rows, so that one which a bundle made wrongly would show.
            "train": schedule | {"learning_rate": 0.02, "table_init": "xavier"} | (train or {}),
        }
    )


def train(world, settings, run):
    """Returns the scores that the sharded model gives the new rows."""
    from contextlib import closing

    from aefs_rec.data.source import encode_files
    from aefs_rec.metrics import sigmoid
    from aefs_rec.training.evaluate import TrainedRun
    from aefs_rec.training.job import data_of_run, train_on
    from aefs_rec.training.run_folder import RunFolder

    train_on(world, settings, data_of_run(settings, run), run)
    with closing(TrainedRun(RunFolder(run), world)) as trained:
        blocks = encode_files(settings.data.test_path, trained.encoder, labelled=False)
        return sigmoid(np.concatenate([trained.score(block).logits for block in blocks]))


def train_and_export(world, files):
    """The trained scores, and the report of a bundle in each precision."""
    from aefs_rec.export.bundling import export

    settings = config(files, {"dim": 32, "aux_dim": 4}, {"epochs": 8, "patience": 0})
    scores = train(world, settings, files / "run")
    if world.rank:
        return None
    return scores, {
        dtype: export(files / "run", files / dtype, ExportOptions(dtype=dtype, catalogue=True))
        for dtype in ("float32", "float16", "int8")
    }
