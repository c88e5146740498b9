"""Several people, or several copies of one home, with one store."""

import contextlib
import getpass
import math
import shutil
import time
from types import SimpleNamespace

import pytest
from mlflow import MlflowClient

import raydp
from raydp.core.run_update import SWEEP, Update
from raydp.driver.resolved_job import resolve_job
from raydp.driver.resuming import requeued_sweep
from raydp.job.job import as_spec
from raydp.tracking import ownership, recovery
from raydp.tracking.experiments import chosen_experiment
from raydp.tracking.outbox import Outbox
from raydp.tracking.recovery import recover
from raydp.tracking.store import Store
from raydp.tracking.sweep_log import SweepLog
from tests.support.helpers import TOY, history, until
from tests.support.scripted import ScriptedExecutor
from tests.support.servers import MlflowServer, Postgres, Running
from tests.tracking.delivering import deliver

PASSWORD = "a long password"


@pytest.fixture
def become(tmp_path, monkeypatch):
    """Switches to a person's account and home."""

    def switch(user, home=None):
        monkeypatch.setenv("MLFLOW_TRACKING_USERNAME", user)
        monkeypatch.setenv("MLFLOW_TRACKING_PASSWORD", PASSWORD)
        monkeypatch.setenv("RAYDP_HOME", str(tmp_path / (home or user)))

    return switch


@pytest.fixture(scope="module")
def database_file(client, home, tmp_path_factory):
    return shutil.copy(home / "mlflow.db", tmp_path_factory.mktemp("team") / "team.db")


@pytest.fixture
def team_database(database_file, monkeypatch):
    monkeypatch.setenv("MLFLOW_TRACKING_URI", f"sqlite:///{database_file}")


def status(sweep_id):
    return Store().client.get_run(sweep_id).info.status


def test_resume_and_report_take_ones_own_sweep_before_a_later_one(team_database, become, sweep, run_command, capfd):
    become("ann")
    hers = sweep(name="shared", executor=ScriptedExecutor)
    become("bo")
    with pytest.raises(raydp.InputError, match=f"bo has no sweep .* started by ann. .* --resume {hers.sweep_id}"):
        sweep(name="shared", resume=True)
    assert Store().named_sweep("shared").info.run_id == hers.sweep_id
    assert "the latest one of ann" in capfd.readouterr().err
    his = sweep(name="shared", executor=ScriptedExecutor)
    assert [Store().find_run(run).info.user_id for run in (his.sweep_id, his.trials[0].run_id)] == ["bo", "bo"]
    become("ann", home="her new head node")
    assert sweep(name="shared", resume=True, executor=ScriptedExecutor).sweep_id == hers.sweep_id
    assert run_command("report", "shared", "--json")["sweep_id"] == hers.sweep_id


def test_jobs_that_share_an_experiment_stay_apart(team_database, sweep, monkeypatch):
    client = Store().client
    monkeypatch.setenv("MLFLOW_EXPERIMENT_NAME", "one")
    names = ["one", "it's \\ `two`"]
    ids = [sweep(name=name, executor=ScriptedExecutor).sweep_id for name in names]
    experiment_id = client.get_experiment_by_name("one").experiment_id
    assert [client.get_run(each).info.experiment_id for each in ids] == [experiment_id] * 2
    with pytest.raises(raydp.InputError, match="belongs to the job it's"):
        sweep(name="one", resume=ids[1])
    monkeypatch.setenv("MLFLOW_EXPERIMENT_ID", "0")
    with pytest.raises(raydp.InputError, match="is the id of Default, but MLFLOW_EXPERIMENT_NAME is one"):
        SweepLog.begin(Store(), "three")
    monkeypatch.delenv("MLFLOW_EXPERIMENT_NAME")
    monkeypatch.setenv("MLFLOW_EXPERIMENT_ID", "987654")
    with pytest.raises(raydp.InputError, match="no experiment with the id 987654"):
        SweepLog.begin(Store(), "three")
    monkeypatch.setenv("MLFLOW_EXPERIMENT_ID", experiment_id)
    with contextlib.closing(SweepLog.begin(Store(), "three")) as log:
        log.end("KILLED")
    assert log.as_opened.info.experiment_id == experiment_id
    monkeypatch.delenv("MLFLOW_EXPERIMENT_ID")
    assert [Store().named_sweep(name).info.run_id for name in names] == ids


