"""The commands that take a model: `aefs evaluate`, `predict`, `recommend` and `export`."""

import logging
from collections import Counter, deque
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Annotated, Any

import msgspec
import tyro

from aefs_rec.cli.flags import parse
from aefs_rec.cli.main import is_first_rank
from aefs_rec.cli.training import name_jumps, quality_line, task_lines, unknown_text
from aefs_rec.compatibility import check_installation
from aefs_rec.config.commands import ExportOptions
from aefs_rec.config.data import Format
from aefs_rec.errors import UserError
from aefs_rec.text import printable, titled

logger = logging.getLogger(__name__)

MOST_GROUPS = 10_000
Backbones = Annotated[tuple[str, ...], tyro.conf.arg(name="model.backbone", metavar="CLASS")]


class ModelFlags(msgspec.Struct, kw_only=True):
    model: Annotated[Path, tyro.conf.Positional, tyro.conf.arg(metavar="MODEL")]
    """A run folder or a bundle."""
    backbones: Backbones = ()
    """Your own backbone, as it was named for training. No other class is imported."""


class ReadingFlags(ModelFlags, kw_only=True):
    format: Format | None = None
    """Without it, the extension's or else the training data's."""
    encoding: str | None = None
    """Of text files. Without it, UTF-8."""

    @property
    def reading(self) -> dict[str, Any]:
        return {"format": self.format, "encoding": self.encoding}


class ScoringFlags(ReadingFlags, kw_only=True):
    data: Annotated[str, tyro.conf.Positional, tyro.conf.arg(metavar="DATA")]
    """File, folder or glob."""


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
def open_model(flags: ModelFlags, sharded: bool = True, catalogue: bool = False) -> Iterator[Any]:
    """A `Predictor`, which needs no TorchRec, or a run `sharded` over the job's ranks."""
    from aefs_rec.serving.bundle import is_bundle
    from aefs_rec.serving.predictor import Predictor

    if is_bundle(flags.model):
        yield Predictor(flags.model, backbone=flags.backbones)
        return
    check_run(flags.model)
    from aefs_rec.export.bundling import predictor_of_run
    from aefs_rec.training.evaluate import open_run

    if sharded:
        with open_run(flags.model, flags.backbones) as run:
            yield run
    else:
        yield predictor_of_run(flags.model, flags.backbones, catalogue)


def shared_files(model: Any, flags: ScoringFlags, counter: Any) -> Any:
    """None unless the model is a run on several ranks."""
    if not hasattr(model, "pipeline") or model.pipeline.world.size == 1:
        return None
    from aefs_rec.training.shared_files import SharedFiles

    return SharedFiles(model, flags.data, counter, **flags.reading)


class EvaluateFlags(ScoringFlags, kw_only=True):
    """Measure a model on labelled rows."""

    importance: bool = False
    """Add the loss that each field's absence adds."""
    importance_rows: int = 100_000
    """Importance is measured on a random sample of this many rows."""
    by: Annotated[str | None, tyro.conf.arg(metavar="COLUMN")] = None
    """Add the metrics for each value of this column of the file."""
    groups: int | None = None
    """The most values or ranges of that column. Without it, 50 values or 10 ranges."""
    calibration: bool = False
    """Add the calibration curve, as --importance, --by and --plot do too."""
    plot: Annotated[Path | None, tyro.conf.arg(metavar="FILE")] = None
    """Draw these into a .png, .svg or .pdf file."""
    top: int | None = None
    """Measure recall and NDCG at this k instead. Without it, 10 for a model of positives only."""
    json: bool = False
    """Print JSON."""

    def check(self) -> None:
        if self.top is not None and self.top < 1:
            raise UserError("--top must be at least 1.")
        if self.importance_rows < 2:
            raise UserError("--importance-rows must be at least 2.")
        if self.groups is not None and not (self.by and 1 <= self.groups <= MOST_GROUPS):
            raise UserError(f"--groups needs --by, and runs from 1 to {MOST_GROUPS:,}.")
        if self.plot and self.plot.suffix.lower() not in (".png", ".svg", ".pdf"):
            raise UserError(f"--plot must end in .png, .svg or .pdf, and {self.plot} does not.")


def _samples_negatives(model: Path) -> bool:
    """Whatever is wrong with the folder, opening it will say."""
    with suppress(OSError, StopIteration, LookupError, TypeError, msgspec.DecodeError):
        file = next(filter(Path.exists, (model / "encoder.json", model / "encoder/encoder.json")))
        return bool(msgspec.json.decode(file.read_bytes())["recipe"]["negatives"])
    return False


