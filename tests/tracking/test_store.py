"""MLflow locked, down, wrong or refusing."""

import contextlib
import http.server
import json
import shutil
import sqlite3
import threading
import time

import pytest

import raydp
from raydp.core.run_update import SWEEP, Update
from raydp.core.secrets import without_passwords
from raydp.tracking import ownership
from raydp.tracking.experiments import named_experiment
from raydp.tracking.ownership import HOME_TAG
from raydp.tracking.store import Store
from tests.support.helpers import TOY, history, until
from tests.support.servers import Running, free_port
from tests.tracking.delivering import deliver

WORDS = ["sweep", "lenet", f"workload={TOY}", "batch_size=16", "devices=1"]


@pytest.fixture
def parent(client):
    return client.create_run(named_experiment(Store(), "uploads").experiment_id).info.run_id


def test_an_upload_that_is_refused_holds_up_no_metric(client, sweep, tmp_path, capfd):
    (tmp_path / "file").touch()
    experiment = client.create_experiment("no artifacts", (tmp_path / "file").as_uri())
    parent = client.create_run(experiment).info.run_id
    updates = [
        Update(run="a", name="a", status="FINISHED"),
        ("a", {"weights.pt": b"1"}),
        Update(run="b", name="b", metrics={"x": 1.0}),
    ]
    ids = deliver(parent, *updates, drains=False)
    assert client.get_run(ids["a"]).info.status == "FINISHED" and client.get_run(ids["b"]).data.metrics == {"x": 1}
    assert "not taking updates" in capfd.readouterr().err
    with pytest.raises(raydp.InputError, match="cannot use"):
        sweep(name="no artifacts")


def test_an_old_outbox_does_not_overwrite_what_another_machine_finished(client, parent, home):
    client.set_tag(parent, HOME_TAG, "another machine's")
    client.set_terminated(parent)
    deliver(parent, Update(run=SWEEP, status="KILLED"))
    assert client.get_run(parent).info.status == "FINISHED" and list((home / "undelivered" / parent).iterdir())


def test_a_sweep_that_ends_leaves_no_trial_running(client, parent):
    ids = deliver(parent, Update(run="key", name="name", status="RUNNING"), Update(run=SWEEP, status="FAILED"))
    assert client.get_run(ids["key"]).info.status == "KILLED"


@pytest.mark.parametrize(
    "uri",
    [
        "pg://me@corp:w0rd@h/db",
        "pg://me:a w0rd@h/db",
        "https://w0rd@h/x",
        "x://h?c=UID%3Dme%3BPWD%3Dw0rd",
        "s3://k:a/w0rd@b",
    ],
)
def test_passwords_are_hidden(uri):
    assert "w0rd" not in without_passwords(f"OSError: {uri} is down")
    assert without_passwords("http://h:5000/a for me@h") == "http://h:5000/a for me@h"


def test_delivering_again_doubles_nothing(client, parent):
    def update(steps, speed):
        return Update(
            run="key",
            name="name",
            params={"a": "1"},
            points=[("loss", 0.5, step) for step in steps],
            metrics={"speed": speed},
        )

    first = deliver(parent, update(range(2500), 1.0))
    second = deliver(parent, update(range(2500), 1.0), update(range(2000, 2600), 2.0))
    assert first == second and len(history(client, first["key"], "loss")) == 2600
    assert history(client, first["key"], "speed") == {0: 1.0, 1: 2.0}


def test_an_update_that_can_never_be_taken_holds_up_no_other(client, parent, home, capfd):
    deliver(parent, Update(run=SWEEP, metrics={"bad(name)": 1.0}), Update(run=SWEEP, metrics={"good": 1.0}))
    assert client.get_run(parent).data.metrics == {"good": 1.0}
    assert "refused" in capfd.readouterr().err and list((home / "undelivered" / parent).iterdir())


@pytest.mark.parametrize("status", [401, None])
def test_a_wrong_server_fails_before_training_and_shows_no_password(sweep, monkeypatch, status):
    class Refusing(http.server.BaseHTTPRequestHandler):
        def do_POST(self):
            self.send_error(401)

        do_GET = do_POST

    with http.server.HTTPServer(("127.0.0.1", 0), Refusing) as server:
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        monkeypatch.setenv(
            "MLFLOW_TRACKING_URI", f"http://me:p@ss-w0rd@127.0.0.1:{server.server_port if status else free_port()}"
        )
        try:
            with pytest.raises(raydp.InputError, match="MLFLOW_TRACKING_URI: cannot use http://me:") as caught:
                sweep()
        finally:
            server.shutdown()
    assert "w0rd" not in str(caught.value) and (status is None or "401" in str(caught.value))


@pytest.mark.slow
def test_a_locked_database_neither_stalls_training_nor_loses_a_step(sweep, client, home, tmp_path):
    clock, during = tmp_path / "clock", []

    def lock():
        until(clock.exists)
        with contextlib.closing(sqlite3.connect(home / "mlflow.db", timeout=60)) as database:
            database.execute("BEGIN EXCLUSIVE")
            time.sleep(12)
            during.append(len(clock.read_text().splitlines()))

    threading.Thread(target=lock).start()
    trials = sweep(epochs=2, args={"slow_forward": 0.05, "clock": str(clock)}, sweep={"seed": [1, 2, 3]}).trials
    assert during == [60] and [len(history(client, trial.run_id)) for trial in trials] == [20] * 3


