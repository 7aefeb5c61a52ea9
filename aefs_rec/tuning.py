"""A search for better settings with Optuna, judged on validation rows alone.

`trials.json` is the search's whole state. Each trial's values follow from the trials before it, so
a resumed search goes on as an unbroken one would, from within the trial that was cut.
"""

import logging
import sys
import time
import zlib
from collections.abc import Collection, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any, Literal

import msgspec
import optuna
from filelock import FileLock, Timeout
from optuna.distributions import BaseDistribution, CategoricalDistribution, FloatDistribution
from optuna.trial import TrialState, create_trial
from tqdm import tqdm

from aefs_rec.config.run import Config, Settings
from aefs_rec.data.files import check_not_input
from aefs_rec.data.prepared import Prepared
from aefs_rec.distributed.process import own_cores
from aefs_rec.distributed.world import World, join_world
from aefs_rec.errors import UserError
from aefs_rec.features.block import Block
from aefs_rec.storage import SCRATCH, remove, write_json, write_whole
from aefs_rec.training.job import data_of_run, resolve_in, train_on
from aefs_rec.training.progress import Bar, Progress, Validation
from aefs_rec.training.recipe import adapt
from aefs_rec.training.run_folder import LOCK_SECONDS, MAY_CHANGE, changes

logger = logging.getLogger(__name__)

RANDOM_TRIALS = 6
"""Optuna's sampler models the results only after these."""
UNPRUNED_TRIALS, UNPRUNED_EPOCHS = 4, 3
"""Strong regularisation loses the first epochs, and often wins after them."""
HIDDEN = ("128 64", "256 128", "512 256")
RECIPE = ("batch_size", "learning_rate", "rate_decay", "table_learning_rate", "table_shrinkage")
LARGER = {"model.dim": 64, "model.hidden": HIDDEN[1], "model.dropout": 0.2}
Values = dict[str, Any]
"""By `section.key`."""


def search_space(start: Config) -> dict[str, BaseDistribution]:
    """Around the recipe that the run would have chosen for itself."""
    rate, batch = start.train.table_rate, start.train.batch_size
    assert batch is not None
    space: dict[str, BaseDistribution] = {
        "model.dim": CategoricalDistribution([16, 32, 64, 128]),
        "model.hidden": CategoricalDistribution(HIDDEN),
        "model.dropout": FloatDistribution(0.0, 0.5, step=0.1),
        "train.batch_size": CategoricalDistribution([batch, 2 * batch]),
        "train.epochs": CategoricalDistribution([20]),
        "train.learning_rate": FloatDistribution(3e-4, 3e-3, log=True),
        "train.rate_decay": FloatDistribution(0.5, 1.0, step=0.05),
        "train.table_learning_rate": FloatDistribution(rate / 2, rate * 2, log=True),
    }
    if start.train.table_optimizer == "rowwise-adagrad":
        usual = start.train.table_shrinkage or 1.0
        space["train.table_shrinkage"] = FloatDistribution(usual / 4, usual * 4, log=True)
    return space


class Trial(msgspec.Struct):
    values: Values
    """What it changed. The first trial changes nothing."""
    state: Literal["complete", "pruned", "failed"] = "complete"
    curve: list[float] = []
    """The validation metric, in the order of the validations."""
    seconds: float = 0.0
    error: str | None = None


class Search(msgspec.Struct):
    given: Config
    data_fingerprint: str
    start: Config
    """`given`, with the recipe that it leaves open."""
    trials: list[Trial] = []

    @property
    def metric(self) -> str:
        return self.start.train.metric or "logloss"

    def score(self, trial: Trial) -> float:
        return (max if self.metric == "auc" else min)(trial.curve)

    @property
    def best(self) -> int:
        """Of equals, the earliest. A pruned trial counts, since training it on loses nothing."""
        sign = -1 if self.metric == "auc" else 1
        scored = (at for at, trial in enumerate(self.trials) if trial.state != "failed")
        return min(scored, key=lambda at: sign * self.score(self.trials[at]))

    def config(self, values: Values) -> Config:
        settings: Settings = {"model": {}, "train": {}}
        for name, value in values.items():
            section, key = name.split(".")
            settings[section][key] = list(map(int, value.split())) if key == "hidden" else value
        return self.start.updated(settings)

    def ask(self, space: dict[str, BaseDistribution]) -> optuna.Trial:
        """The next trial, of a study that is told all earlier ones."""
        train, number = self.start.train, len(self.trials)
        study = optuna.create_study(
            direction="maximize" if self.metric == "auc" else "minimize",
            sampler=optuna.samplers.TPESampler(
                n_startup_trials=RANDOM_TRIALS, seed=(train.seed * 1000 + number) % 2**32
            ),
            pruner=optuna.pruners.MedianPruner(
                UNPRUNED_TRIALS, UNPRUNED_EPOCHS * train.validations_per_epoch
            ),
        )
        for trial in self.trials:
            if trial.state != "failed":
                values = {name: one for name, one in trial.values.items() if name in space}
                told = create_trial(
                    state=TrialState[trial.state.upper()],
                    value=self.score(trial),
                    params=values,
                    distributions={name: space[name] for name in values},
                    intermediate_values=dict(enumerate(trial.curve, 1)),
                )
                study.add_trial(told)
        if number == 1:  # more capacity and dropout, at the recipe's own rates, often wins
            usual = {f"train.{key}": getattr(train, key) for key in RECIPE if getattr(train, key)}
            study.enqueue_trial(
                {name: one for name, one in (usual | LARGER).items() if name in space}
            )
        return study.ask(space if number else {})


