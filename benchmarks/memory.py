"""Estimated against measured memory on large tables, and the memory that exporting takes.

    python -m benchmarks.memory [--gigabytes 4] [--ranks 2] [--optimizers sgd adagrad]

The tables are the built-in log's, hashed into more rows. A run takes twice their size on disk.
"""

import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import tyro

from aefs_rec.data.synthetic import SyntheticLog
from aefs_rec.text import size_text

FIELDS = len(SyntheticLog().sizes) + 1
ROW_BYTES = 4 * (32 + 4)


def python(*arguments: object) -> tuple[str, int]:
    """What a process printed, and its peak resident bytes."""
    command = [sys.executable, *map(str, arguments)]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        printed = process.stdout.read()
        _, status, usage = os.wait4(process.pid, 0)
    if status:
        raise SystemExit(f"Failed: {' '.join(command)}")
    return printed, 1024 * usage.ru_maxrss


def main(
    gigabytes: float = 4, ranks: int = 2, optimizers: tuple[str, ...] = ("rowwise-adagrad",)
) -> None:
    """`gigabytes` is the size that the weights would have with a main row for every id."""
    aefs, launcher = ("-m", "aefs_rec"), ("-m", "aefs_rec.launcher", "--nproc-per-node", ranks)
    print("| Optimizer | Figure | Estimated | Measured | Error |\n|---|---|---|---|---|")
    for optimizer in optimizers:
        flags = [
            *("--data.hash-rows", int(gigabytes * 1e9 / ROW_BYTES / FIELDS)),
            *("--train.table-optimizer", optimizer, "--train.device", "cpu"),
            *("--train.batch-size", 2048 * ranks, "--train.max-steps", 20),
        ]
        planned = json.loads(python(*aefs, "profile", *flags, "--cluster", ranks, "--json")[0])
        with tempfile.TemporaryDirectory() as folder:
            run, out = Path(folder, "run"), Path(folder, "bundle")
            python(*launcher, *aefs, "train", *flags, "--out", run)
            measured = json.loads(python(*aefs, "profile", run, "--json")[0])
            _, peak = python(*aefs, "export", run, "--out", out)
        for figure, read in {
            "Tables and state": lambda profile: profile["total_bytes"],
            "Peak of a rank": lambda profile: max(rank["peak"] for rank in profile["ranks"]),
            "Lookup traffic of a step": lambda profile: profile["traffic"]["lookups"],
        }.items():
            pair = read(planned), read(measured)
            sizes = " | ".join(map(size_text, pair))
            print(f"| {optimizer} | {figure} | {sizes} | {pair[0] / max(pair[1], 1) - 1:+.1%} |")
        idle = size_text(python("-c", "import aefs_rec.export.bundling")[1])
        print(f"| {optimizer} | Peak of export ({idle} is imports) | | {size_text(peak)} | |")


if __name__ == "__main__":
    tyro.cli(main)
