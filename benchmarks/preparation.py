"""Preparation of generated Criteo text, against pandas, and of quoted CSV; and the reader alone.

python -m benchmarks.preparation --rows 1000000 3000000 10000000
"""

import multiprocessing
import resource
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv
import tyro
from tabulate import tabulate

from aefs_rec.config.data import DataConfig
from aefs_rec.data.prepare import prepare

# Distinct values of the 26 categorical columns of Criteo's terabyte log.
CARDINALITIES = (
    *(227_605_432, 39_060, 17_295, 7424, 20_265, 3, 7122, 1543, 63, 130_229_467, 3_067_956),
    *(405_282, 10, 2209, 11_938, 155, 4, 976, 14, 292_775_614, 40_790_948, 187_188_510, 590_152),
    *(12_973, 108, 36),
)
MIN_COUNT = 10
_HEX = np.frombuffer(np.arange(2**16, dtype=">u2").tobytes().hex().encode(), np.uint32)
"""Four digits for each 16 bits."""


def write_criteo(path: Path, rows: int) -> None:
    """Zipf-like ids, heavy-tailed counts and missing cells, in Criteo's layout."""
    rng = np.random.default_rng(0)
    options = pyarrow.csv.WriteOptions(include_header=False, delimiter="\t", quoting_style="none")
    with path.open("wb") as file:
        for start in range(0, rows, 100_000):
            count = min(100_000, rows - start)
            columns = [pa.array((rng.random(count) < 0.25).astype(np.int8))]
            for column in range(13):
                numbers = rng.lognormal(column % 5, 2, count).astype(np.int64) - 1
                columns.append(pa.array(numbers, mask=rng.random(count) < 0.25))
            for column, size in enumerate(CARDINALITIES):
                ranks = ((size + 1) ** rng.random(count)).astype(np.uint32)
                ids = (ranks + column) * np.uint32(2654435761)
                digits = _HEX.take(ids.view(np.uint16).reshape(-1, 2)[:, ::-1])
                known = np.packbits(rng.random(count) >= 0.1, bitorder="little")
                buffers = known, np.arange(0, 8 * count + 1, 8, np.int32), digits
                text = pa.Array.from_buffers(pa.string(), count, [*map(pa.py_buffer, buffers)])
                columns.append(text)
            pyarrow.csv.write_csv(pa.table(columns, list(map(str, range(40)))), file, options)


def write_quoted_csv(path: Path, rows: int) -> None:
    """A shop's log as pandas would save it: 14 columns, with a time, prose and three lists.

    The history has 0 to 40 item ids in brackets, the queries are Python's repr of 0 to 4 words,
    and the 1 to 4 tags lie between bars.
    """
    rng = np.random.default_rng(0)

    def ids(prefix: str, size: int, count: int) -> pa.Array:
        ranks = pa.array(((size + 1) ** rng.random(count)).astype(np.int64)).cast(pa.string())
        return pc.binary_join_element_wise(prefix, ranks, "")

    def lists(prefix: str, size: int, lengths: np.ndarray, mark: str, ends: str = "") -> pa.Array:
        values = pa.ListArray.from_arrays(
            np.append(0, lengths.cumsum()), ids(prefix, size, lengths.sum())
        )
        half = len(ends) // 2
        text = pc.binary_join_element_wise(
            ends[:half], pc.binary_join(values, mark), ends[half:], ""
        )
        return pc.if_else(lengths > 0, text, "[]")

    with path.open("wb") as file:
        for start in range(0, rows, 100_000):
            count = min(100_000, rows - start)
            columns = {
                "click": (rng.random(count) < 0.25).astype(np.int8),
                "shown": pa.array(1_700_000_000 + start + np.arange(count), pa.timestamp("s")),
                "user": ids("u", 10**6, count),
                "item": ids("", 10**5, count),
                **{name: ids(name, 300, count) for name in ("shop", "device", "page", "brand")},
                "city": ids('Town, "Old" ', 5000, count),
                "price": rng.lognormal(3, 1, count).round(2),
                "views": rng.lognormal(3, 2, count).astype(np.int64),
                "history": lists("", 10**5, rng.integers(41, size=count), ", ", "[]"),
                "queries": lists("w", 10**4, rng.integers(5, size=count), "', '", "['']"),
                "tags": lists("t", 200, rng.integers(1, 5, count), "|"),
            }
            options = pyarrow.csv.WriteOptions(include_header=not start)
            pyarrow.csv.write_csv(pa.table(columns), file, options)


def prepare_quoted_csv(path: Path) -> int:
    """Without a config, so the time includes inferring one."""
    config = DataConfig(path=str(path), label="click", cache=str(path.parent / "cache"))
    return prepare(config).schema.total_rows


