"""The module in a user's own model, beside an ordinary collection."""

import copy
import gc
from functools import partial

import pytest
import torch
from fbgemm_gpu.split_embedding_configs import EmbOptimType
from torch import nn
from torch.distributed._shard.sharded_tensor import ShardedTensor
from torch.testing import assert_close
from torchrec import (
    DataType,
    EmbeddingBagCollection,
    EmbeddingBagConfig,
    KeyedJaggedTensor,
    PoolingType,
)
from torchrec.distributed import DistributedModelParallel
from torchrec.distributed.embeddingbag import EmbeddingBagCollectionSharder
from torchrec.distributed.sharding_plan import (
    column_wise,
    construct_module_sharding_plan,
    data_parallel,
    table_wise,
)
from torchrec.distributed.types import ShardingPlan

from aefs_rec import SelectiveEmbeddingBagCollection, SelectiveSharder
from aefs_rec.data.synthetic import SyntheticLog
from aefs_rec.distributed.store import Fetch
from aefs_rec.module.inputs import KeyedInput, outputs_of
from benchmarks import dlrm_speed
from examples import dlrm
from tests.harness import RANKS, on_ranks

RATE = 0.1
KEYS = ["tags", "other", "history", "item", "user"]
SELECTIVE = ["user", "item", "history", "tags"]


def table(name, rows, features, dim=8, **options):
    return EmbeddingBagConfig(
        name=name, num_embeddings=rows, embedding_dim=dim, feature_names=features, **options
    )


def tables():
    return [
        table("catalogue", 30, ["history", "item"]),
        table("tags", 10, ["tags"], pooling=PoolingType.MEAN),
        table("users", 20, ["user"]),
    ]


def features(seed, samples=6):
    generator = torch.Generator().manual_seed(seed)
    lengths = torch.randint(0, 4, (len(KEYS), samples), generator=generator)
    lengths[3:] = 1
    values = torch.randint(0, 10, (int(lengths.sum()),), generator=generator)
    return KeyedJaggedTensor.from_lengths_sync(KEYS, values, lengths.flatten())


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.selective = SelectiveEmbeddingBagCollection(tables(), single_valued=["user", "item"])
        self.other = EmbeddingBagCollection([table("other", 10, ["other"], 4)], device="meta")
        self.scale = nn.Parameter(torch.ones(()))

    def forward(self, sparse):
        pooled = self.selective(sparse)
        other = self.other(sparse).values().sum() * self.scale
        return torch.stack([pooled[name] for name in SELECTIVE], 1), other


def step_in_a_users_model(world, trained):
    fused = {"optimizer": EmbOptimType.EXACT_SGD, "learning_rate": RATE}
    sharders = [EmbeddingBagCollectionSharder(fused_params=fused), SelectiveSharder(fused)]
    model = DistributedModelParallel(Model(), device=world.device, sharders=sharders)
    bags, steps = model.module.selective, []
    bags.start_from(trained)
    batches = [features(10 * step + world.rank) for step in range(3)]
    for step, batch in enumerate(bags.prefetch(batches, lambda batch: batch)):
        if step == 2:
            bags.steps.fill_(5001)  # a step at which the controller does not learn
        with torch.no_grad():  # as a validation in the middle of an epoch would
            model(features(99).to(world.device))
        embeddings, other = model(batch.to(world.device))
        mask = torch.stack([bags.selected[name] for name in SELECTIVE], 1)
        (embeddings.sin().sum() + other).backward()
        steps.append((embeddings.detach().cpu(), mask.cpu()))
    return steps


def test_outputs_and_updates_equal_an_ordinary_collection_with_a_mask():
    torch.manual_seed(0)
    wide = EmbeddingBagCollection(tables())
    ranks = on_ranks(2, step_in_a_users_model, copy.deepcopy(wide))
    narrow = copy.deepcopy(wide)
    for first, rest in zip(narrow.parameters(), wide.parameters(), strict=True):
        first.data[:, 4:], rest.data[:, :4] = 0, 0
    sgd = torch.optim.SGD([*wide.parameters(), *narrow.parameters()], lr=RATE / 2)
    for step in range(3):
        sgd.zero_grad()
        for rank, steps in enumerate(ranks):
            embeddings, mask = steps[step]
            pooled = [bags(features(10 * step + rank)) for bags in (wide, narrow)]
            main, aux = (torch.stack([one[name] for name in SELECTIVE], 1) for one in pooled)
            expected = main * mask[:, :, None] + aux * (torch.arange(8) < 4)
            assert_close(embeddings, expected)
            assert mask.sum(1).tolist() == [2] * 6
            expected.sin().sum().backward()
        sgd.step()


