"""A float32 bundle, and its ONNX graph, against the sharded model that was trained."""

from itertools import cycle

import numpy as np
import pyarrow.parquet as pq
import pytest

from aefs_rec import Predictor
from aefs_rec.backbones import BACKBONES
from aefs_rec.config.commands import ExportOptions
from aefs_rec.config.model import METHODS
from tests import shop
from tests.harness import on_ranks

VARIANTS = {name: {"method": name} for name in METHODS} | {
    "published": {"controller": "adafs", "batch_norm": True, "fill": False, "dropout": 0.1},
    "published-mvfs": {"controller": "mvfs", "aux_dim": 6, "dim": 6},
    "budget": {"budget": 0.5},
    # A few rows without lists take a route of their own.
    "no-lists": {},
    "no-lists-random": {"method": "random", "budget": 0.5},
    "earned": {"wide_share": 0.02},
    "no-lists-earned": {"wide_share": 0.02, "budget": 0.5},
}
MODELS = {
    name: model | {"backbone": backbone}
    for (name, model), backbone in zip(VARIANTS.items(), cycle(BACKBONES))
}
IN_ONNX = ["aefs", "no-lists-random", "earned"]


def train_all(world, files):
    from aefs_rec.export.bundling import export

    scores = {}
    for name, model in MODELS.items():
        run = files / f"run-{name}"
        config = shop.config(files, model)
        if name.startswith("no-lists"):
            config = config.updated({"data": {"ignore": ["history", "tags"]}})
        scores[name] = shop.train(world, config, run)
        options = ExportOptions(onnx=name in IN_ONNX)
        assert export(run, files / f"bundle-{name}", options).change.largest_score_change < 1e-6
    return scores


@pytest.fixture(scope="module")
def trained(files):
    return on_ranks(1, train_all, files, timeout=600)[0]


@pytest.mark.parametrize("name", MODELS)
def test_a_bundle_scores_as_the_trained_model_does(files, trained, name):
    predictor, table = Predictor(files / f"bundle-{name}"), pq.read_table(files / "new.parquet")
    assert trained[name].std() > 1e-4
    assert predictor.predict(table) == pytest.approx(trained[name], abs=1e-6)
    alone = [predictor.predict([row])[0] for row in table[:5].to_pylist()]
    assert predictor.predict(table[:40]) == pytest.approx(trained[name][:40], abs=1e-6)
    assert alone == pytest.approx(trained[name][:5], abs=1e-6)


@pytest.mark.parametrize("name", IN_ONNX)
def test_onnx_runtime_scores_as_the_trained_model_does(files, trained, name):
    import onnxruntime

    folder, table = files / f"bundle-{name}", pq.read_table(files / "new.parquet")
    predictor, session = Predictor(folder), onnxruntime.InferenceSession(folder / "model.onnx")
    for rows in (table, table[:1]):
        scores, selected = session.run(None, predictor.onnx_inputs(rows))
        assert scores == pytest.approx(trained[name][: len(rows)], abs=1e-5)
        fields = [np.compress(row, predictor.fields).tolist() for row in selected]
        assert fields == predictor.explain(rows)["fields"].to_pylist()
    assert b"site-packages" not in (folder / "model.onnx").read_bytes()


@pytest.mark.parametrize(("name", "fields"), [("published", 5), ("adafs", 5), ("adafs-soft", 11)])
def test_a_controllers_weights_are_explained_and_no_auxiliary_model_is_kept(
    files, trained, name, fields
):
    folder = files / f"bundle-{name}"
    assert b"aux_backbone" not in (folder / "dense.safetensors").read_bytes()
    weights = np.array(Predictor(folder).explain(shop.rows(20, 5))["weights"].to_pylist())
    assert weights.shape == (20, fields)
    assert weights.sum(1) == pytest.approx(1, abs=1e-5)
    assert weights.std() > 0.01


def test_static_selection_leaves_out_the_tables_of_the_other_fields(files, trained):
    from safetensors.numpy import load_file

    predictor = Predictor(files / "bundle-static")
    (chosen,) = predictor.explain(shop.rows(1, 5))["fields"].to_pylist()
    tables = {f.table: f.rows for f in predictor.encoder.schema.fields if f.name in chosen}
    most = sum(min(rows, 50) if name == "ip" else rows for name, rows in tables.items())
    assert len(load_file(files / "bundle-static/main.safetensors")["rows"]) <= most
