import math

import pytest

import raydp
from tests.support.helpers import ROOT, history
from tests.support.records import findings, trial
from tests.support.scripted import ScriptedExecutor

BOWL = f"{ROOT}/tests/support/models/bowl.py:build"


def test_time_and_cost_to_the_target(sweep, client):
    """At lr=0.1 the score passes 55 at step 6. A step takes 0.5 s on one device, and 0.3125 s on two."""
    keys = {"target_accuracy": 55, "price_per_device_hour": 7.2, "sweep": {"devices": [1, 2], "lr": [0.1, 0.01]}}
    result = sweep(executor=ScriptedExecutor, workload=BOWL, **keys)
    stored = {(each.params["devices"], each.params["lr"]): client.get_run(each.run_id) for each in result.trials}
    names = ("time_to_target", "device_seconds_to_target", "cost_to_target")
    assert [stored[1, 0.1].data.metrics[name] for name in names] == pytest.approx([3, 3, 0.006])
    assert [stored[2, 0.1].data.metrics[name] for name in names] == pytest.approx([1.875, 3.75, 0.0075])
    assert not stored[1, 0.01].data.metrics.keys() & names
    assert result.recommendation.fastest_run_id == stored[2, 0.1].info.run_id
    assert result.recommendation.cheapest_run_id == stored[1, 0.1].info.run_id
    assert client.get_run(result.sweep_id).data.metrics["cost"] == result.cost > 0


def test_a_sweep_costs_what_its_devices_were_held_for():
    half_an_hour, ten_minutes = trial([0.5], 1800, devices=4), trial([0.5], 600, devices=3)
    assert findings(half_an_hour, ten_minutes, price=2.0).cost == pytest.approx(5)


def test_stopping_at_the_target_changes_no_step_before_it(sweep, client):
    keys = {"devices": 2, "epochs": 4, "evals_per_epoch": 5, "target_accuracy": 0.8}
    whole, stopped = sweep(sweep={"stop_at_target": [False, True]}, **keys).trials
    accuracies = history(client, whole.run_id, "test_accuracy")
    step = min(step for step, accuracy in accuracies.items() if accuracy >= 0.8)
    assert list(accuracies) == list(range(2, 41, 2)) and 2 < step < 40
    assert history(client, stopped.run_id) == dict(list(history(client, whole.run_id).items())[:step])
    assert "time_to_target" in whole.metrics.keys() & stopped.metrics.keys()


def test_a_new_target_is_judged_on_the_stored_trials(sweep, client):
    (before,) = sweep(epochs=3, target_accuracy=0.7).trials
    (after,) = sweep(epochs=3, target_accuracy=1.0, resume=True).trials
    assert after.run_id == before.run_id and "time_to_target" in before.metrics.keys() - after.metrics.keys()
    assert math.isnan(client.get_run(after.run_id).data.metrics["time_to_target"])


def test_a_target_for_a_score_where_lower_is_better(sweep):
    keys = {"workload": BOWL, "epochs": 5, "target_accuracy": 0.01}
    slow, quick = sweep(sweep={"lr": [1e-4, 0.04]}, **keys).trials
    assert "time_to_target" in quick.metrics.keys() - slow.metrics.keys()


def test_a_target_in_percent(sweep):
    with pytest.raises(raydp.InputError, match=r"Write 80% as 0\.8"):
        sweep(target_accuracy=80)