def start_from_a_sharded_collection(world, trained):
    placements = {
        "catalogue": column_wise(ranks=[1, 0]),
        "tags": data_parallel(),
        "users": table_wise(rank=1),
    }
    old = nn.ModuleDict({"bags": EmbeddingBagCollection(tables(), device="meta")})
    plan = construct_module_sharding_plan(old["bags"], placements, device_type=world.device.type)
    old = DistributedModelParallel(old, device=world.device, plan=ShardingPlan({"bags": plan}))
    sharded = old.module["bags"]
    copy_state_dict(sharded.state_dict(), trained.state_dict())
    new = nn.ModuleDict({"bags": SelectiveEmbeddingBagCollection(tables(), keep=1)})
    bags = DistributedModelParallel(new, device=world.device, sharders=[SelectiveSharder({})])
    bags = bags.module["bags"]
    with pytest.raises(ValueError, match="no table catalogue"):
        bags.start_from(EmbeddingBagCollection(tables()[1:]))
    bags.start_from(sharded)
    with torch.no_grad():
        pooled = bags(features(0, 40).to(world.device))
    return {name: pooled[name].cpu() for name in SELECTIVE}


def copy_state_dict(sharded, whole):
    for name, weight in sharded.items():
        if not isinstance(weight, ShardedTensor):
            weight.copy_(whole[name])
            continue
        for shard in weight.local_shards():
            column, width = shard.metadata.shard_offsets[1], shard.metadata.shard_sizes[1]
            shard.tensor.detach().copy_(whole[name][:, column : column + width])


def test_it_starts_from_a_sharded_collection_with_the_same_outputs():
    trained = EmbeddingBagCollection(tables())
    expected = trained(features(0, 40)).to_dict()
    for pooled in on_ranks(2, start_from_a_sharded_collection, trained):
        assert_close(pooled, expected)


def shard_alone(world, configs):
    model = nn.ModuleDict({"bags": SelectiveEmbeddingBagCollection(configs, keep=1)})
    fused = {"optimizer": EmbOptimType.EXACT_SGD, "learning_rate": RATE}
    sharders = [SelectiveSharder(fused)]
    DistributedModelParallel(model, None, world.device, sharders=sharders, init_data_parallel=False)
    return model["bags"]


def every_row(world, bags, rows=20):
    ids = torch.arange(rows).repeat(2)
    sparse = KeyedJaggedTensor.from_lengths_sync(["a", "b"], ids, torch.ones_like(ids))
    return bags(sparse.to(world.device)).values()


def go_backward_twice(world):
    bags = shard_alone(world, [table(name, 20, [name]) for name in "ab"])
    before = every_row(world, bags)
    before.sum().backward(retain_graph=True)
    (2 * before).sum().backward()
    change = (every_row(world, bags) - before).detach().cpu()
    gc.disable()
    del before
    return change, sum(type(one) is Fetch for one in gc.get_objects())


def test_each_backward_pass_reaches_the_tables_and_leaves_nothing_behind():
    narrow_too = torch.tensor([2.0] * 4 + [1.0] * 4).repeat(20, 2)
    for change, fetches in on_ranks(RANKS, go_backward_twice):
        assert_close(change, -3 * RATE * narrow_too)
        assert fetches == 0


def start_as_configured(world):
    half = {"data_type": DataType.FP16}
    configs = [
        table("a", 20, ["a"], weight_init_min=1.0, weight_init_max=2.0, **half),
        table("b", 20, ["b"], init_fn=partial(nn.init.constant_, val=-3.0), **half),
    ]
    bags = shard_alone(world, configs)
    (before := every_row(world, bags)).sum().backward()
    with torch.no_grad():
        after = every_row(world, bags)
    return before.detach().cpu(), after.cpu(), [w.dtype for w in bags.tables.state_dict().values()]


def test_each_table_starts_as_its_config_says_and_has_its_type():
    for before, after, types in on_ranks(RANKS, start_as_configured):
        a, b = before[:, 4:8], before[:, 12:]  # the columns without a narrow row
        assert 1 <= a.min() < 1.2 < 1.8 < a.max() <= 2 and (b == -3).all()
        assert_close(after[:, 4:8], a - RATE, atol=2e-3, rtol=0)
        assert types == [torch.float16] * 2


def test_bad_input_is_refused_by_name():
    with pytest.raises(ValueError, match="history is single_valued"):
        KeyedInput(outputs_of(tables()), ["history"])(features(0))
    with pytest.raises(ValueError, match="tags has an id outside its 3 rows"):
        KeyedInput(outputs_of([table("tags", 3, ["tags"])]), [])(features(0))
    with pytest.raises(ValueError, match=r"lacks .*colour"):
        KeyedInput(outputs_of([table("colour", 3, ["colour"])]), [])(features(0))
    with pytest.raises(RuntimeError, match="SelectiveSharder"):
        SelectiveEmbeddingBagCollection(tables())(features(0))


def run_the_example(world):
    log = SyntheticLog((10, 100, 30, 50), contexts=1, planted=2, rows=16_384)
    train, test = ([*dlrm_speed.batches(world, log, split, 128)] for split in ("train", "test"))
    pair = [dlrm_speed.Contender(world, dlrm_speed.dlrm(log, 8, (64,)), n) for n in (False, True)]
    dlrm.STEPS = 60
    return *(one.train(train) and one.auc(test) for one in pair), dlrm.train(world.device)


def test_the_dlrm_example_learns_as_well_as_the_original():
    original, selective, loss = on_ranks(2, run_the_example)[0]
    assert selective > original - 0.02 > 0.6
    assert loss < 0.66
