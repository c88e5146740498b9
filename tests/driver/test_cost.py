"""What a trial is billed for, and what is recorded about how it ran. The driver's clock moves only when told to."""

import dataclasses
import types

import pytest

from raydp.analysis.speed import MAX_LOST_SECONDS
from raydp.cluster.pool import ReplicaPool
from raydp.core.events import RanksPlaced, StepTimings
from raydp.core.resources import ResourceRequest
from raydp.driver import trial
from tests.driver.test_seams import LostOnce
from tests.support.scripted import ScriptedExecutor


def test_waiting_for_devices_is_not_billed(sweep, monkeypatch):
    clock = types.SimpleNamespace(now=0.0, monotonic=lambda: clock.now)
    monkeypatch.setattr(trial, "time", clock)

    class Waiting(LostOnce):
        def run(self, spec, checkpoint):
            clock.now += 5000
            for event in super().run(spec, checkpoint):
                clock.now += 900 if isinstance(event, StepTimings) else 0
                yield event

    result = sweep(executor=Waiting, devices=2, price_per_device_hour=4)
    assert (result.trials[0].metrics["wall_seconds"], result.device_seconds, result.cost) == (4500, 9000, 10)


def test_a_trial_that_waits_for_devices_keeps_its_warm_replicas(pool):
    two = ResourceRequest(devices=2)
    with pool.group(two, 120) as group:
        actors = [replica.actor for replica in group.replicas]
    ReplicaPool.keep_warm(pool, [], 6, [two, dataclasses.replace(two, devices=64)])
    with pool.group(two, 120) as group:
        assert [replica.actor for replica in group.replicas] == actors


@pytest.mark.parametrize(("simulated", "caveat"), [(False, "contended"), (True, "simulated")])
def test_a_timing_that_lost_its_cores_is_contended_unless_replicas_share_them(sweep, simulated, caveat, monkeypatch):
    monkeypatch.setattr("raydp.analysis.speed.MAX_LOST_SECONDS", MAX_LOST_SECONDS)

    class Starved(ScriptedExecutor):
        def run(self, spec, checkpoint):
            changes = {StepTimings: {"lost_seconds": 0.5}, RanksPlaced: {"simulated": simulated}}
            return (dataclasses.replace(event, **changes.get(type(event), {})) for event in super().run(spec, None))

    assert sweep(executor=Starved).trials[0].caveats == [caveat]


OWN_OPTIMIZER = """\
import dataclasses, torch
from tests.training import contract

def build(warm_up=False):
    def optimizer(model, lr):
        adamw = torch.optim.AdamW(model.parameters(), lr, weight_decay=0.05)
        torch.optim.lr_scheduler.LambdaLR(adamw, lambda step: step / 10) if warm_up else None
        return adamw
    return contract.workload(loss=contract.Proxies(), optimizer=optimizer)
"""


def test_mlflow_has_the_optimizer_that_ran_and_the_weights_of_the_loss(sweep, client, tmp_path):
    (tmp_path / "own.py").write_text(OWN_OPTIMIZER)
    (result,) = sweep(workload=f"{tmp_path}/own.py:build").trials
    stored = client.get_run(result.run_id).data.params
    assert (stored["optimizer"], stored["weight_decay"]) == ("adamw", "0.05")
    assert (result.params["optimizer"], result.params["weight_decay"]) == ("adamw", 0.05)
    assert "loss_weights.pt" in [file.path for file in client.list_artifacts(result.run_id)]
    with pytest.raises(ValueError, match="would stay at 0 and not"):
        sweep(workload=f"{tmp_path}/own.py:build", args={"warm_up": True})
