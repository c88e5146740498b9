"""Real signals, on real replicas."""

import contextlib
import os
import subprocess
import sys

import pytest
import ray

from raydp.core.formats import decode
from raydp.core.records import TrialRecord
from tests.support.helpers import TOY, history
from tests.support.nodes import Nodes
from tests.support.servers import Running

KEYS = {"devices": 2, "epochs": 3, "momentum": 0.9, "schedule": "cosine"}
SHM = {"collective": "shm"}
MODEL = {"dropout": 0.2, "batch_norm": True}


@pytest.mark.parametrize(
    ("fault", "extra", "message"),
    [
        ("kill", {}, "rank 1 on {host} died"),
        ("hang", {"timeout_seconds": 4}, "time.sleep(3600)"),
        pytest.param("stop", {"timeout_seconds": 4}, "rank 1 on {host} made no progress", marks=pytest.mark.slow),
        pytest.param("kill", {"checkpoint_seconds": 1e-6, "precision": "fp16"}, "died", marks=pytest.mark.slow),
        pytest.param("kill", SHM, "rank 1 on {host} died", marks=pytest.mark.slow),
        pytest.param("hang", SHM | {"timeout_seconds": 4}, "time.sleep(3600)", marks=pytest.mark.slow),
        pytest.param("stop", SHM | {"timeout_seconds": 4}, "rank 1 on {host} made no progress", marks=pytest.mark.slow),
    ],
)
def test_a_lost_replica_changes_no_loss(sweep, client, home, tmp_path, capfd, fault, extra, message):
    (calm,) = sweep(args=MODEL, **KEYS, **extra).trials
    options = {
        "fault": fault,
        "on_rank": 1,
        "at_step": 14,
        "once": str(tmp_path / "once"),
        "clock": str(tmp_path / "clock"),
    }
    result = sweep(args=MODEL | options, **KEYS, **extra)
    (trial,) = result.trials
    assert (trial.status, trial.metrics["restarts"], "restarted" in trial.caveats) == ("finished", 1, True)
    for metric in ("train_loss", "test_loss"):
        assert history(client, trial.run_id, metric) == history(client, calm.run_id, metric)
    assert message.format(host=ray.nodes()[0]["NodeManagerHostname"]) in capfd.readouterr().err
    repeated = len((tmp_path / "clock").read_text().splitlines()) - 30
    assert repeated == (1 if "checkpoint_seconds" in extra else 5)
    assert not (home / "checkpoints" / result.sweep_id).exists()


@pytest.mark.parametrize("collective", ["gloo", "shm"])
def test_a_users_exception_is_theirs_and_is_not_retried(sweep, client, collective):
    failed, finished = sweep(
        devices=2, collective=collective, args={"on_rank": 1}, sweep={"args.fault": ["raise", None]}
    ).trials
    assert (failed.status, failed.metrics["restarts"], finished.status) == ("failed", 0, "finished")
    assert failed.reason.startswith("rank 1 on ") and 'raise ValueError("the toy broke")' in failed.reason
    assert client.get_run(failed.run_id).info.status == "FAILED"


@pytest.mark.slow
def test_restarts_are_bounded(sweep):
    failed, finished = sweep(
        devices=2, max_restarts=1, args={"on_rank": 1}, sweep={"args.fault": ["exit", None]}
    ).trials
    assert (failed.status, failed.metrics["restarts"], finished.status) == ("failed", 1, "finished")
    assert failed.reason.startswith("rank 1 on ") and "max_restarts" in failed.reason


@pytest.mark.slow
def test_a_rank_40_seconds_late_passes(sweep):
    (trial,) = sweep(devices=2, args={"on_rank": 1, "slow_start": 40}).trials
    assert (trial.status, trial.metrics["restarts"]) == ("finished", 0)


@pytest.mark.slow
def test_a_rank_that_never_comes_is_named(sweep, tmp_path):
    stuck = "import os, time\nfrom tests.support.models import toy\ndef build():\n    try:\n"
    stuck += f"        os.mkdir({str(tmp_path / 'first')!r})\n"
    stuck += "    except OSError:\n        time.sleep(3600)\n    return toy.build()\n"
    (tmp_path / "stuck.py").write_text(stuck)
    (trial,) = sweep(workload=f"{tmp_path}/stuck.py:build", devices=2, timeout_seconds=2, max_restarts=0).trials
    assert trial.status == "failed" and trial.reason.count("rank ") == 1 and "time.sleep(3600)" in trial.reason


