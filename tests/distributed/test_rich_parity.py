"""Models with computed fields and several tasks, against plain PyTorch."""

import math
from contextlib import closing
from itertools import groupby

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

from tests.harness import DEVICE, RANKS, on_ranks
from tests.reference import LONGEST, RICH, full_lookup, random_block, slots
from tests.stepping import make_pipeline, shares, small_config, train_from, weights

# With 100 rows, a CPU rank multiplies distinct rows. With 1, some rank has none.
BLOCKS = [random_block(RICH, rows, seed, LONGEST) for seed, rows in enumerate([100, 1, 10])]
TOP = 3
MODELS = {
    "none": {"method": "none"},
    "selecting": {
        "method": "random",
        "keep": 1.0,
        "multi_task": "mmoe",
        "experts": 3,
        "history_top": TOP,
    },
}
SETTINGS = {"table_optimizer": "sgd", "batch_size": 10**6}


def attend(state, table, lists, scores):
    """One sample's. Each of `lists` is a field, its target's id and its own, newest first."""
    weights = {
        name.split(".", 4)[4]: value
        for name, value in state.items()
        if name.startswith(f"computed.histories.of_{lists[0][0].name}.lists.")
    }
    rows, root = state[table], state[table].shape[1] ** 0.5
    for field, target, ids in lists:
        query = weights[f"of_{field.name}.bias.{table}"]
        if target is not None:
            query = query + rows[target] @ weights[f"of_{field.name}.query.{table}"]
        scores = scores + rows[ids] @ query * 8 / root
    norm = (1 + (2 * scores).exp().sum()).sqrt()
    strength = (norm / (1 + len(scores)) ** 0.5).log() * 10 / root
    pooled = {
        field.name: scores.exp() / norm @ rows[ids]
        + strength * weights[f"of_{field.name}.strength.{table}"]
        for field, _, ids in lists
    }
    return pooled, scores


def attend_to_group(state, group, own, top):
    """By table and field. `own` has each field's ids."""
    prefix, lists = f"computed.histories.of_{group[0].name}", []
    doublings = torch.arange(1.0, min(len(own[group[0].name]), group[0].length) + 1).log2()
    curve, below = 10 * state[f"{prefix}.recency"], doublings.long()
    scores = curve[below].lerp(curve[below + 1], doublings - below)
    for field in group:
        ids = torch.tensor(own[field.name][::-1][: field.length], dtype=torch.long)
        target = own[field.target][0] if field.target else None
        if target == RICH.first_rows[RICH.names.index(field.name)]:
            target = None  # it is unknown
        if target is not None:
            scores = scores + 10 * state[f"{prefix}.lists.of_{field.name}.match"] * (ids == target)
        lists.append((field, target, ids))
    pooled = {}
    if "aux" in state:
        pooled["aux"], scores = attend(state, "aux", lists, scores)
        best = scores.argsort(descending=True)[:top]
        lists, scores = [(field, target, ids[best]) for field, target, ids in lists], scores[best]
    return pooled | {"main": attend(state, "main", lists, scores)[0]}


def embeddings(state, block):
    """Each table's [samples, fields, width]."""
    parts = {
        name: full_lookup(RICH, block, state[name]) for name in ("main", "aux") if name in state
    }
    for table, vectors in parts.items():
        projection = state[f"computed.projections.of_look.weights.{table}"]
        vectors[:, RICH.names.index("look")] += torch.from_numpy(block.vectors) @ projection
    for sample, own in groupby(slots(RICH, block), lambda slot: slot[0]):
        ids = {RICH.names[field]: rows for _, field, rows, _ in own}
        for group in RICH.parallel_lists:
            for table, pooled in attend_to_group(state, group, ids, TOP).items():
                for name, vector in pooled.items():
                    parts[table][sample, RICH.names.index(name)] = vector
    return [*parts.values()]


def plain_losses(state, block):
    parts = embeddings(state, block)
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
        MODELS[name] | {"backbone": "deepfm", "dim": 20, "direct": True, "task_weights": [2, 1, 4]},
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


@pytest.fixture(scope="module")
def plain():
    """By model, once a run has told its initial weights."""
    return {}


@pytest.mark.parametrize("ranks", [1, 2])
def test_training_equals_plain_pytorch(ranks, plain):
    for (name, _), (before, losses, after) in on_ranks(ranks, train_each)[0].items():
        if name not in plain:
            plain[name] = train_in_plain_pytorch(before, config_of(name).train)
        assert losses == pytest.approx(plain[name][0], rel=1e-5)
        for key in before.keys() - {"prior", "shift"}:
            expected = plain[name][1][key] - before[key]
            # A list without a target has no query, and no id of so many meets its equal.
            unused = ("of_seen_how.query", "of_seen_how.match", "of_met.match")
            assert expected.abs().max() > 0 or any(part in key for part in unused), key
            assert_close(after[key] - before[key], expected, atol=2e-6, rtol=1e-3, msg=key)
        # No main row changes but those of the chosen items, and of the other fields.
        untouched = (plain[name][1]["main"] == before["main"]).all(1)
        assert after["main"][untouched].equal(before["main"][untouched])


def train_on_each_lookup(world):
    blocks = [random_block(RICH, 40, seed, LONGEST) for seed in range(5)]
    model = {"wide_share": 0.02, "history_top": TOP}
    configs = (
        small_config(model, SETTINGS | {"table_optimizer": "rowwise-adagrad", "lookup": one})
        for one in ("auto", "device")
    )
    return [train_from(0, world, RICH, config, blocks) for config in configs]


def test_both_lookups_agree_where_some_items_have_no_main_row():
    assert_close(*on_ranks(RANKS, train_on_each_lookup)[0], atol=1e-5, rtol=1e-4)
