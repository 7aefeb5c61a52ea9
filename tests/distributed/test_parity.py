"""The sharded, selective step against plain PyTorch, and against itself on other ranks."""

from collections import defaultdict
from contextlib import closing
from itertools import product
from types import SimpleNamespace
from unittest.mock import patch

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

from aefs_rec.distributed.store import TableStore
from aefs_rec.embedding.layout import RowLayout
from aefs_rec.errors import UserError
from aefs_rec.selection.base import Choice
from tests.harness import DEVICE, RANKS, on_ranks
from tests.reference import LONG, LONGEST, MIXED, full_lookup, random_block, selected_rows
from tests.stepping import logits, make_pipeline, shares, small_config, weights

# The one-row batch leaves all ranks but one without rows.
SIZES = [160, 160, 2, 160, 1]
BLOCKS = [random_block(MIXED, rows, seed) for seed, rows in enumerate(SIZES)]
LONG_BLOCKS = [random_block(LONG, rows, seed, LONGEST) for seed, rows in enumerate(SIZES)]
NEVER_SELECTED = LONG.names.index("tags")
LOOKUPS = ["auto", "device"] if DEVICE == "cpu" else ["auto"]


def random_masks(blocks):
    generator = torch.Generator().manual_seed(0)
    masks = [torch.rand(len(block), len(LONG), generator=generator) < 0.5 for block in blocks]
    return [mask & (torch.arange(len(LONG)) != NEVER_SELECTED) for mask in masks]


