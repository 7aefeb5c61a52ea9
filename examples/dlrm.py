"""TorchRec's own DLRM, with and without AEFS, on a synthetic log. Changed lines are marked.

torchx run dist.ddp -j 1x2 examples/dlrm.py
"""

import time

import numpy as np
import torch
import torch.distributed as dist
import torch.nn.functional as F
from fbgemm_gpu.split_embedding_configs import EmbOptimType
from torchrec import EmbeddingBagCollection, EmbeddingBagConfig, KeyedJaggedTensor
from torchrec.distributed import DistributedModelParallel
from torchrec.distributed.embeddingbag import EmbeddingBagCollectionSharder
from torchrec.models.dlrm import DLRM
from torchrec.optim.optimizers import in_backward_optimizer_filter

from aefs_rec import SelectiveEmbeddingBagCollection, SelectiveSharder  # AEFS
from aefs_rec.data.synthetic import LABEL, SyntheticLog
from aefs_rec.distributed.process import keep_freed_memory, own_cores
from aefs_rec.distributed.world import join_world
from aefs_rec.metrics import auc

SIZES = (10, 100, 1000, 10_000, 100_000, 30, 300, 3000, 30_000, 50, 500, 5000, 50_000) * 2


def batches(log, split, rows):
    """This rank's (dense features, sparse features, labels)."""
    rank, size = dist.get_rank(), dist.get_world_size()
    for table, _ in log.blocks(split):
        for start in range(rank * rows, len(table) // (size * rows) * size * rows, size * rows):
            part = table[start : start + rows]
            ids = torch.from_numpy(np.concatenate([part[name] for name in log.names]))
            sparse = KeyedJaggedTensor.from_lengths_sync(log.names, ids, torch.ones_like(ids))
            yield torch.ones(rows, 1), sparse, torch.tensor(part[LABEL].to_numpy()).float()


def run(world, log, selective, dim=64, rows=1024):
    """Train for one epoch; returns samples per second, and the AUC of this rank's test rows."""
    torch.manual_seed(0)
    tables = [
        EmbeddingBagConfig(name=name, feature_names=[name], num_embeddings=size, embedding_dim=dim)
        for name, size in zip(log.names, log.sizes, strict=True)
    ]
    fused = {"optimizer": EmbOptimType.EXACT_ROWWISE_ADAGRAD, "learning_rate": 0.05}
    sharders = [EmbeddingBagCollectionSharder(fused_params=fused)]
    bags = EmbeddingBagCollection(tables, device=torch.device("meta"))
    if selective:
        bags = SelectiveEmbeddingBagCollection(tables, single_valued=log.names)  # AEFS
        sharders.append(SelectiveSharder(fused))  # AEFS
    model = DLRM(bags, 1, [dim], [64, 1])
    model = DistributedModelParallel(model, device=world.device, sharders=sharders)
    dense_weights = [weight for _, weight in in_backward_optimizer_filter(model.named_parameters())]
    optimizer = torch.optim.Adam(dense_weights, lr=2e-3)

    def logits(batch):
        return model(batch[0].to(world.device), batch[1].to(world.device)).squeeze(1)

    epoch = list(batches(log, "train", rows))
    samples, start = len(epoch) * rows * world.size, time.perf_counter()
    if selective:
        epoch = bags.prefetch(epoch, lambda batch: batch[1])  # AEFS
    for batch in epoch:
        optimizer.zero_grad()
        F.binary_cross_entropy_with_logits(logits(batch), batch[2].to(world.device)).backward()
        optimizer.step()
    speed = samples / (time.perf_counter() - start)

    model.eval()
    with torch.no_grad():
        scored = [(logits(batch).cpu(), batch[2]) for batch in batches(log, "test", rows)]
    return speed, auc(*(torch.cat(column).numpy() for column in zip(*scored, strict=True)))


if __name__ == "__main__":
    keep_freed_memory()
    log = SyntheticLog(SIZES, contexts=1, planted=8, skew=1.1, rows=524_288)
    with join_world() as world, own_cores(world):
        for selective in (False, True):
            speed, quality = run(world, log, selective)
            if world.rank == 0:
                name = "DLRM with AEFS" if selective else "DLRM"
                print(f"{name:15} {speed:9,.0f} samples/s, AUC {quality:.4f}")
