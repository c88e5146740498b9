import contextlib
import io
import json
import os
import shutil

import pytest
import torch

import raydp
from raydp.cluster import launch
from raydp.tracking.store import Store
from tests.support.helpers import TOY, cli, history
from tests.support.nodes import Nodes

PROBE = """\
import os, torch, raydp
def build():
    data = torch.utils.data.TensorDataset(torch.ones(8, 1), torch.ones(8, 1))
    assert os.environ["MY_TOKEN"] == "open-" + "sesame"
    score = lambda *_: float(os.environ["NCCL_MIN_NCHANNELS"])
    model = lambda: torch.nn.Linear(1, 1)
    return raydp.Workload(model=model, train=data, test=data, loss=torch.nn.MSELoss(), score=score)
"""


@pytest.mark.slow
def test_environment_variables_are_an_axis_and_secrets_stay_out(sweep, home, tmp_path):
    (tmp_path / "probe.py").write_text(PROBE)
    keys = {"env": {"MY_TOKEN": "open-sesame"}, "sweep": {"env.NCCL_MIN_NCHANNELS": [2, 4]}, "share_devices": True}
    trials = sweep(workload=f"{tmp_path}/probe.py:build", **keys).trials
    assert [trial.metrics["test_score"] for trial in trials] == [2, 4] and trials[0].params["env.MY_TOKEN"] == "***"
    assert not any(b"open-sesame" in path.read_bytes() for path in home.rglob("*") if path.is_file())


def test_trials_side_by_side_on_one_node_are_marked_and_never_a_baseline(sweep):
    trials = sweep(max_concurrent=2, args={"slow_forward": 0.1}, sweep={"seed": [0, 1]}).trials
    assert all("contended" in trial.caveats and "scaling_efficiency" not in trial.metrics for trial in trials)


def test_out_of_memory_fails_that_trial_alone(sweep):
    failed, finished = sweep(devices=2, sweep={"args.fault": ["memory", None]}).trials
    assert (failed.status, finished.status) == ("failed", "finished") and "micro_batch: 4" in failed.reason


def test_other_versions_are_named_before_training(sweep, monkeypatch):
    ours = launch.versions()
    monkeypatch.setattr(launch, "versions", lambda: ours | {"torch": "2.0.1"})
    with pytest.raises(raydp.InputError, match=r"rank 0 on .* has torch .*, but the driver has 2.0.1"):
        sweep(env={"FRESH": "1"})


def test_results_open_after_they_are_moved(sweep, home, tmp_path, monkeypatch):
    (trial,) = sweep().trials
    shutil.copytree(home, tmp_path / "copy", ignore=shutil.ignore_patterns("data"))
    monkeypatch.setenv("RAYDP_HOME", str(tmp_path / "copy"))
    store = Store()
    run = store.find_run(trial.run_id)
    assert str(tmp_path) in run.info.artifact_uri and store.artifact(run, "weights.pt")


@pytest.mark.slow
def test_doctor_names_the_node_that_claims_too_many_cores():
    with contextlib.closing(Nodes(1, cpus=1)) as nodes:
        nodes.add(cpus=os.cpu_count() + 1)
        done = cli("doctor", "--json", RAY_ADDRESS=nodes.address)
    findings = json.loads(done.stdout)["findings"]
    fixes = {int(each["found"].split()[0]): each["fix"] for each in findings if each["check"] == "devices"}
    assert done.returncode == 1 and fixes.pop(1) is None and "Start Ray with --num-cpus=" in fixes.popitem()[1]
    (allreduce,) = (each for each in findings if each["check"] == "allreduce (gloo)")
    assert allreduce["fix"] is None and "2 ranks" in allreduce["found"]


@pytest.mark.slow
def test_ray_train_follows_raydp_through_a_killed_worker(sweep, client, tmp_path):
    keys = {"devices": 2, "epochs": 3, "batch_size": 15, "lr": 0.1, "momentum": 0.9, "schedule": "cosine"}
    (trial,) = sweep(args={"dropout": 0.2}, **keys).trials
    fault = {"dropout": 0.2, "fault": "kill", "at_step": 15, "once": str(tmp_path / "once")}
    result = raydp.torch_trainer(raydp.Job(workload=TOY, args=fault, **keys)).fit()
    assert (tmp_path / "once").exists() and result.metrics["step"] == 33
    assert result.metrics["train_loss"] == pytest.approx(history(client, trial.run_id)[32], abs=1e-5)
    assert result.metrics["test_loss"] == pytest.approx(trial.metrics["test_loss"], abs=1e-5)
    with result.checkpoint.as_directory() as folder:
        theirs = torch.load(f"{folder}/weights.pt")
    ours = torch.load(io.BytesIO(Store().artifact(client.get_run(trial.run_id), "weights.pt")))
    torch.testing.assert_close(theirs, ours, atol=1e-5, rtol=0)


def test_a_trainer_is_one_trial():
    with pytest.raises(raydp.InputError, match="makes 8 trials"):
        raydp.torch_trainer("lenet")


@pytest.mark.slow
def test_compiled_steps_follow_eager_ones(sweep, client):
    eager, compiled = sweep(devices=2, sweep={"compile": [False, True]}).trials
    assert history(client, compiled.run_id) == pytest.approx(history(client, eager.run_id), abs=1e-5)
