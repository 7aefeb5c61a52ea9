"""A merge sort on disk, whose tasks each hold one range of the keys.

Keys are hashes or places in a shuffle, so equal ranges hold about equally many rows. A task reads
from at most `FAN_IN` runs, and more runs take another pass: the work never grows quadratically.
"""

from bisect import bisect_right
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from itertools import chain, islice, pairwise
from pathlib import Path
from typing import NamedTuple, TypeVar

import numpy as np
import pyarrow as pa

from aefs_rec.data.workers import Workers, whole_file

R = TypeVar("R")
KEY = "key"
TASK_BYTES = 64 * 2**20
"""About what a task takes in. It holds a few times as much."""
FAN_IN = 256


class SortedFile(NamedTuple):
    """A run is a list of these, whose keys ascend throughout."""

    path: Path
    lowest: int
    highest: int
    size: int


Run = list[SortedFile]


def write_batch(path: Path, batch: pa.RecordBatch, scratch: Path | None = None) -> None:
    with (
        whole_file(path, scratch) as new,
        pa.OSFile(str(new), "w") as file,
        pa.ipc.new_file(file, batch.schema) as writer,
    ):
        writer.write_batch(batch)


def map_batch(path: Path) -> pa.RecordBatch:
    """Only what is then used of it is read."""
    with pa.memory_map(str(path)) as file:
        return pa.ipc.open_file(file).get_batch(0)


def by_key(batch: pa.RecordBatch) -> pa.RecordBatch:
    return batch.take(np.argsort(batch[KEY].to_numpy()))


def write_run(path: Path, batch: pa.RecordBatch | None) -> Run:
    if batch is None or not len(batch):
        return []
    write_batch(path, batch := by_key(batch))
    return [SortedFile(path, batch[KEY][0].as_py(), batch[KEY][-1].as_py(), batch.nbytes)]


def span_of(keys: np.ndarray, wanted: range) -> slice:
    """Of ascending uint64 `keys`: where those in a range are."""
    first = keys.searchsorted(np.uint64(wanted.start))
    return slice(int(first), int(keys.searchsorted(np.uint64(wanted.stop - 1), "right")))


def in_ranges(
    workers: Workers,
    name: str,
    runs: Sequence[Run],
    keys: range,
    finish: Callable[[range, pa.RecordBatch | None], R],
    other_bytes: int = 0,
) -> Iterator[R]:
    """Applies `finish` to each range of the keys in turn, and to its rows if it has any, in no
    order. `other_bytes` are what `finish` reads by itself, over all ranges. Deletes the runs."""
    runs, level = [run for run in runs if run], 0
    while len(runs) > FAN_IN:
        groups = [runs[at : at + FAN_IN] for at in range(0, len(runs), FAN_IN)]
        tasks, level = [_tasks(group, keys) for group in groups], level + 1
        merge = partial(_merge, workers.scratch, f"{name}-{level}")
        merged = iter([*workers.map(f"{name}-{level}", merge, [*enumerate(chain(*tasks))])])
        _delete(runs)
        runs = [[*chain(*islice(merged, len(own)))] for own in tasks]
    yield from workers.map(name, partial(_finish, finish), _tasks(runs, keys, other_bytes))
    _delete(runs)


_Task = tuple[range, list[Path]]


def _tasks(runs: Sequence[Run], keys: range, other_bytes: int = 0) -> list[_Task]:
    files = [file for run in runs for file in run]
    count = min((sum(file.size for file in files) + other_bytes) // TASK_BYTES + 1, keys.stop)
    edges = [keys.stop * at // count for at in range(count + 1)]
    tasks: list[_Task] = [(range(*ends), []) for ends in pairwise(edges)]
    for file in files:
        first, last = (bisect_right(edges, key) - 1 for key in (file.lowest, file.highest))
        for _, paths in tasks[first : last + 1]:
            paths.append(file.path)
    return tasks


def _rows_of(keys: range, paths: list[Path]) -> pa.RecordBatch | None:
    def part(path: Path) -> pa.RecordBatch:
        """A copy, so that the file's pages do not stay mapped."""
        batch = map_batch(path)
        return pa.concat_batches([batch[span_of(batch[KEY].to_numpy(), keys)]])

    return pa.concat_batches([*map(part, paths)]) if paths else None


def _merge(scratch: Path, name: str, numbered: tuple[int, _Task]) -> Run:
    return write_run(scratch / f"{name}-{numbered[0]}.arrow", _rows_of(*numbered[1]))


def _finish(finish: Callable[[range, pa.RecordBatch | None], R], task: _Task) -> R:
    return finish(task[0], _rows_of(*task))


def _delete(runs: Sequence[Run]) -> None:
    for run in runs:
        for file in run:
            file.path.unlink(missing_ok=True)
