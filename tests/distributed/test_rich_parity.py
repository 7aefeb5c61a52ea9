"""Models with computed fields and several tasks, against plain PyTorch."""

import math
from contextlib import closing

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

from tests.harness import DEVICE, on_ranks
from tests.reference import LONGEST, RICH, full_lookup, random_block
from tests.stepping import make_pipeline, shares, small_config, weights

# With 100 rows, a CPU rank multiplies distinct rows. With 1, some rank has none.
BLOCKS = [random_block(RICH, rows, seed, LONGEST) for seed, rows in enumerate([100, 1, 30])]
MODELS = {
    "none": {"method": "none"},
    "selecting": {"method": "random", "keep": 1.0, "multi_task": "mmoe", "experts": 3},
}
SETTINGS = {"table_optimizer": "sgd", "batch_size": 10**6}


def embeddings(state, block, table):
    vectors = full_lookup(RICH, block, state[table])
    projection = state[f"computed.projections.of_look.weights.{table}"]
    vectors[:, RICH.names.index("look")] += torch.from_numpy(block.vectors) @ projection
    return vectors


def plain_losses(state, block):
    parts = [embeddings(state, block, table) for table in ("main", "aux") if table in state]
    hidden = state["backbone.first.bias"]
    for at, vectors in enumerate(parts):
        hidden = hidden + torch.einsum(
            "bfd,fdh->bh", vectors, state[f"backbone.first.weights.{at}"]
        )
    pairs = sum((one @ one.mT).triu(1).sum((1, 2)) for one in parts)
    labels, losses = torch.from_numpy(np.column_stack([block.labels, block.other_labels])), []
    for task in range(3):
        own = hidden
        if "aux" in state:  # three experts of width 8, and then three gates for each task
            gates = hidden[:, 24 + 3 * task :][:, :3].softmax(1)
            own = sum(gates[:, [n]] * hidden[:, 8 * n :][:, :8].relu() for n in range(3))
        for layer in (f"backbone.tower.tasks.{task}.{at}" for at in (1, 3)):
            own = F.linear(own.relu(), state[f"{layer}.weight"], state[f"{layer}.bias"])
        logits = own[:, 0] + pairs * 16 / math.comb(len(RICH), 2)
        if "aux" in state:
            logits = logits + 0.3 * parts[1][:, :, task % 2].sum(1)
        known = ~labels[:, task].isnan()
        rows = logits[known], labels[known, task], torch.from_numpy(block.weights)[known]
        losses.append(F.binary_cross_entropy_with_logits(*rows, reduction="sum"))
    return losses


def train_in_plain_pytorch(start, settings):
    state = {name: value.clone().requires_grad_() for name, value in start.items()}
    dense = [value for name, value in state.items() if name.startswith(("backbone", "computed"))]
    tables = [state[name] for name in ("main", "aux") if name in state]
    optimizers = (
        torch.optim.Adam(dense, lr=settings.learning_rate, eps=1e-8 * settings.batch_size),
        torch.optim.SGD(tables, lr=settings.table_learning_rate),
    )
    losses = []
    for block in BLOCKS:
        click, like, buy = plain_losses(state, block)
        (click + 0.5 * like + 2 * buy).backward()
        losses.append(click.item())
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()
    return losses, {name: value.detach() for name, value in state.items()}


def config_of(name, lookup="auto"):
    return small_config(
        MODELS[name] | {"backbone": "deepfm", "task_weights": [2, 1, 4]},
        SETTINGS | {"lookup": lookup},
    )


def train_each(world):
    runs = {}
    for name in MODELS:
        for lookup in ("auto", "device")[: 1 + (DEVICE == "cpu")]:
            with closing(make_pipeline(world, RICH, config_of(name, lookup))) as pipeline:
                before = weights(pipeline)
                losses = [step.loss for step in pipeline.train(shares(world, BLOCKS))]
                runs[name, lookup] = before, losses, weights(pipeline)
    return runs


@pytest.mark.parametrize("ranks", [1, 2])
def test_training_equals_plain_pytorch(ranks):
    runs, plain = on_ranks(ranks, train_each)[0], {}
    for (name, _), (before, losses, after) in runs.items():
        if name not in plain:
            plain[name] = train_in_plain_pytorch(before, config_of(name).train)
        assert losses == pytest.approx(plain[name][0], rel=1e-5)
        for key in before.keys() - {"prior", "shift"}:
            expected = plain[name][1][key] - before[key]
            assert expected.abs().max() > 1e-5, key
            assert_close(after[key] - before[key], expected, atol=2e-6, rtol=1e-3, msg=key)
