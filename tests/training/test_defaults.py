"""What a run chooses when the settings leave it open."""

import pytest
import torch

from aefs_rec.config.run import Config, load_config
from aefs_rec.training.pipeline import tensor_cores
from aefs_rec.training.recipe import resolve
from tests.harness import Job, on_ranks
from tests.reference import MIXED
from tests.runs import After, terminate, train_flags
from tests.stepping import make_pipeline, small_config


@pytest.mark.parametrize(
    ("rows", "device", "ranks", "batch_size", "precision"),
    [
        (10**9, "cuda", 16, 131_072, "tf32"),
        (10**9, "cuda", 1, 8192, "tf32"),
        (10**9, "cpu", 8, 16_384, "float32"),
        (10**9, "cpu", 1, 4096, "float32"),
        (150_000, "cuda", 16, 512, "tf32"),  # small data still gets its steps
    ],
)
def test_the_batch_grows_with_the_ranks(rows, device, ranks, batch_size, precision):
    chosen = resolve(Config(), rows, torch.device(device), ranks).train
    assert (chosen.batch_size, chosen.precision) == (batch_size, precision)


def let_the_ranks_decide(rank):
    from aefs_rec.training import recipe

    recipe.STEPS_PER_EPOCH, recipe.BATCH_SIZES, recipe.ROWS_PER_RANK = 1, (8, 8), {"cpu": 16}
    After(3, terminate, rank=0)(rank)


def test_a_run_keeps_its_batch_when_it_resumes_on_other_ranks(log, tmp_path):
    flags = train_flags(log, tmp_path / "run", "--train.max-steps", 8)
    del flags[(at := flags.index("--train.batch-size")) : at + 2]
    for ranks, code in ((2, 143), (1, 0)):
        with Job(ranks, "train", *flags, sabotage=let_the_ranks_decide) as job:
            assert set(job.wait()) == {code}, job.log()
        assert load_config(tmp_path / "run/config.toml").train.batch_size == 32


def test_tf32_is_on_only_within_a_step():
    matmul = torch.backends.cuda.matmul
    before = matmul.fp32_precision
    with tensor_cores("tf32"):
        assert matmul.fp32_precision == "tf32"
    with tensor_cores("float32"):
        assert matmul.fp32_precision == before != "tf32"


def weight_addresses(world):
    pipeline = make_pipeline(world, MIXED, small_config({"hidden": [7, 3]}))
    pipeline.close()
    return [weight.data_ptr() for weight in pipeline.method.parameters()]


def test_each_dense_weight_starts_at_whole_16_bytes():
    assert {address % 16 for address in on_ranks(1, weight_addresses)[0]} == {0}
