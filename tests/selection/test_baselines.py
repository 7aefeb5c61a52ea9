"""Each published method against its formulas, worked out in plain PyTorch."""

import math

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

from aefs_rec.config.model import METHODS, ModelConfig
from aefs_rec.embedding.host_lookup import HostBatcher
from aefs_rec.embedding.vectors import DenseVectors
from aefs_rec.errors import UserError
from aefs_rec.selection import build_method
from aefs_rec.selection.base import Choice, Clock, summed_log_loss
from tests.reference import MIXED, full_lookup, random_block

ROWS, FIELDS, K, DIM, AUX_DIM = 60, len(MIXED), len(MIXED) // 2, 6, 2
BLOCK = random_block(MIXED, ROWS, 0)
BATCH = HostBatcher(MIXED)(BLOCK)
IDS = BATCH.lookup.ids
TABLE = torch.randn(MIXED.total_rows, DIM, generator=torch.Generator().manual_seed(0))
EMBEDDINGS = full_lookup(MIXED, BLOCK, TABLE)


def build(method, clock=Clock(0, 250, 10_000), **settings):  # noqa: B008
    torch.manual_seed(0)
    settings = {"backbone": "mlp"} | settings
    config = ModelConfig(method, dim=DIM, aux_dim=AUX_DIM, hidden=(8,), stage="search", **settings)
    model = build_method(MIXED, config, 0).train()
    model.clock = clock
    return model


def run(model, embeddings=EMBEDDINGS):
    return model(BATCH, Choice(None), DenseVectors(embeddings))[0]


def mlp(backbone, embeddings):
    hidden = embeddings.flatten(1) @ backbone.first.weights[0].flatten(0, 1) + backbone.first.bias
    return backbone.tower[1](hidden.relu())[:, 0]


def normalised(values):
    return F.batch_norm(values.flatten(0, -2), None, None, training=True).view_as(values)


def scores(linear, embeddings, scale=1, shift=0):
    return (scale * normalised(linear(embeddings.flatten(1))) + shift).relu().softmax(1)


def mvfs_gates(controller, embeddings, sharpness):
    views = [scores(view[1], embeddings) for view in controller.views]
    shares = controller.mixer(torch.cat(views, 1)).sigmoid()
    importance = sum(shares[:, [index]] * view for index, view in enumerate(views))
    return (1 + torch.tanh(sharpness * (importance - 0.1))) / 2


def top_k_weights(values):
    weights = torch.zeros_like(values)
    for row, ranked in enumerate(values.argsort(dim=1, descending=True, stable=True)):
        weights[row, ranked[:K]] = values[row, ranked[:K]] / values[row, ranked[:K]].sum()
    return weights


@pytest.mark.parametrize("controller", ["adafs", "mvfs"])
def test_published_aefs_has_the_loss_and_gradients_of_algorithm_1(controller):
    settings = {"embedding_alignment": 0.3, "prediction_alignment": 0.7}
    model = build("aefs", Clock(500, 250, 10_000), controller=controller, **settings)
    main, aux = EMBEDDINGS.clone().requires_grad_(), torch.randn(ROWS, FIELDS, AUX_DIM)
    leaves = [main, aux.requires_grad_(), *model.parameters()]
    choice = model.choose(BATCH, aux)
    logits, extra = model(BATCH, choice, DenseVectors(main * choice.mask[:, :, None]))
    loss = (summed_log_loss(logits, BATCH) + extra) / ROWS

    if controller == "adafs":
        weights = top_k_weights(scores(model.controller.scorer[1], aux))
    else:
        weights = top_k_weights(mvfs_gates(model.controller, aux, 1.5))
    selected, e_a, e_m = weights > 0, aux * weights[:, :, None], main * weights[:, :, None]
    p_a, p_m = mlp(model.aux_backbone, e_a).sigmoid(), mlp(model.backbone, e_m).sigmoid()
    expected = (
        F.binary_cross_entropy(p_a, BATCH.labels)
        + F.binary_cross_entropy(p_m, BATCH.labels)
        + 0.3 * F.mse_loss(model.widen(e_a[selected]), e_m[selected].detach())
        + 0.7 * F.mse_loss(p_a, p_m.detach())
    )
    assert torch.equal(choice.mask, selected)
    assert_close((logits.sigmoid(), loss), (p_m, expected))
    # The reference's normalisation has no scale and shift to compare.
    wanted = torch.autograd.grad(expected, leaves, allow_unused=True)
    for found, reference in zip(torch.autograd.grad(loss, leaves), wanted, strict=True):
        if reference is not None:
            assert_close(found, reference, atol=1e-5, rtol=1e-3)


