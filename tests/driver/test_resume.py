"""Real signals, on real drivers."""

import contextlib
import json
import os
import pty
import shutil
import signal
import subprocess
import time

import psutil
import pytest

import raydp
from raydp.cluster.connection import _first_signal_held
from raydp.driver.interruption import interruptible
from raydp.tracking.ownership import HEARTBEAT_TAG, HOME_TAG
from tests.support.helpers import ROOT, TOY, command, history, until
from tests.support.servers import Running

OWN_SESSION = ["env", "--default-signal=HUP", "setsid"]  # which gets SIGHUP even if the tests run under nohup


@pytest.fixture
def job(tmp_path, request):
    """Writes a job of four trials, each of three epochs of ten steps."""

    def write(**changes):
        keys = {"name": request.node.name, "workload": TOY, "batch_size": 16, "epochs": 3, "momentum": 0.9}
        keys |= {"args": {"dropout": 0.2, "slow_forward": 0.05, "clock": str(tmp_path / "clock")}}
        (tmp_path / "job.yaml").write_text(json.dumps(keys | {"sweep": {"lr": [0.1, 0.2], "seed": [1, 2]}} | changes))
        return tmp_path / "job.yaml"

    return write


def steps_taken(tmp_path):
    return len((tmp_path / "clock").read_text().splitlines()) if (tmp_path / "clock").exists() else 0


def statuses(client, name):
    runs = client.search_runs([client.get_experiment_by_name(name).experiment_id], order_by=["start_time"])
    return [run.info.status for run in runs]


@pytest.mark.slow
@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT, signal.SIGKILL])
def test_a_grid_stopped_in_its_third_trial_and_resumed_twice(
    job, cluster, warm, client, tmp_path, request, capfd, number
):
    running = Running("sweep", job(), RAY_ADDRESS=cluster)
    running.until(lambda: steps_taken(tmp_path) >= 75)
    running.process.send_signal(number)
    if number == signal.SIGKILL:
        running.result(-number)
    else:
        stopped = running.result(128 + number)
        assert [trial["status"] for trial in stopped["trials"]] == ["finished", "finished", "interrupted"]
        assert statuses(client, request.node.name) == ["KILLED", "FINISHED", "FINISHED", "KILLED"]
        assert 10 in history(client, stopped["trials"][2]["run_id"], "test_accuracy")
        assert f"--resume {stopped['sweep_id']}" in running.messages
    time.sleep(1)
    before = steps_taken(tmp_path)
    result = raydp.sweep(job(), resume=True)
    assert steps_taken(tmp_path) - before in (50, 40)  # the latter if the signal came late
    assert statuses(client, request.node.name) == ["FINISHED"] * 5
    assert ["restarted" in trial.caveats for trial in result.trials] == [False, False, True, False]
    assert not {"reason", "extrapolated"} & client.get_run(result.trials[2].run_id).data.tags.keys()
    before = steps_taken(tmp_path)
    assert raydp.sweep(job(), resume=result.sweep_id) == result and steps_taken(tmp_path) == before
    assert "Nothing to resume" in capfd.readouterr().err
    (calm,) = raydp.sweep(job(args={"dropout": 0.2}, sweep={"lr": [0.2], "seed": [1]})).trials
    assert history(client, result.trials[2].run_id) == history(client, calm.run_id)
    for name in client.get_run(result.trials[2].run_id).data.metrics:
        assert history(client, result.trials[2].run_id, name)


def test_a_bad_storage_or_resume_is_refused_before_ray_is_needed(job, home, monkeypatch):
    monkeypatch.setattr("raydp.driver.sweep.open_pool", lambda *_: pytest.fail("Ray was started."))
    with pytest.raises(raydp.InputError, match="storage: cannot write"):
        raydp.sweep(job(storage=f"{job()}/below-a-file"))
    with pytest.raises(raydp.InputError, match="There is no sweep"):
        raydp.sweep(job(), resume=True)


def test_a_signal_waits_until_ray_has_started():
    events = []
    with pytest.raises(KeyboardInterrupt), interruptible(), _first_signal_held():
        signal.raise_signal(signal.SIGINT)
        events.append("started")
    assert events == ["started"]


@pytest.mark.slow
def test_a_live_sweep_is_left_alone_and_a_dead_one_is_closed(job, cluster, sweep, client, tmp_path, request):
    running = Running("sweep", job(epochs=500), RAY_ADDRESS=cluster)
    running.until(lambda: steps_taken(tmp_path) > 15)
    with pytest.raises(raydp.InputError, match="is being run by another process"):
        raydp.sweep(job(epochs=500), resume=True)
    assert set(statuses(client, request.node.name)) == {"RUNNING"}
    running.process.kill()
    running.process.wait()
    sweep(name="the next command")
    assert statuses(client, request.node.name) == ["KILLED", "KILLED"]


def test_a_sweep_with_a_heartbeat_from_elsewhere_cannot_be_taken(sweep, client):
    sweep_id = sweep().sweep_id
    client.update_run(sweep_id, "RUNNING")
    client.set_tag(sweep_id, HOME_TAG, "another machine's")
    with pytest.raises(raydp.InputError, match="from another machine"):
        sweep(resume=True)
    client.set_tag(sweep_id, HEARTBEAT_TAG, "1")
    assert sweep(resume=True).sweep_id == sweep_id


