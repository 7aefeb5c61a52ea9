from itertools import combinations

import pytest
import torch
from torch.testing import assert_close

from aefs_rec.backbones import BACKBONES
from aefs_rec.backbones.layers import BatchNorm, Shape
from aefs_rec.backbones.networks import HEADS, WIDTH
from aefs_rec.config.model import ModelConfig
from aefs_rec.embedding.vectors import DenseVectors
from tests.harness import on_ranks


def linear(layer, embeddings):
    return embeddings.flatten(1) @ torch.cat(list(layer.weights), 1).flatten(0, 1) + layer.bias


def pairs(embeddings):
    fields = embeddings.unbind(1)
    return sum((a * b).sum(1) for a, b in combinations(fields, 2))


def mlp(model, embeddings):
    hidden = linear(model.first, embeddings)[:, :6]
    for layer in (model.tower[1], model.tower[3]):
        hidden = layer(hidden.relu())
    return hidden[:, 0]


def dcn(model, embeddings):
    """The textbook cross layers, with biases that give the model's learned dot products."""
    *crosses, output = torch.cat(list(model.first.weights), 1).flatten(0, 1)[:, 6:].T
    constants = model.first.bias[6:]
    first = crossed = embeddings.flatten(1)
    total_bias = torch.zeros_like(output)
    for w, following, constant in zip(crosses, [*crosses[1:], output], constants[1:], strict=True):
        bias = following * constant / following.dot(following) - total_bias
        crossed = first * (crossed @ w)[:, None] + bias + crossed
        total_bias = total_bias + bias
    return mlp(model, embeddings) + crossed @ output


def dcnv2(model, embeddings):
    first = crossed = embeddings.flatten(1)
    for down, up in model.crosses:
        crossed = first * (crossed @ (up.weight @ down.weight).T + up.bias) + crossed
    return mlp(model, embeddings) + model.output(crossed)[:, 0]


def autoint(model, fields):
    for layer in model.layers:
        query, key, value, residual = layer(fields).split(WIDTH, 2)
        heads = zip(*(part.chunk(HEADS, 2) for part in (query, key, value)), strict=True)
        attended = torch.cat([(q @ k.mT).softmax(2) @ v for q, k, v in heads], 2)
        fields = (attended + residual).relu()
    return model.output(fields.flatten(1))[:, 0]


EQUATIONS = {
    "mlp": mlp,
    "fm": lambda model, e: linear(model.first_order, e)[:, 0] + pairs(e),
    "deepfm": lambda model, e: mlp(model, e) + pairs(e),
    "dcn": dcn,
    "dcnv2": dcnv2,
    "autoint": autoint,
}


@pytest.mark.parametrize("name", BACKBONES)
def test_backbone_equals_its_equations(name):
    torch.manual_seed(0)
    model = BACKBONES[name](Shape(5, (8, 3)), ModelConfig(hidden=(6, 4))).double()
    for parameter in model.parameters():
        parameter.data.normal_(std=0.3)
    if name == "dcn":
        model.first.bias.data[6] = 0  # nothing has been added before the first cross layer
    embeddings = torch.randn(9, 5, 11, dtype=torch.float64)
    parts = [DenseVectors(part) for part in embeddings.split([8, 3], 2)]
    assert_close(model(parts), EQUATIONS[name](model, embeddings))
    assert model([DenseVectors(part.values[:0]) for part in parts]).shape == (0,)


def normalise_share(world, values, direction):
    share = [slice(0, 7), slice(7, 7), slice(7, 10)][world.rank]
    mine = values[share].to(world.device).requires_grad_()
    output = BatchNorm(4).to(world.device)(mine)
    output.backward(direction[share].to(world.device))
    return output.detach().cpu(), mine.grad.cpu()


def test_batch_norm_over_ranks_equals_pytorchs_on_the_whole_batch():
    values, direction = torch.randn(2, 10, 4).unbind()
    outputs, gradients = zip(*on_ranks(3, normalise_share, values, direction), strict=True)
    expected = torch.nn.BatchNorm1d(4)(values.requires_grad_())
    expected.backward(direction)
    assert_close(torch.cat(outputs), expected, atol=1e-4, rtol=1e-4)
    assert_close(torch.cat(gradients), values.grad, atol=1e-4, rtol=1e-4)


class AllBackbones(torch.nn.ModuleList):
    def forward(self, embeddings):
        return [backbone([DenseVectors(embeddings)]) for backbone in self]


@pytest.mark.filterwarnings("ignore")
def test_onnx_runtime_gives_every_backbones_logits_for_several_tasks():
    import onnxruntime

    shape, config = Shape(3, (4,), tasks=2), ModelConfig(hidden=(6,), interaction_layers=1)
    model = AllBackbones(kind(shape, config) for kind in BACKBONES.values()).eval()
    embeddings = torch.randn(5, 3, 4)
    graph = torch.onnx.export(model, (embeddings,), dynamo=True, verbose=False).model_proto
    session = onnxruntime.InferenceSession(graph.SerializeToString())
    found = session.run(None, {"embeddings": embeddings.numpy()})
    assert_close([*map(torch.from_numpy, found)], model(embeddings))
