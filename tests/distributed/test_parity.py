"""The sharded, selective step against plain PyTorch, and against itself on other ranks."""

from contextlib import closing

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

from aefs_rec.errors import UserError
from aefs_rec.selection.base import Choice
from tests.harness import on_ranks
from tests.reference import LONG, LONGEST, MIXED, full_lookup, random_block, selected_rows
from tests.stepping import logits, make_pipeline, shares, small_config, weights

# The one-row batch leaves all ranks but one without rows.
SIZES = [160, 160, 2, 160, 1]
BLOCKS = [random_block(MIXED, rows, seed) for seed, rows in enumerate(SIZES)]
LONG_BLOCKS = [random_block(LONG, rows, seed, LONGEST) for seed, rows in enumerate(SIZES)]
NEVER_SELECTED = LONG.names.index("tags")


def masks():
    generator = torch.Generator().manual_seed(0)
    for block in LONG_BLOCKS:
        mask = torch.rand(len(block), len(LONG), generator=generator) < 0.5
        mask[:, NEVER_SELECTED] = False
        yield mask


def train_with_given_masks(world, config):
    if world.size == 1:
        torch.set_num_threads(2)  # the two tables are then updated at the same time
    mine = (
        mask[len(mask) * world.rank // world.size : len(mask) * (world.rank + 1) // world.size]
        for mask in masks()
    )
    with closing(make_pipeline(world, LONG, config)) as pipeline:
        pipeline.method.choose = lambda batch, aux: Choice(next(mine).to(world.device))
        before = weights(pipeline)
        losses = [step.loss for step in pipeline.train(shares(world, LONG_BLOCKS))]
        return before, losses, weights(pipeline)


def train_in_plain_pytorch(start, settings):
    state = {name: value.clone().requires_grad_() for name, value in start.items()}
    dense = [value for name, value in state.items() if name.startswith("backbone")]
    adam = torch.optim.Adam(dense, lr=settings.learning_rate)
    squares, losses = {"main": 0, "aux": 0}, []
    for block, mask in zip(LONG_BLOCKS, masks(), strict=True):
        main = full_lookup(LONG, block, state["main"]) * mask[:, :, None]
        hidden = state["backbone.first.bias"]
        aux = full_lookup(LONG, block, state["aux"])
        for part, vectors in enumerate([main, aux]):
            weight = state[f"backbone.first.weights.{part}"]
            hidden = hidden + torch.einsum("bfd,fdh->bh", vectors, weight)
        for layer in ("backbone.tower.1", "backbone.tower.3"):
            hidden = F.linear(hidden.relu(), state[f"{layer}.weight"], state[f"{layer}.bias"])
        labels = torch.from_numpy(block.labels)
        output = hidden[:, 0] + 0.3 * aux[:, :, 0].sum(1)
        loss = F.binary_cross_entropy_with_logits(output, labels, reduction="sum")
        for value in state.values():
            value.grad = None
        loss.backward()
        adam.step()
        for name, stored_width in (("main", 8), ("aux", 4)):
            step = gradient = state[name].grad
            if settings.table_optimizer != "sgd":
                square = gradient.square()
                if settings.table_optimizer == "rowwise-adagrad":
                    square = square.sum(1, keepdim=True) / stored_width
                squares[name] = squares[name] + square
                step = gradient / (squares[name].sqrt() + settings.table_eps)
            state[name].data -= settings.table_learning_rate * step
        losses.append(loss.item())
    return losses, {name: value.detach() for name, value in state.items()}


@pytest.mark.parametrize(
    ("ranks", "optimizer"),
    [(1, "rowwise-adagrad"), (2, "rowwise-adagrad"), (3, "adagrad"), (2, "sgd")],
)
def test_sharded_selective_training_equals_plain_pytorch(ranks, optimizer):
    config = small_config({"method": "random"}, {"table_optimizer": optimizer})
    before, losses, after = on_ranks(ranks, train_with_given_masks, config)[0]
    expected_losses, expected = train_in_plain_pytorch(before, config.train)
    assert losses == pytest.approx(expected_losses, rel=1e-5)
    assert_close(after, expected, atol=1e-5, rtol=1e-4)

    touched = set().union(*map(selected_rows, [LONG] * len(LONG_BLOCKS), LONG_BLOCKS, masks()))
    unselected = sorted(set(range(LONG.total_rows)) - touched)
    assert set(range(LONG.first_rows[NEVER_SELECTED], LONG.total_rows)) <= set(unselected)
    assert torch.equal(after["main"][unselected], before["main"][unselected])
    assert (after["main"] != before["main"]).any(1).sum() > 0.9 * len(touched)


MODELS = {
    "aefs": {"backbone": "deepfm"},
    "none": {"method": "none", "backbone": "dcn"},
    "static": {"method": "static", "fill": False, "backbone": "fm"},
    "random": {"method": "random", "backbone": "autoint"},
    "adafs": {"controller": "adafs", "batch_norm": True, "aux_backbone": "dcnv2"},
    "mvfs": {"controller": "mvfs", "backbone": "deepfm"},
}


def train_each_model(world, models, train):
    results = {}
    for name, model in models.items():
        # Adam's eps grows with the batch size. A large one keeps Adam from magnifying the rounding
        # errors in gradients that are exactly zero, as those of a bias before a normalisation are.
        config = small_config(model, {"batch_size": 10**7} | train)
        with closing(make_pipeline(world, MIXED, config)) as pipeline:
            losses = [step.loss for step in pipeline.train(shares(world, BLOCKS))]
            block = BLOCKS[0]
            results[name] = {
                "losses": losses,
                "weights": weights(pipeline),
                "together": logits(pipeline, [block])[:20],
                "alone": logits(pipeline, [block.slice(row, row + 1) for row in range(20)]),
            }
    return results


@pytest.fixture(scope="module")
def on_one_rank():
    return on_ranks(1, train_each_model, MODELS, {})[0]


@pytest.mark.parametrize("ranks", [2, 3])
def test_the_same_global_batches_give_the_same_model_on_any_ranks(on_one_rank, ranks):
    for results in on_ranks(ranks, train_each_model, MODELS, {}):
        assert_close(results, on_one_rank, atol=1e-4, rtol=1e-3)


def test_a_rows_score_does_not_depend_on_its_batch(on_one_rank):
    budgeted = {name: {"method": name, "budget": 0.5} for name in ("aefs", "static", "random")}
    for results in [
        *on_one_rank.values(),
        *on_ranks(2, train_each_model, budgeted, {})[0].values(),
    ]:
        assert_close(results["alone"], results["together"], atol=1e-5, rtol=1e-5)
        assert results["alone"].std() > 1e-4


def train_in_each_mode(world, modes):
    models = {"aefs": {"dropout": 0.1}}
    return [train_each_model(world, models, mode)["aefs"]["weights"] for mode in modes]


def test_the_exact_pipeline_equals_the_unpipelined_loop_and_the_other_modes_are_near():
    modes = [{"pipeline": "off"}, {"pipeline": "exact"}, {"pipeline": "stale"}]
    modes += [{"wire_precision": "bfloat16"}, {"precision": "bfloat16"}]
    plain, exact, *others = on_ranks(2, train_in_each_mode, modes)[0]
    assert_close(exact, plain, atol=0, rtol=0)
    for other in others:
        assert 0 < (other["main"] - plain["main"]).abs().mean() < 0.1 * plain["main"].abs().mean()


def train_on_a_poisoned_rank(world):
    block = random_block(MIXED, 20, 0)
    block.values[-1] = float("inf")
    with closing(make_pipeline(world, MIXED, small_config())) as pipeline:
        before = weights(pipeline)
        with pytest.raises(UserError, match="not finite at step 1"):
            list(pipeline.train(shares(world, [block])))
        return before, weights(pipeline)


def test_a_non_finite_loss_on_one_rank_changes_no_weights():
    for before, after in on_ranks(2, train_on_a_poisoned_rank):
        del (
            before["mean_gain"],
            after["mean_gain"],
        )  # a statistic, which the job ends without saving
        assert_close(after, before, atol=0, rtol=0)
