"""A whole run: epochs, validation, the best model, checkpoints and the closing figures."""

import logging
import math
import time
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from itertools import chain, count, islice, repeat
from typing import Any

import msgspec

from aefs_rec.config.training import TrainConfig
from aefs_rec.data.prepared import Prepared
from aefs_rec.diagnosis.closing import closing_figures
from aefs_rec.distributed.dense_optimizer import DenseOptimizer
from aefs_rec.distributed.planner import table_bytes
from aefs_rec.distributed.process import TERMINATED, on_sigterm
from aefs_rec.embedding.lookup import Batch
from aefs_rec.embedding.vectors import Vectors
from aefs_rec.features.block import Block
from aefs_rec.health import divergence_warnings, quality_warnings
from aefs_rec.metrics import Quality, Selection, paper_savings
from aefs_rec.selection.base import Choice, Clock, summed_log_loss
from aefs_rec.serving.scorer import SCORING_ROWS
from aefs_rec.storage import local_path
from aefs_rec.training.evaluate import (
    ShardedScorer,
    evaluate,
    held_out_unknown,
    validate,
    validation_imbalance,
)
from aefs_rec.training.lineage import Lineage
from aefs_rec.training.pipeline import Pipeline
from aefs_rec.training.progress import Monitor, Progress, measure_footprints, traced
from aefs_rec.training.run_folder import RunFolder
from aefs_rec.training.saving import Saver
from aefs_rec.training.warm_start import warm_start

logger = logging.getLogger(__name__)
SHRINKS_PER_EPOCH = 16
Watch = Callable[[Progress], None]
"""Called on all ranks after each validation. It can end the run by raising on all of them."""


class _Stop(Exception):
    """Raised on all ranks at the same point, after SIGTERM reached any of them."""


def _steps_per_epoch(data: Prepared, settings: TrainConfig) -> int:
    assert settings.batch_size is not None
    return math.ceil(data.rows["train"] / settings.batch_size)


def validation_batch(settings: TrainConfig, device: str, ranks: int) -> int:
    """No graph replays scoring, so a GPU needs more rows to be worth its launches."""
    return max(SCORING_ROWS * ranks, 0 if device == "cpu" else 4 * (settings.batch_size or 0))


def training_blocks(data: Prepared, pipeline: Pipeline, first_step: int) -> Iterator[Block]:
    """This rank's share of every batch from `first_step` on, epoch after epoch."""
    settings, world = pipeline.config.train, pipeline.world
    assert settings.batch_size is not None
    first_epoch, done = divmod(first_step, _steps_per_epoch(data, settings))
    for epoch in count(first_epoch):
        for block in data.batches(
            "train",
            settings.batch_size,
            rank=world.rank,
            world_size=world.size,
            shuffle_seed=settings.seed << 20 | epoch,
            start_row=done * settings.batch_size if epoch == first_epoch else 0,
            readers=pipeline.world.readers,
        ):
            # The optimizers' settings are for weights of about 1, whatever unit the user's are in.
            weights = None if block.weights is None else block.weights / data.mean_weight
            yield replace(block, weights=weights)


