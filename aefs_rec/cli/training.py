"""`aefs init`, `prepare` and `train`, and the lines that close a run."""

import logging
import tomllib
from contextlib import ExitStack
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Annotated, Any

import msgspec
import tyro
from msgspec.structs import replace

from aefs_rec.cli.flags import ConfigFlags, parse, parse_with_config
from aefs_rec.cli.main import is_first_rank
from aefs_rec.compatibility import check_installation
from aefs_rec.config.data import DataConfig, Format
from aefs_rec.config.model import ModelConfig
from aefs_rec.config.run import Config
from aefs_rec.distributed.process import own_cores
from aefs_rec.text import printable, rates_text, size_text, titled

logger = logging.getLogger(__name__)
TRIED_BYTES = 2**25


class InitFlags(msgspec.Struct):
    """Print a commented config, drafted from the data."""

    path: Annotated[str, tyro.conf.Positional, tyro.conf.arg(metavar="DATA")]
    """File, folder or glob."""
    label: Annotated[str | tuple[str, ...] | None, tyro.conf.arg(metavar="COLUMN [COLUMN ...]")] = (
        None
    )
    """Label column of a CSV or Parquet file. Several are several tasks."""
    format: Format | None = None
    """CSV and Parquet follow from the extension."""
    data: tyro.conf.FlagConversionOff[DataConfig] = DataConfig()


def init_command(arguments: list[str]) -> None:
    flags = parse("init", InitFlags, arguments)
    from aefs_rec.data.infer_config import draft_config

    label, format = flags.label or flags.data.label, flags.format or flags.data.format
    data = replace(flags.data, path=flags.path, label=label, format=format)
    drafted = draft_config(Config(data).updated({}, "flags").data)
    _try_preparing(Config().updated(tomllib.loads(drafted)).data)
    print(drafted, end="")


def _try_preparing(data: DataConfig) -> None:
    """Refuses now what training would, if the input is small enough for that to be quick."""
    from aefs_rec.data.files import find_files
    from aefs_rec.data.prepare import prepare

    if sum(file.size for one in data.locations for file in find_files(one)) > TRIED_BYTES:
        return
    with TemporaryDirectory() as cache, ExitStack() as stack:
        stack.callback((package := logging.getLogger("aefs_rec")).setLevel, package.level)
        package.setLevel(logging.WARNING)
        prepare(replace(data, cache=cache))


class TrainFlags(ConfigFlags, kw_only=True):
    """Train a model, or resume its run."""

    out: Path | None = None
    """The run folder. The same command resumes the run in it. Without it, a new one in runs/."""


def train_command(arguments: list[str]) -> None:
    flags = parse_with_config("train", TrainFlags, arguments)
    check_installation()
    from aefs_rec.training.job import run_job

    metrics = run_job(flags.settings, flags.out, own_cores, flags.config)
    if is_first_rank():
        print(run_summary(metrics, flags.settings.model), flush=True)
        for split, rows in (("valid", "the validation"), ("test", "the test")):
            name_jumps(metrics["unknown"][split], rows)


class PrepareFlags(TrainFlags, kw_only=True):
    """Only prepare the data, so that `aefs train` with the same flags starts at once."""

    cluster: Annotated[str | None, tyro.conf.arg(metavar="ADDRESS")] = None
    """A Dask scheduler, whose workers see the input and data.cache. Without it, this host."""


def prepare_command(arguments: list[str]) -> None:
    flags = parse_with_config("prepare", PrepareFlags, arguments)
    check_installation()
    from aefs_rec.training.job import data_of_run

    data = data_of_run(flags.settings, flags.out, flags.cluster)
    for line in data.assumptions:
        logger.info("%s", line)
    lines = {
        "Rows": ", ".join(f"{rows:,} {split}" for split, rows in data.rows.items()),
        "Tables": f"{data.schema.total_rows:,} rows for {len(data.schema)} fields",
        "Folder": str(data.folder),
    }
    print(titled(lines), *(titled({"Warning": one}) for one in data.warnings), sep="\n")


QUALITY_NAMES = {
    "auc": "AUC",
    "logloss": "log loss",
    "normalized_entropy": "normalised entropy",
    "calibration": "predicted/true rate",
    "user_auc": "per-user AUC",
}


def quality_line(quality: dict[str, Any]) -> str:
    known = [
        (name, quality[key]) for key, name in QUALITY_NAMES.items() if quality[key] is not None
    ]
    line = ", ".join(f"{name} {value:.4f}" for name, value in known)
    line += f" on {quality['rows']:,} rows"
    return line if quality["auc"] is not None else f"{line}; no AUC, since all have one label"