class WithoutTestRows(Prepared):
    """A run closes by measuring its test rows. Here those are the validation rows again."""

    shows_test_rows = False

    def __init__(self, whole: Prepared) -> None:
        vars(self).update(vars(whole))
        self.rows, self.assumptions = whole.rows | {"test": whole.rows["valid"]}, []

    def batches(self, split: str, *arguments: Any, **options: Any) -> Iterator[Block]:
        return super().batches("valid" if split == "test" else split, *arguments, **options)


def tune(
    config: Config,
    out: Path,
    trials: int,
    minutes: float | None = None,
    fixed: Collection[str] = (),
) -> Search:
    """Run, or resume, the search in `out`, on whatever ranks were started."""
    optuna.logging.set_verbosity(optuna.logging.ERROR)
    with join_world(config.train.device, config.train.timeout) as world, ExitStack() as stack:
        whole = world.patiently(lambda: data_of_run(config, None))
        whole.require_held_out()
        for line in whole.assumptions:
            logger.info("%s", line)
        stack.enter_context(own_cores(world))
        data, file = WithoutTestRows(whole), out / "trials.json"
        world.on_first(lambda: stack.enter_context(_held(out, config)))
        if not (search := world.on_first(lambda: _stored(file, config, data))):
            start = adapt(resolve_in(out, config, data, world), data, world)
            search = Search(config, data.fingerprint, start)
        space = _open_space(search, fixed)
        bar = stack.enter_context(_quiet_runs_under_a_bar(world, len(search.trials), trials))
        while True:
            world.on_first(lambda: _save(search, out))
            left = 60 * (minutes or float("inf")) - sum(one.seconds for one in search.trials)
            if len(search.trials) >= trials or left <= 0:
                return search
            search.trials.append(_run_trial(world, search, space, data, out, left, bar))
            bar.update()
            bar.clear()
            logger.info("%s", _line(search, trials))


def _open_space(search: Search, fixed: Collection[str]) -> dict[str, BaseDistribution]:
    """Without the settings that the user has changed from their defaults, or named."""
    space, given, default = search_space(search.start), search.given.settings(), Config().settings()
    names = {name.replace("-", "_") for name in fixed}
    if unknown := names - space.keys():
        raise UserError(f"--fixed names {min(unknown)}. The search varies {', '.join(space)}.")
    if search.given.train.warm_start:  # the network's shape is the earlier run's
        names |= {"model.dim", "model.hidden"}
    for section in ("model", "train"):
        changed = (key for key, one in given[section].items() if one != default[section].get(key))
        names |= {f"{section}.{key}" for key in changed}
    if not space.keys() - names - {"train.epochs"}:
        raise UserError(f"Nothing is left to tune. Leave open some of {', '.join(space)}.")
    return {name: one for name, one in space.items() if name not in names}


class _Pruned(Exception):
    """Raised on all ranks at the same validation."""