class Trainer:
    """Every rank runs the same trainer, and takes the same decisions."""

    def __init__(
        self, pipeline: Pipeline, data: Prepared, folder: RunFolder, watch: Watch | None = None
    ) -> None:
        self.pipeline, self.data, self.folder, self._watch = pipeline, data, folder, watch
        self.settings = settings = pipeline.config.train
        per_epoch = _steps_per_epoch(data, settings)
        self.last_step = min(settings.epochs * per_epoch, settings.max_steps or 2**63)
        identity = pipeline.world.on_first(folder.identity)
        pipeline.tables.is_initial &= not settings.warm_start
        self._saver = Saver(pipeline, folder)
        self.checkpoints, self.models = self._saver.checkpoints.saves, self._saver.models.saves
        self._imbalance = pipeline.world.on_first(lambda: validation_imbalance(data))
        self._unknown = pipeline.world.on_first(lambda: held_out_unknown(data, identity.unknown))
        self.progress = Progress(self.last_step, settings.metric or "logloss")
        self._saved_step: int | None = None
        self._saved_best: int | None = None
        alternates = pipeline.method.selector is not None
        self._alternation = Alternation(pipeline, data) if alternates else None
        pipeline.method.start_from(data.positive_rate, *data.other_rates)
        lineage = Lineage.of(folder)
        self._inherited = lineage.steps if lineage else 0
        self._resume()
        pipeline.method.clock = Clock(
            self.progress.step,
            per_epoch,
            self.progress.planned_steps,
            settings.seed,
            inherited=self._inherited,
        )

    def run(self) -> dict[str, Any]:
        """Train to the end, and return the metrics of the best model. SIGTERM saves and exits."""
        progress = self.progress
        with on_sigterm(lambda: setattr(self.pipeline, "stop_requested", True)), self._saver:
            try:
                with Monitor(self.folder, self.pipeline.world, progress, self.last_step) as monitor:
                    self._train(monitor)
                self._checkpoint(wait=True)
                assert progress.best is not None
                self.models.load(progress.best.step, self.pipeline.model_state())
                return self._metrics(
                    *evaluate(self.pipeline, self._blocks("test"), self._stop_if_asked)
                )
            except _Stop:
                self._checkpoint(wait=True)
                logger.warning("Stopped and saved at step %d. Run again to resume.", progress.step)
                raise SystemExit(TERMINATED) from None

    def _train(self, monitor: Monitor) -> None:
        progress = self.progress
        self._validate_if_due(monitor)  # a stop may have cut it short
        if self._finished():
            return
        self.pipeline.world.on_first(self.folder.reopen)
        self._set_rates(progress.step)
        blocks = training_blocks(self.data, self.pipeline, progress.step)
        steps = self.pipeline.train(
            islice(blocks, self.last_step - progress.step), self._needs_model
        )
        started = time.perf_counter()
        for step in traced(steps, self.settings.trace_steps, self.folder.path, self.pipeline):
            if self._alternation:
                self._alternation.after_step()
            self._follow_schedule(progress.step + 1)
            progress.add(step, time.perf_counter() - started)
            monitor.stepped(step)
            if step.stop_requests:
                raise _Stop
            self._validate_if_due(monitor)
            if self._finished():
                return
            if progress.step % self.settings.checkpoint_every == 0:
                self._checkpoint(wait=False)
            self._saver.raise_any_failure()
            started = time.perf_counter()

    def _finished(self) -> bool:
        progress = self.progress
        patience = self.settings.validations_to_wait
        return progress.step >= self.last_step or progress.out_of_patience(patience)

    def _follow_schedule(self, step: int) -> None:
        if strength := self._shrinkage_after(step):
            # Rows that only a controller reads have such small gradients that none would be left.
            for name in ("main", "aux") if self.pipeline.config.model.fills else ("main",):
                self.pipeline.tables.shrink(name, strength, self.settings.table_eps)
        if self._rates_change_after(step):
            self._set_rates(step)

    def _shrinkage_after(self, step: int) -> float:
        """None in the first epoch: its rows are all new, so there is nothing to overfit."""
        per_epoch = self.pipeline.method.clock.steps_per_epoch
        due = self._times_due(step, SHRINKS_PER_EPOCH) if step > per_epoch else 0
        return (self.settings.table_shrinkage or 0.0) * due / SHRINKS_PER_EPOCH

    def _rates_change_after(self, step: int) -> bool:
        return bool(self.settings.rate_decay and self._times_due(step, 1))

    def _set_rates(self, steps_done: int) -> None:
        epoch = steps_done // self.pipeline.method.clock.steps_per_epoch
        self.pipeline.scale_rates(self.settings.rate_scale(epoch))

    def _times_due(self, step: int, times: int) -> int:
        """How many of an epoch's `times` evenly spaced marks this step reaches."""
        per_epoch = self.pipeline.method.clock.steps_per_epoch
        return step * times // per_epoch - (step - 1) * times // per_epoch

    def _needs_model(self, step: int) -> bool:
        """Whether anything will read or change the model as it is after this step."""
        saves = step % self.settings.checkpoint_every == 0
        changes = self._shrinkage_after(step) > 0 or self._rates_change_after(step)
        return saves or changes or self._validation_due(step) or self._alternation is not None

    def _validation_due(self, step: int) -> bool:
        on_schedule = self._times_due(step, self.settings.validations_per_epoch) > 0
        return step >= self.last_step or (on_schedule and step > self.pipeline.method.warmup_steps)

    def _validate_if_due(self, monitor: Monitor) -> None:
        progress = self.progress
        if progress.validated or not self._validation_due(progress.step):
            return
        with self.pipeline.optimizer.averaged():
            blocks = (
                self._alternation.unseen_blocks() if self._alternation else self._blocks("valid")
            )
            progress.add_validation(
                *validate(self.pipeline, blocks, self._stop_if_asked, self._imbalance)
            )
            if progress.best is progress.validations[-1]:
                # The last checkpoint's best model stays until a later checkpoint replaces it.
                prune = partial(self.models.keep_only, [progress.step, self._saved_best])
                state, saver = self.pipeline.model_state(), self._saver
                saver.save(saver.models, progress.step, state, b"{}", prune, self._finished())
        monitor.validated()
        if self._watch:
            self._watch(progress)

    def _blocks(self, split: str) -> Iterator[Block]:
        rank, size = self.pipeline.world.rank, self.pipeline.world.size
        return self.data.batches(
            split,
            validation_batch(self.settings, self.pipeline.world.device.type, size),
            rank=rank,
            world_size=size,
            readers=self.pipeline.world.readers,
        )

    def _stop_if_asked(self) -> None:
        if self.pipeline.world.anywhere(self.pipeline.stop_requested):
            raise _Stop

    def _training_state(self) -> dict[str, Any]:
        return self.pipeline.model_state() | {
            "table_optimizer": self.pipeline.tables.optimizer_state(),
            "dense_optimizer": self.pipeline.optimizer.state(),
            "selector_optimizer": self._alternation.optimizer.state() if self._alternation else {},
        }

    def _checkpoint(self, wait: bool) -> None:
        saver = self._saver
        if (step := self.progress.step) != self._saved_step:
            state, notes = self._training_state(), msgspec.json.encode(self.progress)
            saver.save(saver.checkpoints, step, state, notes, self._pruning(), wait)
        if wait:
            saver.wait()

    def _resume(self) -> None:
        if (step := self.checkpoints.latest()) is not None:
            notes = self._saver.resume(step, state := self._training_state())
            self.pipeline.optimizer.load(state["dense_optimizer"])
            if self._alternation:
                self._alternation.optimizer.load(state["selector_optimizer"])
            self.progress = msgspec.json.decode(notes, type=Progress)
            if (best := self.progress.best) is not None:
                self.models.check(best.step)
            logger.info("Resuming %s from step %d.", self.folder.path, step)
        elif self.settings.warm_start:
            earlier = RunFolder(local_path(self.settings.warm_start), self.folder.backbones)
            warm_start(self.pipeline, self.data.encoder, earlier, self.folder)
            for warning in earlier.warnings():
                logger.warning("%s: %s", earlier.path, warning)
        # The count behind Adam's bias correction is not in the state that TorchRec hands out.
        steps = self._inherited + self.progress.step
        self.pipeline.tables.sharded.fused_optimizer.set_optimizer_step(steps)
        self._pruning()()

    def _pruning(self) -> Callable[[], None]:
        """What discards all other saves, once this step's checkpoint is whole."""
        step, best = self.progress.step, self.progress.best.step if self.progress.best else None
        self._saved_step, self._saved_best = step, best

        def prune() -> None:
            self.checkpoints.keep_only([step])
            self.models.keep_only([best])

        return prune

    def _metrics(self, test: Quality, selection: Selection) -> dict[str, Any]:
        progress, pipeline = self.progress, self.pipeline
        assert progress.best is not None and self.settings.batch_size is not None
        losses = [(one.step, one.train_logloss) for one in progress.validations]
        diverged = divergence_warnings(losses, self.settings.batch_size, self.data.positive_rate)
        memory, main = measure_footprints(pipeline), pipeline.tables.widths["main"]
        plain = table_bytes(pipeline.tables.layout.places, main, self.settings.table_optimizer)
        return {
            "warnings": diverged + quality_warnings(test),
            "world_size": pipeline.world.size,
            "device": pipeline.world.device.type,
            "steps": progress.step,
            "best_step": progress.best.step,
            "samples": progress.samples,
            "samples_per_second": progress.samples / progress.seconds,
            "data": {"rows": self.data.rows, "table_rows": self.data.schema.total_rows},
            "valid": progress.best.valid,
            "test": test,
            "shift": progress.best.shift,
            "unknown": self._unknown,
            "cost": paper_savings(selection, pipeline.tables.widths)
            | {
                "main_ids_per_step": progress.main_ids / progress.step,
                "main_rows_per_step": progress.main_rows / progress.step,
                "all_rows_per_step": progress.all_rows / progress.step,
                "bytes_per_step": progress.bytes_sent / progress.step,
                "table_memory": sum(one.weights + one.optimizer for one in memory) / plain,
            },
            "memory": memory,
            "selection": selection,
            "validations": progress.validations,
            **closing_figures(ShardedScorer(pipeline).score, self.data, selection),
        }