@pytest.mark.slow
def test_a_replica_that_dies_between_trials_and_groups_of_2_3_2(sweep, pool):
    sweep(devices=3)
    ray.kill(pool._idle[1].actor)
    trials = sweep(sweep={"devices": [2, 3], "lr": [0.1, 0.2]}).trials
    assert [(trial.params["devices"], trial.status) for trial in trials] == [
        (count, "finished") for count in (2, 3, 3, 2)
    ]


def test_a_straggler_is_named(warm):
    from raydp.driver.resolved_job import resolve_job
    from raydp.driver.sweep import run_sweep
    from raydp.job.job import load_job

    overrides = [
        f"workload={TOY}",
        "devices=2",
        "batch_size=16",
        "lr=0.1",
        "epochs=1",
        "args.slow_forward=0.1",
        "args.on_rank=1",
    ]
    _, lines = run_sweep(resolve_job(load_job("lenet", overrides)), None, False)
    assert any("rank 1 on" in line and "is a straggler" in line for line in lines)


@pytest.mark.slow
def test_lost_nodes(sweep, client, tmp_path):
    """One that a spare replaces, and then one that nothing does."""
    (calm,) = sweep(devices=2, epochs=6).trials
    with contextlib.closing(Nodes(2)) as nodes:
        words = ["sweep", "lenet", f"workload={TOY}", "batch_size=16", "lr=0.1", "epochs=6", "args.slow_forward=0.1"]
        for spare in (True, False):
            clock = tmp_path / f"clock-{spare}"
            axes = ["devices=2"] if spare else ["devices=2,1", "timeout_seconds=20"]
            running = Running(*words, *axes, f"args.clock={clock}", RAY_ADDRESS=nodes.address)
            running.until(lambda clock=clock: clock.exists() and len(clock.read_text().splitlines()) > 30)
            nodes.kill(nodes.ids[0])
            if spare:
                nodes.add()
                (trial,) = running.result()["trials"]
                assert "restarted" in trial["caveats"] and history(client, trial["run_id"]) == history(
                    client, calm.run_id
                )
            else:
                lost, other = running.result(1)["trials"]
                assert (lost["status"], other["status"]) == ("failed", "finished") and "did not become free" in lost[
                    "reason"
                ]


@pytest.mark.slow
def test_eight_replicas_on_four_nodes_follow_one(client):
    with contextlib.closing(Nodes(4, cpus=2)) as nodes:
        words = [f"workload={TOY}", "batch_size=20", "lr=0.1", "devices=1,8"]
        one, eight = Running("sweep", "lenet", *words, RAY_ADDRESS=nodes.address).result()["trials"]
    assert history(client, eight["run_id"]) == pytest.approx(history(client, one["run_id"]), abs=1e-5)


@pytest.mark.slow
def test_concurrent_trials_take_separate_nodes(tmp_path):
    """As in the `warm` fixture, waiting for a core is excused, so only a trial on the same node can add a caveat."""
    code = "import raydp.analysis.speed as s, raydp.cli; s.MAX_LOST_SECONDS = float('inf'); raydp.cli.main()"
    words = [f"workload={TOY}", "batch_size=16", "devices=1", "max_concurrent=2", "args.slow_forward=0.2"]
    with contextlib.closing(Nodes(2, cpus=2)) as nodes:
        variables = os.environ | {"RAY_ADDRESS": nodes.address, "RAYDP_HOME": str(tmp_path)}
        subprocess.run([sys.executable, "-c", code, "sweep", "lenet", *words], env=variables, check=True)
    records = [decode(path.read_bytes(), TrialRecord) for path in tmp_path.rglob("trial.json")]
    assert [(record.status, record.caveats) for record in records] == [("finished", ())] * 2
    assert {record.ranks[0].node_id for record in records} == set(nodes.ids)
