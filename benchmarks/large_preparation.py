"""Preparation as the log grows, on a Dask cluster, and against Dask's own data frames.

python -m benchmarks.large_preparation --rows 5000000 50000000
"""

import os
import shutil
import signal
import tempfile
import threading
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import tyro

from aefs_rec.config.data import DataConfig
from aefs_rec.data.history import COUNTS, map_seen
from aefs_rec.data.prepare import prepare
from benchmarks.preparation import MIN_COUNT, measure, write_criteo


def with_aefs(path: Path, cluster: str | None = None) -> str:
    config = DataConfig(path=str(path), format="criteo", cache=str(path.parent / "out"))
    data = prepare(config, cluster=cluster)
    ids = sum(len(one.keys) for one in map_seen(data.folder / COUNTS).values())
    return f"{ids:,} | {data.schema.total_rows:,} | {data.fingerprint[:8]}"


def with_a_kill(path: Path, cluster: str) -> str:
    """A worker is killed once the first rows have been encoded."""

    def kill() -> None:
        while not any(path.parent.glob("out/*/scratch/Encoding-0.done")):
            time.sleep(0.05)
        os.kill(victim, signal.SIGKILL)

    from distributed import get_client

    victim = min(get_client().run(os.getpid).values())
    (killer := threading.Thread(target=kill, daemon=True)).start()
    result = with_aefs(path, cluster)
    assert not killer.is_alive()
    return result


def with_data_frames(path: Path, cluster: str) -> str:
    """The same work as one would write it: bucket, split, count, encode, shuffle and write."""
    import dask
    import dask.dataframe as dd
    import pandas as pd

    numbers, names = [f"I{n}" for n in range(13)], [f"C{n}" for n in range(26)]
    types = {"label": "int8"} | dict.fromkeys(numbers, "float64") | dict.fromkeys(names, "string")
    frame = dd.read_csv(path, sep="\t", names=list(types), dtype=types)

    def cleaned(part: pd.DataFrame) -> pd.DataFrame:
        values = part[numbers]
        buckets = np.floor((np.log(values.clip(lower=2)) ** 2).where(values > 2, values - 2))
        part = pd.concat([part["label"], buckets.fillna(-999), part[names].fillna("")], axis=1)
        return part.assign(place=np.random.default_rng().random(len(part)))

    def encoded(part: pd.DataFrame) -> pd.DataFrame:
        return part.assign(**{n: part[n].map(ids[n]).fillna(0).astype("int32") for n in ids})

    frame = frame.map_partitions(cleaned).persist()
    train = frame[frame["place"] < 0.8]
    counts = {name: train[name].value_counts(sort=False, split_out=1) for name in numbers + names}
    (kept,) = dask.compute({name: one[one >= MIN_COUNT] for name, one in counts.items()})
    ids = {name: pd.Series(np.arange(len(one)) + 1, one.index) for name, one in kept.items()}
    meta = dd.utils.make_meta(frame).astype(dict.fromkeys(ids, "int32"))
    place, out = frame["place"], path.parent / "out"
    train = train.map_partitions(encoded, meta=meta).shuffle("place", shuffle_method="tasks")
    train.map_partitions(pd.DataFrame.sort_values, "place").to_parquet(out / "train")
    for split, rows in (("valid", (place >= 0.8) & (place < 0.9)), ("test", place >= 0.9)):
        frame[rows].map_partitions(encoded, meta=meta).to_parquet(out / split)
    for name, one in ids.items():
        one.index.to_frame(name="token").to_parquet(out / f"{name}.parquet", index=False)
    return f" | {sum(len(one) + 1 for one in ids.values()):,} | "


def _usage() -> tuple[float, int]:
    status = Path("/proc/self/status").read_text()
    return time.process_time(), 1024 * int(status.partition("VmHWM:")[2].split()[0])


def on_cluster(step: Callable[[Path, str], str], path: Path) -> Any:
    """On two workers of one thread. Also the CPU seconds and the peak of the job's processes."""
    from distributed import Client, LocalCluster

    options = {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0", "memory_limit": 0}
    with (
        LocalCluster(n_workers=2, threads_per_worker=1, **options) as cluster,
        Client(cluster) as c,
    ):
        before = [_usage(), *c.run(_usage).values()]
        result = step(path, cluster.scheduler_address)
        after = [_usage(), *c.run(_usage).values()]
    seconds = sum(one[0] for one in after) - sum(one[0] for one in before)
    return result, seconds, max(one[1] for one in after)


def main(
    rows: tuple[int, ...] = (5_000_000, 50_000_000),
    cluster_up_to: int = 5_000_000,
    scratch: Path | None = None,
) -> None:
    """A million rows take 0.7 GB of disk in `scratch`. Times are CPU times, of all processes."""
    print(
        "| Rows | On | CPU µs a row | Largest process | Distinct ids | Table rows | Fingerprint |"
    )
    print("|---" * 7 + "|")
    for count in rows:
        steps: dict[str, Any] = {"This host": with_aefs}
        if count <= cluster_up_to:
            steps["Two workers"] = partial(on_cluster, with_aefs)
            steps["Two workers, one killed"] = partial(on_cluster, with_a_kill)
            steps["Data frames on two workers"] = partial(on_cluster, with_data_frames)
        with tempfile.TemporaryDirectory(dir=scratch) as folder:
            write_criteo(path := Path(folder, "train.txt"), count)
            for name, step in steps.items():
                taken = measure(step, path)
                alone = taken.result, taken.cpu_seconds, taken.peak_bytes
                result, seconds, peak = alone if step is with_aefs else taken.result
                # A killed worker takes its figures with it.
                usage = f"{1e6 * seconds / count:.2f} | {peak / 1e9:.2f} GB"
                print(f"| {count:,} | {name} | {' | ' if 'killed' in name else usage} | {result} |")
                shutil.rmtree(Path(folder, "out"))


if __name__ == "__main__":
    tyro.cli(main)
