"""All that `aefs evaluate` finds beyond its first line, and that as tables."""

from collections.abc import Callable, Iterable

import pyarrow as pa
from msgspec import Struct
from tqdm import tqdm

from aefs_rec.diagnosis.groups import Group, by_column, calibration_curve
from aefs_rec.diagnosis.importance import Absence, Permuter, RowSample
from aefs_rec.features.block import Block
from aefs_rec.features.cells import whole
from aefs_rec.features.encoder import Encoder
from aefs_rec.metrics import ScoredRows, join
from aefs_rec.serving.scorer import Scores
from aefs_rec.text import columns, paragraph, printable

NAME_WIDTH = 44


class Importance(Struct, frozen=True):
    rows: int
    fields: dict[str, Absence]
    """The most important first."""


class Breakdown(Struct, frozen=True):
    column: str
    groups: list[Group]


class Diagnosis(Struct, omit_defaults=True):
    calibration_curve: list[Group]
    importance: Importance | None = None
    by: Breakdown | None = None

    def text(self) -> str:
        parts = [_importance_text(self.importance)] if self.importance else []
        if self.by:
            parts.append(_groups_text(self.by.column, self.by.groups))
        return "\n\n".join([*parts, _groups_text("Score", self.calibration_curve, ranking=False)])


def diagnose(
    score: Callable[[Block], Scores],
    encoder: Encoder,
    rows: Iterable[tuple[Block, pa.Table]],
    importance_rows: int | None,
    groups: int | None,
) -> tuple[ScoredRows, Diagnosis]:
    """`rows` are labelled blocks, each with any column to group by. They are read once."""
    sample, parts, kept = RowSample(importance_rows or 0), [], []
    for block, table in rows:
        scores = score(sample.add(block) if importance_rows else block)
        parts.append(ScoredRows.of(block, scores.logits, scores.mask, scores.others))
        kept.append(table)
    scored = join(parts)
    found = Diagnosis(calibration_curve(scored))
    for name in kept[0].column_names:
        pieces = [whole(table[name]) for table in kept]
        found.by = Breakdown(name, by_column(scored, name, pieces, encoder.recipe, groups))
    if importance_rows:
        permuter = Permuter(score, encoder.schema, chosen := sample.rows())
        names = tqdm(encoder.schema.names, unit="field", leave=False, disable=None, delay=1)
        ranked = sorted(((n, permuter.without([n])) for n in names), key=lambda p: -p[1].logloss)
        found.importance = Importance(len(chosen), dict(ranked))
    return scored, found


def shortened(name: str) -> str:
    return name if len(name) <= NAME_WIDTH else f"{name[: NAME_WIDTH - 1]}…"


def _figure(value: float | None, form: str = ".4f") -> str:
    return "-" if value is None else format(value, form)


def _importance_text(importance: Importance) -> str:
    rows = (
        (shortened(name), f"{one.logloss:+.5f}", f"{one.margin:.5f}", _figure(one.auc, "+.4f"))
        for name, one in importance.fields.items()
    )
    note = (
        f"Each of {importance.rows:,} rows took the field from another row. A model trained "
        "without the field usually loses less, and much less if other fields tell the same."
    )
    header = ["Without", "Log loss added", "± (95%)", "AUC lost"]
    return f"{columns(header, rows)}\n{paragraph(note)}"


def _groups_text(title: str, groups: list[Group], ranking: bool = True) -> str:
    header = [printable(shortened(title)), "Rows", "Predicted", "True", "95% interval"]
    header += ["AUC", "Log loss"] * ranking

    def row(one: Group) -> list[str]:
        rates = (
            _figure(one.predicted),
            _figure(one.rate),
            "{:.4f}-{:.4f}".format(*one.rate_interval),
        )
        quality = [_figure(one.auc), _figure(one.logloss)] * ranking
        return [shortened(one.value), f"{one.rows:,}", *rates, *quality]

    return columns(header, map(row, groups))