def prepare_with_aefs(path: Path) -> int:
    config = DataConfig(path=str(path), format="criteo", cache=str(path.parent / "cache"))
    return prepare(config).schema.total_rows


def prepare_with_pandas(path: Path, tuned: bool) -> int:
    """The same work, in memory and with no loop over rows: bucket, split, count, encode, write.

    The usual way to encode is `value_counts` and `map`; `tuned` counts factorised codes in NumPy.
    """
    import pandas as pd

    types = {0: "int8"} | dict.fromkeys(range(1, 14), "float64") | dict.fromkeys(range(14, 40), str)
    frame = pd.read_csv(path, sep="\t", header=None, dtype=types)
    order = np.random.default_rng(0).permutation(len(frame))
    held_out = len(frame) // 10
    test, valid, train = np.split(order, [held_out, 2 * held_out])
    encoded, table_rows = [frame[0].to_numpy(np.int32)], 0
    for name in range(1, 40):
        column = frame[name]
        if name <= 13:
            column = np.floor((np.log(column.clip(lower=2)) ** 2).where(column > 2, column - 2))
        if tuned:
            codes, values = pd.factorize(column, use_na_sentinel=False)
            kept = np.bincount(codes[train], minlength=len(values)) >= MIN_COUNT
            tokens, ids = values[kept], np.where(kept, np.cumsum(kept), 0)[codes]
        else:
            counts = column.iloc[train].value_counts(dropna=False)
            tokens = counts.index[counts >= MIN_COUNT]
            ids = column.map(pd.Series(np.arange(len(tokens)) + 1, tokens)).fillna(0).to_numpy()
        encoded.append(ids.astype(np.int32))
        table_rows += len(tokens) + 1
        pd.DataFrame({"token": tokens}).to_parquet(path.parent / f"vocabulary-{name}.parquet")
    matrix = np.column_stack(encoded)
    for split, rows in (("train", train), ("valid", valid), ("test", test)):
        np.save(path.parent / f"{split}.npy", matrix[rows])
    return table_rows


def read_one_epoch(path: Path) -> int:
    config = DataConfig(path=str(path), format="criteo", cache=str(path.parent / "cache"))
    return sum(len(block) for block in prepare(config).batches("train", 2048, shuffle_seed=1))


@dataclass
class Measurement:
    result: Any
    seconds: float
    cpu_seconds: float
    peak_bytes: int


def _measure_here(step: Callable[[Path], Any], path: Path) -> Measurement:
    wall, cpu = time.perf_counter(), time.process_time()
    result = step(path)
    wall, cpu = time.perf_counter() - wall, time.process_time() - cpu
    return Measurement(result, wall, cpu, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024)


def measure(step: Callable[[Path], Any], path: Path) -> Measurement:
    """In a new process. It is forked from a bare server, whose memory its peak includes."""
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload([])
    with ProcessPoolExecutor(1, context) as pool:
        return pool.submit(_measure_here, step, path).result()


def main(
    rows: tuple[int, ...] = (1_000_000, 3_000_000, 10_000_000),
    pandas_up_to: int = 3_000_000,
    scratch: Path | None = None,
) -> None:
    """Time preparation and reading.

    Args:
        rows: The sizes to generate.
        pandas_up_to: The largest size given to pandas, which holds it all in memory.
        scratch: Folder for the files, which take about 1 GB for a million rows.
    """
    table = [("Rows", "Step", "Seconds", "CPU seconds", "Rows/s", "Peak MB", "Table rows")]
    for count in rows:
        steps: dict[str, Callable[[Path], int]] = {
            "prepare": prepare_with_aefs,
            "read": read_one_epoch,
            "prepare quoted CSV": prepare_quoted_csv,
        }
        if count <= pandas_up_to:
            steps["pandas"] = partial(prepare_with_pandas, tuned=False)
            steps["tuned pandas"] = partial(prepare_with_pandas, tuned=True)
        with tempfile.TemporaryDirectory(dir=scratch) as folder:
            criteo, quoted = Path(folder) / "train.txt", Path(folder) / "log.csv"
            write_criteo(criteo, count)
            write_quoted_csv(quoted, count)
            for name, step in steps.items():
                taken = measure(step, quoted if step is prepare_quoted_csv else criteo)
                row = (
                    f"{count:,}",
                    name,
                    f"{taken.seconds:.2f}",
                    f"{taken.cpu_seconds:.2f}",
                    f"{(taken.result if name == 'read' else count) / taken.seconds:,.0f}",
                    f"{taken.peak_bytes / 1e6:,.0f}",
                    "" if name == "read" else f"{taken.result:,}",
                )
                table.append(row)
    print(tabulate(table, "firstrow", disable_numparse=True))


if __name__ == "__main__":
    tyro.cli(main)