@pytest.mark.slow
def test_two_sweeps_on_one_new_store(cluster, tmp_path):
    both = [Running(*WORDS, RAY_ADDRESS=cluster, RAYDP_HOME=tmp_path) for _ in range(2)]
    trials = [trial for running in both for trial in running.result()["trials"]]
    assert len({trial["run_id"] for trial in trials if trial["status"] == "finished"}) == 4


@pytest.mark.slow
def test_a_server_that_is_down_gets_its_records_from_the_next_command(server, cluster, sweep, tmp_path, monkeypatch):
    monkeypatch.setenv("MLFLOW_TRACKING_URI", server.uri.replace("//", "//me:w0rd@"))
    monkeypatch.setenv("RAYDP_HOME", str(tmp_path / "home"))
    running = Running(*WORDS, "args.slow_forward=0.05", f"args.clock={tmp_path}/clock", RAY_ADDRESS=cluster)
    running.until((tmp_path / "clock").exists)
    server.close()
    result = running.result()
    assert [trial["status"] for trial in result["trials"]] == ["finished"] * 2 and "records wait in" in running.messages
    stored = b"".join(path.read_bytes() for path in (tmp_path / "home").rglob("*") if path.is_file())
    assert b"w0rd" not in stored and "w0rd" not in running.messages + str(result)
    server.start()
    sweep()
    store = Store()
    parent = store.client.get_run(result["sweep_id"])
    runs = store.trial_runs(parent.info.experiment_id, result["sweep_id"]).values()
    assert [run.info.status for run in (parent, *runs)] == ["FINISHED"] * 3
    assert all(
        len(history(store.client, run.info.run_id)) == 30 and "sec_per_epoch" in run.data.metrics for run in runs
    )
    assert parent.data.tags["best_run_id"] in {run.info.run_id for run in runs}
    assert sum(bool(store.client.get_run(run.info.run_id).outputs.model_outputs) for run in runs) == 1


@pytest.mark.slow
def test_a_lost_head_loses_nothing_with_a_server_and_s3(server, cluster, sweep, tmp_path, monkeypatch, capfd):
    import boto3
    from moto.server import ThreadedMotoServer

    for name, value in {
        "ACCESS_KEY_ID": "a",
        "SECRET_ACCESS_KEY": "b",
        "EC2_METADATA_DISABLED": "true",
        "DEFAULT_REGION": "us-east-1",
    }.items():
        monkeypatch.setenv(f"AWS_{name}", value)
    monkeypatch.setenv("MLFLOW_TRACKING_URI", server.uri)
    s3 = ThreadedMotoServer("127.0.0.1", port := free_port(), verbose=False)
    s3.start()
    try:
        bucket = boto3.resource("s3", endpoint_url=f"http://127.0.0.1:{port}").create_bucket(Bucket="bucket")
        keys = {
            "epochs": 3,
            "storage": f"s3://bucket/runs?scheme=http&endpoint_override=127.0.0.1:{port}&region=us-east-1",
        }
        (calm,) = sweep(**keys).trials
        clock = tmp_path / "clock"
        keys |= {"args": {"slow_forward": 0.08, "clock": str(clock)}, "sweep": {"seed": [1, 2, 3, 0]}}
        job = {"name": "lost head", "workload": TOY, "batch_size": 16, "lr": 0.1, **keys}
        (tmp_path / "job.yaml").write_text(json.dumps(job))
        running = Running("sweep", tmp_path / "job.yaml", RAY_ADDRESS=cluster, RAYDP_HOME=tmp_path / "first head")
        running.until(lambda: clock.exists() and len(clock.read_text().splitlines()) >= 115)
        running.process.kill()
        shutil.rmtree(tmp_path / "first head", ignore_errors=True)
        monkeypatch.setenv("RAYDP_HOME", str(tmp_path / "second head"))
        monkeypatch.setattr(ownership, "SILENT_SECONDS", 0)
        *_, resumed = trials = raydp.sweep(tmp_path / "job.yaml", resume=True).trials
        # A trial whose result had not reached the server goes on from its last checkpoint too.
        again = capfd.readouterr().err.count("going on from step 20")
        assert again >= 1 and len(clock.read_text().splitlines()) <= 120 + 10 * again
        assert all(len(history(Store().client, trial.run_id, "test_loss")) == 3 for trial in trials)
        assert history(Store().client, resumed.run_id) == history(Store().client, calm.run_id)
        assert not [each for each in bucket.objects.all() if each.key.endswith(".ckpt")]
        with pytest.raises(raydp.InputError, match="storage: cannot write to s3://absent"):
            sweep(storage=keys["storage"].replace("bucket", "absent"))
    finally:
        s3.stop()
