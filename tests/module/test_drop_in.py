"""The same habits on a stock collection and on a converted one, with the same expectations."""

import copy
import io
import threading
from dataclasses import dataclass
from functools import partial
from unittest.mock import patch

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from fbgemm_gpu.split_embedding_configs import EmbOptimType
from torch import nn
from torch.testing import assert_close
from torchrec import DataType, EmbeddingBagCollection, KeyedJaggedTensor, PoolingType
from torchrec.distributed import DistributedModelParallel, ShardingEnv, TrainPipelineSparseDist
from torchrec.distributed.embeddingbag import EmbeddingBagCollectionSharder
from torchrec.distributed.planner import EmbeddingShardingPlanner, Topology
from torchrec.optim import CombinedOptimizer, KeyedOptimizerWrapper
from torchrec.optim.apply_optimizer_in_backward import apply_optimizer_in_backward
from torchrec.optim.optimizers import in_backward_optimizer_filter
from torchrec.streamable import Pipelineable

from aefs_rec import convert, unshard
from aefs_rec.module.inputs import KeyedInput
from tests.harness import on_ranks
from tests.module.test_selection import copy_state_dict, features, table

RATE = 0.1
SGD = {"optimizer": EmbOptimType.EXACT_SGD, "learning_rate": RATE}
ADAGRAD = {"optimizer": EmbOptimType.EXACT_ROWWISE_ADAGRAD, "learning_rate": RATE}
ALL = {"keep": 1.0, "wide_share": 1.0}
OUTPUTS = ["user", "history", "item@catalogue", "tags", "item@again"]
FEW = {"keep": 0.5, "wide_share": 1 / 256}


def mixed_tables(**options):
    """Two widths in turn, a shared table, a feature in two tables, and both poolings."""
    return [
        table("users", 20, ["user"], **options),
        table("catalogue", 30, ["history", "item"], 16, **options),
        table("tags", 10, ["tags"], pooling=PoolingType.MEAN, **options),
        table("again", 12, ["item"], 16, **options),
    ]


class TableWise(EmbeddingBagCollectionSharder):
    """Stock would replicate such small tables, and leave them to the dense optimizer."""

    def sharding_types(self, device):
        return ["table_wise"]


@dataclass
class Batch(Pipelineable):
    sparse: KeyedJaggedTensor

    def to(self, device, non_blocking=False):
        return Batch(self.sparse.to(device, non_blocking))

    def record_stream(self, stream):
        self.sparse.record_stream(stream)


class Model(nn.Module):
    def __init__(self, bags):
        super().__init__()
        self.bags, self.scale = bags, nn.Parameter(torch.ones(()))

    def forward(self, batch):
        pooled = self.bags(batch.sparse)
        values = torch.cat([pooled[name] for name in OUTPUTS], 1)
        return (values.sin() * self.scale).sum(), values.detach()


def trained_bags():
    torch.manual_seed(0)
    return EmbeddingBagCollection(mixed_tables())


def build(world, options, fused=SGD, bags=None, group=None):
    """Without `options` the collection stays stock."""
    model, sharders = Model(bags or trained_bags()), [TableWise(dict(fused))]
    if options:
        sharders = convert(model, sharders, **options)
    group = group or dist.group.WORLD
    topology = Topology(
        group.size(), world.device.type, local_world_size=min(world.local_size, group.size())
    )
    plan = EmbeddingShardingPlanner(topology).plan(model, sharders)
    env = ShardingEnv.from_process_group(group)
    model = DistributedModelParallel(model, env, world.device, plan, sharders)
    if not options:  # stock draws new weights for a collection that was on the CPU
        copy_state_dict(model.module.bags.state_dict(), trained_bags().state_dict())
    return model


def batch_of(world, seed, samples=6):
    return Batch(features(10 * seed + world.rank, samples)).to(world.device)


@torch.no_grad()
def outputs(world, model):
    return model(Batch(features(99, 30)).to(world.device))[1].cpu()


def beyond_the_narrow_rows(values):
    """In the first four columns, the narrow row and the wide one each take a step."""
    return torch.cat([one[:, 4:] for one in values.split([8, 16, 16, 8, 16], 1)], 1)


def one_pass(world, model):
    model(batch_of(world, 0))[0].backward()


