"""Stopping, searching, predicting and the rest, on a script that trains."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.helpers import ROOT, history

pytestmark = pytest.mark.slow

SCRIPT = """\
import os, sys, threading, time; started = threading.Event()
threading.Thread(target=lambda: [print("starting") for _ in iter(lambda: started.wait(1), True)]).start()
import torch, torch.distributed as dist
dist.init_process_group("gloo")
rank, lr, batch, steps = dist.get_rank(), float(sys.argv[1]), int(sys.argv[2]), int(sys.argv[3])
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(4, 1))
optimizer = torch.optim.SGD(model.parameters(), lr)
torch.manual_seed(rank), started.set()
for step in range(1, steps + 1):
    optimizer.zero_grad()
    loss = model(torch.randn(batch, 4)).square().mean()
    time.sleep(3600 if os.environ.get("HANG") == f"{rank} {step}" else 0.002)
    loss.backward()
    optimizer.step()
    print("took step", step)
    if step % 10 == 0 and rank == 0:
        print("val loss", 1 / (1 + lr * step))
dist.destroy_process_group()
"""
KEYS = {"command": "train.py {lr} {batch_per_device} {steps}", "metric": "val loss", "batch_size": 8, "lr": 0.1}


def last_steps(stored, trial):
    return [int(stored(trial, f"output/rank-{rank}.log").rpartition("took step")[2].split()[0]) for rank in (0, 1)]


def test_a_target_stops_all_ranks_at_one_step(sweep, stored, client):
    (trial,) = sweep(SCRIPT, **KEYS, steps=10**6, devices=2, target=0.21, stop_at_target=True).trials
    assert last_steps(stored, trial) == [trial.metrics["steps"]] * 2
    assert history(client, trial.run_id, "val_loss") == pytest.approx({10: 1 / 2, 20: 1 / 3, 30: 1 / 4, 40: 1 / 5})
    assert trial.metrics["time_to_target"] == pytest.approx(40 * 8 / trial.metrics["samples_per_sec"])


def test_a_study_of_speed_with_its_estimate_prediction_and_comparison(sweep, stored, run_command):
    keys = {"command": "train.py 0.1 4 1000000", "max_steps": 50, "sweep": {"devices": [1, 2]}}
    result = sweep(SCRIPT, **keys, name="speed-study")
    one, two = result.trials
    assert last_steps(stored, two) == [50, 50] and "study of speed alone" in result.answer[0]
    assert [
        (each.params["batch_size"], each.params["lr"], each.caveats.count("batch_mismatch")) for each in result.trials
    ] == [(4, 0.1, 0), (8, 0.1, 0)]
    assert " torchrun --nproc-per-node " in result.recommendation.command
    assert run_command("report", result.sweep_id, "--json")["answer"] == result.answer
    assert "The per-device batch is 4," in run_command("predict", result.sweep_id, "--devices", "4")
    assert run_command("compare", one.run_id, two.run_id, "--json", status=None)["loss"]["steps"] == 50
    Path("job.yaml").write_text("name: speed-study\ncommand: train.py 0.1 4 1000000\nmax_steps: 50")
    estimate = run_command("sweep", Path("job.yaml").absolute(), "--dry-run", "--json")["estimate"]
    assert "contended" in one.caveats or estimate["seconds"] == pytest.approx(one.metrics["wall_seconds"])


def test_a_factored_plan_says_what_it_assumes(sweep):
    result = sweep(SCRIPT, **KEYS, steps=70, plan="factored", sweep={"devices": [1, 2]})
    assert sorted("derived" in trial.caveats for trial in result.trials) == [False, True]
    assert [trial.metrics["val_loss"] for trial in result.trials] == [1 / 8] * 2
    assert [timing.metrics["steps"] for timing in result.timings] == [60, 60]
    assert any("rest on an assumption" in paragraph for paragraph in result.answer)


def test_a_search_prunes_and_a_loss_that_blows_up_is_stopped(sweep):
    keys = KEYS | {"sweep": {"lr": [1e-9, 0.1]}, "steps": 5000, "target": 0.21, "stop_at_target": True}
    search = {"trials": 2, "objective": "time_to_target", "prune": True}
    statuses = {trial.params["lr"]: trial.status for trial in sweep(SCRIPT, **keys, search=search).trials}
    assert statuses == {0.1: "finished", 1e-9: "pruned"}
    (trial,) = sweep(**KEYS | {"lr": 100}, steps=10**6).trials
    assert trial.status == "diverged" and "samples_per_sec" not in trial.metrics


def test_the_rank_that_hangs_is_named_with_its_line(sweep):
    (trial,) = sweep(SCRIPT, **KEYS, steps=50, devices=2, env={"HANG": "1 7"}, timeout_seconds=20).trials
    assert trial.reason.startswith("rank 1 on ") and "made no progress for 20 s" in trial.reason
    assert "took step 6\nIt was here" in trial.reason and 'train.py", line 12' in trial.reason


def test_what_a_script_logs_to_mlflow_lands_in_its_trials_run(sweep, client, stored):
    text = """import mlflow
mlflow.set_experiment("its own")
with mlflow.start_run():
    mlflow.log_params({"lr": "other", "depth": 3, "api_key": "sesame"})
    for value in (1, 2):
        mlflow.log_metrics({"mine": value, "theirs": value, "steps": value})
    mlflow.log_text("hello", "notes/a.txt")"""
    (trial,) = sweep(text, command="train.py {lr}", lr=0.5, metric="mine", higher_is_better=True).trials
    params = client.get_run(trial.run_id).data.params
    assert params.items() >= {"lr": "0.5", "script.lr": "other", "depth": "3", "api_key": "***"}.items()
    assert history(client, trial.run_id, "theirs") == history(client, trial.run_id, "script.steps") == {0: 1, 1: 2}
    assert trial.metrics["mine"] == 2
    assert stored(trial, "script/notes/a.txt") == "hello"


def test_the_examples_torchrun_line_gives_its_score(warm, run_command, tmp_path):
    (tmp_path / "script").mkdir()
    for name in ("train.py", "spirals.yaml"):
        (tmp_path / "script" / name).write_text((ROOT / "jobs/script" / name).read_text())
    result = run_command("sweep", "script/spirals.yaml", "devices=1", "batch_size=1024", "lr=0.01", "--json")
    variables = os.environ | {"PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}", "GLOO_SOCKET_IFNAME": "lo"}
    line = result["recommendation"]["command"]
    printed = subprocess.run(line, shell=True, cwd=tmp_path, env=variables, capture_output=True, text=True).stdout
    assert float(printed.split()[-1]) == result["trials"][0]["metrics"]["val_loss"] < 1
