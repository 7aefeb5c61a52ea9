"""What each kind of field adds to preparation, to a training step and to a one-row request.

python -m benchmarks.kinds

Each log has a user, an item, and one field more. Times are CPU seconds of one process.
"""

import logging
import statistics
import time
from collections.abc import Callable
from contextlib import closing
from dataclasses import dataclass
from functools import partial
from itertools import islice
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import torch
import tyro
from tabulate import tabulate

from aefs_rec.config.data import DataConfig, FieldConfig
from aefs_rec.config.run import Config
from aefs_rec.data.prepare import prepare
from aefs_rec.distributed.process import keep_freed_memory
from aefs_rec.distributed.world import World, join_world
from aefs_rec.features.stacked import StackedEncoder
from aefs_rec.selection import build_method
from aefs_rec.serving.scorer import Scorer
from aefs_rec.training.pipeline import Pipeline
from aefs_rec.training.trainer import training_blocks

ITEMS, BATCH, STEPS, REQUESTS = 50_000, 512, 10, 100


def _ids(random: np.random.Generator, count: int) -> np.ndarray:
    return random.zipf(1.2, count) % ITEMS


def _times(random: np.random.Generator, rows: int) -> np.ndarray:
    return 1_700_000_000 + random.integers(30 * 86_400, size=rows)


def _lists(values: Callable, length: int, random: np.random.Generator, rows: int) -> pa.Array:
    return pa.ListArray.from_arrays(np.arange(rows + 1) * length, values(random, rows * length))


def _floats(random: np.random.Generator, count: int) -> np.ndarray:
    return random.standard_normal(count, np.float32)


def _as_text(random: np.random.Generator, rows: int) -> np.ndarray:
    return _times(random, rows).astype("datetime64[s]").astype(str)


TIME = FieldConfig("x", "time", zone="Europe/Berlin")
VECTOR, POOLED = FieldConfig("x", "vector"), FieldConfig("x", "multi", table="item")
SEQUENCE = FieldConfig("x", "sequence", target="item")
CASES = {
    "an id": (FieldConfig("x"), _ids),
    "a Unix time": (TIME, _times),
    "a time as text": (TIME, _as_text),
    "a vector of 16": (VECTOR, partial(_lists, _floats, 16)),
    "a vector of 768": (VECTOR, partial(_lists, _floats, 768)),
    "a pooled list of 20": (POOLED, partial(_lists, _ids, 20)),
    "a sequence of 20": (SEQUENCE, partial(_lists, _ids, 20)),
    "a pooled list of 500": (POOLED, partial(_lists, _ids, 500)),
    "a sequence of 500": (SEQUENCE, partial(_lists, _ids, 500)),
}


@dataclass
class Flags:
    rows: tuple[int, ...] = (2000, 20_000)
    """The logs that are prepared. The last is trained on."""
    cases: tuple[str, ...] = tuple(CASES)


def _timed(work: Callable[..., Any], *arguments: Any) -> tuple[float, Any]:
    start = time.process_time()
    result = work(*arguments)
    return time.process_time() - start, result


def measure(name: str, sizes: tuple[int, ...], world: World, folder: Path) -> dict:
    (field, values), random, figures = CASES[name], np.random.default_rng(0), {"The field": name}
    for rows in sizes:
        columns = {
            "user": _ids(random, rows),
            "item": _ids(random, rows),
            "x": values(random, rows),
        }
        table = pa.table(columns | {"click": random.random(rows) < 0.3})
        pq.write_table(table, path := folder / f"{name}-{rows}.parquet")
        fields = FieldConfig("user"), FieldConfig("item"), field
        settings = DataConfig(
            str(path), label="click", split="random", fields=fields, cache=str(folder)
        )
        seconds, data = _timed(prepare, settings)
        figures[f"Preparing {rows:,} rows, s"] = seconds
    config = Config().updated({"train": {"batch_size": BATCH}})
    with closing(Pipeline(data.schema, config, world)) as pipeline:
        steps = pipeline.train(training_blocks(data, pipeline, 0))
        seconds = [_timed(list, islice(steps, STEPS))[0] for _ in range(3)]
    figures[f"A step of {BATCH}, ms"] = 1e3 * min(seconds) / STEPS

    method, encode = build_method(data.schema, config.model, 0), StackedEncoder(data.encoder)
    stored = {n: torch.randn(data.schema.total_rows, w) for n, w in method.table_widths.items()}
    tables = {
        n: lambda ids, own=own: torch.from_numpy(own.numpy()[ids]) for n, own in stored.items()
    }
    scorer = Scorer(data.schema, method, tables)
    requests = table[:REQUESTS].to_pylist()
    seconds = [_timed(lambda row: scorer.score(encode([row])), row)[0] for row in requests]
    return figures | {"One row, ms": 1e3 * statistics.median(seconds)}


def main() -> None:
    flags = tyro.cli(Flags, description=__doc__)
    logging.disable(logging.INFO)
    keep_freed_memory()
    torch.set_num_threads(1)
    with join_world("cpu") as world, TemporaryDirectory() as folder:
        rows = [measure(name, flags.rows, world, Path(folder)) for name in flags.cases]
    print(tabulate(rows, "keys", "github", floatfmt=".2f"))


if __name__ == "__main__":
    main()
