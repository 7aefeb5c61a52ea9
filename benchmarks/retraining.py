"""Daily warm starts: against retraining on a real log, and their memory as ids come and go.

python -m benchmarks.retraining --log kuairand
python -m benchmarks.retraining --log churn
"""

import tempfile
import time
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import torch
import tyro
from msgspec.structs import replace

from aefs_rec.config.data import DataConfig, FieldConfig
from aefs_rec.config.run import Config, Settings
from aefs_rec.data.prepare import SPLITS
from aefs_rec.data.source import encode_files
from aefs_rec.distributed.process import keep_freed_memory
from aefs_rec.metrics import Quality
from aefs_rec.training.evaluate import open_run
from aefs_rec.training.job import train
from benchmarks.datasets import KUAIRAND, real_data

WHOLE = {"valid_share": 0, "test_share": 0}
NEARLY_ALL = {"split": "random", "valid_share": 0.05, "test_share": 0.01}
"""For a cold run: far more, and more recent, training rows than the default split leaves."""


@dataclass
class Replay:
    """Runs on days' files. Times are CPU times of the whole job, preparation included."""

    folder: Path
    config: Config

    def day(self, day: int) -> Path:
        return self.folder / "days" / f"{day:02}.parquet"

    def write(self, days: Iterator[pa.Table]) -> int:
        self.day(0).parent.mkdir(exist_ok=True)
        for day, rows in enumerate(days, 1):
            pq.write_table(rows, self.day(day))
        return day

    def run(
        self, name: str, path: Path, data: Settings, start: str | None = None
    ) -> dict[str, Any]:
        data = data | {"path": str(path), "cache": str(self.folder / "cache")}
        warm = {"warm_start": str(self.folder / start)} if start else {}
        began = time.process_time()
        metrics = train(self.config.updated({"data": data, "train": warm}), self.folder / name)
        return metrics | {"seconds": time.process_time() - began}

    def cold(self, name: str, last: int) -> dict[str, Any]:
        (days := self.folder / f"until-{last}").mkdir(exist_ok=True)
        for day in range(1, last + 1):
            (days / self.day(day).name).unlink(missing_ok=True)
            (days / self.day(day).name).hardlink_to(self.day(day))
        return self.run(name, days, NEARLY_ALL)

    def chain(self, name: str, first: int, last: int, data: Settings) -> dict[int, dict[str, Any]]:
        """Warm starts from the cold run of the day `first`."""
        runs, start = {}, f"cold-{first}"
        for day in range(first + 1, last + 1):
            runs[day], start = (
                self.run(f"{name}-{day}", self.day(day), data, start),
                f"{name}-{day}",
            )
        return runs

    def score(self, name: str, day: int) -> Quality:
        with open_run(self.folder / name, ()) as run:
            return run.evaluate(encode_files(str(self.day(day)), run.encoder, labelled=True))[0]


def kuairand_days(source: Path) -> Iterator[pa.Table]:
    """By Beijing's calendar. The few rows of the evening before join the first day."""
    rows = pa.concat_tables(pq.read_table(source / f"kuairand/{one}.parquet") for one in SPLITS)
    days = (rows["time_ms"].to_numpy() + 8 * 3_600_000) // 86_400_000
    days = days.clip(days.max() - 13)
    return (rows.filter(days == day) for day in np.unique(days))


def kuairand(replay: Replay, source: Path) -> None:
    """Each of days 8 to 14 is scored by models that know the days before it."""
    replay.write(kuairand_days(source))
    days, whole = range(8, 15), "Warm starts from day 1, days trained on whole"
    replay.cold("cold-1", 1)
    runs = {"cold": {day - 1: replay.cold(f"cold-{day - 1}", day - 1) for day in days}}
    runs["whole"], runs["split"] = (
        replay.chain("whole", 1, 13, WHOLE),
        replay.chain("split", 1, 13, {}),
    )
    titles = {
        "cold": "Retrained on all days",
        "whole": whole,
        "split": "The same, a fifth held out",
    }
    print("| Model | AUC | Log loss | Predicted / true | CPU seconds a day |\n" + "|---" * 5 + "|")
    for name in (None, *runs):
        scores = [replay.score(f"{name}-{day - 1}" if name else "cold-7", day) for day in days]
        auc, loss = np.mean([(one.auc, one.logloss) for one in scores], 0)
        ratios = [one.calibration for one in scores]
        seconds = f"{np.mean([runs[name][day - 1]['seconds'] for day in days]):.1f}" if name else ""
        print(
            f"| {titles.get(name, 'Trained on days 1 to 7')} | {auc:.4f} | {loss:.4f} | "
            f"{min(ratios):.3f} to {max(ratios):.3f} | {seconds} |"
        )


def churning_days(days: int, ids: int = 5000, rows: int = 20_000) -> Iterator[pa.Table]:
    """Each day, a random tenth of the users and of the items leave for good, and new ones come."""
    random = np.random.default_rng(0)
    appeal, alive = random.normal(size=(2, ids * (days + 1))), np.tile(np.arange(ids), (2, 1))
    for day in range(1, days + 1):
        user, item = (side[random.integers(ids, size=rows)] for side in alive)
        click = random.logistic(size=rows) < appeal[0, user] + appeal[1, item] - 1
        yield pa.table({"click": click, "user": user, "item": item})
        for side in alive:
            side[random.choice(ids, ids // 10, replace=False)] = day * ids + np.arange(ids // 10)


def churn(replay: Replay) -> None:
    """The AUC is the mean over days 21 to 30 of each model's on the next day."""
    last = replay.write(churning_days(31)) - 1
    replay.cold("cold-1", 1)
    shown = (5, 10, 15, 20, 25, 30)
    print(f"| `forget_after` | {' | '.join(f'Day {day}' for day in shown)} | AUC |")
    print("|---" * (len(shown) + 2) + "|")
    for days in (0, 7):
        runs = replay.chain(f"after-{days}", 1, last + 1, WHOLE | {"forget_after": days})
        memory = [runs[day]["memory"][0] for day in shown]
        sizes = " | ".join(f"{(one['weights'] + one['optimizer']) / 1e6:.2f} MB" for one in memory)
        auc = np.mean([runs[day + 1]["start"]["new"]["auc"] for day in range(21, 31)])
        print(f"| {days} | {sizes} | {auc:.4f} |")


def main(
    log: Literal["kuairand", "churn"] = "churn", source: Path | None = None, seed: int = 0
) -> None:
    """`source`, or AEFS_DATA, holds KuaiRand as docs/accuracy.md lists it."""
    keep_freed_memory()
    torch.set_num_threads(1)
    generated = DataConfig(label="click", fields=(FieldConfig("user"), FieldConfig("item")))
    config = Config(replace(KUAIRAND, time="time_ms") if log == "kuairand" else generated)
    with tempfile.TemporaryDirectory() as folder:
        replay = Replay(Path(folder), config.updated({"train": {"seed": seed}}))
        if log == "churn":
            churn(replay)
        elif source := real_data(source):
            kuairand(replay, source)
        else:
            raise SystemExit("kuairand needs --source, or AEFS_DATA.")


if __name__ == "__main__":
    tyro.cli(main)