def task_lines(quality: dict[str, Any]) -> dict[str, str]:
    tasks = quality.get("tasks", {}).items()
    return {
        f"Task {at}": f"{printable(name)}: {quality_line(one)}"
        for at, (name, one) in enumerate(tasks, 1)
    }


def unknown_text(unknown: dict[str, Any]) -> str:
    listed = ", ".join(
        f"{name}\N{NBSP}{one['rate']:.0%}"
        + ("" if one["training"] is None else f"\N{NBSP}({one['training']:.0%})")
        for name, one in unknown.items()
        if max(one["rate"], one["training"] or 0) >= 0.005
    )
    otherwise = "under 0.5% in each field" if unknown else "all fields are hashed"
    return f"rows without a known value (and training's): {listed or otherwise}"


def name_jumps(unknown: dict[str, Any], rows: str) -> None:
    for name, one in unknown.items():
        if one["jumped"]:
            logger.warning(
                f"The field '{printable(name)}' is unknown in {one['rate']:.0%} of {rows} rows, "
                f"and in {one['training']:.0%} of training's: its values are new, or spelt "
                "another way."
            )


def start_lines(metrics: dict[str, Any]) -> dict[str, str]:
    start, earlier = metrics["start"], printable(metrics["ancestors"][-1]["run"])
    lines = {}
    if start["new"]:
        lines["Before"] = f"{earlier} on the new rows: {quality_line(start['new'])}"
    known = {name: one["distance"] for name, one in start["drift"].items() if one["distance"]}
    if known:
        most = sorted(known, key=known.__getitem__, reverse=True)[:8]
        moved = ", ".join(f"{printable(name)}\N{NBSP}{known[name]:.0%}" for name in most)
        lines["Drift"] = f"share of the known values that moved, most first: {moved}"
    if change := start["logloss_change"]:
        lines["Change"] = (
            f"{change['mean']:+.4f} ± {change['margin']:.4f} in test log loss, from "
            f"{start['test']['logloss']:.4f} for {earlier}"
        )
    return lines


def run_summary(metrics: dict[str, Any], model: ModelConfig) -> str:
    from aefs_rec.diagnosis.closing import closing_lines

    cost, data, rates = metrics["cost"], metrics["data"], metrics["selection"]["rates"]
    held = sum(rank["weights"] + rank["optimizer"] for rank in metrics["memory"])
    read, every = cost["main_rows_per_step"], cost["all_rows_per_step"]
    lines = {
        "Test": quality_line(metrics["test"]),
        **task_lines(metrics["test"]),
        "Tables": (
            f"{size_text(held)} with their optimizer's state, {cost['table_memory']:.0%} of what "
            "the method none holds"
        ),
        "Rows": (
            f"a step reads {read:,.0f} main rows, {read / max(every, 1):.0%} of none's {every:,.0f}"
        ),
        "Lookups": (
            f"{cost['main_lookups_per_sample']:.1f} of {len(rates)} fields a sample in the main "
            f"tables (ΔEL {cost['delta_el']:.1%}, ΔPaE {cost['delta_pae']:.1%})"
        ),
        "Speed": (
            f"{metrics['samples_per_second']:,.0f} samples/s on {metrics['world_size']} "
            f"{metrics['device']} rank(s); {metrics['steps']:,} steps, "
            f"best at step {metrics['best_step']:,}"
        ),
    }
    if metrics.get("start"):
        lines = start_lines(metrics) | lines
        if not data["rows"]["test"]:
            lines["Test"] = "no rows were held out: tomorrow's warm start will measure this model"
    if metrics["world_size"] > 1:
        lines["Rows"] += f"; {size_text(cost['bytes_per_step'])} a step between ranks"
    if data["synthetic"]:
        lines["Data"] = f"synthetic; the best possible test AUC is {data['best_possible_auc']:.4f}"
    if cost["delta_el"] > 0:
        lines["Selected"] = rates_text(rates)
    lines |= closing_lines(metrics, model.method)
    if shift := metrics["shift"]:
        lines["Shift"] = (
            f"{shift['applied']:+.3f} on every logit, shrunk from the {shift['fitted']:+.3f} ± "
            f"{shift['error']:.3f} that calibrates the validation rows"
        )
    lines |= {"Unknown": f"test {unknown_text(metrics['unknown']['test'])}", "Run": metrics["run"]}
    return "\n".join([titled(lines), *(titled({"Warning": one}) for one in metrics["warnings"])])
