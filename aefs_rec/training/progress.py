"""How far a run has come, and how that is shown: a bar, curves, traces and memory."""

import logging
import re
import sys
import time
from collections.abc import Iterator
from itertools import islice
from pathlib import Path
from typing import Any, Self, TypeVar

import msgspec
import torch
from msgspec import Struct
from tensorboard.compat.proto.event_pb2 import Event
from tensorboard.summary.writer.record_writer import RecordWriter
from torch.profiler import profile
from tqdm import tqdm

from aefs_rec.config.training import Metric
from aefs_rec.distributed.world import World
from aefs_rec.metrics import Quality, Shift
from aefs_rec.storage import writing
from aefs_rec.training.checkpoint import local_bytes
from aefs_rec.training.pipeline import Pipeline
from aefs_rec.training.run_folder import RunFolder
from aefs_rec.training.update import Step

logger = logging.getLogger(__name__)
T = TypeVar("T")
CURVE_INTERVAL = 20


class Validation(Struct, frozen=True, omit_defaults=True):
    step: int
    train_logloss: float
    """Mean over the steps since the validation before."""
    valid: Quality
    shift: Shift | None = None


class Progress(Struct):
    """A run's counters, which each checkpoint stores. `step` also gives the reader's position."""

    planned_steps: int
    """As first planned. Schedules keep to it when a run is resumed with more epochs."""
    metric: Metric = "logloss"
    step: int = 0
    samples: int = 0
    seconds: float = 0.0
    """In training steps alone."""
    main_ids: float = 0.0
    main_rows: float = 0.0
    all_rows: float = 0.0
    bytes_sent: float = 0.0
    recent_loss: float = 0.0
    recent_samples: int = 0
    validations: list[Validation] = []

    def add(self, step: Step, seconds: float) -> None:
        self.step += 1
        self.samples += round(step.samples)
        self.seconds += seconds
        self.main_ids += step.main_ids
        self.main_rows += step.main_rows
        self.all_rows += step.all_rows
        self.bytes_sent += step.bytes_sent
        self.recent_loss += step.loss
        self.recent_samples += round(step.samples)

    def add_validation(self, quality: Quality, shift: Shift | None) -> None:
        train_logloss = self.recent_loss / self.recent_samples
        self.validations.append(Validation(self.step, train_logloss, quality, shift))
        self.recent_loss, self.recent_samples = 0.0, 0

    @property
    def validated(self) -> bool:
        """Whether the current step has had its validation."""
        return bool(self.validations) and self.validations[-1].step == self.step

    @property
    def best(self) -> Validation | None:
        def error(one: Validation) -> tuple[float, float]:
            """Over all tasks. Log loss decides between equal AUCs, and where there is none."""
            tasks = one.valid.tasks.values() if one.valid.tasks else [one.valid]
            aucs = (
                (task.auc or 0.0) * (_precision(task) if one.valid.tasks else 1) for task in tasks
            )
            auc = sum(aucs) if self.metric == "auc" else 0.0
            return -auc, sum(task.logloss for task in tasks)

        return min(self.validations, key=error, default=None)

    def out_of_patience(self, patience: int) -> bool:
        best = self.best
        since = sum(one.step > best.step for one in self.validations) if best else 0
        return 0 < patience <= since


def _precision(quality: Quality) -> float:
    """Of its AUC, up to a factor. A task with few positives would otherwise choose by chance."""
    positives = quality.positives or 0
    return (positives * (quality.rows - positives)) ** 0.5 / quality.rows


class Bar(tqdm):
    monitor_interval = 0  # or tqdm leaves a thread behind