def test_edits_add_cells_and_never_reuse_a_result(sweep, tmp_path):
    shutil.copy(ROOT / "tests/support/models/toy.py", tmp_path)
    keys = {"workload": f"{tmp_path}/toy.py:build"}
    (first,) = sweep(sweep={"lr": [0.1]}, **keys).trials
    kept, added = sweep(resume=True, sweep={"lr": [0.1, 0.2]}, timeout_seconds=99, **keys).trials
    assert kept.run_id == first.run_id != added.run_id
    assert sweep(resume=True, epochs=2, **keys).trials[0].run_id != first.run_id
    (tmp_path / "toy.py").write_text((tmp_path / "toy.py").read_text().replace("ReLU", "Tanh"))
    (edited,) = sweep(resume=True, **keys).trials
    assert edited.run_id != first.run_id and edited.metrics["test_loss"] != first.metrics["test_loss"]


@pytest.mark.parametrize("resume", [True, "0" * 32, "' OR 1=1"])
def test_nothing_to_resume_from(sweep, resume):
    with pytest.raises(raydp.InputError, match="There is no sweep"):
        sweep(resume=resume)


def test_a_damaged_checkpoint_falls_back_to_the_one_before(sweep, client, tmp_path, capfd):
    (calm,) = sweep(epochs=4, momentum=0.9).trials
    keys = {"epochs": 4, "momentum": 0.9, "storage": str(tmp_path / "kept")}
    keys["args"] = {"fault": "raise", "at_step": 35, "once": str(tmp_path / "once")}
    assert sweep(**keys).trials[0].status == "failed"
    sweep(resume=True, **keys | {"epochs": 1})  # other trials' ending leaves this one's checkpoints alone
    older, latest = sorted((tmp_path / "kept").rglob("*.ckpt"))
    latest.write_bytes(latest.read_bytes()[:-10] + bytes(10))
    (trial,) = sweep(resume=True, **keys).trials
    assert "going on from step 20" in capfd.readouterr().err and not older.exists()
    assert history(client, trial.run_id) == history(client, calm.run_id)


@pytest.mark.slow
@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGHUP], ids=lambda number: number.name)
def test_a_signal_that_reaches_the_private_ray_too(job, client, tmp_path, request, number):
    """A closed terminal signals the process group, and SLURM signals every process of the job."""
    (tmp_path / "probe.py").write_text(
        "import signal\nfrom tests.support.models.toy import build\n"
        "assert signal.SIGTERM not in signal.pthread_sigmask(signal.SIG_BLOCK, [])"
    )
    running = Running("sweep", job(epochs=500, workload="probe.py:build"), wrapper=OWN_SESSION)
    running.until(lambda: steps_taken(tmp_path) > 15)
    family = psutil.Process(running.process.pid).children(recursive=True)
    os.killpg(running.process.pid, number)
    for each in family if number == signal.SIGTERM else ():
        with contextlib.suppress(psutil.NoSuchProcess):
            each.send_signal(number)
    assert [trial["status"] for trial in running.result(128 + number)["trials"]] == ["interrupted"]
    assert statuses(client, request.node.name) == ["KILLED", "KILLED"] and "Traceback" not in running.messages
    until(lambda: not any(each.is_running() and each.status() != "zombie" for each in family), 60)


@pytest.mark.slow
def test_a_terminal_that_closes_and_a_sweep_under_nohup(job, cluster, client, tmp_path, request):
    ours, theirs = pty.openpty()
    words = [*OWN_SESSION, "--ctty", *command("sweep", job(epochs=500), "--address", cluster)]
    with subprocess.Popen(words, stdin=theirs, stdout=theirs, stderr=theirs) as process:
        os.close(theirs)
        while steps_taken(tmp_path) < 15:
            os.read(ours, 2**16)
        os.close(ours)
    assert process.returncode == 129 and statuses(client, request.node.name) == ["KILLED", "KILLED"]
    before = steps_taken(tmp_path)
    running = Running("sweep", job(sweep={}), wrapper=["nohup"], RAY_ADDRESS=cluster)
    running.until(lambda: steps_taken(tmp_path) > before)
    running.process.send_signal(signal.SIGHUP)
    assert running.result()["trials"][0]["status"] == "finished"


@pytest.mark.slow
@pytest.mark.skipif(os.geteuid() != 0, reason="mounts a small disk")
def test_a_full_disk_is_a_clear_error_and_the_sweep_resumes(job, cluster, tmp_path):
    disk = tmp_path / "disk"
    disk.mkdir()
    script = f"mount -t tmpfs -o size=24m none {disk} && echo && exec cat"
    with subprocess.Popen(
        ["unshare", "--mount", "sh", "-c", script], stdin=subprocess.PIPE, stdout=subprocess.PIPE
    ) as holder:
        holder.stdout.readline()
        inside = ["nsenter", f"--target={holder.pid}", "--mount"]
        options = {"wrapper": inside, "RAY_ADDRESS": cluster, "RAYDP_HOME": disk}
        running = Running("sweep", job(), **options)
        running.until(lambda: steps_taken(tmp_path) >= 45)
        while running.process.poll() is None:  # delivered records free a little
            subprocess.run([*inside, "sh", "-c", f"cat /dev/zero >>{disk}/filler"], stderr=subprocess.DEVNULL)
            time.sleep(0.05)
        running.result(1)
        assert "No space left on device" in running.messages and "--resume" in running.messages
        assert "Traceback" not in running.messages
        subprocess.run([*inside, "rm", disk / "filler"], check=True)
        trials = Running("sweep", job(), "--resume", **options).result()["trials"]
        assert [trial["status"] for trial in trials] == ["finished"] * 4
