"""TorchRec's DLRM under its own pipeline: as it is, converted, and converted after training.

    torchx run dist.ddp -j 1x2 -m benchmarks.dlrm_speed

The log is synthetic, with the sizes of Criteo's 26 tables.
"""

import time
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from statistics import median

import numpy as np
import torch
import tyro
from fbgemm_gpu.split_embedding_configs import EmbOptimType
from torchrec import EmbeddingBagCollection, EmbeddingBagConfig, KeyedJaggedTensor
from torchrec.datasets.utils import Batch
from torchrec.distributed import DistributedModelParallel, TrainPipelineSparseDist
from torchrec.models.dlrm import DLRM, DLRMTrain
from torchrec.optim import KeyedOptimizerWrapper
from torchrec.optim.optimizers import in_backward_optimizer_filter

from aefs_rec import convert, unshard
from aefs_rec.data.synthetic import LABEL, SyntheticLog
from aefs_rec.distributed.process import keep_freed_memory, own_cores
from aefs_rec.distributed.world import World, join_world
from aefs_rec.metrics import auc
from benchmarks.stock import FusedSharder, table_bytes
from benchmarks.workloads import CRITEO

RATE = 0.05
FINE_TUNE_RATE = 0.01
"""Lower, since Adagrad's state starts again."""


def batches(world: World, log: SyntheticLog, split: str, rows: int) -> Iterator[Batch]:
    each = world.size * rows
    for table, _ in log.blocks(split):
        for start in range(world.rank * rows, len(table) // each * each, each):
            part = table[start : start + rows]
            ids = torch.from_numpy(np.concatenate([part[name] for name in log.names]))
            ones = torch.ones(len(ids), dtype=torch.int32)
            sparse = KeyedJaggedTensor.from_lengths_sync(log.names, ids, ones)
            yield Batch(torch.ones(rows, 13), sparse, torch.tensor(part[LABEL].to_numpy()))


def dlrm(log: SyntheticLog, dim: int, hidden: tuple[int, ...]) -> DLRMTrain:
    torch.manual_seed(0)
    tables = [
        EmbeddingBagConfig(name=name, feature_names=[name], num_embeddings=size, embedding_dim=dim)
        for name, size in zip(log.names, log.sizes, strict=True)
    ]
    bags = EmbeddingBagCollection(tables, device=torch.device("meta"))
    return DLRMTrain(DLRM(bags, 13, [dim], [*hidden, 1]))


@dataclass
class Contender:
    world: World
    model: DLRMTrain
    selective: bool
    rate: float = RATE

    def __post_init__(self) -> None:
        fused = {"optimizer": EmbOptimType.EXACT_ROWWISE_ADAGRAD, "learning_rate": self.rate}
        sharders = [FusedSharder(fused)]
        if self.selective:
            sharders = convert(self.model, sharders)
        self.sharded = DistributedModelParallel(self.model, None, self.world.device, None, sharders)
        dense = dict(in_backward_optimizer_filter(self.sharded.named_parameters()))
        adam = KeyedOptimizerWrapper(dense, partial(torch.optim.Adam, lr=2e-3, fused=True))
        self._pipeline = TrainPipelineSparseDist(self.sharded, adam, self.world.device)

    def train(self, some: list[Batch]) -> float:
        """Returns the seconds that it took."""
        self.world.gather(None)
        start = time.perf_counter()
        self._through(some, True)[-1][0].item()
        return max(self.world.gather(time.perf_counter() - start))

    @torch.no_grad()
    def auc(self, some: list[Batch]) -> float:
        _, logits, labels = zip(*self._through(some, False), strict=True)
        whole = (self.world.gather(torch.cat(one).cpu().numpy()) for one in (logits, labels))
        return auc(*map(np.concatenate, whole))

    def _through(self, some: list[Batch], training: bool) -> list:
        self.sharded.train(training)
        waiting, outputs = iter(some), []
        with suppress(StopIteration):
            while True:
                outputs.append(self._pipeline.progress(waiting))
        return outputs


def main(
    dim: int = 128,
    hidden: tuple[int, ...] = (256, 128),
    rows: int = 2048,
    steps: int = 128,
    fine_tune_steps: int = 32,
) -> None:
    """`rows` is for each rank. The rounds that are timed follow an epoch of `steps`."""
    keep_freed_memory()
    with join_world() as world, own_cores(world):
        size = (steps + fine_tune_steps) * rows * world.size
        log = SyntheticLog(CRITEO[13:], contexts=1, planted=8, skew=1.1, rows=size)
        train, test = (list(batches(world, log, split, rows)) for split in ("train", "test"))
        train, new = train[:steps], train[steps:]
        pair = [Contender(world, dlrm(log, dim, hidden), one) for one in (False, True)]
        first, aucs = zip(*((one.train(train), one.auc(test)) for one in pair), strict=True)
        later = Contender(world, unshard(pair[0].sharded), True, FINE_TUNE_RATE)
        at_once = later.auc(test)
        later.train(new)
        tuned = later.auc(test)
        pair[1].model.model.sparse_arch.embedding_bag_collection.steps.fill_(100_000)
        rounds = [[one.train(train[:16]) for one in pair] for _ in range(5)]
        ratios = [stock / ours for stock, ours in rounds]
        stock_bytes, our_bytes = (table_bytes(one.sharded, world) for one in pair)
        if world.rank == 0:
            rate = 16 * rows * world.size / median(stock for stock, _ in rounds)
            print(
                f"Stock: {rate:,.0f} samples/s, {stock_bytes / 1e6:,.0f} MB, AUC {aucs[0]:.4f}\n"
                f"Converted: {median(ratios):.2f} times as fast ({min(ratios):.2f} to "
                f"{max(ratios):.2f}; {first[0] / first[1]:.2f} in the first epoch), "
                f"{our_bytes / stock_bytes:.0%} of the memory, AUC {aucs[1]:.4f}\n"
                f"Converted after training: AUC {at_once:.4f}, and {tuned:.4f} after "
                f"{len(new)} steps on new rows"
            )


if __name__ == "__main__":
    tyro.cli(main, description=__doc__)
