"""The verdict, on logs that are built to have each of its answers; and its statistics."""

from dataclasses import replace

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from scipy import stats

from aefs_rec.compare.comparison import compare_on
from aefs_rec.compare.results import difference, estimate
from aefs_rec.config.commands import CompareConfig
from aefs_rec.config.data import DataConfig
from aefs_rec.config.run import Config
from aefs_rec.data.prepare import prepare
from aefs_rec.data.synthetic import SyntheticLog
from tests.harness import on_ranks

# An id has one effect, which fits into a row of any width.
ADDITIVE = SyntheticLog((30,) * 4, contexts=1, planted=4, skew=0, rows=4000)


def judge(world, config, plan, out):
    return compare_on(world, config, plan, prepare(config.data), out)


def verdict_on(data, out, tolerance, model=None, train=None, methods=("aefs", "static", "narrow")):
    small = {"backbone": "fm", "dim": 16, "aux_dim": 2} | (model or {})
    fast = {"batch_size": 160, "epochs": 1, "validations_per_epoch": 1}
    fast |= {"learning_rate": 0.01, "table_learning_rate": 0.3} | (train or {})
    config = Config(data).updated({"model": small, "train": fast})
    plan = CompareConfig(methods=("none", *methods), tolerance=tolerance)
    (results,) = on_ranks(1, judge, config, plan, out / "comparison")
    print([(model.label, model.valid_auc) for model in results.models])
    return results.verdict


def test_use_aefs_where_each_row_needs_the_wide_row_of_another_field(tmp_path):
    """A row shows a film or a song, which has another effect in each of 16 slots."""
    random, rows = np.random.default_rng(0), 16_000
    is_song, slot, item = random.integers([2, 16, 24], size=(rows, 3)).T
    logits = 3 * random.normal(size=(2, 16, 24))[is_song, slot, item]
    columns = {"film": np.where(is_song, -1, item), "song": np.where(is_song, item, -1)}
    columns |= {f"noise_{number}": random.integers(16, size=rows) for number in range(3)}
    columns |= {"is_song": is_song, "slot": slot, "click": random.logistic(size=rows) < logits}
    pq.write_table(pa.table(columns), tmp_path / "log.parquet")
    data = DataConfig(str(tmp_path / "log.parquet"), label="click")
    model = {"aux_dim": 4, "keep": 0.3, "pinned": ["slot"], "warmup_steps": 160}
    train = {"epochs": 4, "learning_rate": 0.003}
    assert verdict_on(data, tmp_path, 0.01, model, train).answer == "aefs"


def test_keep_everything_where_every_row_needs_every_wide_row(tmp_path):
    log = SyntheticLog((12,) * 4, contexts=16, planted=4, skew=0, strength=5, rows=12_000)
    data, model = log.write(tmp_path, DataConfig()), {"keep": 0.2, "aux_dim": 1}
    assert verdict_on(data, tmp_path, 0.01, model, {"epochs": 2}).answer == "keep everything"


def test_use_narrower_tables_where_every_field_matters_but_needs_no_width(tmp_path):
    data = replace(ADDITIVE, rows=8000).write(tmp_path, DataConfig())
    verdict = verdict_on(
        data, tmp_path, 0.02, train={"batch_size": 200, "table_learning_rate": 0.1}
    )
    assert (verdict.answer, verdict.model) == ("narrower tables", "narrow, width 10")


def test_use_fixed_fields_where_the_large_tables_are_of_no_use(tmp_path):
    log = replace(ADDITIVE, planted=2, strength=3)
    planted = log.planted_fields[0]
    log = replace(log, sizes=tuple(np.where(planted, 10, 100).tolist()))
    verdict = verdict_on(log.write(tmp_path, DataConfig()), tmp_path, 0.03)
    assert verdict.answer == "fixed fields"
    assert verdict.fields == np.compress(planted, log.names).tolist()


def test_too_noisy_where_the_rows_are_few(tmp_path):
    data = replace(ADDITIVE, rows=300).write(tmp_path, DataConfig())
    assert verdict_on(data, tmp_path, 0.002, methods=["narrow"]).answer == "too noisy"


@pytest.mark.parametrize(("seeds", "other_seeds"), [(2, 2), (3, 3), (8, 4)])
def test_intervals_and_the_t_test_equal_scipys(seeds, other_seeds):
    random = np.random.default_rng(seeds)
    values, others = random.normal(0.8, 0.001, seeds), random.normal(0.803, 0.003, other_seeds)
    found, welch = difference(values, others), stats.ttest_ind(values, others, equal_var=False)
    assert (found.p, found.low, found.high) == pytest.approx(
        (welch.pvalue, *welch.confidence_interval())
    )
    mean = estimate(values)
    assert (mean.low, mean.high) == pytest.approx(
        stats.ttest_1samp(values, 0).confidence_interval()
    )


def test_one_seed_has_no_interval_and_equal_seeds_have_no_spread():
    assert estimate([0.8]).low is difference([0.8], [0.7]).p is None
    assert [difference([0.5, 0.5], [other] * 2).p for other in (0.5, 0.7)] == [1, 0]