def evaluate_ranking(flags: EvaluateFlags) -> None:
    from aefs_rec.data.source import read_pairs
    from aefs_rec.diagnosis.ranking import TOP, measure_ranking

    if flags.importance or flags.by or flags.calibration or flags.plot:
        raise UserError(
            "Recall and NDCG come without --importance, --by, --calibration and --plot."
        )
    if not is_first_rank():
        return
    with open_model(flags, sharded=False, catalogue=True) as predictor:
        recommender = predictor.recommender
    columns = recommender.catalogue.users.column, recommender.catalogue.items.column
    users, items = read_pairs(flags.data, predictor.encoder.recipe, columns, **flags.reading)
    if not (ranking := measure_ranking(recommender, users, items, flags.top or TOP, len(users))):
        raise UserError(
            f"{flags.data} has no positive row of a known user with an item new to them."
        )
    print(msgspec.json.encode({"ranking": ranking}).decode() if flags.json else ranking)


def evaluate_command(arguments: list[str]) -> None:
    flags = parse("evaluate", EvaluateFlags, arguments)
    flags.check()
    from aefs_rec.data.files import check_not_input
    from aefs_rec.data.source import encode_and_keep
    from aefs_rec.diagnosis.report import diagnose
    from aefs_rec.health import UnknownCounter

    if flags.top or _samples_negatives(flags.model):
        evaluate_ranking(flags)
        return
    if flags.plot:
        check_not_input(flags.plot, flags.data)
    with open_model(flags) as model:
        counter, keep = UnknownCounter(model.encoder), [flags.by] if flags.by else []
        read = encode_and_keep(flags.data, model.encoder, keep, True, **flags.reading)
        rows, found = ((counter.count(block), kept) for block, kept in read), None
        if flags.importance or flags.by or flags.calibration or flags.plot:
            sampled = flags.importance_rows if flags.importance else None
            scored, found = diagnose(model.scorer.score, model.encoder, rows, sampled, flags.groups)
            schema = model.encoder.schema
            quality, selection = scored.quality(tasks=schema.tasks), scored.selection(schema.names)
        elif shared := shared_files(model, flags, counter):
            quality, selection = shared.evaluate()
        else:
            quality, selection = model.scorer.evaluate(block for block, _ in rows)
    if not is_first_rank():
        return
    figures, unknown = msgspec.to_builtins(quality), counter.against(model.unknown)
    if flags.json:
        figures |= {"selection": selection, "unknown": unknown} | msgspec.to_builtins(found or {})
        print(msgspec.json.encode(figures).decode())
    else:
        print(quality_line(figures))
        print(titled(task_lines(figures) | {"Unknown": unknown_text(unknown)}))
        print(f"\n{found.text()}\n" if found else "", end="")
    name_jumps(unknown, "these")
    if found and flags.plot:
        from aefs_rec.diagnosis.plot import plot

        plot(found, quality, flags.plot)


class PredictFlags(ScoringFlags, kw_only=True):
    """Write a column `score`: one click rate for each row, in order. Tasks add `score_NAME`."""

    out: Path
    """A .parquet or .csv file."""
    keep: tuple[str, ...] = ()
    """Columns to copy from the input, such as ids."""
    explain: bool = False
    """Add the columns `fields` and `weights`: what each row selected. Also its sequences' items."""


def predict_command(arguments: list[str]) -> None:
    flags = parse("predict", PredictFlags, arguments)
    from aefs_rec.data.scores import check_destination, check_not_labelled, write_scores
    from aefs_rec.data.source import encode_and_keep
    from aefs_rec.health import UnknownCounter

    check_destination(flags.out, flags.model, flags.data)
    if flags.explain and not is_first_rank():
        return
    with open_model(flags, sharded=not flags.explain) as model:
        check_not_labelled(flags.out, model.encoder)
        counter, schema = UnknownCounter(model.encoder), model.encoder.schema
        score = partial(model.scorer.score, explain=True) if flags.explain else model.scorer.score
        recipe, keep = model.encoder.recipe, [*dict.fromkeys(flags.keep)]
        read = keep + recipe.sequence_columns * flags.explain

        def table(block: Any, kept: Any) -> Any:
            kept_alone = kept.select(range(len(keep)))
            sequences = recipe.sequences(kept) if flags.explain else {}
            return score(counter.count(block)).table(schema, kept_alone, sequences)

        rows = encode_and_keep(flags.data, model.encoder, read, False, **flags.reading)
        tables = (table(block, kept) for block, kept in rows if block)
        if shared := shared_files(model, flags, counter):
            tables = shared.predict(keep, flags.out)
        if not is_first_rank():
            deque(tables, maxlen=0)
            return
        print(f"Wrote {write_scores(tables, flags.out):,} scores to {flags.out}.")
    unknown = counter.against(model.unknown)
    print(titled({"Unknown": unknown_text(unknown)}))
    name_jumps(unknown, "these")


