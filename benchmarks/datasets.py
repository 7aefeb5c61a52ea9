"""The data sets and fixed splits of the accuracy figures."""

import gzip
import os
from functools import partial
from itertools import pairwise
from pathlib import Path

import pyarrow.parquet as pq
from msgspec.structs import replace

from aefs_rec.config.data import DataConfig, FieldConfig
from aefs_rec.data.prepare import SPLITS, cache_folder
from aefs_rec.data.prepared import cached_files
from aefs_rec.data.synthetic import SyntheticLog

SYNTHETIC = {
    "synthetic": SyntheticLog(),
    # Histories of 20 to 100 ids, and so most of a step's rows, beside small single fields.
    "synthetic-lists": SyntheticLog(
        sizes=(50_000, 20_000, 5000, 2000, 12, 20, 30, 50, 80, 120, 200, 400, 1000),
        lengths=(100, 50, 20, 20),
    ),
}
NAMES = ("criteo", "movielens", *SYNTHETIC)
SINGLE_VALUED = ("user", "item", "sex", "age", "occupation", "zip", "year")
CRITEO = DataConfig(format="criteo")
MOVIELENS = DataConfig(
    format="parquet",
    label="label",
    min_count=1,
    fields=(*map(FieldConfig, SINGLE_VALUED), FieldConfig("genres", kind="multi")),
)


def real_data(source: Path | None) -> Path | None:
    return source or (Path(os.environ["AEFS_DATA"]) if "AEFS_DATA" in os.environ else None)


def data_config(name: str, source: Path | None) -> DataConfig:
    """`source`, or AEFS_DATA, holds criteo/train.txt.gz and movielens-1m/joined.parquet."""
    cache = cache_folder(DataConfig())
    if name in SYNTHETIC:
        return SYNTHETIC[name].write(cache, DataConfig())
    if (source := real_data(source)) is None:
        raise SystemExit(f"{name} needs --source, or AEFS_DATA.")
    file, split, config = {
        "criteo": (source / "criteo/train.txt.gz", _split_criteo, CRITEO),
        "movielens": (source / "movielens-1m/joined.parquet", _split_movielens, MOVIELENS),
    }[name]
    identity = file.read_bytes() + Path(__file__).read_bytes()
    train, valid, test = cached_files(cache, identity, partial(split, file), SPLITS)
    return replace(config, path=train, valid_path=valid, test_path=test)


def _split_criteo(file: Path, folder: Path) -> None:
    """Row i is test if i % 10 is 9, and validation if it is 8."""
    lines = gzip.decompress(file.read_bytes()).splitlines(True)
    train = [line for row, line in enumerate(lines) if row % 10 < 8]
    for split, rows in zip(SPLITS, (train, lines[8::10], lines[9::10]), strict=True):
        (folder / split).write_bytes(b"".join(rows))


def _split_movielens(file: Path, folder: Path) -> None:
    """The first 80% of the shuffled file is training, the next 10% validation."""
    table = pq.read_table(file)
    cuts = [len(table) * tenths // 10 for tenths in (0, 8, 9, 10)]
    for split, (start, stop) in zip(SPLITS, pairwise(cuts), strict=True):
        pq.write_table(table[start:stop], folder / split)
