"""`aefs profile` of the recipes in configs/large, without their data.

Generated Criteo rows are hashed into tables of the published total size. The main table is as large
as `model.memory` allows.

python -m benchmarks.large_logs
"""

import tempfile
from bisect import bisect_left
from pathlib import Path

import tyro
from msgspec.structs import replace

from aefs_rec.config.data import DataConfig
from aefs_rec.config.run import load_config
from aefs_rec.data.prepare import prepare
from aefs_rec.data.readers import RAW_FORMATS
from aefs_rec.distributed.planner import Hardware
from aefs_rec.distributed.process import quiet_dependencies
from aefs_rec.profiling.estimate import estimate
from aefs_rec.text import size_text
from benchmarks.preparation import CARDINALITIES, write_criteo

LOGS = {
    "`avazu`": ("avazu", 2_018_012),
    "`criteo`": ("criteo", 1_086_810),
    "`terabyte`": ("terabyte", 177_944_275),
    "`terabyte`, `min_count` 1": ("terabyte", sum(CARDINALITIES)),
}


def stand_in(path: Path, recipe: str, ids: int) -> DataConfig:
    """The terabyte log's columns, with the largest cut until all together have so many ids."""
    numbers, names = RAW_FORMATS["criteo"].fields[:13], RAW_FORMATS["criteo"].fields[13:]
    sizes = CARDINALITIES[: 22 if recipe == "avazu" else 26]
    most = bisect_left(range(max(sizes)), ids, key=lambda cut: sum(min(n, cut) for n in sizes))
    hashed = [replace(f, hash_rows=min(n, most)) for f, n in zip(names, sizes, strict=False)]
    fields = (*(() if recipe == "avazu" else numbers), *hashed)
    return DataConfig(str(path), format="criteo", fields=fields, cache=str(path.parent / "cache"))


def main(gpu_memory: float = 80, host_memory: float = 512) -> None:
    """Of each GPU and each host, in GB."""
    print("| Recipe | Ids | Tables | With `none` | GPUs | Peak of a GPU | Lookups of a step |")
    print("|---" * 7 + "|")
    with tempfile.TemporaryDirectory() as folder, quiet_dependencies():
        write_criteo(path := Path(folder, "train.txt"), 250_000)
        for title, (recipe, ids) in LOGS.items():
            config = load_config(Path(__file__).parents[1] / f"configs/large/{recipe}.toml")
            config = config.updated({"model": {"wide_share": 1.0}})
            data = prepare(stand_in(path, recipe, ids))
            for hosts, each in ((2, 4), (8, 8)):
                memory = round(host_memory * 1e9 / each), round(gpu_memory * 1e9)
                found = estimate(config, data, Hardware(hosts * each, each, *memory))
                assert found.fits, found.verdict
                tables = map(size_text, (found.total_bytes, found.bytes_with_none))
                step = map(size_text, (found.ranks[0].peak, found.traffic.lookups))
                cells = title, f"{ids / 1e6:,.1f} million", *tables, f"{hosts}x{each}", *step
                print(f"| {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    tyro.cli(main)
