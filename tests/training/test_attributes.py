"""Fields that describe an id, and what the default AEFS does about them."""

from contextlib import closing

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from aefs_rec.compare.contenders import list_contenders
from aefs_rec.config.commands import CompareConfig
from aefs_rec.config.model import ModelConfig
from aefs_rec.config.run import Config
from aefs_rec.data.prepare import prepare
from aefs_rec.errors import UserError
from aefs_rec.training import main_rows
from aefs_rec.training.attributes import Attributes, find_attributes
from aefs_rec.training.job import data_of_run, train_on
from aefs_rec.training.recipe import share_to_keep
from aefs_rec.training.run_folder import RunFolder
from benchmarks.simulated_gpu import simulate
from tests.harness import on_ranks
from tests.reference import MIXED, random_block
from tests.stepping import make_pipeline, shares, small_config, whole_table

ROWS = 20_000


@pytest.fixture(scope="module")
def config_with(tmp_path_factory):
    folder, random = tmp_path_factory.mktemp("attributes"), np.random.default_rng(0)
    buyer, moved = random.integers(3000, size=ROWS), random.random(ROWS) < 0.02
    columns = {
        "buyer": buyer,
        "postcode": buyer % 2000,
        "country": np.where(moved, 9, buyer % 9),
        "page": random.zipf(1.2, ROWS) % 5000,
        "session": random.integers(10 * ROWS, size=ROWS),  # nearly every row has its own
        "flag": (random.random(ROWS) < 0.001).astype(int),  # nearly constant
    }
    click = random.random(ROWS) < 0.3 + 0.2 * (buyer % 9 > 4)
    more = {name: random.integers(5, size=ROWS) for name in ("slot", "banner")}
    pq.write_table(pa.table(columns | more | {"click": click}), folder / "log.parquet")

    def make(*names):
        data = {"path": str(folder / "log.parquet"), "label": "click", "min_count": 1}
        data["fields"] = [{"name": name} for name in names or columns]
        train = {"max_steps": 2, "batch_size": 200}
        return Config().updated({"data": data, "model": {"hidden": [8]}, "train": train})

    return make


def test_attributes_are_told_from_fields_that_only_seem_so(config_with):
    found = find_attributes(prepare(config_with().data))
    assert found == Attributes(("postcode", "country"), ("postcode",))


def chosen_by_runs(world, with_attributes, without, folder):
    warm = {"train": {"warm_start": str(folder / "found")}}
    given = {"model": {"keep": 0.5, "narrow_only": []}}
    runs = [
        ("found", with_attributes),
        ("found", with_attributes.updated({"train": {"max_steps": 4}})),
        ("warm", with_attributes.updated(warm)),
        ("given", with_attributes.updated(given)),
        ("without", without),
    ]
    chosen = []
    for name, config in runs:
        data = data_of_run(config, folder / name)
        rates = train_on(world, config, data, folder / name)["selection"]["rates"]
        model = RunFolder(folder / name).config().model
        chosen.append((model.keep, model.narrow_only, rates.get("postcode") == 0))
    other = without.updated({"model": {"method": "none", "narrow_only": ["page"]}})
    with pytest.raises(UserError, match="holds another run"):
        train_on(world, other, data, folder / "without")
    return chosen


def test_a_run_chooses_by_them_once_and_what_the_user_sets_stands(config_with, tmp_path):
    configs = config_with(), config_with("buyer", "page", "session", "flag")
    *found, given, without = on_ranks(1, chosen_by_runs, *configs, tmp_path)[0]
    assert found == [(1.0, ("postcode",), True)] * 3
    assert given[:2] == without[:2] == (0.5, ())


def share_of(world, config):
    return share_to_keep(prepare(config.data), world)


def test_from_eight_fields_on_half_are_kept(config_with):
    names = "buyer", "postcode", "country", "page", "session", "flag", "slot", "banner"
    shares = [on_ranks(1, share_of, config_with(*names[:count]))[0] for count in (7, 8)]
    assert shares == [1.0, 0.5]


def test_in_a_comparison_only_aefs_keeps_more():
    plan = CompareConfig(methods=("aefs", "static"))
    assert [one.config.model.keep for one in list_contenders(Config(), plan, MIXED, 1)] == [1, 0.5]


def main_table(world):
    config = small_config(
        {"wide_share": 0.5, "narrow_only": ["user"], "keep": 1.0}, {"lookup": "device"}
    )
    world = simulate(world)
    with closing(make_pipeline(world, MIXED, config)) as pipeline:
        list(pipeline.train(shares(world, [random_block(MIXED, 300, seed) for seed in range(3)])))
        return whole_table(pipeline, "main").any(1)


def test_a_narrow_only_field_gets_no_main_row_on_any_rank():
    held = on_ranks(2, main_table)[0]
    assert held[:3].all() and not held[3:5003].any() and held[5003:5043].all()


@pytest.mark.parametrize(
    ("model", "message"),
    [
        (ModelConfig(narrow_only=("nobody",)), "names 'nobody'"),
        (ModelConfig(narrow_only=("item",), pinned=("history",)), "'history' is pinned"),
    ],
)
def test_narrow_only_fields_that_cannot_be_are_refused(model, message):
    with pytest.raises(UserError, match=message):
        main_rows.may_earn(MIXED, model)


def test_the_ids_within_a_budget_read_that_share_of_a_batchs_rows(config_with):
    data = prepare(config_with("buyer", "page", "country").data)
    blocks = list(data.batches("train", 500))
    count = main_rows.ids_within_budget(data, ModelConfig(budget=0.3), 500)
    wide = main_rows.most_used(data.schema, blocks)[:count]
    read = np.concatenate([np.unique(block.ids + data.schema.first_rows) for block in blocks])
    assert np.isin(read, wide).mean() == pytest.approx(0.3, abs=0.02)
