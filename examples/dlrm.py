"""TorchRec's own DLRM and training pipeline, on a made-up log. AEFS adds the two marked lines.

torchx run dist.ddp -j 1x2 examples/dlrm.py
"""

from functools import partial

import torch
import torch.distributed as dist
from fbgemm_gpu.split_embedding_configs import EmbOptimType
from torchrec import EmbeddingBagCollection, EmbeddingBagConfig, KeyedJaggedTensor
from torchrec.datasets.utils import Batch
from torchrec.distributed import DistributedModelParallel, TrainPipelineSparseDist
from torchrec.distributed.embeddingbag import EmbeddingBagCollectionSharder
from torchrec.models.dlrm import DLRM, DLRMTrain
from torchrec.optim import KeyedOptimizerWrapper
from torchrec.optim.optimizers import in_backward_optimizer_filter

from aefs_rec import convert  # AEFS

SIZES = {"user": 100_000, "item": 30_000, "brand": 1000, "hour": 24}
WIDTH, ROWS, STEPS = 32, 512, 200


def batches():
    """Small ids are the frequent ones, and even users and brands are clicked more."""
    while True:
        ids = torch.stack([(size ** torch.rand(ROWS)).long() - 1 for size in SIZES.values()])
        clicks = torch.rand(ROWS) < 0.8 - 0.3 * (ids[0] % 2) - 0.3 * (ids[2] % 2)
        ones = torch.ones(ids.numel(), dtype=torch.int32)
        sparse = KeyedJaggedTensor.from_lengths_sync(list(SIZES), ids.flatten(), ones)
        yield Batch(torch.ones(ROWS, 1), sparse, clicks)


def train(device):
    """Returns the mean log loss of the last steps."""
    tables = [
        EmbeddingBagConfig(name=name, feature_names=[name], num_embeddings=n, embedding_dim=WIDTH)
        for name, n in SIZES.items()
    ]
    bags = EmbeddingBagCollection(tables, device=torch.device("meta"))
    model = DLRMTrain(DLRM(bags, 1, [WIDTH], [64, 1]))
    fused = {"optimizer": EmbOptimType.EXACT_ROWWISE_ADAGRAD, "learning_rate": 0.05}
    sharders = [EmbeddingBagCollectionSharder(fused_params=fused)]
    sharders = convert(model, sharders)  # AEFS
    model = DistributedModelParallel(model, device=device, sharders=sharders)
    dense = dict(in_backward_optimizer_filter(model.named_parameters()))
    optimizer = KeyedOptimizerWrapper(dense, partial(torch.optim.Adam, lr=2e-3))
    pipeline, log = TrainPipelineSparseDist(model, optimizer, device), batches()
    losses = [pipeline.progress(log)[0] for _ in range(STEPS)]
    return torch.stack(losses[-20:]).mean().item()


if __name__ == "__main__":
    gpus = torch.cuda.device_count()
    dist.init_process_group("nccl" if gpus else "gloo")
    torch.manual_seed(dist.get_rank())
    device = torch.device("cuda", dist.get_rank() % gpus) if gpus else torch.device("cpu")
    torch.get_device_module(device).set_device(device)
    print(f"Log loss {train(device):.4f}; always guessing the click rate gives 0.693.")
    dist.destroy_process_group()