def two_passes(world, model):
    loss, _ = model(batch_of(world, 0))
    loss.backward(retain_graph=True)
    (2 * loss).backward()


def accumulation(world, model):
    one_pass(world, model)
    with model._dmp_wrapped_module.no_sync():
        model(batch_of(world, 1))[0].backward()
    model(batch_of(world, 2))[0].backward()


def two_calls(world, model):
    one_pass(world, model)
    sum(
        model.module.bags(batch_of(world, n).sparse).values().sin().sum() for n in (1, 2)
    ).backward()


def schedule(world, model):
    optimizer = model.fused_optimizer
    for step in range(3):
        for group in optimizer.param_groups:
            group["lr"] = RATE / 10**step
        optimizer.step()
        model(batch_of(world, step))[0].backward()


def pipeline(world, model, steps=5):
    dense = dict(in_backward_optimizer_filter(model.named_parameters()))
    sgd = KeyedOptimizerWrapper(dense, partial(torch.optim.SGD, lr=0.0))
    loop = TrainPipelineSparseDist(model, CombinedOptimizer([sgd]), world.device)
    batches = iter([Batch(features(10 * step + world.rank)) for step in range(steps)])
    for _ in range(steps):
        loop.progress(batches)
    loop.detach()


HABITS = [one_pass, two_passes, accumulation, two_calls, schedule, pipeline]


def follow_each_habit(world):
    results = {}
    for name, options in (("stock", None), ("ours", ALL)):
        for habit in HABITS:
            model = build(world, options)
            before = outputs(world, model)
            habit(world, model)
            results[name, habit.__name__] = before, outputs(world, model)
        bags = trained_bags()
        apply_optimizer_in_backward(torch.optim.SGD, bags.parameters(), {"lr": 0.5})
        model = build(world, options, {}, bags)
        before = outputs(world, model)
        one_pass(world, model)
        results[name, "in_backward"] = before, outputs(world, model)
        results[name] = model.module.bags(batch_of(world, 0).sparse).keys()
    return results


@pytest.fixture(scope="module", params=[1, 2])
def followed(request):
    return on_ranks(request.param, follow_each_habit)[0]


@pytest.mark.parametrize("habit", [*(one.__name__ for one in HABITS), "in_backward"])
def test_a_habit_changes_the_rows_as_it_does_stocks(followed, habit):
    (start, stock), (before, ours) = followed["stock", habit], followed["ours", habit]
    assert followed["ours"] == trained_bags()(features(0)).keys() == OUTPUTS
    assert_close(before, start)
    assert (stock - start).abs().max() > 0.05
    assert_close(beyond_the_narrow_rows(ours), beyond_the_narrow_rows(stock))


def watch_the_pipeline(world):
    events, read = [], KeyedInput.__call__

    def noted(self, sparse):
        events.append(threading.current_thread().name)
        return read(self, sparse)

    model = build(world, FEW, ADAGRAD)
    start = model.module.bags._start
    model.module.bags._start = lambda sparse: events.append("start") or start(sparse)
    model.module.scale.register_hook(lambda _: events.append("backward"))
    with patch.object(KeyedInput, "__call__", noted):
        pipeline(world, model, 3)
    return events


def test_the_pipeline_starts_each_batch_a_step_early_and_on_the_loaders_thread():
    for events in on_ranks(2, watch_the_pipeline):
        own = [one for one in events if one in ("start", "backward")]
        assert own == ["start", "start", "backward", "start", "backward", "backward"]
        assert {one[:11] for one in events} - set(own) == {"aefs-loader"}


def train_on_two_of_three(world):
    pair, results = dist.new_group([0, 1]), []
    for options in (None, ALL, FEW) if world.rank < 2 else ():
        two_passes(world, model := build(world, options, group=pair))
        results.append(beyond_the_narrow_rows(outputs(world, model)))
    world.gather(None)
    return results


def test_some_of_the_ranks_train_without_the_others():
    (stock, ours, few), second, _ = on_ranks(3, train_on_two_of_three)
    assert_close(ours, stock)
    assert_close(second[2], few)


def state_of(model):
    return {"model": model.state_dict(), "optimizer": model.fused_optimizer.state_dict()}


