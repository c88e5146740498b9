import math

import pytest

import raydp
from tests.support.helpers import ROOT, history


def test_time_and_cost_to_the_target(sweep, client):
    keys = {"devices": 2, "epochs": 4, "evals_per_epoch": 5, "target_accuracy": 0.8, "price_per_device_hour": 1800}
    result = sweep(sweep={"stop_at_target": [False, True]}, **keys)
    whole, stopped = result.trials
    accuracies = history(client, whole.run_id, "test_accuracy")
    step = min(step for step, accuracy in accuracies.items() if accuracy >= 0.8)
    assert list(accuracies) == list(range(2, 41, 2)) and 2 < step < 40
    assert history(client, stopped.run_id) == dict(list(history(client, whole.run_id).items())[:step])
    for trial in result.trials:
        seconds = step / 10 * trial.metrics["sec_per_epoch"]
        expected = {"time_to_target": seconds, "device_seconds_to_target": 2 * seconds, "cost_to_target": seconds}
        stored = client.get_run(trial.run_id).data.metrics
        assert {name: stored[name] for name in expected} == pytest.approx(expected)
    assert result.cost == pytest.approx(sum(trial.metrics["wall_seconds"] for trial in result.trials))
    assert client.get_run(result.sweep_id).data.metrics["cost"] == result.cost


def test_a_new_target_is_judged_on_the_stored_trials(sweep, client):
    (before,) = sweep(epochs=3, target_accuracy=0.7).trials
    (after,) = sweep(epochs=3, target_accuracy=1.0, resume=True).trials
    assert after.run_id == before.run_id and "time_to_target" in before.metrics.keys() - after.metrics.keys()
    assert math.isnan(client.get_run(after.run_id).data.metrics["time_to_target"])


def test_a_target_for_a_score_where_lower_is_better(sweep):
    keys = {"workload": f"{ROOT}/tests/support/models/bowl.py:build", "epochs": 5, "target_accuracy": 0.01}
    slow, quick = sweep(sweep={"lr": [1e-4, 0.04]}, **keys).trials
    assert "time_to_target" in quick.metrics.keys() - slow.metrics.keys()


def test_a_target_in_percent(sweep):
    with pytest.raises(raydp.InputError, match=r"Write 80% as 0\.8"):
        sweep(target_accuracy=80)
