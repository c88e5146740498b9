"""A sweep measures whether the device count changes the training, and says why."""

import logging
import math

import pytest

import raydp
from raydp.core.equivalence import Verdict
from raydp.core.messages import logger
from raydp.tracking.store import Store
from tests.support.helpers import ROOT

FLAWED = f"{ROOT}/tests/support/models/flawed.py:build"


@pytest.fixture
def flawed(sweep):
    """Sweeps 1 and 2 devices, and returns the result and the stored verdict on 2."""

    def run(flaw, **keys):
        result = sweep(workload=FLAWED, args={"flaw": flaw}, sweep={"devices": [1, 2]}, **keys)
        store = Store()
        records = [each.record for each in store.trials(store.sweep_by_id(result.sweep_id)).values()]
        return result, next(each.equivalence for each in records if each.trial.settings.devices == 2)

    return run


def marked(result):
    return ["not_equivalent" in trial.caveats for trial in result.trials]


def have_the_same_loss(result):
    return math.isclose(*(trial.metrics["test_loss"] for trial in result.trials), rel_tol=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("flaw", "causes", "remedy"),
    [
        ("dropout", ("randomness",), {"micro_batch": 8}),
        ("batch_norm", ("batch_norm",), {"micro_batch": 8}),
        ("contrastive", ("batch_loss",), {"micro_batch": 8}),
        ("hardest_half", ("batch_loss",), {"micro_batch": 8}),
        ("class_weights", ("loss",), {"flaw": "with_its_weight"}),
        ("first_batch", ("parameters",), {"flaw": ""}),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_trial_that_differs_is_marked_and_the_remedy_works(flawed, flaw, causes, remedy):
    result, verdict = flawed(flaw)
    assert marked(result) == [False, True] and verdict == Verdict(causes=causes) and not have_the_same_loss(result)
    result, verdict = flawed(**{"flaw": flaw} | remedy)
    assert marked(result) == [False, False] and verdict == Verdict() and have_the_same_loss(result)


@pytest.mark.parametrize(
    ("flaw", "cause", "accelerator"), [("hardest_50", "batch_loss", "cpu"), ("capacity_50", "mixed_samples", "auto")]
)
def test_a_difference_that_shows_only_at_the_jobs_own_batch_size_is_found(flawed, flaw, cause, accelerator):
    assert flawed(flaw, batch_size=100, accelerator=accelerator)[1] == Verdict(causes=(cause,))
    assert flawed(flaw, batch_size=50, accelerator=accelerator)[1] == Verdict()


def test_the_check_runs_once_for_each_workload(sweep, caplog):
    logger.addHandler(caplog.handler)
    with caplog.at_level(logging.WARNING, "raydp"):
        axes = {"devices": [1, 2, 3], "lr": [0.1, 0.2], "args.flaw": ["dropout", "dice"]}
        result = sweep(workload=FLAWED, sweep=axes, max_steps=2)
    logger.removeHandler(caplog.handler)
    warnings = {id(each): each.message for each in caplog.records if "is not that of one" in each.message}
    assert len(warnings) == 2 and all("micro_batch=6" in each for each in warnings.values())
    assert marked(result) == [trial.params["devices"] > 1 for trial in result.trials]


def test_replicas_that_drift_apart_later_are_noticed_and_nothing_is_derived(flawed, sweep):
    result, verdict = flawed("late_batch", epochs=4)
    assert marked(result) == [False, True] and verdict.causes == ("parameters",)
    factored = sweep(workload=FLAWED, args={"flaw": "late_batch"}, epochs=4, plan="factored", sweep={"devices": [2, 3]})
    assert [trial.caveats.count("derived") for trial in factored.trials] == [0, 0]


@pytest.mark.parametrize("flaw", ["contrastive", "dropout class_weights", "dropout first_batch", "state"])
def test_a_factored_plan_is_refused_for_more_than_random_draws(flawed, flaw):
    with pytest.raises(raydp.InputError, match=r"plan: factored needs .* Or set plan: full"):
        flawed(flaw, plan="factored")


def test_a_factored_plan_derives_across_random_draws_only_if_it_can_rule_out_the_rest(flawed):
    result, verdict = flawed("dropout", plan="factored")
    assert verdict.same_but_for_draws and sum("derived" in trial.caveats for trial in result.trials) == 1
    result, verdict = flawed("numpy_noise", plan="factored")
    assert "could not be turned off" in verdict.unchecked
    assert [(trial.status, "derived" in trial.caveats) for trial in result.trials] == [("finished", False)] * 2


def test_a_check_that_cannot_run_says_so_and_the_sweep_goes_on(sweep, tmp_path):
    fault = {"fault": "raise", "at_step": 1, "once": str(tmp_path / "once"), "on_rank": 1}
    result = sweep(args=fault, sweep={"devices": [2, 1]})
    assert [trial.status for trial in result.trials] == ["finished"] * 2
    assert any("could not" in paragraph and "the toy broke" in paragraph for paragraph in result.answer)


@pytest.mark.parametrize(("axis", "values", "winner"), [("devices", [1, 2], 1), ("batch_size", [8, 32], 32)])
def test_an_easier_loss_wins_nothing(sweep, axis, values, winner):
    result = sweep(workload=FLAWED, args={"flaw": "contrastive"}, sweep={axis: values})
    easiest = min(result.trials, key=lambda trial: trial.metrics["test_loss"])
    (recommended,) = (trial for trial in result.trials if trial.run_id == result.recommendation.run_id)
    assert recommended.params[axis] == winner != easiest.params[axis]
    assert any("held-out loss depends" in each and "Set micro_batch=8" in each for each in result.answer)
