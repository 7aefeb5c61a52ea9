"""A warm start's ancestors, what the earlier model makes of the new rows, and the day's verdict."""

import logging
from collections.abc import Iterator
from contextlib import closing
from dataclasses import dataclass, replace
from itertools import islice
from pathlib import Path
from typing import Any, Self

import msgspec
import numpy as np
from msgspec import Struct

from aefs_rec.data.history import History, known_values
from aefs_rec.data.prepare import SCORED_ROWS
from aefs_rec.data.prepared import Prepared
from aefs_rec.distributed.world import World
from aefs_rec.errors import UserError
from aefs_rec.features.block import Block
from aefs_rec.health import UnknownCounter, auc_by_chance
from aefs_rec.metrics import Floats, Quality, ScoredRows, join, log_losses, mean_and_margin, sample
from aefs_rec.serving.scorer import SCORING_ROWS
from aefs_rec.training.evaluate import ShardedScorer, TrainedRun
from aefs_rec.training.run_folder import RunFolder

logger = logging.getLogger(__name__)

_LINEAGE, _LOGITS = "lineage.json", "test_logits.npy"
TRAINING_NOISE = 1.02
"""Training scores rows with exploration and without averaging, and so a little worse."""


class Ancestor(Struct, frozen=True):
    run: str
    data_fingerprint: str
    steps: int
    """Of the model that it handed on."""
    test_auc: float | None


class Drift(Struct, frozen=True):
    """Of a field, from the earlier run's training rows to the new rows."""

    unknown: float | None
    unknown_before: float | None
    distance: float | None
    """The total variation between the histograms of its known values."""


class Lineage(Struct, frozen=True):
    ancestors: list[Ancestor]
    """The first one first."""
    new: Quality | None
    """The earlier model's, on the new rows. A run that goes over the same rows again has none."""
    test: Quality
    """The earlier model's, on this run's test rows."""
    drift: dict[str, Drift]

    @classmethod
    def of(cls, run: RunFolder) -> Self | None:
        try:
            text = (run.start / _LINEAGE).read_bytes() if run.start.exists() else b"null"
            return msgspec.json.decode(text, type=cls | None)
        except (OSError, msgspec.MsgspecError) as error:
            raise UserError(f"{run.start} is damaged: {error}. Put the run's own back.") from None

    @property
    def steps(self) -> int:
        return sum(one.steps for one in self.ancestors)


@dataclass(frozen=True)
class Start:
    """All that a run keeps of the one before, so that it resumes without it."""

    history: History
    lineage: Lineage
    test_logits: Floats

    @classmethod
    def measure(cls, earlier: RunFolder, data: Prepared, world: World) -> Self:
        """Collective. The earlier model is gone again before the new one takes its memory."""
        history, identity = data.earlier, earlier.identity()
        assert history is not None
        before = data.for_start(history.encoder)
        with closing(TrainedRun(earlier, world)) as model:
            scored = {split: _scored(model, before, split) for split in before.rows}
        new = "start-test" if "test" in data.reused else "start-new"
        blocks = sample(_blocks(before, new if new in scored else "start-test"))
        unknown = UnknownCounter(history.encoder, blocks).rates()
        drift, histograms = {}, history.notes.histograms
        for name, values in known_values(before.schema, blocks).items():
            usual = identity.unknown[name].training if name in identity.unknown else None
            distance = histograms[name].distance(values) if name in histograms else None
            drift[name] = Drift(unknown.get(name), usual, distance)
        older, test = Lineage.of(earlier), earlier.last_metrics().get("test", {})
        parent = Ancestor(
            str(earlier.path), identity.data_fingerprint, earlier.best_step(), test.get("auc")
        )
        lineage = Lineage(
            [*(older.ancestors if older else ()), parent],
            scored[new].quality() if new in scored else None,
            scored["start-test"].quality(),
            drift,
        )
        return cls(history, lineage, scored["start-test"].logits)

    def save(self, folder: Path) -> None:
        self.history.copy_to(folder)
        self.history.encoder.save(folder)
        np.save(folder / _LOGITS, self.test_logits)
        (folder / _LINEAGE).write_bytes(msgspec.json.encode(self.lineage))


def _blocks(data: Prepared, split: str) -> Iterator[Block]:
    return islice(data.batches(split, SCORING_ROWS), SCORED_ROWS // SCORING_ROWS)


def _scored(model: ShardedScorer, data: Prepared, split: str) -> ScoredRows:
    return join(ScoredRows.of(block, model.score(block).logits) for block in _blocks(data, split))


def add_lineage(
    metrics: dict[str, Any], run: RunFolder, model: ShardedScorer, data: Prepared
) -> None:
    """Completes a run's metrics, given its best model. Collective.

    A split for which no rows were held out has been measured on training rows, which is no
    figure to report. The test is then the earlier model's, on the rows that it had not seen.
    """
    lineage = Lineage.of(run)
    metrics["ancestors"] = msgspec.to_builtins(lineage.ancestors if lineage else [])
    if lineage is None or not data.shows_test_rows:
        return
    rows, start = _scored(model, data, "test"), msgspec.to_builtins(lineage)
    metrics["start"] = {key: start[key] for key in ("new", "test", "drift")}
    metrics["warnings"] += _changed_rows(lineage)
    before = replace(rows, logits=np.load(run.start / _LOGITS))
    rises = log_losses(rows.logits, rows.labels) - log_losses(before.logits, rows.labels)
    (rise, margin), was = mean_and_margin(rises, rows.weights), lineage.test.logloss
    metrics["start"]["logloss_change"] = {"mean": rise, "margin": margin}
    where = f"on the same {len(rises):,} {'new' if 'test' in data.reused else 'test'} rows"
    if "test" in data.reused:
        metrics["test"], metrics["start"]["logloss_change"] = start["test"], None
        # The first pass scored each row before it learned from it.
        _, noise = mean_and_margin(log_losses(before.logits, rows.labels), rows.weights)
        trained = metrics["validations"][0]["train_logloss"]
        if rise <= margin and trained > was * TRAINING_NOISE + noise:
            rise, margin, where = trained - was, 0.0, "on new rows, before it learned from each"
    if rise > margin:
        metrics["warnings"].append(
            f"The model is worse than that of {lineage.ancestors[-1].run}, from which it started: "
            f"its log loss is {was + rise:.4f} against {was:.4f}, {where}. Keep the earlier one."
        )
    metrics["data"]["rows"] |= dict.fromkeys(data.reused, 0)
    if "valid" in data.reused:
        metrics["valid"], metrics["validations"] = None, []


def _changed_rows(lineage: Lineage) -> list[str]:
    """A day of broken labels or ids can be learned well. Then only the earlier model objects."""
    new, usual = lineage.new, lineage.ancestors[-1].test_auc
    if new is None or new.auc is None or usual is None or usual <= 0.5:
        return []
    if new.auc - 0.5 + auc_by_chance(new) >= (usual - 0.5) / 3:
        return []
    return [
        f"The new rows are unlike the earlier ones: the model of {lineage.ancestors[-1].run} has "
        f"an AUC of {new.auc:.3f} on them, and had {usual:.3f} in its test. Check their labels, "
        "and each field's drift."
    ]