def test_the_id_that_a_notebook_has_exported_for_another_store_is_ignored(monkeypatch):
    monkeypatch.setenv("MLFLOW_EXPERIMENT_ID", "0")
    assert chosen_experiment(Store(), "its own").name == "its own"


def test_a_token_is_not_taken_for_a_name(become):
    become(PASSWORD)
    uris = ["https://h", "https://token@h", "https://token:token@h", "https://ann%40corp:secret@h"]
    assert [ownership.Identity.current(uri).user for uri in uris] == [*[getpass.getuser()] * 3, "ann@corp"]


def test_a_home_that_was_moved_still_delivers_the_files_of_an_ended_sweep(team_database, become, tmp_path, caplog):
    become("ann")
    (log := SweepLog.begin(Store(), "moved")).put([Update(run="a", name="a", status="FINISHED")])
    log.add_files({"there.txt": b"newer"})
    log.end("FINISHED")
    log.close()
    shutil.copytree(tmp_path / "ann", tmp_path / "copy")
    become("ann", home="copy")
    deliver(log.sweep_id, ("a", {"trial.json": b"1"}), (SWEEP, {"there.txt": b"older"}))
    store = Store()
    assert store.artifact(store.find_run(log.run_id("a")), "trial.json") == b"1"
    assert store.artifact(log.as_opened, "there.txt") == b"newer" and "older records are now in" in caplog.text


def test_a_resume_on_another_host_outwaits_a_killed_driver(team_database, become, sweep, monkeypatch, caplog):
    become("ann")
    sweep_id = sweep(executor=ScriptedExecutor).sweep_id
    (client := Store().client).update_run(sweep_id, "RUNNING")
    client.set_tag(sweep_id, ownership.HOST_TAG, "the last node")
    client.set_tag(sweep_id, ownership.HEARTBEAT_TAG, int(time.time()) + 3600)
    clock = SimpleNamespace(sleep=lambda _: monkeypatch.setattr(ownership, "SILENT_SECONDS", -math.inf))
    monkeypatch.setattr(recovery, "time", clock)  # so that one pause is silence enough
    assert sweep(resume=True, executor=ScriptedExecutor).sweep_id == sweep_id
    assert "driver on the last node has ended" in caplog.text


def test_only_its_own_home_closes_a_dead_sweep(team_database, become, monkeypatch):
    become("ann")
    (log := SweepLog.begin(Store(), "dead")).close()
    monkeypatch.setattr(ownership, "SILENT_SECONDS", 0)
    become("bo")
    recover(Store())
    assert status(log.sweep_id) == "RUNNING"
    become("ann")
    recover(Store())
    assert status(log.sweep_id) == "KILLED"


def test_a_copy_of_a_home_leaves_the_live_sweep_alone(team_database, become, tmp_path):
    become("ann")
    log = SweepLog.begin(Store(), "live")
    shutil.copytree(tmp_path / "ann", tmp_path / "copy")
    become("ann", home="copy")
    with contextlib.closing(Outbox(log.sweep_id)) as stale:
        stale.put(Update(run=SWEEP, tags={"stale": "true"}, status="RUNNING"))
    recover(Store())
    assert status(log.sweep_id) == "RUNNING"
    with pytest.raises(raydp.InputError, match="is being run from another machine or another RAYDP_HOME"):
        SweepLog.reopen(Store(), log.sweep_id)
    log.end("FINISHED")
    log.close()
    recover(store := Store())
    assert status(log.sweep_id) == "FINISHED" and "stale" not in store.find_run(log.sweep_id).data.tags
    assert list(tmp_path.glob("copy/undelivered/*/*.json"))


def test_a_driver_stops_when_a_copy_of_its_home_has_resumed_its_sweep(team_database, become, tmp_path, monkeypatch):
    become("ann")
    first = SweepLog.begin(Store(), "taken over")
    shutil.copytree(tmp_path / "ann", tmp_path / "copy")
    become("ann", home="copy")
    monkeypatch.setattr(ownership, "SILENT_SECONDS", 0)
    second = SweepLog.reopen(Store(), first.sweep_id)
    with contextlib.closing(first), contextlib.closing(second), pytest.raises(OSError, match="has been resumed from"):
        first.describe({}, {}, [], [])