def _run_trial(
    world: World,
    search: Search,
    space: dict[str, BaseDistribution],
    data: Prepared,
    out: Path,
    seconds_left: float,
    bar: tqdm,
) -> Trial:
    asked, started = search.ask(space), time.monotonic()
    trial = Trial(world.on_first(lambda: {name: _rounded(asked, name) for name in asked.params}))

    def curve(validations: list[Validation]) -> list[float]:
        figures = (getattr(one.valid, search.metric) for one in validations)
        return [0.5 if one is None else one for one in figures]  # rows of one class have no AUC

    def hopeless() -> bool:
        asked.report(trial.curve[-1], len(trial.curve))
        return asked.should_prune() or time.monotonic() - started > seconds_left

    def judge(progress: Progress) -> None:
        trial.curve = curve(progress.validations)
        bar.set_postfix_str(f"step {progress.step:,}, {search.metric} {trial.curve[-1]:.4f}")
        if len(search.trials) > 0 and world.on_first(hopeless):
            raise _Pruned

    try:
        # With another --fixed, the trial that was cut is another run.
        run = out / f"trial-{len(search.trials)}-{zlib.crc32(repr(trial.values).encode()):08x}"
        metrics = train_on(world, search.config(trial.values), data, run, judge)
        trial.curve = curve(msgspec.convert(metrics["validations"], list[Validation]))
    except _Pruned:
        trial.state = "pruned"
    except UserError as error:  # as when it diverges, or its tables do not fit
        if not search.trials:
            raise
        trial.state, trial.error = "failed", str(error)
    trial.seconds = world.on_first(lambda: time.monotonic() - started)
    return trial


def _rounded(asked: optuna.Trial, name: str) -> Any:
    """To what a person would type, and still within its range."""
    value, span = asked.params[name], asked.distributions[name]
    if not isinstance(span, FloatDistribution):
        return value
    return min(max(float(f"{value:.2g}"), span.low), span.high)


def _line(search: Search, trials: int) -> str:
    done, trial, best = len(search.trials), search.trials[-1], search.trials[search.best]
    meter = tqdm.format_meter(done, trials, 0, bar_format="|{bar:12}| trial {n}/{total}")
    result = trial.error or f"{search.metric} {search.score(trial):.4f}"
    return (
        f"{meter}  {trial.state}: {result} in {trial.seconds:.0f} s; "
        f"best {search.score(best):.4f}  {flags_of(trial.values) or '(as given)'}"
    )


def flags_of(values: Values) -> str:
    return " ".join(f"--{name.replace('_', '-')} {value}" for name, value in values.items())


@contextmanager
def _quiet_runs_under_a_bar(world: World, done: int, trials: int) -> Iterator[tqdm]:
    runs = logging.getLogger("aefs_rec.training")
    level, hidden = runs.level, world.rank > 0 or not sys.stderr.isatty()
    runs.setLevel(max(logging.WARNING, runs.getEffectiveLevel()))
    try:
        with Bar(total=trials, initial=done, unit="trial", leave=False, disable=hidden) as bar:
            yield bar
    finally:
        runs.setLevel(level)


@contextmanager
def _held(out: Path, config: Config) -> Iterator[None]:
    """Refuse a folder that has another use, and keep other jobs out of this one."""
    names = {path.name for path in out.glob("*") if not path.name.startswith(SCRATCH)}
    if names - {".lock"} and "trials.json" not in names:
        raise UserError(f"{out} holds files, but no search. Choose another --out.")
    check_not_input(out, *config.data.locations)
    try:
        out.mkdir(parents=True, exist_ok=True)
        held = FileLock(out / ".lock", timeout=LOCK_SECONDS).acquire()
    except Timeout:
        raise UserError(
            f"Another job is writing {out}. Stop it, or choose another --out."
        ) from None
    except OSError as error:
        raise UserError(f"Cannot use {out} as the search's folder: {error}") from None
    with held:
        yield


def _stored(file: Path, config: Config, data: Prepared) -> Search | None:
    if not file.exists():
        return None
    try:
        search = msgspec.json.decode(file.read_bytes(), type=Search)
    except (OSError, msgspec.DecodeError) as error:
        raise UserError(f"Cannot read {file}: {error}. Choose another --out.") from None
    before, now = search.given.settings(), config.settings()
    # Trials that stop by other rules cannot be compared.
    free = MAY_CHANGE - {"epochs", "max_steps", "patience"}
    lines = changes(before, now, "model") + changes(before, now, "train", free)
    if search.data_fingerprint != data.fingerprint:
        lines += changes(before, now, "data", {"cache"}) or ["its data files had other rows"]
    if lines:
        raise UserError(
            f"{file.parent} holds another search: {'; '.join(lines)}. Choose another --out."
        )
    machinery = {key: one for key, one in now["train"].items() if key in free}
    start = msgspec.structs.replace(search.start, data=config.data)
    search.start = start.updated({"train": machinery})
    return search


def _save(search: Search, out: Path) -> None:
    """A finished trial's run is deleted: each holds whole tables."""
    write_json(out / "trials.json", search)
    if search.trials:
        best = search.config(search.trials[search.best].values)
        write_whole(out / "best.toml", best.to_toml().encode())
        for run in out.glob(f"trial-{len(search.trials) - 1}-*"):
            remove(run)