class Monitor:
    """Rank 0's progress bar, validation lines and TensorBoard curves."""

    def __init__(self, folder: RunFolder, world: World, progress: Progress, steps: int) -> None:
        self._progress, self._steps = progress, steps
        self._shown = first = world.rank == 0
        # A log, as under TorchX, cannot redraw a line; there each validation line carries a bar.
        hidden = not (first and sys.stderr.isatty() and logger.isEnabledFor(logging.INFO))
        self._bar = Bar(
            total=steps, initial=progress.step, unit="step", leave=False, disable=hidden
        )
        self._events = folder.curves / f"events.out.tfevents.{time.time():.6f}" if first else None
        self._write(file_version="brain.Event:2")
        self._write(step=progress.step + 1, session_log={"status": "START"})  # hides later points

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self._bar.close()

    def stepped(self, step: Step) -> None:
        self._bar.update()
        if self._progress.step % CURVE_INTERVAL == 0:
            self._plot("train", {"logloss": step.loss / step.samples, "main_rows": step.main_rows})

    def validated(self) -> None:
        progress, last = self._progress, self._progress.validations[-1]
        tasks = {f"valid/{name}": one for name, one in (last.valid.tasks or {}).items()}
        for title, quality in ({"valid": last.valid} | tasks).items():
            unplotted = dict.fromkeys(["rows", "positives", "tasks"])
            self._plot(title, msgspec.structs.asdict(quality) | unplotted)
        if not self._shown:
            return
        self._bar.clear()
        logger.info(
            "%s  train loss %.4f  valid loss %.4f  AUC %s%s",
            tqdm.format_meter(last.step, self._steps, 0, bar_format="|{bar:12}| step {n}/{total}"),
            last.train_logloss,
            last.valid.logloss,
            "undefined" if last.valid.auc is None else f"{last.valid.auc:.4f}",
            "  best" if last is progress.best else "",
        )

    def _plot(self, split: str, figures: dict[str, float | None]) -> None:
        known = {name: value for name, value in figures.items() if value is not None}
        points = [{"tag": f"{split}/{name}", "simple_value": one} for name, one in known.items()]
        self._write(step=self._progress.step, summary={"value": points})

    def _write(self, **event: Any) -> None:
        """At once: `SummaryWriter` loses its queue when a job is killed."""
        if self._events is None:
            return
        try:
            self._events.parent.mkdir(exist_ok=True)
            with self._events.open("ab") as file:
                RecordWriter(file).write(Event(wall_time=time.time(), **event).SerializeToString())
        except OSError as error:
            logger.warning("Training goes on without TensorBoard curves: %s", error)
            self._events = None


def traced(steps: Iterator[T], count: int, run: Path, pipeline: Pipeline) -> Iterator[T]:
    """Records `count` steps after the first, which is slow. A shorter run records what it has."""
    if count:
        yield from islice(steps, 1)
        path, profiler = run / f"trace-rank-{pipeline.world.rank}.json", profile()
        try:
            pipeline.phases.traced = True
            with profiler:
                yield from islice(steps, count)
        finally:
            pipeline.phases.traced = False
            with writing(path):
                profiler.export_chrome_trace(str(path))
        logger.info("Wrote the trace %s.", path)
    yield from steps


class Footprint(Struct, frozen=True):
    """One rank's bytes."""

    weights: int
    optimizer: int
    """Both of the tables alone."""
    peak: int
    """Resident host memory of the whole process."""
    device_peak: int | None = None
    """What torch allocated on the GPU."""


def peak_resident_bytes() -> int:
    """Not `getrusage`, whose figure a process inherits from its parent."""
    found = re.search(r"VmHWM:\s*(\d+) kB", Path("/proc/self/status").read_text())
    return 1024 * int(found[1]) if found else 0


def measure_footprints(pipeline: Pipeline) -> list[Footprint]:
    """Of all ranks. Collective."""
    tables, device = pipeline.tables, pipeline.world.device
    own = Footprint(
        local_bytes(tables.state()),
        local_bytes(tables.optimizer_state()),
        peak_resident_bytes(),
        torch.cuda.max_memory_allocated(device) if device.type == "cuda" else None,
    )
    return pipeline.world.gather(own)
