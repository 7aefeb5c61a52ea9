"""The verdict, on figures that are made up to have each of its answers; and its statistics."""

import numpy as np
import pytest
from scipy import stats

from aefs_rec.compare.verdict import Model, Trial, decide, difference, estimate
from aefs_rec.config.model import ModelConfig

RATES = {"user": 1.0, "item": 1.0, "colour": 0.0}


def model(name, auc, read, memory=1.0, spread=1e-4, seeds=3, warnings=(), **settings):
    """`auc` is on the validation rows. The test rows rank the models the other way round."""
    settings |= {"method": "none", "dim": 20} if name == "narrow" else {"method": name}
    cost = {"bytes_read_per_step": read, "training_seconds_per_sample": 1, "table_bytes": memory}
    aucs = [auc + spread * (seed - 1) for seed in range(seeds)]
    trials = [
        Trial(seed, f"{name}/{seed}", 1, "cpu", one, 1 - one, 0.5, RATES, cost, [*warnings])
        for seed, one in enumerate(aucs)
    ]
    return Model(
        name=name,
        label=name,
        settings=ModelConfig(**settings),
        auc=estimate([1 - one for one in aucs]),
        logloss=estimate([0.5]),
        valid_auc=estimate(aucs),
        reference="none",
        auc_difference=None,
        logloss_difference=None,
        cost=cost,
        selection=RATES,
        published=None,
        trials=trials,
    )


EVERY = model("none", 0.8, 1)


@pytest.mark.parametrize(
    ("others", "answer"),
    [
        ([model("aefs", 0.7995, 0.5), model("static", 0.79, 0.4)], "aefs"),
        ([model("aefs", 0.7995, 0.5), model("narrow", 0.8, 0.6)], "aefs"),
        ([model("aefs", 0.8, 0.5), model("static", 0.799, 0.54)], "fixed fields"),
        ([model("aefs", 0.79, 0.5), model("shark", 0.799, 0.9)], "fixed fields"),
        ([model("static", 0.8, 0.5), model("narrow", 0.799, 0.54)], "narrower tables"),
        ([model("aefs", 0.797, 0.5), model("narrow", 0.79, 0.6)], "keep everything"),
        ([model("aefs", 0.81, 0.96)], "keep everything"),
        ([model("random", 0.8, 0.5), model("optfs", 0.8, 0.5)], "keep everything"),
        ([model("aefs", 0.8, 0.5, backbone="fm")], "keep everything"),
        ([model("aefs", 0.8, 0.5, spread=0.002), model("narrow", 0.7, 0.6)], "too noisy"),
        ([model("aefs", 0.81, 0.5, seeds=1)], "too noisy"),
    ],
)
def test_the_cheapest_safe_model_wins_and_of_two_as_cheap_the_simpler(others, answer):
    assert decide([EVERY, *others], 0.002, "bytes").answer == answer


def test_the_tolerance_and_the_cost_decide():
    models = [EVERY, model("aefs", 0.8, 0.5, memory=1.15), model("static", 0.7, 0.2, memory=1.15)]
    assert decide(models, 0.002, "bytes").answer == "aefs"
    assert decide(models, 0.002, "memory").answer == "keep everything"
    loose = decide(models, 0.2, "bytes")
    assert (loose.answer, loose.fields, loose.run) == ("fixed fields", ["user", "item"], "static/2")
    close = decide([EVERY, model("aefs", 0.81, 0.5), model("static", 0.8, 0.2)], 0.002, "bytes")
    assert "For accuracy over cost, take aefs" in close.reasons[-1]


def test_of_several_backbones_the_best_with_all_fields_is_judged():
    better = [model("none", 0.81, 1, backbone="fm"), model("aefs", 0.8, 0.5, backbone="fm")]
    verdict = decide([EVERY, model("aefs", 0.8, 0.5), *better], 0.002, "bytes")
    assert verdict.answer == "keep everything"


def test_there_is_no_verdict_without_all_fields_or_on_runs_with_warnings():
    sound, faulty = model("aefs", 0.8, 0.5), model("static", 0.8, 0.5, warnings=["It diverged."])
    assert decide([sound], 0.002, "bytes").answer is None
    verdict = decide([EVERY, sound, faulty], 0.002, "bytes")
    assert (verdict.answer, verdict.model) == (None, None)
    assert "static, seed 0: It diverged." in verdict.reasons


@pytest.mark.parametrize(("seeds", "other_seeds"), [(2, 2), (3, 3), (8, 4)])
def test_intervals_and_the_t_test_equal_scipys(seeds, other_seeds):
    random = np.random.default_rng(seeds)
    values, others = random.normal(0.8, 0.001, seeds), random.normal(0.803, 0.003, other_seeds)
    found, welch = difference(values, others), stats.ttest_ind(values, others, equal_var=False)
    assert (found.p, found.low, found.high) == pytest.approx(
        (welch.pvalue, *welch.confidence_interval())
    )
    mean = estimate(values)
    assert (mean.low, mean.high) == pytest.approx(
        stats.ttest_1samp(values, 0).confidence_interval()
    )


def test_one_seed_has_no_interval_and_equal_seeds_have_no_spread():
    assert estimate([0.8]).low is difference([0.8], [0.7]).p is None
    assert [difference([0.5, 0.5], [other] * 2).p for other in (0.5, 0.7)] == [1, 0]
