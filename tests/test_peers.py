"""The benchmark's logistic regression and LightGBM get every kind of field."""

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from aefs_rec.config.data import DataConfig, FieldConfig
from benchmarks.peers import PEERS, run_peer
from tests.harness import apart


def learn_from_each_kind(folder, name):
    """The label needs all three fields. Without any one, no AUC is above 0.9."""
    random, paths = np.random.default_rng(0), {}
    for key in ("path", "valid_path", "test_path"):
        item, price = random.integers(4, size=2000), random.random(2000)
        tags = [random.permutation(4)[: 1 + row % 3] for row in range(2000)]
        votes = item % 2 + (price > 0.5) + np.array([0 in one for one in tags])
        paths[key] = str(folder / f"{key}.parquet")
        columns = {"click": votes >= 2, "item": item, "price": price, "tags": tags}
        pq.write_table(pa.table(columns), paths[key])
    fields = FieldConfig("item"), FieldConfig("price", "dense"), FieldConfig("tags", "multi")
    assert run_peer(name, DataConfig(label="click", fields=fields, **paths))["test"]["auc"] > 0.95


@pytest.mark.parametrize("name", PEERS)
def test_a_peer_learns_from_ids_numbers_and_lists(tmp_path, name):
    apart(learn_from_each_kind, tmp_path, name)