class RecommendFlags(ReadingFlags, kw_only=True):
    """List the best items for users, with their scores. A bundle is faster than a run folder."""

    user: str | None = None
    """One user's id."""
    users: Annotated[str | None, tyro.conf.arg(metavar="FILE")] = None
    """Rows with the model's user column. Other columns of the model replace the stored values."""
    candidates: Annotated[str | None, tyro.conf.arg(metavar="FILE")] = None
    """Rows with the model's item column: the items to rank. With the user column, each user's."""
    out: Annotated[Path | None, tyro.conf.arg(metavar="FILE")] = None
    """A .parquet or .csv file for the columns `user`, `rank`, `item` and `score`."""
    top: int = 10
    """How many items for each user."""
    features: Annotated[tuple[str, ...], tyro.conf.arg(metavar="COLUMN=VALUE ...")] = ()
    """Values in place of the stored ones, such as age=25."""
    task: Annotated[tuple[str, ...], tyro.conf.arg(metavar="LABEL[=WEIGHT] ...")] = ()
    """The task to rank by, or several with their weights in a blend. Without it, the first."""
    include_seen: bool = False
    """Also list the items of the user's training rows."""
    exact: bool = False
    """Score every item of a large catalogue, in place of a shortlist."""
    json: bool = False
    """Print JSON."""

    def check(self) -> None:
        if (self.user is None) == (self.users is None):
            raise UserError("Give either --user ID or --users FILE.")
        if self.users is not None and not self.out:
            raise UserError("--users needs --out, a .parquet or .csv file.")
        if self.out and self.json:
            raise UserError("--json prints one user's items: leave out either it or --out.")
        if odd := [feature for feature in self.features if "=" not in feature]:
            raise UserError(f"--features takes COLUMN=VALUE, and {odd[0]!r} has no '='.")

    def blend(self, tasks: list[str]) -> dict[str, float] | None:
        pairs = (
            one.rsplit("=", 1) if "=" in one and one not in tasks else (one, 1) for one in self.task
        )
        try:
            return {name: float(weight) for name, weight in pairs} or None
        except ValueError as error:
            raise UserError(f"--task takes LABEL or LABEL=WEIGHT: {error}.") from None


def recommend_command(arguments: list[str]) -> None:
    flags = parse("recommend", RecommendFlags, arguments)
    flags.check()
    if not is_first_rank():
        return
    from tqdm import tqdm

    from aefs_rec.data.scores import check_destination, check_not_labelled, write_scores
    from aefs_rec.data.source import map_listed
    from aefs_rec.serving.recommend import Candidates, Ranking
    from aefs_rec.serving.scorer import task_shares

    if flags.out:
        check_destination(flags.out, flags.model, flags.users, flags.candidates)
    with open_model(flags, sharded=False, catalogue=True) as predictor:
        shares = task_shares(predictor.tasks, flags.blend(predictor.tasks))
        recommender, among, counts = predictor.recommender.by(shares), None, Counter[str]()
    read: Any = partial(map_listed, columns=recommender.columns, **flags.reading)
    if flags.candidates is not None:
        among = Candidates.join(read(flags.candidates, recommender.candidates))
        if new := among.new_items:
            logger.warning(f"{new:,} of the candidates have no training rows, so no stored values.")
    features = dict(feature.split("=", 1) for feature in flags.features)
    ranking = Ranking(recommender, flags.top, features, flags.include_seen, among, flags.exact)

    def tables() -> Iterator[Any]:
        one = flags.users is None
        parts = [recommender.users([flags.user])] if one else read(flags.users, recommender.users)
        with tqdm(unit="item", unit_scale=True, leave=False, disable=None, delay=1) as bar:
            for users in parts:
                counts.update(users=len(users.places), new=int((users.places < 0).sum()))
                for table in ranking(users):
                    bar.update(len(table))
                    yield table

    if flags.out:
        check_not_labelled(flags.out, predictor.encoder)
        rows = write_scores(tables(), flags.out)
        print(f"Wrote {rows:,} items for {counts['users']:,} user(s) to {flags.out}.")
    else:
        rows = len(best := next(tables()).select(["item", "score"]).to_pylist())
        lines = (f"{printable(row['item'])}\t{row['score']:.6f}\n" for row in best)
        print(msgspec.json.encode(best).decode() + "\n" if flags.json else "".join(lines), end="")
    if flags.users is not None:
        if counts["new"]:
            logger.warning(f"{counts['new']:,} of the users have no training rows, and are new.")
        if rows < flags.top * counts["users"]:
            logger.warning("Some users have fewer than %d items left to recommend.", flags.top)
        return
    if counts["new"]:
        logger.warning("User %r has no training rows: these are for a new user.", flags.user)
    if rows < flags.top:
        logger.warning("There are only %d items to recommend.", rows)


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
    print(msgspec.json.encode(report).decode() if flags.json else report.text(flags.out))
