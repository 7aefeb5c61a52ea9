"""What a bundle holds, what it reports, and what is refused."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow.parquet as pq
import pytest
from safetensors.numpy import load_file, save_file
from sklearn.metrics import roc_auc_score

from aefs_rec import Predictor
from aefs_rec.embedding.layout import InitialRows
from aefs_rec.errors import UserError
from aefs_rec.serving.bundle import VERSION, BundleError, Table, TableLayout, seal, write_table
from tests import shop
from tests.harness import aefs


@pytest.mark.parametrize(("dtype", "error"), [("float32", 0), ("float16", 2e-3), ("int8", 1 / 60)])
@pytest.mark.parametrize("share", [0, 0.4, 1])
def test_a_table_gives_its_stored_rows_and_makes_the_others(tmp_path, dtype, error, share):
    generator, ids = np.random.default_rng(0), np.arange(1001)
    layout = TableLayout(1001, 618, InitialRows(5, 7, 0.1))
    expected, changed = layout.initial(ids), generator.random(1001) < share
    expected[changed] = generator.uniform(-4, 4, (changed.sum(), 7))
    expected[np.flatnonzero(changed)[:1]] = 0
    by_place = np.argsort(ids * 618 % 1001)
    pieces = [(at, expected[by_place[at]]) for at in np.array_split(ids[changed[by_place]], 5)]
    assert write_table(tmp_path / "table", layout, dtype, pieces) == changed.sum()
    rows = Table(tmp_path / "table", layout)(ids).numpy()
    assert np.abs(rows - expected).max() <= error
    assert np.array_equal(rows[~changed], expected[~changed])
    assert str(tmp_path) not in Path("/proc/self/maps").read_text()
    mapped = Table(tmp_path / "table", layout)
    assert not share or str(tmp_path) in Path("/proc/self/maps").read_text(), mapped


def test_the_report_is_what_the_bundles_do(files, exported):
    reports, valid = exported[1], pq.read_table(files / "valid.parquet")
    exact = Predictor(files / "float32").explain(valid).to_pydict()
    for dtype, report in reports.items():
        own, change = Predictor(files / dtype).explain(valid).to_pydict(), report.change
        assert change.trained_auc == pytest.approx(roc_auc_score(valid["click"], exact["score"]))
        assert change.exported_auc == pytest.approx(roc_auc_score(valid["click"], own["score"]))
        moved = np.abs(np.subtract(own["score"], exact["score"])).max()
        assert change.largest_score_change == pytest.approx(moved, abs=1e-7)
        flips = sum(len({*a} - {*b}) for a, b in zip(exact["fields"], own["fields"], strict=True))
        assert change.flipped == flips / (5 * len(valid))
        assert report.bytes == sum(path.stat().st_size for path in (files / dtype).iterdir())
        assert {path.suffix for path in (files / dtype).iterdir()} == {
            ".json",
            ".parquet",
            ".safetensors",
        }
    tables = reports["int8"].tables
    assert tables["main"].rows <= reports["int8"].total_rows - 250  # 50 addresses in 300 rows
    assert tables["main"].bytes + tables["aux"].bytes < 0.4 * reports["int8"].plain_table_bytes
    assert 0 < np.median(np.abs(np.subtract(own["score"], exact["score"]))) < 2e-3


def test_every_form_of_input_gets_the_trained_scores(files, bundle, exported):
    predictor, table = Predictor(bundle), pq.read_table(files / "new.parquet")
    frame = pd.DataFrame(table.to_pylist()).assign(other=object()).rename(columns=str.upper)
    for rows in (table, table.to_pandas(), table.to_pylist(), table.to_pydict(), frame):
        assert predictor.predict(rows) == pytest.approx(exported[0], abs=1e-6)
    assert len(predictor.predict([])) == len(predictor.explain(table[:0])) == 0


def test_select_then_score_needs_no_main_table(bundle, exported, tmp_path):
    whole = Predictor(bundle)
    store = whole.main_rows(range(whole.total_rows))
    shutil.copytree(bundle, tmp_path / "copy", ignore=shutil.ignore_patterns("main.*"))
    predictor, rows = Predictor(tmp_path / "copy", main_table=False), shop.rows(300, 2, 80, 5000)
    selected = predictor.select(rows)
    assert predictor.score(selected, store[selected.ids]) == pytest.approx(exported[0], abs=1e-6)
    with pytest.raises(UserError, match="must have the shape"):
        predictor.score(selected, store[selected.ids[1:]])
    with pytest.raises(UserError, match="no main table"):
        predictor.predict(rows)


def test_each_damaged_missing_or_foreign_file_is_named(files, bundle, tmp_path):
    copy = Path(shutil.copytree(bundle, tmp_path / "copy"))
    for path in list(copy.iterdir()):
        good = path.read_bytes()
        at = len(good) - 20
        flipped = good[:at] + bytes([good[at] ^ 1]) + good[at + 1 :]
        foreign = (files / "int8" / path.name).read_bytes()
        for bad in {flipped, good[: len(good) // 2], foreign, None} - {good}:
            path.write_bytes(bad) if bad else path.unlink()
            with pytest.raises(BundleError, match="damaged") as refusal:
                Predictor(copy)
            assert path.name in str(refusal.value) or path.name == "bundle.json"
        path.write_bytes(good)
    save_file(
        dict(list(load_file(copy / "dense.safetensors").items())[1:]), copy / "dense.safetensors"
    )
    seal(copy)
    with pytest.raises(BundleError, match=r"dense\.safetensors does not fit"):
        Predictor(copy)


def test_a_newer_bundle_is_refused(files, bundle, tmp_path):
    copy = Path(shutil.copytree(bundle, tmp_path / "copy"))
    description = json.loads((copy / "model.json").read_text())
    description["model"]["backbone"] = "next"
    (copy / "model.json").write_text(json.dumps(description))
    seal(copy)
    with pytest.raises(BundleError, match=r"newer aefs-rec.*'next'"):
        Predictor(copy)
    (copy / "bundle.json").write_text(json.dumps({"version": VERSION + 1}))
    done = aefs("evaluate", copy, files / "valid.parquet")
    assert (done.returncode, f"format version {VERSION + 1}" in done.stderr) == (2, True)


def test_export_replaces_only_a_bundle_and_only_when_it_succeeds(files, bundle, tmp_path):
    out = Path(shutil.copytree(bundle, tmp_path / "out"))
    columns = ["--catalogue", "--user-column", "user", "--item-column", "nothing"]
    failed = aefs("export", files / "run", "--out", out, "--dtype", "int8", *columns)
    assert (failed.returncode, "'nothing'" in failed.stderr) == (2, True)
    assert (out / "bundle.json").read_bytes() == (bundle / "bundle.json").read_bytes()
    assert aefs("export", files / "run", "--out", out, "--no-catalogue").returncode == 0
    with pytest.raises(UserError, match="no users and items"):
        Predictor(out).recommend(1)
    (out / "notes.txt").write_text("mine")
    assert aefs("export", files / "run", "--out", out).returncode == 2
    assert [path.name for path in tmp_path.iterdir()] == ["out"]
    assert (out / "notes.txt").exists()


def test_a_run_without_its_data_is_exported_with_a_warning_if_that_matters(files, bundle, tmp_path):
    run = Path(shutil.copytree(files / "run", tmp_path / "run"))
    settings = (run / "config.toml").read_text()
    (run / "config.toml").write_text(settings.replace(str(files / "train.parquet"), "gone.parquet"))
    export = ["export", run, "--out", tmp_path / "out"]
    assert aefs(*export, "--data", files / "valid.parquet").stderr == ""
    done = aefs(*export)
    assert (done.returncode, "in which it was trained" in done.stderr) == (0, True)
    assert aefs(*export, "--catalogue").returncode == 0
    done = aefs(*export, "--catalogue", "--user-column", "ip")
    assert (done.returncode, "data cannot be read. gone.parquet" in done.stderr) == (2, True)


@pytest.mark.parametrize("version", range(1, VERSION + 1))
def test_a_stored_bundle_gives_its_recorded_answers_without_torchrec(version):
    """Never export these bundles again: users hold ones like them."""
    stored = Path(__file__).with_name(f"version-{version}")
    assert json.loads((stored / "bundle.json").read_text())["version"] == version
    script = """if True:
        import json, sys
        sys.modules.update(torchrec=None, fbgemm_gpu=None)
        from aefs_rec import Predictor
        predictor, rows = Predictor(sys.argv[1]), json.load(sys.stdin)
        print(json.dumps([predictor.predict(rows).tolist(), predictor.recommend(7, 3).to_pydict()]))
    """
    recorded = json.loads(stored.with_suffix(".json").read_text())
    command = [sys.executable, "-c", script, stored]
    printed = subprocess.check_output(command, input=json.dumps(recorded["rows"]), text=True)
    scores, best = json.loads(printed)
    assert scores == pytest.approx(recorded["scores"], abs=1e-5)
    assert best["item"] == recorded["best_for_user_7"]
