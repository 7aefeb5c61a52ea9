"""The `[train]` section: the optimizers, the schedule and the machinery."""

from typing import Annotated, Literal

from msgspec import Meta

from aefs_rec.config.section import Count, Positive, Rate, Section, Share, Weight

TableOptimizer = Literal["rowwise-adagrad", "adagrad", "sgd", "adam"]
DeviceName = Literal["auto", "cpu", "cuda"]
Precision = Literal["float32", "tf32", "bfloat16"]
Seed = Annotated[int, Meta(ge=0, lt=2**31)]
Metric = Literal["auc", "logloss"]
PLAIN_TABLE_RATE = 0.05
"""Where no probe chooses one."""
HIGH_TABLE_RATE = 0.15
LEAST_RATE_SCALE = 0.1


class TrainConfig(Section, frozen=True):
    """Optimisation and its schedule."""

    batch_size: Positive | None = None
    """Rows per step over all ranks. Without it, chosen from the training rows and the ranks."""
    epochs: Positive = 10
    """Most passes over the training rows."""
    max_steps: Positive | None = None
    """Most steps."""
    seed: Seed = 0
    """Seed of the initial weights and of the order of the rows."""
    metric: Metric | None = None
    """What picks the best model and stops the run. Without it, auc; logloss in a warm start."""
    patience: Count | None = None
    """Stop after this many validations without a better model; 0 never does. Without it, 4 or 8."""
    validations_per_epoch: Positive = 4
    """How often the model is validated, and kept if it is the best so far."""
    checkpoint_every: Positive = 5000
    """Steps between checkpoints."""
    save_memory: Weight | None = None
    """GB a rank may copy, to save in the background. Without it, half of its free host memory."""
    warm_start: str | None = None
    """An earlier run's folder. Training starts from its best model, on this run's data."""
    learning_rate: Rate = 1e-3
    """Adam's rate for everything but the tables."""
    rate_decay: Share | None = None
    """Multiplies both rates after each epoch, down to a tenth. Without it, the probe's, or none."""
    weight_decay: Weight = 0.0
    """L2 penalty on everything but the tables."""
    averaging: Annotated[float, Meta(ge=0, lt=1)] = 0.99
    """Decay of the running average of the dense weights, which is what scores rows. 0 is off."""
    calibrate: bool = True
    """Shift all logits alike, so that the validation rows' mean prediction is their click rate."""
    table_optimizer: TableOptimizer = "rowwise-adagrad"
    """The tables' fused optimizer. adam needs a GPU."""
    table_learning_rate: Rate | None = None
    """The tables' rate, for gradients summed over a batch. Without it, a short probe chooses."""
    table_shrinkage: Weight | None = None
    """Shrinks rows after the first epoch, rare ones most. Without it, the probe's, or none."""
    table_eps: Rate = 0.01
    """Added to the root of a row's squared gradients; it holds back rarely seen rows."""
    table_init: Literal["small", "xavier"] = "small"
    """Initial rows: uniform within 0.001, or Xavier's bound for the whole id space."""
    table_memory: Literal["auto", "device", "host"] = "auto"
    """Where GPU ranks keep the tables. auto moves those that do not fit to host memory (UVM)."""
    pipeline: Literal["exact", "stale", "off"] = "exact"
    """exact prepares later batches meanwhile; stale also selects one step early."""
    device: DeviceName = "auto"
    """auto uses CUDA where there is a GPU."""
    lookup: Literal["auto", "device"] = "auto"
    """device gives CPU ranks the GPUs' lookup, with its fixed shapes. It is slower there."""
    cuda_graph: bool = False
    """On GPUs, replay whole steps as CUDA graphs, where the method and the backbone allow."""
    precision: Precision | None = None
    """Precision of the matrix products. Without it, tf32 on GPUs and float32 on CPUs."""
    wire_precision: Literal["float32", "bfloat16"] = "float32"
    """Precision in which rows and their gradients cross between ranks."""
    trace_steps: Count = 0
    """Write a torch.profiler trace of this many steps, for each rank, into the run folder."""
    timeout: Positive = 600
    """Seconds that a rank waits for the others before it ends the job."""

    def __post_init__(self) -> None:
        if self.table_shrinkage and self.table_optimizer != "rowwise-adagrad":
            raise ValueError("table_shrinkage needs the table_optimizer rowwise-adagrad")

    @property
    def table_rate(self) -> float:
        return self.table_learning_rate or PLAIN_TABLE_RATE

    @property
    def validations_to_wait(self) -> int:
        if self.patience is not None:
            return self.patience
        # At a high rate, shrinkage can set the second epoch back before the third gains.
        return 8 if self.table_shrinkage and self.table_rate >= HIGH_TABLE_RATE else 4

    def rate_scale(self, epoch: int) -> float:
        """The factor on both rates, counting epochs from 0."""
        return max((self.rate_decay or 1.0) ** epoch, LEAST_RATE_SCALE)
