"""A model's whole life, from a CSV file to recommendations, trained on two ranks."""

import csv
import json

import pandas as pd
import pytest
from sklearn.metrics import roc_auc_score

from tests import shop
from tests.harness import aefs, launch

PHASES = {"auxiliary lookup", "selection", "main lookup", "forward", "backward", "table update"}


def succeed(*arguments):
    done = aefs(*arguments)
    assert done.returncode == 0, done.stderr
    return done.stdout


def test_init_train_evaluate_profile_export_predict_recommend(tmp_path):
    log, new, config = tmp_path / "log.csv", tmp_path / "new.csv", tmp_path / "config.toml"
    run, bundle, columns = (
        tmp_path / "run",
        tmp_path / "bundle",
        ["click", "user", "item", "country"],
    )
    pd.DataFrame(shop.rows(2000, 0))[[*columns, "price", "tags"]].to_csv(log, index=False)
    rows = pd.DataFrame(shop.rows(9000, 1, users=70))
    rows["row"] = ["=1+1", "-5", "007", *rows["row"][3:]]
    rows.to_csv(new, index=False)

    config.write_text(succeed("init", log, "--label", "click"))
    flags = ["--config", config, "--train.epochs", 3, "--train.trace-steps", 2, "--out", run]
    planned = json.loads(succeed("profile", *flags, "--cluster", "1x2", "--json"))
    done = launch("torchx", "run", "dist.ddp", "-j", "1x2", "aefs_rec/train.py", *flags)
    assert done.returncode == 0, done.stderr
    trace = json.loads((run / "trace-rank-1.json").read_text())["traceEvents"]
    assert {event.get("name") for event in trace} >= PHASES
    assert [event.get("name") for event in trace].count("backward") == 2

    trained = json.loads(succeed("evaluate", run, new, "--json"))
    assert trained["auc"] > 0.7

    measured = json.loads(succeed("profile", run, "--json", "--plot", tmp_path / "memory.png"))
    assert measured["total_bytes"] == planned["total_bytes"]
    assert measured["traffic"]["lookups"] == pytest.approx(planned["traffic"]["lookups"], rel=0.4)
    assert (tmp_path / "memory.png").read_bytes().startswith(b"\x89PNG")

    assert "0.000% of the selections flip" in succeed("export", run, "--out", bundle, "--catalogue")
    served = json.loads(succeed("evaluate", bundle, new, "--json"))
    for key in ("selection", "unknown"):
        assert served.pop(key) == trained.pop(key)
    assert served == pytest.approx(trained, abs=1e-5)

    succeed("predict", run, new, "--out", tmp_path / "run.parquet", "--keep", "row")
    succeed("predict", bundle, new, "--out", tmp_path / "out.csv", "--keep", "row", "--explain")
    exact = pd.read_parquet(tmp_path / "run.parquet")
    written = list(csv.DictReader((tmp_path / "out.csv").read_text().splitlines()))
    scores = [float(row["score"]) for row in written]
    assert scores == pytest.approx(exact["score"].tolist(), abs=1e-5)
    assert roc_auc_score(rows["click"], scores) == pytest.approx(trained["auc"], abs=1e-5)
    assert exact["row"].tolist() == rows["row"].astype(str).tolist()
    assert [row["row"] for row in written] == ["'=1+1", *exact["row"][1:]]
    assert {len(row["fields"].split("|")) for row in written} == {2}

    best = succeed("recommend", bundle, "--user", 7, "--top", 3)
    assert best == succeed("recommend", run, "--user", 7, "--top", 3)
    assert len(best.splitlines()) == 3
