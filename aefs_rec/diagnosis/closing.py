"""What a run measures last, of its best model, and the lines of its summary that follow from it."""

from collections.abc import Callable
from typing import Any

import numpy as np

from aefs_rec.data.history import History
from aefs_rec.data.prepared import TEST_PAIRS, Prepared
from aefs_rec.diagnosis.importance import Permuter, RowSample
from aefs_rec.diagnosis.ranking import RankingQuality, measure_ranking
from aefs_rec.features.block import Block
from aefs_rec.features.schema import name_some
from aefs_rec.metrics import Selection, sample
from aefs_rec.serving.recommend import Recommender
from aefs_rec.serving.scorer import SCORING_ROWS, Scores

HARDLY_VARIES = 0.1
VALIDATION_ROWS = 100_000
HARMLESS = 0.002
"""Of the log loss: a rise that is worth a table's memory and lookups."""


def closing_figures(
    score: Callable[[Block], Scores], data: Prepared, selection: Selection
) -> dict[str, Any]:
    """More entries for `metrics.json`. Every rank scores the same rows.

    A field that is never selected can still count: through its narrow row, or by what it tells the
    controller. Only scoring without it shows that.
    """
    figures: dict[str, Any] = {}
    if selection.unused:
        chosen = RowSample(VALIDATION_ROWS)
        for block in sample(data.batches("valid", SCORING_ROWS, shuffle_seed=0)):
            chosen.add(block)
        permuter = Permuter(score, data.schema, rows := chosen.rows())
        figures["without_unused"] = {
            "fields": selection.unused,
            "rows": len(rows),
            "logloss": permuter.logloss,
            "added": permuter.without(selection.unused),
        }
    if data.encoder.recipe.negatives and data.shows_test_rows:
        catalogue = History(data.encoder, data.folder).catalogue()
        # A search's kept fields are not the catalogue's.
        if catalogue and len(catalogue.of_item) == len(data.schema):
            recommender = Recommender(catalogue, data.encoder, score)
            figures["ranking"] = measure_ranking(recommender, *np.load(data.folder / TEST_PAIRS))
    return figures


def closing_lines(metrics: dict[str, Any], method: str) -> dict[str, str]:
    """Paragraphs by title. They advise only what was measured, and name what measures the rest."""
    lines, selection = {}, metrics["selection"]
    if ranking := metrics.get("ranking"):
        lines["Ranking"] = str(RankingQuality(**ranking))
    if metrics["cost"]["delta_el"] > 0:
        varied = selection["variation"]
        lines["Variation"] = f"{varied:.0%} of the selections depart from one fixed set of fields."
        if varied < HARDLY_VARIES and method != "static" and "search" not in metrics:
            lines["Variation"] += " `aefs compare` measures whether static does as well."
    if measured := metrics.get("without_unused"):
        lines["Unused"] = _advice(measured)
    elif "search" in metrics and selection["unused"]:
        lines["Unused"] = (
            f"The search left out {name_some(selection['unused'], 40)}, so this model needs no "
            "such column. `aefs compare` measures what that costs."
        )
    return lines


def _advice(measured: dict[str, Any]) -> str:
    added, margin = measured["added"]["logloss"], measured["added"]["margin"]
    harmless = HARMLESS * measured["logloss"]
    found = (
        f"Hardly ever selected: {name_some(measured['fields'], 40)}. Without them all, the log "
        f"loss of {measured['rows']:,} validation rows changes by {added:+.4f} ± {margin:.4f}"
    )
    if added + margin <= harmless:
        return f"{found}, so these columns can be dropped."
    if added - margin > 0:
        return f"{found}, so the model uses some. `aefs evaluate --importance` shows which."
    return f"{found}: too few rows to tell whether they can be dropped."
