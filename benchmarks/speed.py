"""Times stock TorchRec, our `none` and our AEFS, side by side.

    python -m benchmarks.speed --workloads wide --ranks 1 2 --keep 0.2 0.5
    torchx run dist.ddp -j 1x8 --gpu 8 -m benchmarks.speed -- --workloads wide

Every combination of the listed values is run.
"""

import json
import logging
import os
import subprocess
import sys
from dataclasses import dataclass, replace
from itertools import product
from pathlib import Path

import tyro

from benchmarks.speed_report import plot, table

SWEEPS = ("keep", "dim", "skew", "batch_size", "backbone", "table_scale")


@dataclass
class Flags:
    workloads: tuple[str, ...] = ("paper", "standard", "wide", "multi-hot")
    """Or 300-fields."""
    contenders: tuple[str, ...] = ("stock", "none", "aefs")
    """Or empty-bags. stock brings those of its other forms that could be faster here."""
    ranks: tuple[int, ...] = (1, 2)
    """Started on this host, sharing its cores. Under a launcher, its ranks are used instead."""
    keep: tuple[float, ...] = ()
    dim: tuple[int, ...] = ()
    skew: tuple[float, ...] = ()
    """Zipf exponents. 0 is uniform."""
    batch_size: tuple[int, ...] = ()
    """Rows per rank."""
    backbone: tuple[str, ...] = ()
    table_scale: tuple[int, ...] = ()
    train: str = "{}"
    """[train] settings as JSON, such as {"table_memory": "host"}."""
    rows: int = 262_144
    """Training rows. One epoch comes before the timing, and gives the AUC."""
    rounds: int = 3
    steps: int = 16
    """In each round. AEFS measures its fields once in 16."""
    out: Path = Path("runs/speed")


def measure(flags: Flags) -> None:
    """Run every case on this job's ranks. Rank 0 rewrites the JSON and the plot after each."""
    from aefs_rec.distributed.process import keep_freed_memory, own_cores
    from aefs_rec.distributed.world import join_world
    from benchmarks.contenders import compare
    from benchmarks.workloads import WORKLOADS

    keep_freed_memory()
    swept = {name: values for name in SWEEPS if (values := getattr(flags, name))}
    train, cases = json.loads(flags.train), []
    contenders = dict.fromkeys(flags.contenders)
    with join_world(train.get("device", "auto"), timeout=3600) as world, own_cores(world):
        if "stock" in contenders:
            contenders["stock-replicated" if world.size > 1 else "stock-lean"] = None
            contenders |= {"stock-cached": None} if train.get("table_memory") == "host" else {}
        if world.device.type != "cpu":
            contenders.pop("empty-bags", None)  # it runs our host lookup
        for name, *values in product(flags.workloads, *swept.values()):
            changes = dict(zip(swept, values, strict=True))
            workload = replace(WORKLOADS[name], **changes)
            results = compare(
                list(contenders), workload, flags.rows, train, flags.rounds, flags.steps, world
            )
            title = " ".join([name, *(f"{key}={value}" for key, value in changes.items())])
            place = {"ranks": world.size, "device": world.device.type}
            cases.append({"workload": title, **place, "results": results})
            if world.rank == 0:
                print(table(cases[-1]), flush=True)
                (flags.out / f"ranks-{world.size}.json").write_text(json.dumps(cases, indent=1))
                plot(cases, flags.out / f"ranks-{world.size}.png")


def main() -> None:
    flags = tyro.cli(Flags, description=__doc__)
    os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")  # as the aefs command does
    flags.out.mkdir(parents=True, exist_ok=True)
    if "RANK" in os.environ:
        logging.disable(logging.WARNING)  # TorchRec 1.6 logs several for each of stock's tables
        measure(flags)
        return
    for ranks in flags.ranks:
        threads = max(1, len(os.sched_getaffinity(0)) // ranks)
        launcher = ["aefs_rec.launcher", "--nnodes=1", f"--nproc-per-node={ranks}"]
        subprocess.run(
            [sys.executable, "-m", *launcher, "-m", "--", "benchmarks.speed", *sys.argv[1:]],
            env=os.environ | {"OMP_NUM_THREADS": str(threads)},
            check=True,
        )


if __name__ == "__main__":
    main()
