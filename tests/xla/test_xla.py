"""On XLA's CPU device, or on TPUs if RAYDP_TEST_TPUS says how many chips this host has."""

import dataclasses

import pytest
import torch

from raydp.commands.compare import compare
from raydp.commands.loading import load_sides
from tests.support.helpers import history
from tests.training import contract, test_own_loss, test_streams
from tests.training.groups import on_replicas

pytestmark = pytest.mark.xla


def test_lenet_follows_eager_cpu(sweep, client):
    keys = {"workload": "lenet", "batch_size": 64, "lr": 0.2, "max_steps": 10, "test_samples": 128}
    (eager,) = sweep(accelerator="cpu", **keys).trials
    for trial in sweep(accelerator="xla", sweep={"devices": [1, 2]}, **keys).trials:
        assert trial.status == "finished", trial.reason
        found, expected = history(client, trial.run_id), history(client, eager.run_id)
        print("largest difference in loss:", max(abs(found[step] - expected[step]) for step in expected))
        assert found == pytest.approx(expected, abs=1e-4)


@pytest.mark.parametrize("optimizer", ["sgd", "adamw"])
def test_compilation_is_counted_and_kept_out_of_the_timing(sweep, client, optimizer):
    keys = {"devices": 2, "epochs": 4, "batch_size": 15, "schedule": "cosine", "optimizer": optimizer, "lr": 0.01}
    (eager,), (trial,) = (sweep(accelerator=accelerator, **keys).trials for accelerator in ("cpu", "xla"))
    assert history(client, trial.run_id) == pytest.approx(history(client, eager.run_id), abs=1e-4)
    assert 1 <= trial.metrics["compilations"] <= 12 and trial.metrics["warmup_seconds"] > 0
    assert "sec_per_epoch" in trial.metrics and "step_ms/forward" not in trial.metrics


def test_cpu_and_xla_compare_as_a_match(sweep):
    ids = [sweep(accelerator=accelerator, epochs=5).trials[0].run_id for accelerator in ("cpu", "xla")]
    loss = compare(load_sides(ids, None), 0.01, 0.02, range(2**62)).worst_loss.result
    assert (loss.verdict, loss.steps) == ("match", 50)


def in_fp32(collective, device, name):
    case = contract.CASES[name]
    torch.manual_seed(1)
    settings = dataclasses.replace(contract.NESTEROV, batch_size=case.batch(collective.size), **case.settings)
    contract.follow_plain(collective, device, case.build(), settings, contract.TOLERANCE["fp32"])


@pytest.mark.parametrize(
    "name",
    [name for name, case in contract.CASES.items() if case.precisions == ("fp32", "fp64") and "sparse" not in name],
)
def test_the_contract(pool, name):
    assert not (failures := on_replicas(pool, 2, "auto", in_fp32, name, accelerator="xla")), failures[0]


def test_evaluation(pool):
    assert on_replicas(pool, 2, "auto", contract.check, "each test sample counts once", accelerator="xla") == []


def test_batch_norm_with_a_lone_sample_is_refused_before_training(sweep):
    (trial,) = sweep(accelerator="xla", train_samples=17, args={"batch_norm": True}).trials
    assert trial.status == "failed" and "micro-batch of one sample" in trial.reason and "restarts" not in trial.metrics


def test_a_killed_replica_goes_on_from_its_checkpoint(sweep, client, tmp_path):
    keys = {"accelerator": "xla", "epochs": 2, "momentum": 0.9, "micro_batch": 8}
    (calm,) = sweep(args={"dropout": 0.2, "batch_norm": True}, **keys).trials
    fault = {"fault": "kill", "at_step": 25, "once": str(tmp_path / "once")}
    (trial,) = sweep(args={"dropout": 0.2, "batch_norm": True, **fault}, **keys).trials
    assert trial.metrics["restarts"] == 1
    assert history(client, trial.run_id) == pytest.approx(history(client, calm.run_id), abs=1e-6)


@pytest.mark.parametrize(
    "check",
    [
        (test_own_loss.takes_one_devices_step, True, None),
        (test_own_loss.follows_a_step,),
        (test_streams.follows_plain,),
    ],
    ids=["a model's own loss", "a step", "a stream"],
)
def test_other_batches(pool, check):
    assert not (failures := on_replicas(pool, 2, "auto", *check, accelerator="xla")), failures[0]
