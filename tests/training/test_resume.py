"""Stopping, resuming, changing the number of ranks, and what a run folder refuses."""

import pickle
import shutil
from collections import deque
from functools import partial

import numpy as np
import pyarrow.parquet as pq
import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from torch.distributed.checkpoint import FileSystemReader

from aefs_rec.training.checkpoint import seal
from aefs_rec.training.pipeline import Pipeline
from tests import runs
from tests.harness import Job, on_ranks, until
from tests.runs import After, contents, metrics, saved_steps, train, train_flags

NOISY = ("--model.dropout", 0.2)


@pytest.fixture(scope="module")
def whole(log, tmp_path_factory):
    run = tmp_path_factory.mktemp("whole") / "run"
    train(2, log, run, *NOISY, sabotage=runs.small_pieces)
    return run


def test_stops_and_kills_do_not_change_the_outcome(log, whole, tmp_path):
    run = tmp_path / "run"
    message = train(2, log, run, *NOISY, sabotage=After(2, runs.terminate), expect=143)
    assert "saved at step 3" in message  # within the warm-up
    train(2, log, run, *NOISY, sabotage=After(25, runs.terminate), expect=143)
    assert saved_steps(run) == [25]  # within a validation, which the next attempt repeats
    with Job(2, "train", *train_flags(log, run, *NOISY), sabotage=After(39, runs.die)) as job:
        assert job.wait() == [1, -9]
        assert "No answer from rank 1" in job.log()
    assert "from step 30" in train(2, log, run, *NOISY)
    runs.assert_same_outcome(run, whole)
    curve = EventAccumulator(str(run / "tensorboard")).Reload().Scalars("valid/auc")
    assert [point.step for point in curve] == [one["step"] for one in metrics(run)["validations"]]


def test_a_model_scores_alike_on_other_numbers_of_ranks(log, whole):
    two, one, three = (on_ranks(n, runs.scores, whole, log / "test.parquet")[0] for n in (2, 1, 3))
    assert two.std() > 0.05
    np.testing.assert_allclose(one, two, atol=1e-6)
    np.testing.assert_allclose(three, two, atol=1e-6)


def record_rows(folder, stop, rank):
    """Note the rows of each update, which are not all that the loader has read."""
    steps = Pipeline.train

    def steps_noted(pipeline, blocks, pause):
        read = deque()
        for step in steps(pipeline, (read.append(block) or block for block in blocks), pause):
            with (folder / f"rows-{rank}").open("ab") as file:
                file.write(read.popleft().weights.tobytes())
            yield step

    Pipeline.train = steps_noted
    After(stop, runs.terminate, rank=0)(rank)


def test_every_row_is_seen_once_an_epoch_while_the_ranks_change(log, tmp_path):
    run = tmp_path / "run"
    for size, stop, code in ((2, 8, 143), (3, 30, 143), (1, None, 0)):
        train(size, log, run, sabotage=partial(record_rows, tmp_path, stop), expect=code)
    seen = np.concatenate([np.fromfile(file, np.float32) for file in tmp_path.glob("rows-*")])
    weights = 1 + np.arange(runs.ROWS) / 2048  # one for each row, which training scales to mean 1
    assert np.sort(seen) == pytest.approx(np.repeat(weights / weights.mean(), 2), abs=1e-6)
    train(1, log, tmp_path / "alone")
    assert metrics(run)["test"] == pytest.approx(metrics(tmp_path / "alone")["test"], abs=2e-3)


def test_a_finished_run_can_be_repeated_or_extended(log, whole, tmp_path):
    run = shutil.copytree(whole, tmp_path / "run")
    train(2, log, run, *NOISY)
    runs.assert_same_outcome(run, whole)
    train(1, log, run, *NOISY, "--train.epochs", 3)
    assert saved_steps(run) == [metrics(run)["steps"]] == [3 * runs.STEPS_PER_EPOCH]


