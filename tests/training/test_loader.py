import torch

from aefs_rec.distributed.all_to_all import Asked, Owned, Request
from aefs_rec.embedding.lookup import Batcher
from aefs_rec.training.loader import Loaded, map_tensors
from tests.reference import MIXED, random_block


def test_a_loaded_batch_moves_whole_to_another_device():
    """The meta device stands in for a GPU."""
    block = random_block(MIXED, 9, 0)
    block.slice(0, 1)  # leaves a cached attribute on the block
    batch, ids = Batcher(MIXED)(block)
    order = torch.arange(len(ids))
    request = Request(Owned(order, None), Asked(order, order, None), [len(ids)], [len(ids)])
    loaded = Loaded(block, batch, ids, request, 0)
    moved = map_tensors(loaded, lambda tensor: tensor.to("meta"))
    lookup = moved.batch.lookup
    tensors = [
        moved.batch.labels,
        moved.request.asked.bag,
        lookup.weights,
        lookup.pooling.row_offsets,
    ]
    assert all(tensor.is_meta for tensor in tensors)
    assert moved.block.labels is block.labels
    assert lookup.field_rows == batch.lookup.field_rows