def test_a_requeued_job_takes_over_its_own_sweep_at_once_on_any_node(team_database, become, monkeypatch):
    def start(job_id, restarts, host):
        monkeypatch.setenv("SLURM_JOB_ID", job_id)
        monkeypatch.setenv("SLURM_RESTART_COUNT", restarts)
        monkeypatch.setattr("socket.gethostname", lambda: host)
        return requeued_sweep(Store(), resolve_job(as_spec(raydp.Job(name="requeued", workload="lenet"))))

    become("ann")
    killed = {}
    for job_id in ("1", "12"):
        assert start(job_id, "0", "first node") is None
        killed[job_id] = SweepLog.begin(Store(), "requeued")
        killed[job_id].close()
    assert start("3", "1", "second node") is None
    assert start("1", "1", "second node") == killed["1"].sweep_id
    SweepLog.reopen(Store(), killed["1"].sweep_id).close()
    with pytest.raises(raydp.InputError, match="is being run from another machine"):
        SweepLog.reopen(Store(), killed["12"].sweep_id)


def test_a_deleted_sweep_says_how_to_restore_it_and_then_arrives_whole(new_home, sweep, capfd):
    class Deleting(ScriptedExecutor):
        def run(self, spec, checkpoint):
            (store := Store()).client.delete_run(store.named_sweep(None).info.run_id)
            yield from super().run(spec, checkpoint)

    sweep_id = sweep(executor=Deleting).sweep_id
    remedy = f"mlflow runs restore --run-id {sweep_id}"
    assert capfd.readouterr().err.count(remedy) == 1
    until(lambda: recover(Store()) or remedy in capfd.readouterr().err, 20)  # once the uploader has let go
    with pytest.raises(raydp.InputError, match=remedy):
        sweep(resume=sweep_id)
    (store := Store()).client.restore_run(sweep_id)
    until(lambda: recover(store) or status(sweep_id) == "FINISHED", 20)
    (trial,) = store.trials(store.find_sweep(sweep_id)).values()
    assert len(history(store.client, trial.run_id)) == 8 and not (new_home / "undelivered").exists()


@pytest.fixture(scope="module")
def server_with_accounts(tmp_path_factory):
    import requests

    folder = tmp_path_factory.mktemp("accounts")
    # MLflow's defaults, except that it hashes a password once, and not for every request.
    options = "default_permission = READ\ndatabase_uri = sqlite:///accounts.db\nadmin_username = admin\n"
    (folder / "accounts.ini").write_text(f"[mlflow]\n{options}auth_cache_ttl_seconds = 900\n")
    secrets = {"MLFLOW_FLASK_SERVER_SECRET_KEY": "a test's key", "MLFLOW_AUTH_ADMIN_PASSWORD": PASSWORD}
    server = MlflowServer(folder, "--app-name", "basic-auth", MLFLOW_AUTH_CONFIG_PATH="accounts.ini", **secrets)
    with contextlib.closing(server):
        for user in ("ann", "bo"):
            account = {"username": user, "password": PASSWORD}
            address = f"{server.uri}/api/2.0/mlflow/users/create"
            requests.post(address, json=account, auth=("admin", PASSWORD)).raise_for_status()
        yield server


def snapshot(experiment):
    client = MlflowClient()
    runs = client.search_runs([client.get_experiment_by_name(experiment).experiment_id])
    return {run.info.run_id: run.to_dictionary() for run in runs}