@pytest.mark.parametrize(("method", "settings"), [("aefs", {"controller": "adafs"}), ("mvfs", {})])
def test_pretraining_leaves_the_controller_out(method, settings):
    for step, pretraining in ((499, True), (500, False)):
        model = build(method, Clock(step, 250, 10_000), pretrain_epochs=2, **settings)
        aux = EMBEDDINGS[:, :, :AUX_DIM]
        logits, _ = model(BATCH, model.choose(BATCH, aux), DenseVectors(EMBEDDINGS))
        assert torch.allclose(logits, mlp(model.backbone, EMBEDDINGS), atol=1e-5) == pretraining


def test_adafs_weights_sum_to_1_and_hard_selection_keeps_k():
    soft, hard, inputs = build("adafs-soft"), build("adafs"), normalised(EMBEDDINGS)
    expected = scores(soft.controller.scorer[1], inputs, 0.125, 1)
    for model, gates in ((soft, expected), (hard, top_k_weights(expected))):
        assert_close(model.gates(BATCH, inputs).sum(1), torch.ones(ROWS))
        assert_close(run(model), mlp(model.backbone, inputs * gates[:, :, None]))
    assert (hard.gates(BATCH, inputs).count_nonzero(1) == K).all()
    assert_close(run(build("adafs", keep=1.0)), run(soft))


@pytest.mark.parametrize(("step", "sharpness"), [(0, 1), (2000, 3), (9000, 5)])
def test_mvfs_never_removes_a_field(step, sharpness):
    model = build("mvfs", Clock(step, 250, 10_000))
    gates = mvfs_gates(model.controller, EMBEDDINGS, sharpness)
    assert_close(run(model), mlp(model.backbone, EMBEDDINGS * gates[:, :, None]))
    found = model.controller(100 * EMBEDDINGS, model.trained_steps)
    assert len(model.controller.views) == 5
    assert 0.268 < found.min() <= found.max() <= 1


@pytest.mark.parametrize(("first_step", "temperature"), [(0, 0.9), (30_000, 0.01)])
def test_autofield_keeps_a_field_as_often_as_its_logits_say(first_step, temperature):
    model, preference, draws = build("autofield"), torch.linspace(-2, 2, FIELDS), []
    model.logits["keep"].data += preference
    for step in range(first_step, first_step + 2001, 20):
        model.clock = Clock(step)
        draws.append(model.gates(BATCH) > 0.5)
    assert model.temperature.item() == pytest.approx(temperature)
    assert_close(torch.cat(draws).float().mean(0), preference.sigmoid(), atol=0.035, rtol=0)
    assert not set(model.logits.parameters()) & set(model.trained_weights())


def test_optfs_gates_start_at_1_and_apply_to_values_before_pooling():
    model, rows = build("optfs", optfs_penalty=0.01, search_epochs=3), TABLE[IDS]
    with pytest.raises(UserError, match="search stage"):
        model.for_export()
    assert_close(model.gate_rows(rows, BATCH.lookup), rows, atol=0, rtol=2e-7)
    model.logits.data.normal_(std=0.1)
    model.clock = Clock(250, 250, 750)
    open_gates = (200**0.5 * model.logits).sigmoid()
    gated = full_lookup(MIXED, BLOCK, TABLE * open_gates[:, None] * (1 + math.exp(-0.5)))
    main = BATCH.lookup.embed(model.gate_rows(rows, BATCH.lookup))
    logits, penalty = model(BATCH, Choice(None), main)
    assert_close((logits, penalty / ROWS), (mlp(model.backbone, gated), 0.01 * open_gates.sum()))


