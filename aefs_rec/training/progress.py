"""How far a run has come: all that a checkpoint holds besides tensors."""

from msgspec import Struct

from aefs_rec.measure.quality import Quality
from aefs_rec.training.pipeline import Step


class Validation(Struct, frozen=True):
    step: int
    train_logloss: float
    """Mean over the steps since the validation before."""
    valid: Quality


class Progress(Struct):
    """The reader's position follows from `step`, which counts updates, not batches read ahead."""

    planned_steps: int
    """As first planned. Schedules keep to it when a run is resumed with more epochs."""
    step: int = 0
    samples: int = 0
    seconds: float = 0.0
    """In training steps alone."""
    main_ids: float = 0.0
    main_rows: float = 0.0
    all_rows: float = 0.0
    bytes_sent: float = 0.0
    recent_loss: float = 0.0
    recent_samples: int = 0
    validations: list[Validation] = []

    def add(self, step: Step, seconds: float) -> None:
        self.step += 1
        self.samples += round(step.samples)
        self.seconds += seconds
        self.main_ids += step.main_ids
        self.main_rows += step.main_rows
        self.all_rows += step.all_rows
        self.bytes_sent += step.bytes_sent
        self.recent_loss += step.loss
        self.recent_samples += round(step.samples)

    def add_validation(self, quality: Quality) -> None:
        train_logloss = self.recent_loss / self.recent_samples
        self.validations.append(Validation(self.step, train_logloss, quality))
        self.recent_loss, self.recent_samples = 0.0, 0

    @property
    def validated(self) -> bool:
        """Whether the model of this step has been."""
        return bool(self.validations) and self.validations[-1].step == self.step

    @property
    def best(self) -> Validation | None:
        return min(self.validations, key=lambda one: one.valid.logloss, default=None)

    def out_of_patience(self, patience: int) -> bool:
        best = self.best
        since = sum(one.step > best.step for one in self.validations) if best else 0
        return 0 < patience <= since
