"""The data sets and fixed splits of the accuracy figures."""

import gzip
from pathlib import Path

import pyarrow.parquet as pq

from aefs_rec.config.data import DataConfig, FieldConfig
from aefs_rec.data.prepare import cache_folder
from aefs_rec.data.synthetic import SPLITS, SyntheticLog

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


def data_config(name: str, source: Path | None) -> DataConfig:
    """`source` holds criteo/train.txt.gz and movielens-1m/joined.parquet."""
    cache = cache_folder(DataConfig())
    if name in SYNTHETIC:
        return SYNTHETIC[name].write(cache, DataConfig())
    if source is None:
        raise SystemExit(f"{name} needs --source, or AEFS_DATA.")
    folder = cache / f"benchmark-{name}"
    folder.mkdir(parents=True, exist_ok=True)
    return {"criteo": _criteo, "movielens": _movielens}[name](source, folder)


def _criteo(source: Path, folder: Path) -> DataConfig:
    """Row i is test if i % 10 is 9, and validation if it is 8."""
    train, valid, test = (folder / f"{split}.txt" for split in SPLITS)
    if not test.exists():
        lines = gzip.decompress((source / "criteo/train.txt.gz").read_bytes()).splitlines(True)
        train.write_bytes(b"".join(line for row, line in enumerate(lines) if row % 10 < 8))
        valid.write_bytes(b"".join(lines[8::10]))
        test.write_bytes(b"".join(lines[9::10]))
    return DataConfig(path=str(train), valid_path=str(valid), test_path=str(test), format="criteo")


def _movielens(source: Path, folder: Path) -> DataConfig:
    """The first 80% of the shuffled file is training, the next 10% validation."""
    train, valid, test = (folder / f"{split}.parquet" for split in SPLITS)
    if not test.exists():
        table = pq.read_table(source / "movielens-1m/joined.parquet")
        first, second = len(table) * 8 // 10, len(table) * 9 // 10
        pq.write_table(table[:first], train)
        pq.write_table(table[first:second], valid)
        pq.write_table(table[second:], test)
    return DataConfig(
        path=str(train),
        valid_path=str(valid),
        test_path=str(test),
        label="label",
        min_count=1,
        fields=(
            *(FieldConfig(name) for name in SINGLE_VALUED),
            FieldConfig("genres", kind="multi"),
        ),
    )