def train_and_watch(world, config, blocks, masks=None):
    """Without `masks` the method chooses. Tells what each step chose, looked up and sent back."""
    if world.size == 1:
        torch.set_num_threads(2)  # the two tables are then updated at the same time
    seen, attempts, losses, error = {}, [], [], ""
    config = config.updated({"train": {"cuda_graph": False}})  # which would not call the watcher
    with closing(make_pipeline(world, LONG, config)) as pipeline:
        method, choose, forward = pipeline.method, pipeline.method.choose, pipeline.method.forward

        def given(batch, aux):
            mask = masks[method.clock.step]
            start, stop = (len(mask) * rank // world.size for rank in (world.rank, world.rank + 1))
            return Choice(mask[start:stop].to(world.device), aux=aux)

        def watch(batch, choice, main):
            aux = choice.aux
            attempts.append(method.clock.step)
            vectors = {"mask": choice.mask, "main": main.dense(), "aux": aux}
            step = seen[method.clock.step] = {k: v.detach().cpu() for k, v in vectors.items()}
            if len(batch):
                aux.register_hook(lambda gradient: step.update(aux_gradient=gradient.cpu()))
            return forward(batch, choice, main)

        method.choose, method.forward = choose if masks is None else given, watch
        before = weights(pipeline)
        try:
            for step in pipeline.train(shares(world, blocks)):
                losses.append(step.loss)
        except UserError as refusal:
            error = str(refusal)
        steps = [
            {
                key: torch.cat([part[key] for part in parts if key in part])
                for key in ("mask", "main", "aux", "aux_gradient")
            }
            for parts in (world.gather(seen[step]) for step in range(len(losses)))
        ]
        return SimpleNamespace(
            before=before, after=weights(pipeline), losses=losses, steps=steps, error=error,
            attempts=attempts, adam_steps=pipeline.optimizer.state()["step"].item(),
        )  # fmt: skip


class PlainAdmission:
    """Which ids hold a main row, one id at a time."""

    def __init__(self, ways):
        self.ways, self.fades, self.admitted, self.dropped = ways, {}, 0, 0
        layout, self.sets = RowLayout.of(LONG.total_rows), defaultdict(list)
        for one in range(LONG.total_rows):
            self.sets[one * layout.stride % layout.places // 256].append(one)

    def held(self):
        return torch.tensor([[one in self.fades] for one in range(LONG.total_rows)])

    def review(self, merit, main, squares):
        for ids in self.sets.values():
            best = sorted(ids, key=lambda one: -merit[one] * (1.5 if one in self.fades else 1))
            best, holders = best[: self.ways], [one for one in ids if one in self.fades]
            for one in holders:
                self.fades[one] = 0 if one in best else self.fades[one] + 1
                main[one] *= [1, 2 / 3, 1 / 2, 0][self.fades[one]]
                if self.fades[one] == 3:
                    del self.fades[one]
                    squares[one], self.dropped = 0, self.dropped + 1
            free = self.ways - sum(one in self.fades for one in ids)
            for one in [one for one in best if one not in holders and merit[one] > 0][:free]:
                self.fades[one], self.admitted = 0, self.admitted + 1


def train_in_plain_pytorch(start, settings, blocks, masks, admission=None):
    state = {name: value.clone().requires_grad_() for name, value in start.items()}
    dense = [value for name, value in state.items() if name.startswith("backbone")]
    adam = torch.optim.Adam(dense, lr=settings.learning_rate)
    squares, losses, steps, earlier = {"main": 0, "aux": 0}, [], [], start["aux"]
    for number, (block, mask) in enumerate(zip(blocks, masks, strict=True), 1):
        held = admission.held() if admission else 1
        main = full_lookup(LONG, block, state["main"] * held) * mask[:, :, None]
        if admission:  # each sample gets its k fields, of those that have a main row
            has_wide = full_lookup(LONG, block, held.float())[:, :, 0] != 0
            assert not (mask & ~has_wide).any()
            assert mask.sum(1).equal(has_wide.sum(1).clamp(max=len(LONG) // 2))
        hidden = state["backbone.first.bias"]
        now = state["aux"].detach().clone()
        lag = earlier - now if settings.pipeline == "stale" else 0
        aux, earlier = full_lookup(LONG, block, state["aux"] + lag), now
        aux.retain_grad()
        for part, vectors in enumerate([main, aux]):
            weight = state[f"backbone.first.weights.{part}"]
            hidden = hidden + torch.einsum("bfd,fdh->bh", vectors, weight)
        for layer in ("backbone.tower.1", "backbone.tower.3"):
            hidden = F.linear(hidden.relu(), state[f"{layer}.weight"], state[f"{layer}.bias"])
        labels = torch.from_numpy(block.labels)
        output = hidden[:, 0]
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
            pace = 2 if (name, settings.table_optimizer) == ("aux", "rowwise-adagrad") else 1
            state[name].data -= pace * settings.table_learning_rate * step
        if admission and number in (*range(1, 9), 10, 12, 14, 16, 20):
            admission.review(squares["aux"].flatten().tolist(), state["main"].data, squares["main"])
        losses.append(loss.item())
        steps.append({"mask": mask, "main": main, "aux": aux, "aux_gradient": aux.grad})
    return losses, steps, {name: value.detach() for name, value in state.items()}


def updates(after, before):
    """Of what gradients move. The weights themselves are near even if they never change."""
    moved = (name for name in before if name in ("main", "aux") or name.startswith("backbone"))
    return {name: after[name] - before[name] for name in moved}


def assert_equals_plain_pytorch(run, config, blocks, admission=None):
    masks = [step["mask"] for step in run.steps]
    losses, steps, expected = train_in_plain_pytorch(
        run.before, config.train, blocks, masks, admission
    )
    assert run.losses == pytest.approx(losses, rel=1e-5)
    assert_close(run.steps, steps, atol=1e-5, rtol=1e-4)
    assert_close(
        updates(run.after, run.before), updates(expected, run.before), atol=1e-5, rtol=1e-4
    )
    assert run.adam_steps == len(blocks)
    if admission:
        assert admission.admitted > 40 and admission.dropped > 10
        assert run.after["main"].abs().max() > 0.01
        return

    touched = set().union(*map(selected_rows, [LONG] * len(blocks), blocks, masks))
    unselected = sorted(set(range(LONG.total_rows)) - touched)
    assert torch.equal(run.after["main"][unselected], run.before["main"][unselected])
    moved = (run.after["main"] - run.before["main"]).abs().amax(1) > 1e-4
    assert moved.sum() > 0.5 * len(touched)
    assert (run.after["main"] != run.before["main"]).any(1).sum() > 0.9 * len(touched)


@pytest.mark.parametrize("lookup", LOOKUPS)
@pytest.mark.parametrize(
    ("ranks", "optimizer"),
    [(1, "rowwise-adagrad"), (2, "rowwise-adagrad"), (3, "adagrad"), (2, "sgd")],
)
def test_sharded_selective_training_equals_plain_pytorch(ranks, optimizer, lookup):
    config = small_config({"method": "random"}, {"table_optimizer": optimizer, "lookup": lookup})
    run = on_ranks(ranks, train_and_watch, config, LONG_BLOCKS, random_masks(LONG_BLOCKS))[0]
    assert_equals_plain_pytorch(run, config, LONG_BLOCKS)
    tags = slice(LONG.first_rows[NEVER_SELECTED], None)
    assert torch.equal(run.after["main"][tags], run.before["main"][tags])


@pytest.mark.parametrize("lookup", LOOKUPS)
@pytest.mark.parametrize("ranks", [1, 2, 5])  # the fifth rank owns no set
def test_ids_that_gain_and_lose_their_main_rows_train_as_in_plain_pytorch(ranks, lookup):
    sizes = [20] * 6 + [200] + [60] * 6  # the large batch overflows, at a review
    blocks = [random_block(LONG, rows, seed, LONGEST) for seed, rows in enumerate(sizes)]
    config = small_config({"wide_share": 3 / 256}, {"lookup": lookup})
    run = on_ranks(ranks, train_and_watch, config, blocks)[0]
    assert_equals_plain_pytorch(run, config, blocks, PlainAdmission(3))


@pytest.mark.parametrize("lookup", LOOKUPS)
def test_stale_reads_the_auxiliary_rows_one_update_early(lookup):
    config = small_config({"method": "random"}, {"pipeline": "stale", "lookup": lookup})
    run = on_ranks(RANKS, train_and_watch, config, LONG_BLOCKS, random_masks(LONG_BLOCKS))[0]
    assert_equals_plain_pytorch(run, config, LONG_BLOCKS)


@pytest.mark.parametrize("ranks", [1, 2, 3])
def test_a_step_that_overflows_is_redone_with_more_room(ranks):
    # First the lookup of all slots overflows, and then only that of the chosen ones.
    sizes = [6, 6, 300, 6, 300, 6]
    blocks = [random_block(LONG, rows, seed, LONGEST) for seed, rows in enumerate(sizes)]
    masks = random_masks(blocks)
    masks[2][6:], masks[4][:] = False, True
    config = small_config({"method": "random"}, {"lookup": "device"})
    run = on_ranks(ranks, train_and_watch, config, blocks, masks)[0]
    assert run.attempts.count(2) > 1 and run.attempts.count(4) > 1
    assert_equals_plain_pytorch(run, config, blocks)


@pytest.mark.parametrize("ranks", [1, 2, 3])
def test_the_device_lookup_keeps_each_ranks_budget(ranks):
    blocks = [random_block(LONG, 180, seed, LONGEST) for seed in range(4)]
    config = small_config({"method": "random", "budget": 0.2}, {"lookup": "device"})
    run = on_ranks(ranks, train_and_watch, config, blocks)[0]
    assert_equals_plain_pytorch(run, config, blocks)
    for block, step in zip(blocks, run.steps, strict=True):
        for start in range(0, 180, 180 // ranks):
            share, mask = (block.slice(start, start + 180 // ranks), step["mask"][start:])
            read, every = (selected_rows(LONG, share, one) for one in (mask, mask | True))
            assert 0.2 * len(every) - LONGEST <= len(read) <= 0.2 * len(every)


@pytest.mark.parametrize(("ranks", "lookup"), [(2, "auto"), *((n, "device") for n in (1, 2, 3))])
def test_a_non_finite_step_on_one_rank_and_those_after_it_change_nothing(ranks, lookup):
    blocks = [random_block(LONG, 60, seed, LONGEST) for seed in range(5)]
    blocks[2].values[-1] = float("inf")
    config = small_config({"method": "random"}, {"lookup": lookup})
    for run in on_ranks(ranks, train_and_watch, config, blocks, random_masks(blocks)):
        assert "not finite at step 3" in run.error
        assert lookup == "auto" or 3 in run.attempts  # it was launched before the verdict was read
        assert_equals_plain_pytorch(run, config, blocks[:2])


def update_as_for_adam(world):
    """FBGEMM has no Adam on CPU, so this watches what another optimizer is given."""
    config, given = small_config({"method": "random"}, {"lookup": "device"}), []
    masks, look_up = random_masks(LONG_BLOCKS), TableStore._look_up

    def watch(store, name, owned):
        store._ignores_zeros = False
        given.append((name, store.layout.id_of(owned.rows.long()).tolist()))
        return look_up(store, name, owned)

    with patch.object(TableStore, "_look_up", watch):
        return train_and_watch(world, config, LONG_BLOCKS, masks), config, given


def test_an_optimizer_that_moves_every_row_that_it_is_given_gets_no_padding():
    run, config, given = on_ranks(1, update_as_for_adam)[0]
    assert_equals_plain_pytorch(run, config, LONG_BLOCKS)
    expected = map(selected_rows, [LONG] * len(SIZES), LONG_BLOCKS, random_masks(LONG_BLOCKS))
    assert [ids for name, ids in given if name == "main"] == [
        sorted(rows, key=RowLayout.of(LONG.total_rows).place_of) for rows in expected
    ]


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
            before = weights(pipeline)
            losses = [step.loss for step in pipeline.train(shares(world, BLOCKS))]
            block = BLOCKS[0]
            results[name] = {
                "losses": losses,
                "weights": (after := weights(pipeline)),
                "updates": updates(after, before),
                "together": logits(pipeline, [block])[:20],
                "alone": logits(pipeline, [block.slice(row, row + 1) for row in range(20)]),
            }
    return results


@pytest.fixture(scope="module")
def on_one_rank():
    return on_ranks(1, train_each_model, MODELS, {})[0]


@pytest.mark.parametrize(("ranks", "lookup"), [(2, "auto"), (3, "auto"), (2, "device")])
def test_the_same_global_batches_give_the_same_model_on_any_ranks(on_one_rank, ranks, lookup):
    for results in on_ranks(ranks, train_each_model, MODELS, {"lookup": lookup}):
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
    models = {"aefs": {"dropout": 0.1}, "random": {"method": "random"}}
    return [train_each_model(world, models, mode) for mode in modes]


@pytest.mark.parametrize("lookup", LOOKUPS)
def test_the_exact_pipeline_equals_the_unpipelined_loop_and_the_other_modes_are_near(lookup):
    modes = [{"pipeline": "off"}, {"pipeline": "exact"}, {"pipeline": "stale"}]
    modes += [{"precision": "bfloat16"}, {"wire_precision": "bfloat16"}]
    plain, exact, *others = on_ranks(
        RANKS, train_in_each_mode, [mode | {"lookup": lookup} for mode in modes]
    )[0]
    # A GPU adds a row's gradients in any order.
    assert_close(exact, plain, atol=0 if DEVICE == "cpu" else 1e-6, rtol=0)
    for other in others[: 1 + RANKS]:  # one rank has no wire
        main, expected = (one["aefs"]["weights"]["main"] for one in (other, plain))
        assert 0 < (main - expected).abs().mean() < 0.1 * expected.abs().mean()
    # Where both select the same fields. A table that was never updated would be off by 1.
    for reduced, table in product(others[1 : 1 + RANKS], ("main", "aux")):
        update, expected = (one["random"]["updates"][table] for one in (reduced, plain))
        assert 0 < (update - expected).norm() < 0.2 * expected.norm()


def train_on_a_poisoned_rank(world, lookup):
    block = random_block(MIXED, 20, 0)
    block.values[-1] = float("inf")
    with closing(make_pipeline(world, MIXED, small_config(train={"lookup": lookup}))) as pipeline:
        before = weights(pipeline)
        with pytest.raises(UserError, match="not finite at step 1"):
            list(pipeline.train(shares(world, [block])))
        return before, weights(pipeline)


@pytest.mark.parametrize("lookup", LOOKUPS)
def test_a_non_finite_loss_changes_none_of_the_controllers_weights_or_statistics(lookup):
    for before, after in on_ranks(RANKS, train_on_a_poisoned_rank, lookup):
        assert_close(after, before, atol=0, rtol=0)
