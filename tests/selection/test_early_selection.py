from contextlib import closing

import pytest
import torch

from aefs_rec.config.data import DataConfig
from aefs_rec.config.model import ModelConfig
from aefs_rec.config.run import Config
from aefs_rec.data.prepare import cache_folder, prepare
from aefs_rec.data.synthetic import CONTEXT, SyntheticLog
from aefs_rec.embedding.host_lookup import HostBatcher
from aefs_rec.errors import UserError
from aefs_rec.selection.controls import GumbelNoise
from aefs_rec.selection.top_k import Budget, TopK
from aefs_rec.training.evaluate import TrainedRun
from aefs_rec.training.job import train_on
from aefs_rec.training.run_folder import RunFolder
from benchmarks.accuracy import planted_share
from tests.harness import on_ranks
from tests.reference import LONG, LONGEST, SPARSE, random_block


def batch_of(schema, rows=200):
    return HostBatcher(schema)(random_block(schema, rows, 0))


def test_top_k_takes_pins_first_and_the_earlier_of_equals():
    worth = torch.tensor([[1.0, 4, 3, 2], [0, 0, 0, 0], [5, 1, 1, 0]])
    plain = TopK(SPARSE, ModelConfig()).best(worth)
    assert plain.int().tolist() == [[0, 1, 1, 0], [1, 1, 0, 0], [1, 1, 0, 0]]
    pinned = TopK(SPARSE, ModelConfig(pinned=("last_item",))).best(worth)
    assert pinned.int().tolist() == [[0, 1, 0, 1], [1, 0, 0, 1], [1, 0, 0, 1]]
    with pytest.raises(UserError, match="3 fields are pinned"):
        TopK(SPARSE, ModelConfig(pinned=("user", "item", "country")))


@pytest.mark.parametrize("owners", [None, 2])
@pytest.mark.parametrize("share", [0.2, 0.5, 0.9, 1.0])
def test_a_budget_is_kept_and_nearly_spent(share, owners):
    torch.manual_seed(0)
    batch = HostBatcher(LONG, owners)(random_block(LONG, 200, 0, LONGEST))
    worth = torch.randn(200, len(LONG))
    budget = Budget(LONG, ModelConfig(keep=1, budget=share, pinned=("country",)))
    for rate in (1.0, 1.0):
        budget.calibrate(worth, batch, rate)
    mask = budget(worth, batch)
    spent = sum(batch.lookup.keep(mask).field_rows) / sum(batch.lookup.field_rows)
    assert share - 0.03 < spent <= share
    assert mask[:, 0].all()
    assert torch.equal(budget.eval()(worth, batch), mask)


def test_of_equally_worthy_fields_a_budget_skips_the_costly_one():
    batch, worth = batch_of(SPARSE), torch.zeros(200, 4)
    budget = Budget(SPARSE, ModelConfig(keep=1, budget=0.5))
    budget.calibrate(worth, batch, 1.0)
    assert budget(worth, batch).float().mean(0).tolist() == [1, 0, 1, 1]


def test_random_selection_is_even_and_changes_with_the_salt():
    noise, top = GumbelNoise(4), TopK(SPARSE, ModelConfig())
    first, second = (top.best(noise(torch.arange(20_000), salt)) for salt in (0, 1))
    assert first.float().mean(0).tolist() == pytest.approx([0.5] * 4, abs=0.03)
    assert (first == second).float().mean() == pytest.approx(0.5, abs=0.03)


def train_methods(world, log, models, folder, epochs=3, batch_size=500):
    data = prepare(log.write(cache_folder(DataConfig()), DataConfig()))
    results = {}
    for name, model in models.items():
        train = {"epochs": epochs, "batch_size": batch_size, "validations_per_epoch": 1}
        config = Config().updated({"model": model, "train": train})
        results[name] = train_on(world, config, data, folder / name)
        with closing(TrainedRun(RunFolder(folder / name), world)) as run:
            results[name]["planted"] = planted_share(run.pipeline, data, log)
    return results


def test_aefs_finds_each_samples_planted_fields_and_beats_its_controls(tmp_path):
    log = SyntheticLog(sizes=(20,) * 6, contexts=12, planted=2, skew=0.5, rows=48_000)
    shape = {"keep": 3 / 7, "aux_dim": 2, "fill": False, "hidden": [32], "dim": 16}
    models = {method: shape | {"method": method} for method in ("aefs", "static", "random")}
    results = on_ranks(1, train_methods, log, models, tmp_path)[0]
    aefs, static, random = results.values()
    assert aefs["planted"] > 0.5 > 0.45 > max(static["planted"], random["planted"])
    assert aefs["test"]["auc"] > max(static["test"]["auc"], random["test"]["auc"]) + 0.05
    assert aefs["selection"]["rates"][CONTEXT] > 0.9
    assert aefs["selection"]["variation"] > 0.2
    assert static["selection"]["variation"] == 0


def test_static_keeps_the_informative_fields_and_names_the_rest(tmp_path):
    log = SyntheticLog(sizes=(5, 300, 20, 50, 8, 100), contexts=1, planted=3, rows=16_000)
    models = {"static": {"method": "static", "fill": False}}
    result = on_ranks(2, train_methods, log, models, tmp_path)[0]["static"]
    noise = [name for name, used in zip(log.names, log.planted_fields[0], strict=True) if not used]
    assert result["selection"]["unused"] == noise
    assert result["cost"]["aux_lookups_per_sample"] == 0


def test_aefs_keeps_up_with_all_fields_when_there_are_hundreds(tmp_path):
    log = SyntheticLog(sizes=(10,) * 400, contexts=1, planted=40, rows=16_384)
    models = {method: {"method": method, "hidden": [16], "dim": 8} for method in ("aefs", "none")}
    results = on_ranks(1, train_methods, log, models, tmp_path, 1, 256)[0]
    aefs, none = (result["valid"]["auc"] for result in results.values())
    assert none > 0.75
    assert aefs > none - 0.005
