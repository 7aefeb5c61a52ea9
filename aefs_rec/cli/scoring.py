"""The commands that take a model: `aefs evaluate`, `predict`, `recommend` and `export`."""

import logging
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import msgspec
import tyro

from aefs_rec.cli.flags import parse
from aefs_rec.cli.main import is_first_rank
from aefs_rec.cli.training import name_jumps, quality_line, unknown_text
from aefs_rec.compatibility import check_installation
from aefs_rec.config.commands import ExportOptions
from aefs_rec.config.data import Format
from aefs_rec.errors import UserError
from aefs_rec.metrics import UnknownCounter
from aefs_rec.text import printable, size_text, titled

if TYPE_CHECKING:
    from aefs_rec.export.bundling import Report
    from aefs_rec.serving.predictor import Predictor, Score
    from aefs_rec.training.evaluate import TrainedRun

logger = logging.getLogger(__name__)

Backbones = Annotated[tuple[str, ...], tyro.conf.arg(name="model.backbone", metavar="CLASS")]


class ModelFlags(msgspec.Struct, kw_only=True):
    model: Annotated[Path, tyro.conf.Positional, tyro.conf.arg(metavar="MODEL")]
    """A run folder or a bundle."""
    backbones: Backbones = ()
    """Your own backbone, as it was named for training. No other class is imported."""


class ScoringFlags(ModelFlags, kw_only=True):
    data: Annotated[str, tyro.conf.Positional, tyro.conf.arg(metavar="DATA")]
    """File, folder or glob."""
    format: Format | None = None
    """Without it, the extension's or else the training data's."""
    encoding: str | None = None
    """Of text files. Without it, UTF-8."""


def check_run(path: Path, wanted: str = "a run folder or a bundle") -> None:
    """That `path` is a run, and that the libraries which open one are installed."""
    check_installation()
    from aefs_rec.serving.bundle import is_bundle
    from aefs_rec.training.run_folder import RunFolder

    if not path.is_dir():
        found = "it is a file" if path.exists() else "it does not exist"
    elif not RunFolder(path).is_run():
        found = "it is a bundle" if is_bundle(path) else "it holds no run.json"
    else:
        return
    raise UserError(f"{path} is not {wanted}: {found}.")


@contextmanager
def open_model(flags: ModelFlags) -> Iterator["Predictor | TrainedRun"]:
    """A run is sharded over the job's ranks. A bundle needs neither them nor TorchRec."""
    from aefs_rec.serving.bundle import is_bundle

    if is_bundle(flags.model):
        yield open_predictor(flags)
        return
    check_run(flags.model)
    from aefs_rec.training.evaluate import open_run
    from aefs_rec.training.run_folder import RunFolder

    with open_run(RunFolder(flags.model, flags.backbones)) as run:
        yield run


def open_predictor(flags: ModelFlags, catalogue: bool = False) -> "Predictor":
    from aefs_rec.serving.bundle import is_bundle
    from aefs_rec.serving.predictor import Predictor

    if is_bundle(flags.model):
        return Predictor(flags.model, backbone=flags.backbones)
    check_run(flags.model)
    from aefs_rec.export.bundling import predictor_of_run

    return predictor_of_run(flags.model, flags.backbones, catalogue)


class EvaluateFlags(ScoringFlags, kw_only=True):
    """Measure a model on labelled rows."""

    json: bool = False
    """Print JSON."""


def evaluate_command(arguments: list[str]) -> None:
    flags = parse("evaluate", EvaluateFlags, arguments)
    from aefs_rec.data.source import encode_files

    with open_model(flags) as model:
        counter = UnknownCounter(model.encoder)
        blocks = encode_files(
            flags.data, model.encoder, labelled=True, format=flags.format, encoding=flags.encoding
        )
        quality, selection = model.scorer.evaluate(counter.counted(blocks))
    if not is_first_rank():
        return
    figures, unknown = msgspec.to_builtins(quality), counter.against(model.unknown)
    if flags.json:
        print(msgspec.json.encode(figures | {"selection": selection, "unknown": unknown}).decode())
    else:
        print(f"{quality_line(figures)}\n{titled({'Unknown': unknown_text(unknown)})}")
    name_jumps(unknown, "these")


class PredictFlags(ScoringFlags, kw_only=True):
    """Write a column `score`: one click rate for each row, in order."""

    out: Path
    """A .parquet or .csv file."""
    keep: tuple[str, ...] = ()
    """Columns to copy from the input, such as ids."""
    explain: bool = False
    """Add the columns `fields` and `weights`: what each row selected."""


