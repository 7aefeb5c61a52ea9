"""Bags of any size, through the exchange and the fused optimizer, against a plain table."""

from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch.testing import assert_close

from aefs_rec.config.training import TrainConfig
from aefs_rec.distributed.store import TrainerStore
from tests.harness import on_ranks
from tests.stepping import whole_table

ROWS, WIDTH = 5000, 4
# Each rank's bags in turn: none, only empty ones, single ids, long ones, and one that is skipped.
BAGS = [[], [0, 0], [1, 1, 1], [0, 1, 40, 0, 3], [7]]
NEEDED = [[], [True, True], [True, False, True], [True, False, True, True, True], [False]]


def bags_of(step, rank):
    case = (step + rank * (step // len(BAGS))) % len(BAGS)  # first alike on all ranks, then not
    ids = np.random.default_rng([step, rank]).integers(0, 30, sum(BAGS[case]))
    return ids, torch.tensor(BAGS[case], dtype=torch.int32), torch.tensor(NEEDED[case]).bool()


def exchange(world):
    config = TrainConfig(table_optimizer="sgd", table_learning_rate=0.1, table_init="xavier")
    tables = TrainerStore(ROWS, {"main": WIDTH}, config, world)
    holder = SimpleNamespace(tables=tables, world=world, schema=SimpleNamespace(total_rows=ROWS))
    before, sums = whole_table(holder, "main"), []
    for step in range(2 * len(BAGS)):
        ids, sizes, needed = bags_of(step, world.rank)
        request = tables.router.request(ids, None if (sizes == 1).all() else sizes)
        fetch = tables("main", SimpleNamespace(request=request.keep(needed)))
        fetched = fetch().detach()
        sums.append(fetched.cpu())
        fetch.send_gradient(fetched.cos())(None)
    return before, sums, whole_table(holder, "main")


@pytest.mark.parametrize("ranks", [1, 3])
def test_sums_and_updates_equal_a_plain_tables(ranks):
    results = on_ranks(ranks, exchange)
    table = results[0][0].clone().requires_grad_()
    for step in range(2 * len(BAGS)):
        loss = 0 * table.sum()
        for rank, (_, sums, _) in enumerate(results):
            ids, sizes, needed = bags_of(step, rank)
            bag = torch.arange(len(sizes)).repeat_interleave(sizes)
            expected = torch.zeros(len(sizes), WIDTH).index_add(0, bag, table[ids])[needed]
            assert_close(sums[step], expected.detach())
            loss = loss + expected.sin().sum()
        table.data -= 0.1 * torch.autograd.grad(loss, table)[0]
    assert_close(results[0][2], table.detach())
