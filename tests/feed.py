"""A small log of a feed, in which a vector, the hour and the topics seen decide the click.

Whether a click leads to a purchase depends on the vector too.
"""

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from aefs_rec.config.run import Config

ITEMS, TOPICS, USERS = 300, 25, 40
FIELDS = [
    {"name": "user"},
    {"name": "item"},
    {"name": "look", "kind": "vector"},
    {"name": "topic"},
    {"name": "time", "kind": "time", "zone": "Asia/Tokyo"},
]
SEEN = {"name": "seen", "kind": "sequence", "target": "item"}
TOPICS_SEEN = {"name": "seen_topics", "kind": "sequence", "target": "topic", "parallel_to": "seen"}
_LOOKS = np.random.default_rng(0).normal(size=(ITEMS, 6)).astype(np.float32)


def rows(count, seed):
    random = np.random.default_rng(seed)
    item, user = random.integers(ITEMS, size=count), random.integers(USERS, size=count)
    time = 1_700_000_000 + random.integers(30 * 86_400, size=count)
    evening = time // 3600 % 24 >= 16
    seen = [random.integers(ITEMS, size=length) for length in random.integers(20, size=count)]
    again = np.array(
        [own % TOPICS in history % TOPICS for own, history in zip(item, seen, strict=True)]
    )
    logits = 1.5 * _LOOKS[item, 0] + 2 * evening + 2 * again - 1.5
    click = random.random(count) < 1 / (1 + np.exp(-logits))
    buy = random.random(count) < 0.05 + 0.5 * (_LOOKS[item, 1] > 0.3)
    return pa.table(
        {
            "click": click,
            "buy": pa.array(buy, mask=~click),
            "user": user,
            "item": [f"a{one}" for one in item],
            "look": [None if one % 20 == 0 else _LOOKS[one] for one in item],
            "topic": [f"t{one % TOPICS}" for one in item],
            "tags": [["new", "red", "big"][: one % 4] for one in item],
            "time": time,
            "seen": [[f"a{one}" for one in history] if len(history) else None for history in seen],
            "seen_topics": [[f"t{one % TOPICS}" for one in history] for history in seen],
        }
    )


def write(folder):
    for name, count, seed in (("train", 4000, 1), ("valid", 500, 2), ("test", 500, 3)):
        pq.write_table(rows(count, seed), folder / f"{name}.parquet")
    return folder


def config(folder, model=None, train=None, **data):
    """Its fields are left to be inferred."""
    paths = {"path": "train", "valid_path": "valid", "test_path": "test"}
    data = {key: str(folder / f"{name}.parquet") for key, name in paths.items()} | data
    schedule = {"batch_size": 100, "epochs": 2, "validations_per_epoch": 1, "patience": 0}
    return Config().updated(
        {
            "data": {"label": ["click", "buy"], "cache": str(folder / "cache")} | data,
            "model": {"dim": 8, "hidden": [16, 8], "history_top": 4} | (model or {}),
            "train": schedule
            | {"learning_rate": 0.01, "table_learning_rate": 0.05}
            | (train or {}),
        }
    )
