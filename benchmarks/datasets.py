"""The data sets and fixed splits of the accuracy figures."""

import gzip
import inspect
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
from benchmarks.recommending import shop_log

SYNTHETIC = {
    "synthetic": SyntheticLog(),
    # Histories of 20 to 100 ids, and so most of a step's rows, beside small single fields.
    "synthetic-lists": SyntheticLog(
        sizes=(50_000, 20_000, 5000, 2000, 12, 20, 30, 50, 80, 120, 200, 400, 1000),
        lengths=(100, 50, 20, 20),
    ),
}
REAL = ("criteo", "movielens", "frappe", "kuairand")
NAMES = (*REAL, "criteo-2", *SYNTHETIC, "shop")
SINGLE_VALUED = ("user", "item", "sex", "age", "occupation", "zip", "year")
CRITEO = DataConfig(format="criteo")
MOVIELENS = DataConfig(
    format="parquet",
    label="label",
    min_count=1,
    fields=(*map(FieldConfig, SINGLE_VALUED), FieldConfig("genres", kind="multi")),
)
FRAPPE_FIELDS = "user item daytime weekday isweekend homework cost weather country city"
FRAPPE = DataConfig(
    label="label", min_count=1, fields=tuple(map(FieldConfig, FRAPPE_FIELDS.split()))
)
KUAIRAND_SPARSE = """user_id video_id tab user_active_degree is_live_streamer is_video_author
follow_user_num_range fans_user_num_range friend_user_num_range register_days_range author_id
video_type upload_type music_id music_type"""
KUAIRAND_COUNTS = "duration_ms register_days follow_user_num fans_user_num friend_user_num"
KUAIRAND = DataConfig(
    label="is_click",
    fields=(
        *map(FieldConfig, KUAIRAND_SPARSE.split()),
        *(FieldConfig(f"onehot_feat{number}") for number in range(18)),
        *(FieldConfig(name, "dense", transform="quantiles") for name in KUAIRAND_COUNTS.split()),
        FieldConfig("tag", "multi", separator=","),
        *(
            FieldConfig(f"{name}_seq", "multi", table="video_id")
            for name in ("watch", "long_watch", "like")
        ),
    ),
)
ALREADY_SPLIT = {"frappe": FRAPPE, "kuairand": KUAIRAND}


def real_data(source: Path | None) -> Path | None:
    return source or (Path(os.environ["AEFS_DATA"]) if "AEFS_DATA" in os.environ else None)


def data_config(name: str, source: Path | None) -> DataConfig:
    """`source`, or AEFS_DATA, holds the real sets as docs/accuracy.md lists them."""
    cache = cache_folder(DataConfig())
    if name in SYNTHETIC:
        return SYNTHETIC[name].write(cache, DataConfig())
    if name == "shop":
        (file,) = cached_files(cache, inspect.getsource(shop_log).encode(), _write_shop, ["log"])
        return DataConfig(path=file, format="parquet", label="click")
    if name == "criteo-2":
        return replace(data_config("criteo", source), min_count=2)
    if (source := real_data(source)) is None:
        raise SystemExit(f"{name} needs --source, or AEFS_DATA.")
    if name in ALREADY_SPLIT:
        train, valid, test = (str(source / name / f"{split}.parquet") for split in SPLITS)
        return replace(ALREADY_SPLIT[name], path=train, valid_path=valid, test_path=test)
    file, split, config = {
        "criteo": (source / "criteo/train.txt.gz", _split_criteo, CRITEO),
        "movielens": (source / "movielens-1m/joined.parquet", _split_movielens, MOVIELENS),
    }[name]
    identity = file.read_bytes() + Path(__file__).read_bytes()
    train, valid, test = cached_files(cache, identity, partial(split, file), SPLITS)
    return replace(config, path=train, valid_path=valid, test_path=test)


def _write_shop(folder: Path) -> None:
    pq.write_table(shop_log(30_000, 1000, 400_000), folder / "log")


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