def save_or_load(world, folder):
    """One step more, on the same rows whatever the ranks, shows the optimizer's state."""
    results = []
    for number, options in enumerate((None, ALL, FEW)):
        model, place = build(world, options, ADAGRAD), folder / str(number)
        if world.anywhere(place.exists()):
            dcp.load(state := state_of(model), checkpoint_id=place)
            model.load_state_dict(state["model"])
            model.fused_optimizer.load_state_dict(state["optimizer"])
        else:
            for step in range(10):
                model(batch_of(world, step))[0].backward()
            dcp.save(state_of(model), checkpoint_id=place)
        saved = outputs(world, model)
        model.eval()(Batch(features(7)).to(world.device))[0].backward()
        results.append((saved, outputs(world, model)))
    return results


def test_a_checkpoint_loads_on_another_number_of_ranks(tmp_path):
    saved = on_ranks(2, save_or_load, tmp_path)[0]
    assert_close(on_ranks(1, save_or_load, tmp_path)[0], saved)
    assert_close(on_ranks(3, save_or_load, tmp_path)[0], saved)


def train_and_unshard(world):
    results = []
    for options, dtype in ((None, "float32"), (FEW, "float32"), (FEW, "int8"), (ALL, "float16")):
        pipeline(world, model := build(world, options, ADAGRAD), 12)
        torch.save(unshard(model, dtype), file := io.BytesIO())
        results.append((dtype, outputs(world, model.eval()), file.getvalue()))
    return results


def test_an_unsharded_model_scores_alike_without_a_process_group():
    assert not dist.is_initialized()
    for dtype, expected, stored in on_ranks(2, train_and_unshard)[1]:
        _, values = torch.load(io.BytesIO(stored), weights_only=False)(Batch(features(99, 30)))
        assert_close(values, expected, atol=1e-6 if dtype == "float32" else 0.02, rtol=1e-5)
        assert dtype == "float32" or not torch.equal(values, expected)


def start_with_few_rows(world):
    bags = trained_bags()
    bags.embedding_bags["users"].weight.data[3] *= 100
    ids = torch.arange(10).repeat(4)
    sparse = KeyedJaggedTensor.from_lengths_sync(
        ["user", "history", "item", "tags"], ids, torch.ones_like(ids)
    )
    model = build(world, FEW | {"keep": 1.0}, bags=copy.deepcopy(bags))
    options = {"weight_init_min": 1.0, "weight_init_max": 2.0, "data_type": DataType.FP16}
    meta = EmbeddingBagCollection(mixed_tables(**options), device=torch.device("meta"))
    fresh = build(world, FEW, bags=meta)
    types = {one.dtype for one in fresh.module.bags.tables.state_dict().values()}
    with torch.no_grad():
        ours, new = (
            one.module.bags(sparse.to(world.device)).values().cpu() for one in (model, fresh)
        )
        return bags(sparse).values(), ours, new, types


def test_with_few_main_rows_the_longest_are_kept_and_narrow_rows_start_as_configured():
    stock, ours, new, types = on_ranks(2, start_with_few_rows)[0]
    assert_close(ours[:, :4], stock[:, :4])
    assert_close(ours[3, :8], stock[3, :8])
    wide, trained = (beyond_the_narrow_rows(one) for one in (ours, stock))
    assert 0.1 < (wide == 0).float().mean() < 0.9
    assert_close(wide[wide != 0], trained[wide != 0])
    assert 1 <= new[:, :4].min() < new[:, :4].max() <= 2 and types == {torch.float16}


@pytest.mark.parametrize(
    ("options", "named"),
    [
        ({"num_embeddings_post_pruning": 5}, "num_embeddings_post_pruning=5"),
        ({"need_pos": True}, "need_pos"),
        ({"data_type": DataType.INT8}, "data_type"),
        ({"weighted": True}, "bags is weighted"),
    ],
)
def test_what_does_not_work_is_refused_by_name_and_changes_nothing(options, named):
    weighted = options.pop("weighted", False)
    bags = EmbeddingBagCollection(mixed_tables(**options), weighted, torch.device("meta"))
    model = nn.ModuleDict({"first": trained_bags(), "bags": bags})
    with pytest.raises(ValueError, match=named):
        convert(model)
    assert type(model["first"]) is EmbeddingBagCollection
    convert(model, only=["first"])
    assert type(model["first"]) is not EmbeddingBagCollection and model["bags"] is bags
