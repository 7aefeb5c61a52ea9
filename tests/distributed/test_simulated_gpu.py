"""The GPUs' branches on two simulated ones: the same results as on CPU, and no waits."""

import pytest
import torch
from fbgemm_gpu.split_embedding_configs import EmbOptimType
from torch.testing import assert_close
from torchrec.distributed import DistributedModelParallel

from aefs_rec import SelectiveEmbeddingBagCollection, SelectiveSharder
from aefs_rec.config.data import DataConfig
from aefs_rec.config.model import BACKBONE_NAMES, METHODS
from aefs_rec.config.run import Config
from aefs_rec.training.job import load_data, train_on
from benchmarks import simulated_gpu
from benchmarks.device_step import CASES, count_step
from benchmarks.simulated_gpu import LOG, simulate
from tests.harness import DEVICE, on_ranks
from tests.module.test_selection import features, tables
from tests.reference import LONG, LONGEST, RICH, random_block
from tests.runs import write_log
from tests.stepping import small_config, train_from

pytestmark = pytest.mark.skipif(DEVICE != "cpu", reason="real GPUs run the other tests")

MODELS = (
    {method: {"method": method, "backbone": "deepfm"} for method in METHODS}
    | {backbone: {"backbone": backbone} for backbone in BACKBONE_NAMES}
    | {f"aefs-{controller}": {"controller": controller} for controller in ("adafs", "mvfs")}
    | {"budget": {"budget": 0.3, "pinned": ["item"]}, "batch-norm": {"batch_norm": True}}
    | {"earned": {"wide_share": 0.02}}
    | {
        "rich": {"wide_share": 0.02, "history_top": 3, "backbone": "deepfm"},
        "rich-none": {"method": "none"},
    }
    | {"rich-mmoe": {"multi_task": "mmoe", "task_weights": [1, 2, 3], "budget": 0.5}}
)


def train(world, schema, config, blocks):
    """Also the log of each step."""
    logs = []

    def after_step():
        logs.append(LOG.copy())
        LOG.clear()

    return train_from(0, world, schema, config, blocks, after_step), logs


def train_each_model(world):
    blocks = {
        one: [random_block(one, 64, seed, LONGEST) for seed in range(7)] for one in (LONG, RICH)
    }
    # The batch size sets Adam's eps, and a large one keeps it from magnifying rounding errors.
    settings = {"lookup": "device", "batch_size": 10**7}
    schemas = {name: RICH if name.startswith("rich") else LONG for name in MODELS}
    runs = {
        name: (one, small_config(MODELS[name], settings), blocks[one])
        for name, one in schemas.items()
    }
    on_cpu = {name: train(world, *run)[0] for name, run in runs.items()}
    world = simulate(world)
    return {name: (on_cpu[name], *train(world, *run)) for name, run in runs.items()}


@pytest.fixture(scope="module")
def trained():
    return on_ranks(2, train_each_model)[0]


@pytest.mark.parametrize("name", MODELS)
def test_each_method_and_backbone_trains_as_on_cpu_and_never_waits(trained, name):
    on_cpu, simulated, logs = trained[name]
    assert_close(simulated, on_cpu, atol=1e-5, rtol=1e-4)
    assert simulated["updates"]["main"].abs().max() > 1e-3
    # The first steps measure the capacities, and the last has no other to launch.
    assert [entry for log in logs[2:-1] for entry in log if entry.kind == "wait"] == []


def count_steps(world):
    return {
        (name, graph, share): count_step(world, workload, 256, cuda_graph=graph, wide_share=share)
        for name, workload in CASES.items()
        for graph, share in ((True, 0.1), (False, 1))
    }


def test_the_launches_and_waits_of_a_steady_step():
    pinned = ("launches", "waits", "collectives", "copies", "same_ops_and_shapes")
    for counts in on_ranks(2, count_steps):
        assert {case: [one[key] for key in pinned] for case, one in counts.items()} == {
            ("single", True, 0.1): [6, 0, 0, 2, True],
            ("multi-hot", True, 0.1): [6, 0, 0, 2, True],
            ("single", False, 1): [93, 0, 7, 2, True],
            ("multi-hot", False, 1): [122, 0, 7, 2, True],
        }


def whole_runs(world, folder):
    files = {f"{split}_path": str(folder / f"{split}.parquet") for split in ("valid", "test")}
    data = DataConfig(path=str(folder / "train.parquet"), label="click", min_count=1, **files)
    train = {"batch_size": 200, "epochs": 2, "validations_per_epoch": 1, "lookup": "device"}
    config = Config(data).updated({"model": {"dim": 4, "hidden": [8]}, "train": train})
    prepared, results = load_data(data), []
    for name, ranks in (("cpu", lambda: world), ("simulated", lambda: simulate(world))):
        configs = {one: config.updated({"model": {"method": one}}) for one in METHODS}
        runs = {one: (configs[one], prepared, folder / name / one) for one in METHODS}
        results.append({one: train_on(ranks(), *run)["test"] for one, run in runs.items()})
    return results


def test_each_methods_stages_validations_and_checkpoints_run_as_on_cpu(tmp_path):
    on_cpu, simulated = on_ranks(2, whole_runs, write_log(tmp_path))[0]
    for method in METHODS:
        for key in ("auc", "logloss"):
            assert simulated[method][key] == pytest.approx(on_cpu[method][key], rel=1e-3), method


def step_the_module(world):
    fused, outputs = {"optimizer": EmbOptimType.EXACT_SGD, "learning_rate": 0.1}, []
    for device in (lambda: world.device, lambda: simulate(world).device):
        torch.manual_seed(0)
        model = torch.nn.ModuleDict(
            {"bags": SelectiveEmbeddingBagCollection(tables(), wide_share=0.05)}
        )
        sharders = [SelectiveSharder(fused)]
        device()
        DistributedModelParallel(model, sharders=sharders, init_data_parallel=False)
        bags = model["bags"]
        batches, seen = [features(10 * step + world.rank) for step in range(4)], []
        for batch in bags.prefetch(batches, lambda batch: batch):
            LOG.clear()
            pooled = bags(batch).values()
            pooled.sin().sum().backward()
            waits = [one for one in LOG if one.kind == "wait" and not one.on_side_stream]
            seen.append(pooled.detach().cpu())
        outputs.append((pooled.device.type, seen, waits))
    return outputs


def test_the_module_looks_up_and_updates_as_on_cpu_and_never_waits_for_the_compute_stream():
    for (_, on_cpu, _), (device, simulated, waits) in on_ranks(2, step_the_module):
        assert (device, waits) == ("sim", [])
        assert_close(simulated, on_cpu)


def misuse(world):
    device = simulate(world).device
    values, side = torch.ones(3).to(device), simulated_gpu.Stream()
    with pytest.raises(RuntimeError, match="same device"):
        values + torch.ones(3)
    with torch.get_device_module(device).stream(side):
        doubled = values * 2
    with pytest.raises(RuntimeError, match="without waiting"):
        doubled.sum()
    simulated_gpu.COMPUTE.wait_event(side.record_event())
    with pytest.raises(RuntimeError, match="without record_stream"):
        doubled.sum()
    LOG.clear()
    values.sum().item(), values[values > 0], values.nonzero(), values.cpu()
    return [entry.kind for entry in LOG]


def test_the_simulation_notices_waits_and_what_a_gpu_would_get_wrong():
    assert on_ranks(1, misuse)[0].count("wait") == 4
