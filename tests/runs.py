"""A tiny click log, runs on it, and faults to put into them."""

import json
import os
import signal
import time

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
from torch.distributed.checkpoint.format_utils import dcp_to_torch_save

from aefs_rec.data.source import encode_files
from aefs_rec.metrics import sigmoid
from aefs_rec.training import checkpoint, saving
from aefs_rec.training.evaluate import TrainedRun
from aefs_rec.training.progress import Progress
from aefs_rec.training.run_folder import RunFolder
from tests.harness import Job

ROWS, BATCH = 1210, 50
STEPS_PER_EPOCH = 25


def write_log(folder, first_user=0):
    """Each training row has its number as its weight, by which tests can tell it."""
    folder.mkdir(exist_ok=True)
    random = np.random.default_rng(first_user)
    for split, rows in (("train", ROWS), ("valid", 200), ("test", 200)):
        user, item = first_user + random.integers(60, size=rows), random.integers(20, size=rows)
        columns = {
            "click": random.random(rows) < 0.1 + 0.4 * (user % 2) + 0.4 * (item % 2),
            "weight": 1 + np.arange(rows) / 2048,
            "user": user,
            "item": item,
            "price": random.lognormal(size=rows),
            "tags": [random.integers(9, size=3)[: row % 4] for row in range(rows)],
        }
        pq.write_table(pa.table(columns), folder / f"{split}.parquet")
    return folder


@pytest.fixture(scope="session")
def log(tmp_path_factory):
    return write_log(tmp_path_factory.mktemp("log"))


def train_flags(log, out, *more):
    """`more` are pairs of a flag and its value, which replace these: TorchX refuses repeats."""
    words = [
        *("--data.path", log / "train.parquet", "--data.label", "click", "--data.weight", "weight"),
        *("--data.valid-path", log / "valid.parquet", "--data.test-path", log / "test.parquet"),
        *("--data.min-count", 1, "--model.dim", 4, "--model.hidden", 8, "--train.device", "cpu"),
        *("--train.batch-size", BATCH, "--train.epochs", 2, "--train.patience", 0),
        *("--train.checkpoint-every", 10, "--out", out, *more),
    ]
    flags = dict(zip(words[::2], words[1::2], strict=True))
    return [word for pair in flags.items() for word in pair]


def train(size, log, out, *more, sabotage=None, expect=0):
    """Run to the end; returns rank 0's messages."""
    with Job(size, "train", *train_flags(log, out, *more), sabotage=sabotage) as job:
        # After a mistake, the other ranks wait for a launcher to end them.
        assert set(job.wait([0] if expect == 2 else None)) == {expect}, job.log()
        assert "Traceback" not in job.log()
        return job.log()


def scores(world, run, file):
    trained = TrainedRun(RunFolder(run), world)
    blocks = encode_files(str(file), trained.encoder, labelled=False)
    result = sigmoid(np.concatenate([trained.score(block).logits for block in blocks]))
    trained.close()
    return result


def metrics(run):
    return json.loads((run / "metrics.json").read_text())


def contents(folder):
    files = (path for path in folder.rglob("*") if path.is_file() and path.name != ".lock")
    return {path: path.read_bytes() for path in files}


def saved_steps(run, kind="checkpoints"):
    return sorted(int(path.name.removeprefix("step-")) for path in (run / kind).glob("step-*"))


def stored(run, kind="checkpoints"):
    """The tensors of a run's last save, as torch's own converter reads them if it is whole."""
    file, step = run.with_suffix(".pt"), saved_steps(run, kind)[-1]
    saved = checkpoint.Checkpoint(run / kind, step, RunFolder(run).identity())
    dcp_to_torch_save(saved.path, file)
    whole = {name: one for name, one in torch.load(file).items() if not name.startswith("changes.")}
    return whole | {
        name: saved.rows_of(name, range(saved.shape(name)[0])) for name in saved.changed
    }


def assert_same_outcome(run, other):
    for kind in ("checkpoints", "models"):
        assert saved_steps(run, kind) == saved_steps(other, kind)
        torch.testing.assert_close(stored(run, kind), stored(other, kind), rtol=0, atol=0)
    for key in ("steps", "samples", "validations", "test", "selection"):
        assert metrics(run)[key] == metrics(other)[key]


def small_pieces(rank):
    """Cut even these tables into several."""
    checkpoint.PIECE_BYTES = 5000


def as_if_large(rank):
    """Save even these tables in the background, and as their changed rows."""
    small_pieces(rank)
    saving.LARGE_BYTES = 0


class After:
    """Sabotage: one rank calls `action` when it has taken `step` steps."""

    def __init__(self, step, action, rank=1):
        self.step, self.action, self.rank = step, action, rank

    def __call__(self, rank):
        add = Progress.add

        def add_and_act(progress, *arguments):
            add(progress, *arguments)
            if (rank, progress.step) == (self.rank, self.step):
                self.action()

        Progress.add = add_and_act


def terminate():
    os.kill(os.getpid(), signal.SIGTERM)


def die():
    os.kill(os.getpid(), signal.SIGKILL)


def freeze():
    os.kill(os.getpid(), signal.SIGSTOP)


def hang():
    time.sleep(600)