INTERVAL = 10
SELECTOR_PACE = 0.125
"""Over the root of an epoch's steps, a selector's least rate: on full Criteo the published 1e-3."""


class Alternation:
    """After each tenth step, the selector alone takes an Adam step on the next validation batch.

    It gets half of the validation rows. It can memorise them, so the other half judges the model.
    """

    def __init__(self, pipeline: Pipeline, data: Prepared) -> None:
        self._pipeline, self._data = pipeline, data
        selector = pipeline.method.selector
        train = pipeline.config.train
        rate = max(train.learning_rate, SELECTOR_PACE / _steps_per_epoch(data, train) ** 0.5)
        settings = msgspec.structs.replace(train, averaging=0.0, learning_rate=rate)
        assert selector is not None and settings.batch_size is not None
        self._weights = list(selector.parameters())
        self.optimizer = DenseOptimizer(selector, settings, pipeline.world)
        half = data.rows["valid"] // 2
        self._size = min(settings.batch_size, half)
        self._own_batches = half // self._size
        self._batches: Iterator[tuple[Batch, Vectors]] | None = None

    def unseen_blocks(self) -> Iterator[Block]:
        return self._blocks(self._own_batches)

    def after_step(self) -> None:
        method = self._pipeline.method
        turns, since = divmod(method.clock.step - method.warmup_steps, INTERVAL)
        if turns < 1 or since:
            return
        if self._batches is None:
            firsts = chain([(turns - 1) % self._own_batches], repeat(0))
            passes = (islice(self._blocks(first), self._own_batches - first) for first in firsts)
            self._batches = self._pipeline.vectors(chain.from_iterable(passes))
        batch, main = next(self._batches)
        logits, _ = method(batch, Choice(None), main)
        for weight in self._weights:
            weight.grad = None  # what the training batches left
        loss = summed_log_loss(logits, batch)
        loss.backward(inputs=self._weights)
        self.optimizer.reduce([])
        self.optimizer.step()

    def _blocks(self, first: int) -> Iterator[Block]:
        """In one fixed shuffle, since a validation file may be sorted."""
        world = self._pipeline.world
        share: dict[str, Any] = {"rank": world.rank, "world_size": world.size, "shuffle_seed": 0}
        return self._data.batches("valid", self._size, start_row=first * self._size, **share)
