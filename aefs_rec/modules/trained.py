"""The weights of a trained `EmbeddingBagCollection`, however it is sharded."""

from collections.abc import Iterator

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed._shard.sharded_tensor import ShardedTensor

BLOCK_ROWS = 1 << 16


def weight_blocks(weight: Tensor, device: torch.device) -> Iterator[tuple[int, int, Tensor]]:
    """The whole table on every rank, as (first row, first column, values). Collective."""
    if not isinstance(weight, ShardedTensor):
        for start in range(0, len(weight), BLOCK_ROWS):
            yield start, 0, weight[start : start + BLOCK_ROWS].to(device, torch.float32)
        return
    held = {tuple(shard.metadata.shard_offsets): shard.tensor for shard in weight.local_shards()}
    for shard in weight.metadata().shards_metadata:
        (row, column), (rows, width) = shard.shard_offsets, shard.shard_sizes
        for start in range(0, rows, BLOCK_ROWS):
            block = torch.empty(min(BLOCK_ROWS, rows - start), width, device=device)
            if (row, column) in held:
                block.copy_(held[row, column][start : start + BLOCK_ROWS])
            assert shard.placement is not None
            dist.broadcast(block, shard.placement.rank())
            yield row + start, column, block
