"""Steps that CUDA graphs replay, on real GPUs or else simulated ones, against launched steps."""

from contextlib import closing
from unittest.mock import patch

import pytest
import torch
import torch.distributed as dist
from torch.testing import assert_close

from aefs_rec.backbones.networks import MLP
from benchmarks.simulated_gpu import Event, simulate
from tests.harness import DEVICE, on_ranks
from tests.reference import LONG, LONGEST, SPARSE, random_block
from tests.stepping import make_pipeline, shares, small_config, train_from, weights

# A last batch that is short on one rank alone, a batch that overflows, and lasting longer ones.
SIZES = [64] * 16 + [63] + [64] * 36 + [400] + [64] * 8 + [90] * 10
CASES = {
    "aefs": (SPARSE, {"backbone": "deepfm", "warmup_steps": 995}),
    "budget": (LONG, {"budget": 0.5, "wide_share": 0.1}),
    "dropout": (LONG, {"method": "none", "dropout": 0.2, "batch_norm": True}),
}
GRAPHS = {"cuda_graph": True}


class OwnBackbone(MLP):
    pass


class CapturableBackbone(MLP):
    capturable = True


def on_gpus(world):
    return simulate(world) if DEVICE == "cpu" else world


def counting_replays(world):
    graph = torch.get_device_module(world.device).CUDAGraph
    return patch.object(graph, "replay", autospec=True, side_effect=graph.replay)


def train_with_and_without_graphs(world):
    world, results = on_gpus(world), {}
    for name, (schema, model) in CASES.items():
        blocks = [random_block(schema, rows, seed, LONGEST) for seed, rows in enumerate(SIZES)]
        for graph in (False, True):
            config = small_config(model, {"cuda_graph": graph, "batch_size": 10**7})
            with counting_replays(world) as replays:  # through the end of the warm-up, and probes
                results[name, graph] = (
                    train_from(990, world, schema, config, blocks),
                    replays.call_count,
                )
    return results


@pytest.mark.parametrize("ranks", [1, 2])
def test_graphs_train_as_the_launches_do(ranks):
    results = on_ranks(ranks, train_with_and_without_graphs)[0]
    tolerance = 0 if DEVICE == "cpu" else 1e-4  # a GPU adds a row's gradients in any order
    for name in CASES:
        (launched, none), (replayed, replays) = results[name, False], results[name, True]
        assert_close(replayed, launched, atol=tolerance, rtol=tolerance)
        assert none == 0 and replays > len(SIZES) / 2
        assert replayed["updates"]["main"].abs().max() > 0.01


def lower_the_rates_halfway(world):
    world, blocks, results = on_gpus(world), [random_block(SPARSE, 64, n) for n in range(8)], []
    for graph in (False, True):
        config = small_config({"method": "none"}, {"cuda_graph": graph, "batch_size": 10**4})
        with closing(make_pipeline(world, SPARSE, config)) as pipeline:
            for scale in (1.0, 0.1):
                pipeline.scale_rates(scale)
                list(pipeline.train(shares(world, blocks)))
            results.append(weights(pipeline))
    return results


def test_a_graph_follows_a_change_of_the_rates():
    assert_close(*on_ranks(1, lower_the_rates_halfway)[0], atol=1e-5, rtol=1e-4)


def stop_on_the_last_rank(world):
    world, blocks = on_gpus(world), [random_block(SPARSE, 64, 0)] * 30
    with closing(
        make_pipeline(world, SPARSE, small_config({"method": "none"}, GRAPHS))
    ) as pipeline:
        for number, step in enumerate(pipeline.train(shares(world, blocks)), 1):
            pipeline.stop_requested = number >= 10 and world.rank == world.size - 1
            if step.stop_requests:
                return number, pipeline.method.clock.step, pipeline.optimizer.state()["step"].item()
    return None


def test_one_ranks_request_to_stop_reaches_all_with_the_model_of_that_step():
    assert on_ranks(2, stop_on_the_last_rank) == [(13, 13, 13)] * 2


def replays_of_each_backbone(world):
    world, blocks, counts = on_gpus(world), [random_block(SPARSE, 64, 0)] * 8, []
    for kind in (OwnBackbone, CapturableBackbone):
        config = small_config({"method": "none", "backbone": f"{__name__}:{kind.__name__}"}, GRAPHS)
        with counting_replays(world) as replays:
            train_from(0, world, SPARSE, config, blocks)
        counts.append(replays.call_count)
    return counts


def test_a_users_backbone_is_replayed_only_if_it_says_that_it_can_be():
    own, capturable = on_ranks(1, replays_of_each_backbone)[0]
    assert own == 0 < capturable


def wait_for_a_step_that_never_ends(world):
    world, config = simulate(world), small_config(train=GRAPHS | {"timeout": 1})
    with patch.object(Event, "query", return_value=False), pytest.raises(dist.DistError):
        train_from(0, world, SPARSE, config, [random_block(SPARSE, 64, 0)])


@pytest.mark.skipif(DEVICE != "cpu", reason="it needs a simulated GPU")
def test_a_step_that_never_ends_times_out():
    on_ranks(2, wait_for_a_step_that_never_ends)
