"""A bundle's latency from raw values, beside a plain PyTorch model that reads all fields.

    python -m benchmarks.latency [--source FOLDER]

The tables have their full sizes, and all weights are random. Both contenders use the predictor's
encoder and one thread, and take turns.
"""

import tempfile
import time
from collections.abc import Callable
from functools import partial
from itertools import pairwise
from pathlib import Path

import numpy as np
import pyarrow as pa
import torch
import tyro
from safetensors.torch import save_file
from torch import nn

from aefs_rec.config.data import FieldConfig
from aefs_rec.config.run import Config
from aefs_rec.config.section import Dtype
from aefs_rec.distributed.process import keep_freed_memory
from aefs_rec.embedding.layout import InitialRows
from aefs_rec.features.encoder import Encoder, Recipe
from aefs_rec.features.stacked import StackedEncoder
from aefs_rec.features.vocabulary import Counts, Vocabulary
from aefs_rec.selection import build_method
from aefs_rec.serving import bundle
from aefs_rec.serving.bundle import stored_dtype, write_table
from aefs_rec.serving.predictor import Predictor
from benchmarks.datasets import data_config, real_data
from benchmarks.workloads import WORKLOADS, Workload

CALLS = {1: 1000, 100: 150, 2048: 40}
"""For each size of request. Every call has rows of its own."""


class Plain(nn.Module):
    def __init__(self, encoder: Encoder, workload: Workload) -> None:
        super().__init__()
        schema, self.encode = encoder.schema, StackedEncoder(encoder)
        self.first_rows = torch.tensor(schema.first_rows)
        self.table = nn.Embedding.from_pretrained(torch.ones(schema.total_rows, workload.dim))
        sizes = pairwise((len(schema) * workload.dim, *workload.hidden, 1))
        layers = [layer for pair in sizes for layer in (nn.Linear(*pair), nn.ReLU())]
        self.mlp = nn.Sequential(*layers[:-1])

    @torch.inference_mode()
    def forward(self, rows: object) -> np.ndarray:
        ids = torch.from_numpy(self.encode(rows).ids) + self.first_rows
        return self.mlp(self.table(ids).flatten(1)).sigmoid().numpy()


def random_bundle(workload: Workload, dtype: Dtype, folder: Path) -> Predictor:
    vocabularies = {}
    for name, size in zip(workload.log(1).names, workload.sizes, strict=True):
        tokens = pa.array(np.arange(size)).cast(pa.string())
        vocabularies[name] = Vocabulary(Counts.of(tokens, np.ones(size, np.int64)).tokens)
    encoder = Encoder(Recipe(tuple(map(FieldConfig, vocabularies)), "click"), vocabularies, {}, {})
    encoder.save(folder)
    config, rows = workload.config("aefs", 1, {}).model, encoder.schema.total_rows
    method, layouts = build_method(encoder.schema, config, 0), {}
    for weight in method.parameters():  # An untrained controller would choose alike for all rows.
        nn.init.normal_(weight, std=0.05)
    save_file(method.state_dict(), folder / bundle.DENSE)
    for name, width in method.table_widths.items():
        layouts[name] = layout = bundle.TableLayout(rows, 1, InitialRows(0, width, 0.1))
        pieces = ((ids, layout.initial(ids)) for ids in np.array_split(np.arange(rows), 256))
        write_table(folder / bundle.TABLES[name], layout, stored_dtype(dtype, width), pieces)
    bundle.write_json(folder / bundle.DESCRIPTION, bundle.Description(config, 0, layouts))
    bundle.seal(folder)
    return Predictor(folder)


def report(title: str, contenders: list[Callable], requests: list) -> None:
    seconds = np.empty((len(requests), len(contenders)))
    for turn, request in enumerate(requests):
        for place, contender in enumerate(contenders):
            start = time.perf_counter()
            contender(request)
            seconds[turn, place] = time.perf_counter() - start
    p50, p99 = 1000 * np.percentile(seconds[3:], [50, 99], axis=0)
    cells = [f"{median:.2f} / {tail:.2f}" for median, tail in zip(p50, p99, strict=True)]
    cells += [f"{p50[1] / p50[0]:.2f}"] if len(contenders) > 1 else ["", ""]
    print("|", title, "|", " | ".join(cells), "|", flush=True)


def scoring(name: str, dtype: Dtype, folder: Path) -> None:
    workload = WORKLOADS[name]
    predictor = random_bundle(workload, dtype, folder)
    plain = Plain(predictor.encoder, workload)
    log = workload.log(max(size * calls for size, calls in CALLS.items()))
    table = pa.concat_tables(part for part, _ in log.blocks("train")).combine_chunks()
    for size, calls in CALLS.items():
        tables = [table.slice(call * size, size) for call in range(calls)]
        requests = tables if size > 100 else [part.to_pylist() for part in tables]
        form = "Arrow" if size > 100 else "dicts"
        report(f"{name}, {size:,} rows as {form}", [predictor.predict, plain], requests)


def recommending(source: Path, dtype: Dtype, folder: Path) -> None:
    from aefs_rec.config.commands import ExportOptions
    from aefs_rec.export.bundling import export
    from aefs_rec.training.job import train

    config = Config(data_config("movielens", source)).updated({"train": {"max_steps": 50}})
    train(config, folder / "run")
    options = ExportOptions(dtype=dtype, catalogue=True)
    items = export(folder / "run", folder / "bundle", options).catalogue.items
    recommend = partial(Predictor(folder / "bundle").recommend, include_seen=True)
    report(f"MovieLens, top 10 of {items:,} items", [recommend], list(range(1, 201)))


def main(
    workloads: tuple[str, ...] = ("paper", "wide"),
    dtype: Dtype = "float32",
    source: Path | None = None,
) -> None:
    """Recommending is timed if `source`, or AEFS_DATA, holds movielens-1m/joined.parquet."""
    torch.set_num_threads(1)
    keep_freed_memory()
    print(
        "| Request | Bundle, p50 / p99 ms | Plain, p50 / p99 ms | Speed ratio |\n|---|---|---|---|"
    )
    jobs = [partial(scoring, name) for name in workloads]
    if found := real_data(source):
        jobs.append(partial(recommending, found))
    for job in jobs:
        with tempfile.TemporaryDirectory() as folder:
            job(dtype, Path(folder))


if __name__ == "__main__":
    tyro.cli(main)
