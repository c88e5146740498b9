"""Whole commands on a GPU. Two Ray nodes offer the same one, so NCCL runs, and no timing means anything."""

import contextlib
import functools
import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import raydp
from raydp.core.settings import Settings
from tests.support.helpers import ROOT, TOY, cli, history
from tests.support.libraries import CASES, own_clock
from tests.support.nodes import Nodes

pytest.importorskip("ray")
pytestmark = [pytest.mark.gpu, pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")]

FLAWED = f"{ROOT}/tests/support/models/flawed.py:build"


@pytest.fixture(scope="module")
def pool(home):
    from raydp.cluster.pool import open_pool
    from tests.support.warm_pool import WarmPool

    with contextlib.closing(Nodes(2, cpus=2, gpus=1)) as nodes, open_pool(nodes.address) as opened:
        yield WarmPool(opened.inventory)


@pytest.fixture
def sweep(sweep):
    return functools.partial(sweep, accelerator="auto", timeout_seconds=60)


def outcomes(result):
    return [(trial.status, trial.metrics["restarts"]) for trial in result.trials]


def test_two_ranks_train_as_one_does(sweep):
    one, two = sweep(sweep={"devices": [1, 2]}, momentum=0.9, epochs=3).trials
    assert (two.params["accelerator"], two.params["collective"]) == ("cuda", "nccl")
    assert two.metrics["test_loss"] == pytest.approx(one.metrics["test_loss"], abs=1e-5)
    assert "not_equivalent" not in two.caveats and "scaling_efficiency" in two.metrics


@pytest.mark.parametrize(
    ("flaw", "status", "words"),
    [
        ("with_its_weight", 0, "to rounding"),
        ("fp32_only", 0, "to rounding"),
        ("batch_norm", 1, "BatchNorm"),
        ("attention_dropout", 1, "Random"),
        ("class_weights", 1, "(sum, weight)"),
    ],
)
def test_verify_finds_what_it_finds_on_a_cpu(warm, run_command, flaw, status, words):
    overrides = [f"workload={FLAWED}", f"args.flaw={flaw}", "batch_size=8"]
    assert words in run_command("verify", "lenet", *overrides, status=status)


def test_the_network_that_nccl_chose_is_recorded(sweep, client):
    (trial,) = sweep(devices=2).trials
    assert client.get_run(trial.run_id).data.tags["nccl_network"]


def test_the_allreduce_benchmark_gets_every_value_right(warm, run_command):
    result = run_command("allreduce", "-b", "8", "-e", "2M", "-f", "64", "--json")
    assert result["name"] == "nccl devices=2"
    assert [(row["wrong"], row["in_place"]["wrong"]) for row in result["rows"]] == [(0, 0)] * 4


@pytest.mark.parametrize(("fault", "extra"), [("kill", {}), ("hang", {"timeout_seconds": 10})], ids=["kill", "hang"])
def test_a_lost_rank_is_named_and_changes_no_loss(sweep, client, tmp_path, capfd, fault, extra):
    keys = {"devices": 2, "epochs": 3, "momentum": 0.9, "deterministic": True}
    model = {"dropout": 0.2, "batch_norm": True}
    (calm,) = sweep(args=model, **keys).trials
    options = {"fault": fault, "on_rank": 1, "at_step": 14, "once": str(tmp_path / "once")}
    result = sweep(args=model | options, **keys, **extra)
    assert outcomes(result) == [("finished", 1)]
    assert history(client, result.trials[0].run_id) == history(client, calm.run_id)
    messages = capfd.readouterr().err
    assert "rank 1 on" in messages and "rank 0 on" not in messages


@pytest.mark.parametrize(
    ("devices", "args", "fault"),
    [
        (1, {}, {"args.bad_label": [150, None]}),
        (2, {}, {"args.bad_label": [150, None]}),
        (2, {"lazy": True}, {"args.bad_label": [150, None]}),
        (2, {"on_rank": 1}, {"args.fault": ["abort", None]}),  # which a bad label does only if it wins a race
    ],
    ids=["one rank", "two ranks", "loader workers", "abort"],
)
def test_a_label_out_of_range_fails_its_trial_alone_and_is_not_retried(sweep, devices, args, fault):
    result = sweep(devices=devices, args=args, sweep=fault, max_restarts=1)
    assert outcomes(result) == [("failed", 0), ("finished", 0)], result.trials[0].reason
    assert "device-side assert" in result.trials[0].reason


def test_a_full_gpu_does_not_fail_the_next_trial(sweep, pool):
    sweep(devices=2, timeout_seconds=59)  # with another timeout, so that the last trial has to form a new group
    (failed,) = sweep(devices=1, args={"fault": "full_gpu"}).trials
    assert failed.status == "failed" and "Set micro_batch: 8" in failed.reason
    result = sweep(devices=2, max_restarts=0)
    assert outcomes(result) == [("finished", 0)], result.trials[0].reason


def test_auto_finds_a_micro_batch_on_a_gpu_that_really_fills_up(sweep):
    result = sweep(micro_batch="auto", batch_size=32, args={"fits": 5}, sweep={"devices": [1, 2]})
    assert [(trial.status, trial.params["micro_batch"]) for trial in result.trials] == [("finished", 4)] * 2


def test_only_a_deterministic_replica_has_cublas_configured(pool):
    found = []
    for deterministic in (False, True):
        with pool.group(pool.inventory.request(Settings(deterministic=deterministic)), 120) as group:
            found += group.call(lambda _: os.environ.get("CUBLAS_WORKSPACE_CONFIG"))
    assert found == [None, ":4096:8"]


def test_a_deterministic_job_passes_its_check():
    done = cli("sweep", "lenet", f"workload={TOY}", "deterministic=true", "--check")
    assert done.returncode == 0, done.stdout + done.stderr


def test_energy_and_utilisation_are_recorded(sweep):
    pytest.importorskip("pynvml")
    result = sweep(devices=1, args={"slow_forward": 0.01, "samples": 8000}, precision="stock", target=0.4)
    metrics = result.trials[0].metrics
    assert 10 < metrics["gpu_watts"] < 2000 and 0 <= metrics["gpu/0/utilization"] <= 1
    assert 0 < metrics["energy_wh_to_target"] < 2 * metrics["energy_wh"] and " Wh" in result.answer[-1]


def test_a_hugging_face_model_in_a_sweep(sweep):
    for library in ("transformers", "datasets"):
        pytest.importorskip(library)
    keys = {"workload": f"{ROOT}/tests/support/models/heads.py:workload", "args": {"head": "causal"}, "batch_size": 8}
    one, two = sweep(sweep={"devices": [1, 2]}, optimizer="adamw", lr=0.001, epochs=4, **keys).trials
    assert two.metrics["validation_loss"] == pytest.approx(one.metrics["validation_loss"], abs=1e-3)
    assert two.metrics["tokens_per_sec"] > 0


def test_the_logged_model_loads_without_a_gpu(sweep):
    result = sweep(devices=1, precision="bf16")
    model = f"mlflow.pytorch.load_model('runs:/{result.recommendation.run_id}/model')"
    code = f"import mlflow, torch; print({model}(torch.ones(5, 8)).shape)"
    variables = os.environ | {"CUDA_VISIBLE_DEVICES": "", "MLFLOW_TRACKING_URI": result.tracking_uri}
    assert "[5, 3]" in subprocess.check_output([sys.executable, "-c", code], env=variables, text=True)


@pytest.mark.parametrize("name", ["DDP", "FSDP2"])
def test_a_script_on_two_ranks_is_measured_as_it_counts_itself(warm, client, tmp_path, name):
    (trial,) = raydp.sweep(raydp.Job(name=name, devices=2, **CASES[name].keys("--epochs 1"))).trials
    assert (trial.status, trial.params["accelerator"]) == ("finished", "cuda"), trial.reason
    output = Path(client.download_artifacts(trial.run_id, "output/rank-0.log", str(tmp_path))).read_text()
    assert trial.metrics["steps"] == own_clock(output)[0] and trial.metrics["step_ms/allreduce"] > 0
    assert trial.metrics["measured_batch_size"] == 16 * CASES[name].micro_batches
    assert client.get_run(trial.run_id).data.tags["nccl_network"]


@pytest.mark.parametrize("devices", [1, 2])
def test_ray_train_gives_the_loss_of_a_sweep(sweep, pool, tmp_path, devices):
    (trial,) = sweep(devices=devices, epochs=2).trials
    pool.release_all()  # or Ray Train would wait for the GPUs of the warm replicas
    job = raydp.Job(
        workload=TOY, accelerator="cuda", devices=devices, epochs=2, batch_size=16, lr=0.1, storage=str(tmp_path)
    )
    assert raydp.torch_trainer(job).fit().metrics["test_loss"] == pytest.approx(trial.metrics["test_loss"], abs=1e-5)


def test_replicas_share_a_gpu_in_the_private_ray(tmp_path):
    words = [f"workload={TOY}", "batch_size=16", "lr=0.1", f"share_devices={torch.cuda.device_count() < 2}", "--json"]
    one, two = json.loads(cli("sweep", "lenet", *words, RAYDP_HOME=tmp_path).stdout)["trials"]
    assert two["params"]["accelerator"] == "cuda" and "scaling_efficiency" in two["metrics"]
    assert two["metrics"]["test_loss"] == pytest.approx(one["metrics"]["test_loss"], abs=1e-4)