@pytest.mark.slow
def test_two_accounts_sweep_and_one_is_killed_and_resumes(
    server_with_accounts, become, cluster, sweep, tmp_path, monkeypatch
):
    monkeypatch.setenv("MLFLOW_TRACKING_URI", server_with_accounts.uri)
    clock = tmp_path / "clock"
    job = {"name": "lenet", "epochs": 3, "args": {"slow_forward": 0.05, "clock": str(clock)}}
    job |= {"workload": TOY, "batch_size": 16, "lr": 0.1, "accelerator": "cpu", "sweep": {"seed": [1, 2]}}
    (tmp_path / "job.yaml").write_text(str(job))
    become("ann")
    running = Running("sweep", tmp_path / "job.yaml", RAY_ADDRESS=cluster)
    running.until(lambda: clock.exists() and len(clock.read_text().splitlines()) >= 45)
    running.process.kill()
    running.process.wait()
    monkeypatch.setattr(ownership, "SILENT_SECONDS", 0)
    hers, killed = snapshot("lenet"), Store().named_sweep("lenet").info.run_id

    become("bo")
    with monkeypatch.context() as no_ray:
        no_ray.setattr("raydp.driver.sweep.open_pool", lambda *_: pytest.fail("Ray was started."))
        with pytest.raises(raydp.InputError, match=r"bo may not write to the experiment lenet .*EXPERIMENT_NAME"):
            sweep(name="lenet")
        with pytest.raises(raydp.InputError, match=f"bo may not write to sweep {killed}, which ann started"):
            raydp.sweep(tmp_path / "job.yaml", resume=killed)
    monkeypatch.setenv("MLFLOW_EXPERIMENT_NAME", "bo's")
    finished = sweep(name="lenet")
    assert sweep(name="lenet", resume=True).sweep_id == finished.sweep_id
    assert snapshot("lenet") == hers and status(killed) == "RUNNING"
    his = snapshot("bo's")

    become("ann")
    monkeypatch.delenv("MLFLOW_EXPERIMENT_NAME")
    resumed = raydp.sweep(tmp_path / "job.yaml", resume=True)
    assert resumed.sweep_id == killed and len(clock.read_text().splitlines()) <= 70
    assert [len(history(MlflowClient(), trial.run_id)) for trial in resumed.trials] == [30, 30]
    runs = [run["info"] for run in snapshot("lenet").values()]
    assert [(run["user_id"], run["status"]) for run in runs] == [("ann", "FINISHED")] * 3
    assert snapshot("bo's") == his and not list(tmp_path.glob("*/undelivered"))


@pytest.mark.slow
def test_doctor_checks_the_version_and_the_rights(server_with_accounts, become, run_command, warm, monkeypatch):
    import mlflow

    def findings(*job):
        found = run_command("doctor", *job, "--json", status=None)["findings"]
        return {each["check"]: (each["ok"], each["found"]) for each in found if each["where"] == "MLflow"}

    monkeypatch.setenv("MLFLOW_TRACKING_URI", server_with_accounts.uri)
    become("ann")
    assert findings() == {
        "version": (True, f"{server_with_accounts.uri} runs MLflow {mlflow.__version__}"),
        "rights": (True, "ann can store runs and files in the experiment raydp doctor (ann)"),
    }
    assert snapshot("raydp doctor (ann)") == {}
    become("bo")
    is_ok, found = findings("lenet", f"workload={TOY}", "name=raydp doctor (ann)")["rights"]
    assert not is_ok and "bo may not write" in found
    become("nobody")
    is_ok, found = findings()["version"]
    assert not is_ok and "as nobody" in found and "MLFLOW_TRACKING_USERNAME" in found


@pytest.mark.slow
@pytest.mark.skipif(not Postgres.PROGRAMS, reason="needs PostgreSQL")
def test_two_people_sweep_at_once_into_a_new_postgresql_database(cluster, become, tmp_path, monkeypatch, run_command):
    with contextlib.closing(Postgres()) as postgres:
        monkeypatch.setenv("MLFLOW_TRACKING_URI", postgres.uri)
        monkeypatch.setenv("MLFLOW_DEFAULT_ARTIFACT_ROOT", str(tmp_path / "shared files"))
        assert "There are no results" in (message := run_command("report", status=2)) and "w0rd" not in message
        both = []
        for user in ("ann", "bo"):
            become(user)
            (tmp_path / f"{user}'s tmp").mkdir()  # as on two machines, which share no lock
            words = ["sweep", "lenet", f"workload={TOY}", "batch_size=16", "devices=1"]
            both.append(Running(*words, RAY_ADDRESS=cluster, TMPDIR=tmp_path / f"{user}'s tmp"))
        hers, his = (running.result() for running in both)
        assert not any("w0rd" in running.messages for running in both)
        shutil.rmtree(tmp_path / "ann")
        assert run_command("report", "lenet", "--json")["sweep_id"] == his["sweep_id"]
        assert run_command("report", hers["sweep_id"], "--json")["trials"] == hers["trials"]
        trials = [*hers["trials"], *his["trials"]]
        assert [len(history(Store().client, trial["run_id"])) for trial in trials] == [30] * 4
        assert len(snapshot("lenet")) == 6
