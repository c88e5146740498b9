"""`plan: auto` on real replicas, with the real budget."""

import dataclasses
import json
import time
from pathlib import Path

import pytest

import raydp
from raydp.cluster.meter import Meter
from raydp.core.budget import UNLIMITED, Amount
from tests.scripts.test_answers import SCRIPT
from tests.support.helpers import ROOT

AUTO = {"plan": "auto", "epochs": 2, "evals_per_epoch": 2}


def test_it_goes_past_its_first_rate_and_gives_a_frontier(warm, run_command):
    keys = {"workload": f"{ROOT}/tests/support/models/bowl.py:build", "batch_size": 8, "target": 1e-3}
    keys |= {"price_per_device_hour": 2, "within": {"dollars": 1}, "sweep": {"devices": [1, 2], "seed": [0]}}
    job = raydp.Job(name="bowl", accelerator="cpu", **AUTO | keys)
    result = raydp.sweep(job)
    (chosen,) = (each for each in result.trials if each.run_id == result.recommendation.run_id)
    assert chosen.params["lr"] == 0.05 and result.recommendation.fits and "'auto'" not in result.recommendation.command
    assert any(each.measured and each.params["lr"] == 0.05 for each in result.frontier)
    assert all(each.cost == pytest.approx(each.seconds * each.params["devices"] / 1800) for each in result.frontier)
    assert Path(result.report).with_name("frontier.svg").exists()
    assert result.spent.device_seconds > result.device_seconds  # which has no checks and no loading
    stored = run_command("report", result.sweep_id, "--json")
    assert stored == json.loads(json.dumps(dataclasses.asdict(result)))
    assert raydp.sweep(job, resume=True) == result


@pytest.mark.slow
def test_the_budget_stops_a_running_trial_and_a_larger_one_goes_on(sweep, tmp_path):
    keys = AUTO | {"args": {"fault": "hang", "at_step": 25, "once": str(tmp_path / "once")}, "epochs": 4, "target": 1}
    keys |= {"devices": 2, "sweep": {"seed": [0]}}
    result = sweep(**keys, budget={"device_hours": 40 / 3600})
    assert [each.status for each in result.trials] == ["interrupted"] and result.recommendation is None
    assert 37 < result.spent.device_seconds <= 40 and result.spent.ran_out
    with pytest.raises(raydp.InputError, match="budget: "):
        sweep(**keys, budget={"device_hours": 40 / 3600}, resume=True)
    result = sweep(**keys, budget={"device_hours": 1}, resume=True)
    (trial,) = result.trials
    assert trial.status == "finished" and "restarted" in trial.caveats  # from its checkpoint
    assert result.spent.device_seconds > 38 and result.recommendation


def test_a_budget_too_small_for_the_model_is_refused_before_any_training(sweep, client, request):
    with pytest.raises(raydp.InputError, match="budget: is too small for one trial"):
        sweep(plan="auto", epochs=10**6, devices=1, budget={"minutes": 2})
    runs = client.search_runs([client.get_experiment_by_name(request.node.name).experiment_id])
    assert [run.info.run_name for run in runs if "devices=" in run.info.run_name] == ["timing devices=1 batch=16"]


def test_open_devices_come_from_the_cluster(pool):
    from raydp.driver.resolved_job import resolve_job
    from raydp.driver.resolver import with_cluster_devices
    from raydp.job.job import as_spec

    for cores, counts in ((1, [1, 2, 4, 8, 12]), (4, [1, 2, 3])):
        job = resolve_job(as_spec(raydp.Job(workload="lenet", plan="auto", accelerator="cpu", cpus_per_device=cores)))
        assert with_cluster_devices(job, pool.inventory).spec.axes["devices"] == counts


def test_the_meter_counts_every_group_and_rings_only_under_a_limit():
    meter, rung = Meter(), []
    meter.start(Amount(device_seconds=100), UNLIMITED, lambda: rung.append(True))
    with meter.holding(2), meter.holding(3):
        time.sleep(0.05)
    held = meter.spent()
    assert 100.25 <= held.device_seconds <= 100 + 5 * held.seconds and not rung
    meter.start(held, Amount(seconds=1000, device_seconds=held.device_seconds + 1), lambda: rung.append(True))
    with meter.holding(8):
        meter._timer.join()
    assert rung and meter.spent().device_seconds > held.device_seconds


@pytest.mark.slow
@pytest.mark.parametrize("command", ["train.py {lr} {batch_per_device} 60", "train.py {lr} 8 60"])
def test_a_script_with_its_batch_given_or_its_own(warm, tmp_path, monkeypatch, command):
    (tmp_path / "train.py").write_text(SCRIPT)
    monkeypatch.chdir(tmp_path)
    axes = {"devices": [1, 2], "lr": [0.05, 0.2]} | ({"batch_size": [16]} if "batch" in command else {})
    keys = {"metric": "val loss", "target": 0.21, "plan": "auto", "accelerator": "cpu", "sweep": axes}
    result = raydp.sweep(raydp.Job(command=command, **keys))
    assert "torchrun" in result.recommendation.command and "train.py 0.2 " in result.recommendation.command
    assert len(result.timings) == 2 and any(each.measured for each in result.frontier)
    assert "That is about 20 steps" in result.answer[0] and "read from this line" not in str(result.answer)