def predict_command(arguments: list[str]) -> None:
    flags = parse("predict", PredictFlags, arguments)
    from aefs_rec.data.scores import check_destination

    check_destination(flags.out, flags.data, flags.model)
    if not flags.explain:
        with open_model(flags) as model:
            _write_scores(flags, model, model.scorer.score)
    elif is_first_rank():
        predictor = open_predictor(flags)
        _write_scores(flags, predictor, partial(predictor.scorer.score, explain=True))


def _write_scores(flags: PredictFlags, model: "Predictor | TrainedRun", score: "Score") -> None:
    from aefs_rec.data.scores import write_scores
    from aefs_rec.serving.predictor import score_files

    if not is_first_rank():
        deque(
            score_files(score, model.encoder, flags.data, flags.format, (), flags.encoding),
            maxlen=0,
        )
        return
    counter, source = (
        UnknownCounter(model.encoder),
        (flags.data, flags.format, flags.keep, flags.encoding),
    )
    tables = score_files(lambda blocks: score(counter.counted(blocks)), model.encoder, *source)
    print(f"Wrote {write_scores(tables, flags.out):,} scores to {flags.out}.")
    unknown = counter.against(model.unknown)
    print(titled({"Unknown": unknown_text(unknown)}))
    name_jumps(unknown, "these")


class RecommendFlags(ModelFlags, kw_only=True):
    """List the best items for a user, with their scores. A bundle is faster than a run folder."""

    user: str
    """The user's id."""
    top: int = 10
    """How many items."""
    features: Annotated[tuple[str, ...], tyro.conf.arg(metavar="COLUMN=VALUE ...")] = ()
    """Values in place of the stored ones, such as age=25."""
    include_seen: bool = False
    """Also list the items of the user's training rows."""
    json: bool = False
    """Print JSON."""


def recommend_command(arguments: list[str]) -> None:
    flags = parse("recommend", RecommendFlags, arguments)
    if odd := [feature for feature in flags.features if "=" not in feature]:
        raise UserError(f"--features takes COLUMN=VALUE, and {odd[0]!r} has no '='.")
    if not is_first_rank():
        return
    predictor = open_predictor(flags, catalogue=True)
    features = dict(feature.split("=", 1) for feature in flags.features)
    best = predictor.recommend(
        flags.user, flags.top, features=features, include_seen=flags.include_seen
    ).to_pylist()
    if not predictor.knows(flags.user):
        logger.warning("User %r has no training rows: these are for a new user.", flags.user)
    if len(best) < flags.top:
        logger.warning("There are only %d items to recommend.", len(best))
    if flags.json:
        print(msgspec.json.encode(best).decode())
        return
    for row in best:
        print(f"{printable(row['item'])}\t{row['score']:.6f}")


class ExportFlags(ExportOptions, kw_only=True):
    """Write a run's best model as a bundle, which scores without TorchRec."""

    run: Annotated[Path, tyro.conf.Positional, tyro.conf.arg(metavar="RUN")]
    """A run folder."""
    out: Path
    """The bundle's folder. A bundle that is there is replaced."""
    backbones: Backbones = ()
    """Your own backbone, as it was named for training. No other class is imported."""
    json: bool = False
    """Print the report as JSON."""


def export_command(arguments: list[str]) -> None:
    flags = parse("export", ExportFlags, arguments, pairs=True)
    if not is_first_rank():
        return
    check_run(flags.run, "a run folder")
    from aefs_rec.export.bundling import export

    report = export(flags.run, flags.out, flags, flags.backbones)
    print(
        msgspec.json.encode(report).decode() if flags.json else _export_summary(report, flags.out)
    )


def _export_summary(report: "Report", out: Path) -> str:
    size = sum(table.bytes for table in report.tables.values())
    kept = "; ".join(
        f"{name} keeps {table.rows:,} of {report.total_rows:,} rows, in {table.dtype}"
        for name, table in report.tables.items()
    )
    lines = {
        "Bundle": f"{out}, {size_text(report.bytes)}",
        "Tables": (
            f"{size_text(size)}, {size / report.plain_table_bytes:.1%} of all main rows in "
            f"float32; {kept}"
        ),
        "Change": "not measured: name labelled rows with --data",
    }
    if change := report.change:
        before, after = change.trained_auc, change.exported_auc
        auc = (
            "" if before is None or after is None else f"AUC {after:.5f} ({after - before:+.5f}); "
        )
        lines["Change"] = (
            f"{auc}{change.flipped:.3%} of the selections flip; a score moves by at most "
            f"{change.largest_score_change:.2g}; on {change.rows:,} rows"
        )
    if catalogue := report.catalogue:
        lines["Catalogue"] = (
            f"{catalogue.users:,} users with their features and histories; "
            f"{catalogue.items:,} items with {', '.join(catalogue.item_fields)}"
        )
    return titled(lines)
