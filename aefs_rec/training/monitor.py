"""What rank 0 shows while a run trains: a progress bar, validation lines and TensorBoard curves."""

import logging
import sys
from typing import Self

import msgspec
from tqdm import tqdm

from aefs_rec.parallel.world import World
from aefs_rec.training.curves import Curves
from aefs_rec.training.pipeline import Step
from aefs_rec.training.progress import Progress
from aefs_rec.training.run_folder import RunFolder

logger = logging.getLogger(__name__)

CURVE_INTERVAL = 20


class Monitor:
    def __init__(self, folder: RunFolder, world: World, progress: Progress, steps: int) -> None:
        self._progress, self._steps = progress, steps
        first = world.rank == 0
        # A log, as under TorchX, cannot redraw a line; there each validation line carries a bar.
        hidden = not (first and sys.stderr.isatty() and logger.isEnabledFor(logging.INFO))
        self._bar = tqdm(
            total=steps, initial=progress.step, unit="step", leave=False, disable=hidden
        )
        self._curves = Curves(folder.curves, progress.step + 1) if first else None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self._bar.close()

    def stepped(self, step: Step) -> None:
        self._bar.update()
        if self._curves and self._progress.step % CURVE_INTERVAL == 0:
            self._curves.add("train/logloss", step.loss / step.samples, self._progress.step)
            self._curves.add("train/main_rows", step.main_rows, self._progress.step)

    def validated(self) -> None:
        if not self._curves:
            return
        progress, last = self._progress, self._progress.validations[-1]
        for name, value in msgspec.structs.asdict(last.valid).items():
            if value is not None and name != "rows":
                self._curves.add(f"valid/{name}", value, last.step)
        self._bar.clear()
        logger.info(
            "%s  train loss %.4f  valid loss %.4f  AUC %s%s",
            tqdm.format_meter(last.step, self._steps, 0, bar_format="|{bar:12}| step {n}/{total}"),
            last.train_logloss,
            last.valid.logloss,
            "undefined" if last.valid.auc is None else f"{last.valid.auc:.4f}",
            "  best" if last is progress.best else "",
        )