def test_lpfs_gate_and_shrinkage():
    model = build("lpfs", lpfs_penalty=2.0)
    assert_close(model.gates(BATCH), torch.ones(FIELDS), atol=1e-3, rtol=0)
    model.strengths.data[:4] = torch.tensor([0, 1, -1, 0.1])
    gates = model.gates(BATCH)
    assert gates[:3].tolist() == pytest.approx([0, 3.393, -3.393], abs=1e-3)
    assert torch.autograd.grad(gates[0], model.strengths)[0][0] == pytest.approx(10 * 0.1**0.5)
    model.after_update(0.1, torch.tensor(False))
    assert model.strengths[1] == 1
    model.after_update(0.1, torch.tensor(True))
    assert model.strengths[:4].tolist() == pytest.approx([0, 0.8, -0.8, 0])
    model.clock = Clock(350, 250)  # at steps 0, 100 and 200 of an epoch, and 0 and 100 of the next
    run(model)
    assert model.epsilon.item() == pytest.approx(0.1 * 0.9978**5)


def in_batches(embeddings, size):
    def validation():
        for start in range(0, ROWS, size):
            batch = HostBatcher(MIXED)(BLOCK.slice(start, start + size))
            yield batch, DenseVectors(embeddings[start : start + size])

    return validation


def loss_slopes(model, embeddings, directions):
    """[rows, fields]: each row's loss along each field's direction, by finite differences."""
    backbone, slopes = model.backbone.double(), []
    for field in torch.eye(FIELDS).double():
        nudge = 1e-6 * directions * field[:, None]
        up, down = (
            F.binary_cross_entropy_with_logits(
                mlp(backbone, embeddings + change), BATCH.labels.double(), reduction="none"
            )
            for change in (nudge, -nudge)
        )
        slopes.append((up - down) / 2e-6)
    return torch.stack(slopes, 1).float()


@pytest.mark.parametrize("size", [7, ROWS])
def test_shark_scores_a_constant_field_0_at_any_batch_size(size):
    model, embeddings = build("shark").eval(), EMBEDDINGS.clone()
    embeddings[:, 2] = 0.7
    found = model.importance(in_batches(embeddings, size))
    assert found[2] == 0
    assert_close(
        found, loss_slopes(model, embeddings, embeddings.mean(0) - embeddings).abs().mean(0)
    )


def test_sfs_matches_finite_differences_and_scores_a_zero_field_0():
    model, embeddings = build("sfs").eval(), EMBEDDINGS.clone()
    embeddings[:, 2] = 0
    found = model.importance(in_batches(embeddings, 20))
    by_batch = loss_slopes(model, embeddings, embeddings).view(3, 20, FIELDS).mean(1).abs().mean(0)
    assert found[2] == 0
    assert_close(found, by_batch / by_batch.sum())


@pytest.mark.parametrize(("pinned", "best"), [((), [1, 4, 6]), (("country",), [0, 1, 4])])
def test_autofss_samples_evenly_and_its_policy_finds_the_best_subset(pinned, best):
    model, masks = build("autofss", pinned=pinned), []
    for step in range(50):
        model.clock = Clock(step)
        masks.append(model.choose(BATCH, None).mask)
    rates = torch.cat(masks).float().mean(0)[len(pinned) :]
    even = (K - len(pinned)) / len(rates)
    assert_close(rates, torch.full_like(rates, even), atol=0.03, rtol=0)

    def row_losses(batch, embeddings):  # fields 1 and 4 are worth something only together
        present = embeddings[:, :, 0]
        return -3 * present[:, 1] * present[:, 4] - present[:, 6]

    model.row_losses = row_losses
    importance = model.eval().importance(in_batches(torch.ones_like(EMBEDDINGS), ROWS))
    assert model.best_fields(importance) == best


@pytest.mark.parametrize("backbone", ["mlp", "deepfm", "dcn", "dcnv2", "fm", "autoint"])
def test_every_baseline_trains_every_backbone_on_every_field_kind(backbone):
    for method in METHODS.keys() - {"aefs", "none", "static", "random"}:
        model = build(method, backbone=backbone, optfs_penalty=0.01)
        rows, choice = TABLE[IDS].requires_grad_(), model.choose(BATCH, None)
        main = BATCH.lookup.embed(model.gate_rows(rows, BATCH.lookup))
        summed_log_loss(model(BATCH, choice, main)[0], BATCH).backward()
        for weight in (rows, *model.parameters()):
            assert weight.grad.isfinite().all(), method
        assert all(part.any() for part in rows.grad.split(BATCH.lookup.field_rows)), method
