"""TensorBoard curves, written at once: `SummaryWriter` loses its queue when a job is killed."""

import logging
import time
from pathlib import Path
from typing import Any

from tensorboard.compat.proto import event_pb2
from tensorboard.summary.writer.record_writer import RecordWriter

logger = logging.getLogger(__name__)


class Curves:
    def __init__(self, folder: Path, first_step: int) -> None:
        """TensorBoard hides what an earlier attempt wrote from `first_step` on."""
        self._path: Path | None = folder / f"events.out.tfevents.{time.time():.6f}"
        self._write(file_version="brain.Event:2")
        self._write(step=first_step, session_log={"status": "START"})

    def add(self, name: str, value: float, step: int) -> None:
        self._write(step=step, summary={"value": [{"tag": name, "simple_value": value}]})

    def _write(self, **fields: Any) -> None:
        if self._path is None:
            return
        event = event_pb2.Event(wall_time=time.time(), **fields)
        try:
            self._path.parent.mkdir(exist_ok=True)
            with self._path.open("ab") as file:
                RecordWriter(file).write(event.SerializeToString())
        except OSError as error:
            logger.warning("Training goes on without TensorBoard curves: %s", error)
            self._path = None