def test_another_run_is_refused_by_name_and_changes_nothing(log, whole, tmp_path):
    before = contents(whole)
    refusals = {
        "model.dropout was 0.2, not 0.0": (),
        "train.seed was 0, not 1": (*NOISY, "--train.seed", 1),
        "data.min_count was 1, not 20": (*NOISY, "--data.min-count", 20),
    }
    for cause, flags in refusals.items():
        assert cause in train(1, log, whole, *flags, expect=2)
    assert contents(whole) == before


def test_data_may_move_but_not_change(log, whole, tmp_path):
    moved, run = shutil.copytree(log, tmp_path / "log"), shutil.copytree(whole, tmp_path / "run")
    train(1, moved, run, *NOISY)
    pq.write_table(pq.read_table(log / "train.parquet")[1:], moved / "train.parquet")
    message = train(1, moved, run, *NOISY, expect=2)
    assert "rows in its data files were different" in message
    assert f"--train.warm-start {run}" in message


def test_a_second_job_cannot_write_the_folder(log, tmp_path):
    with Job(1, "train", *train_flags(log, tmp_path), sabotage=After(11, runs.hang, 0)) as first:
        until(lambda: saved_steps(tmp_path))
        assert f"process {first.ranks[0].pid} on" in train(1, log, tmp_path, expect=2)
    assert "from step 10" in train(1, log, tmp_path)


def truncate(checkpoint):
    shard = checkpoint / "__1_0.distcp"
    shard.write_bytes(shard.read_bytes()[:-100])


def flip_a_bit_of_a_table(checkpoint):
    pieces = FileSystemReader(checkpoint).read_metadata().storage_data
    piece = next(piece for index, piece in pieces.items() if index.fqn.startswith("tables.main"))
    content = bytearray((checkpoint / piece.relative_path).read_bytes())
    content[piece.offset + piece.length // 2] ^= 1
    (checkpoint / piece.relative_path).write_bytes(content)
    seal(checkpoint)  # as in a large file, of which the seal covers only the end


def drop_a_piece_from_the_index(checkpoint):
    index = FileSystemReader(checkpoint).read_metadata()
    max(index.state_dict_metadata.values(), key=lambda tensor: len(tensor.chunks)).chunks.pop()
    index.storage_meta = None
    (checkpoint / ".metadata").write_bytes(pickle.dumps(index))
    seal(checkpoint)


def lose_the_best_model(checkpoint):
    shutil.rmtree(checkpoint.parents[1] / "models")


def claim_other_data(checkpoint):
    (checkpoint / "run.json").write_text('{"format_version": 1, "data_fingerprint": "other"}')


def put_in_a_model(checkpoint):
    model = max((checkpoint.parents[1] / "models").glob("step-*"))
    shutil.copytree(model, checkpoint, dirs_exist_ok=True)


def change_the_progress(checkpoint):
    notes = checkpoint / "notes.json"
    notes.write_text(notes.read_text().replace('"planned_steps":50', '"planned_steps":51'))


def name_a_function_in_the_index(checkpoint):
    (checkpoint / ".metadata").write_bytes(b"cos\ngetpid\n(tR.")
    seal(checkpoint)


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (truncate, "checkpoints/step-"),
        (flip_a_bit_of_a_table, "a checksum is wrong"),
        (drop_a_piece_from_the_index, "index is damaged"),
        (lose_the_best_model, "models/step-"),
        (claim_other_data, "other data"),
        (put_in_a_model, "lacks the dense_optimizer"),
        (change_the_progress, "notes.json is damaged"),
        (name_a_function_in_the_index, "os.getpid"),
    ],
)
def test_a_damaged_run_is_refused_and_left_alone(log, whole, tmp_path, damage, cause):
    run = shutil.copytree(whole, tmp_path / "run")
    damage(max((run / "checkpoints").iterdir()))
    before = contents(run)
    assert cause in train(1, log, run, *NOISY, expect=2)
    assert contents(run) == before
