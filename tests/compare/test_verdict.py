"""The verdict, on figures that are made up to have each of its answers."""

import pytest

from aefs_rec.compare import verdict as verdicts
from aefs_rec.compare.paired import Measured, estimate
from aefs_rec.compare.verdict import Model, Trial
from aefs_rec.config.commands import CompareConfig
from aefs_rec.config.model import ModelConfig

RATES = {"user": 1.0, "item": 1.0, "colour": 0.0}
SETTINGS = {"narrow": {"method": "none", "dim": 20}, "equal-min-count": {"method": "none"}}


def model(name, auc, read, memory=1.0, times=(1, 1, 1), *, spread=1e-4, row_error=0.0, **settings):
    """`auc` is on the validation rows. Test AUC ranks the models the other way round, and so does
    validation log loss."""
    warnings, metric = settings.pop("warnings", []), settings.pop("metric", "auc")

    def trial(seed, time):
        value = auc + spread * (seed - 1)
        figures = dict.fromkeys(["auc", "logloss"], Measured(value, [row_error]))
        cost = {"bytes_read_per_step": read, "training_seconds_per_sample": time}
        return Trial(
            *(seed, f"{name}/{seed}", 1, "cpu", {"metric": metric}, value, value, 1 - value, 0.5),
            *(RATES, cost | {"table_bytes": memory}, warnings, {"valid": figures}),
        )

    trials = [trial(*one) for one in enumerate(times)]
    return Model(
        name=name,
        label=name,
        settings=ModelConfig(**settings | SETTINGS.get(name, {"method": name})),
        min_count=30 if name == "equal-min-count" else None,
        auc=estimate([one.auc for one in trials]),
        logloss=estimate([0.5]),
        valid_auc=estimate([one.valid_auc for one in trials]),
        valid_logloss=estimate([one.valid_logloss for one in trials]),
        reference="none",
        auc_difference=None,
        logloss_difference=None,
        cost=trials[0].cost,
        selection=RATES,
        published=None,
        trials=trials,
    )


def decide(models, tolerance=0.002, cost="all"):
    return verdicts.decide(models, CompareConfig(tolerance=tolerance, cost=cost))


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
        ([model("aefs", 0.8, 0.5, row_error=0.002)], "too noisy"),
        ([model("aefs", 0.8, 0.5), model("equal-min-count", 0.799, 0.54)], "fewer ids"),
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


def test_one_seed_is_never_enough():
    models = [model("none", 0.8, 1, times=[1]), model("aefs", 0.81, 0.5, times=[1])]
    assert decide(models).answer == "too noisy"


def test_fewer_bytes_do_not_pay_for_more_time_and_memory():
    slow = model("aefs", 0.81, 0.4, memory=1.29, times=(1.9, 1.9, 1.9))
    verdict = decide([EVERY, slow])
    assert verdict.answer == "keep everything"
    assert verdict.candidates[0].shares == pytest.approx(
        {"bytes": 0.4, "time": 1.9, "memory": 1.29}
    )
    assert verdict.reasons[1] == "Ruled out for saving less than 5%: aefs."
    assert "For accuracy over cost, take aefs" in verdict.reasons[2]
    assert decide([EVERY, slow], cost="bytes").answer == "aefs"


def test_two_slow_runs_change_no_verdict_but_is_mentioned():
    models = [EVERY, model("narrow", 0.8, 0.6, memory=0.6, times=(1, 5, 5))]
    assert decide(models).answer == "narrower tables"
    assert "busy machine" in decide(models).reasons[-1]
    assert "busy machine" not in decide(models, cost="memory").reasons[-1]


def test_an_open_verdict_says_what_is_ruled_out_and_what_would_settle_the_rest():
    others = [
        model("aefs", 0.8, 0.5, spread=0.002),
        model("narrow", 0.7985, 0.6, row_error=0.0005),
        model("shark", 0.79, 0.3),
        model("static", 0.8, 0.9, memory=1.15),
    ]
    verdict = decide([EVERY, *others])
    assert (verdict.answer, verdict.model) == ("too noisy", None)
    _, aefs, narrow, loses, dear = verdict.reasons
    assert "aefs" in aefs and "More --seeds" in aefs
    assert "narrow" in narrow and "more validation rows" in narrow
    assert loses == "Ruled out for losing more than 0.002 AUC: shark."
    assert dear == "Ruled out for saving less than 5%: static."


def test_the_verdict_goes_by_the_metric_that_stopped_the_runs():
    def answer(value, metric):
        models = [model("none", 0.8, 1, metric=metric), model("aefs", value, 0.5, metric=metric)]
        return decide(models).answer

    assert (answer(0.81, "auc"), answer(0.79, "auc")) == ("aefs", "keep everything")
    assert (answer(0.81, "logloss"), answer(0.79, "logloss")) == ("keep everything", "aefs")
    mixed = decide([EVERY, model("aefs", 0.8, 0.5, metric="logloss")])
    assert mixed.answer is None and "one train.metric" in mixed.reasons[0]
