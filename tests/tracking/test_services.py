"""Servers that are older, managed, or behind a proxy."""

import contextlib
import json
import shutil
import subprocess
from urllib.parse import unquote

import pytest
import torch
from mlflow import MlflowClient

import raydp
from raydp.core.run_update import SWEEP, Update
from raydp.tracking.experiments import named_experiment
from raydp.tracking.location import is_local
from raydp.tracking.store import Store
from tests.support import log_samples as samples
from tests.support.helpers import ROOT, TOY, cli, history
from tests.support.servers import MlflowServer, Proxy
from tests.tracking.delivering import deliver

OLD_PYTHON = ROOT / ".venv-mlflow2/bin/python"
PLUGIN = """\
import os
from mlflow.store.tracking.rest_store import RestStore
from mlflow.utils.credentials import get_default_host_creds

def store(store_uri, artifact_uri=None):
    return RestStore(lambda: get_default_host_creds(os.environ["BEHIND_THE_ARN"]))
"""


@pytest.mark.parametrize(
    ("uris", "local"),
    [
        (["sqlite:///a.db", "postgresql+psycopg://h/db", "mysql://h/db", "file:///runs", "./mlruns"], True),
        (["https://h", "databricks", "databricks://me", "azureml://h/x", "arn:aws:sagemaker:r:1:server/x"], False),
    ],
)
def test_only_databases_and_folders_are_local(uris, local):
    assert [is_local(uri) for uri in uris] == [local] * len(uris)


def test_an_address_without_its_scheme(run_command, monkeypatch):
    monkeypatch.setenv("MLFLOW_TRACKING_URI", "127.0.0.1:5000")
    assert "Write http://127.0.0.1:5000" in run_command("report", status=2)


@pytest.fixture
def proxy(server, new_home, monkeypatch):
    with contextlib.closing(Proxy(server.port)) as proxy:
        monkeypatch.setenv("MLFLOW_TRACKING_URI", proxy.uri)
        yield proxy


@pytest.fixture
def parent(proxy):
    return (store := Store()).client.create_run(named_experiment(store, "proxied").experiment_id).info.run_id


@pytest.mark.slow
def test_asynchronous_logging_loses_nothing(proxy, parent, monkeypatch):
    monkeypatch.setenv("MLFLOW_ENABLE_ASYNC_LOGGING", "true")
    proxy.rule = lambda path, body: path.endswith("log-batch") and (503, b"down")
    deliver(parent, Update(run=SWEEP, metrics={"x": 1.0}, status="FINISHED"), drains=False)
    assert MlflowClient().get_run(parent).info.status == "RUNNING"
    proxy.rule = lambda path, body: None
    deliver(parent)
    assert MlflowClient().get_run(parent).data.metrics == {"x": 1}


@pytest.mark.slow
def test_a_gateway_that_loses_its_server_costs_no_update(proxy, parent, new_home):
    lost = []

    def answer(path, body):
        lost.extend([path] * path.endswith("log-batch"))
        return lost and (404, b"404 page not found")

    proxy.rule = answer
    deliver(parent, Update(run=SWEEP, metrics={"x": 1.0}), drains=False)
    proxy.rule = lambda path, body: None
    deliver(parent)
    assert lost and MlflowClient().get_run(parent).data.metrics == {"x": 1} and not (new_home / "undelivered").exists()


@pytest.mark.slow
def test_a_404_that_passes_costs_no_file(proxy, parent, new_home):
    answers = [(404, b"404 page not found")] * 2
    proxy.rule = lambda path, body: path.endswith("trial.json") and answers and answers.pop()
    run_id = deliver(parent, ("a", {"trial.json": b"1"}))["a"]
    assert not answers and (store := Store()).artifact(store.find_run(run_id), "trial.json") == b"1"


@pytest.mark.slow
def test_uploads_that_are_too_large_are_set_aside_with_one_message(proxy, sweep, new_home, capfd):
    proxy.rule = lambda path, body: path.endswith((".pt", ".pth")) and (413, b"<html>Too Large</html>")
    result = sweep(sweep={"seed": [1, 2]})
    messages = capfd.readouterr().err
    assert messages.count("HTTP 413") == 1 and "wait in" not in messages
    assert len(list(new_home.glob("undelivered/*/*/weights.pt"))) == 2 and not list(new_home.glob("outbox/*/*"))
    assert sweep(sweep={"seed": [1, 2]}, resume=True).trials == result.trials
    parent = MlflowClient().get_run(result.sweep_id).info
    models = MlflowClient().search_logged_models([parent.experiment_id])
    assert parent.status == "FINISHED" and {str(model.status) for model in models} == {"FAILED"}


def like_databricks(path, body):
    request = json.loads(body) if path.endswith(("runs/search", "experiments/create")) else {}
    if len(request.get("experiment_ids", ())) > 100:
        problem = "Too many experiment_ids specified in SearchRuns request."
    elif not request.get("name", "/").startswith("/") or "experiment_name=l" in unquote(path):
        problem = "An experiment name must be an absolute path within the Databricks workspace."
    else:
        return None
    return 400, json.dumps({"error_code": "INVALID_PARAMETER_VALUE", "message": problem}).encode()


@pytest.mark.slow
def test_databricks_rules(proxy, sweep, run_command, monkeypatch):
    proxy.rule = like_databricks
    with pytest.raises(raydp.InputError, match=r"(?s)must be an absolute path.*Set MLFLOW_EXPERIMENT_NAME"):
        sweep(name="like any job")
    monkeypatch.setenv("MLFLOW_EXPERIMENT_NAME", "/Users/ann/raydp")
    result = sweep(name="like any job")
    for number in range(101):
        MlflowClient().create_experiment(f"/Users/bo/{number}")
    assert sweep(name="like any job", resume=True).sweep_id == result.sweep_id
    assert run_command("report", "--json")["sweep_id"] == result.sweep_id


@pytest.mark.slow
def test_a_service_behind_a_plugin_keeps_the_files_and_gets_no_local_link(tmp_path, new_home):
    (tmp_path / "arn_plugin.py").write_text(PLUGIN)
    (metadata := tmp_path / "arn_plugin-1.dist-info").mkdir()
    (metadata / "METADATA").write_text("Name: arn-plugin\nVersion: 1\n")
    (metadata / "entry_points.txt").write_text("[mlflow.tracking_store]\narn = arn_plugin:store\n")
    (tmp_path / "nccl.log").write_text(samples.nccl())
    flags = ["--no-serve-artifacts", "--default-artifact-root", str(tmp_path / "bucket")]
    with contextlib.closing(MlflowServer(tmp_path, *flags)) as server:
        arn = {"MLFLOW_TRACKING_URI": "arn:aws:sagemaker:r:1:mlflow-tracking-server/x", "BEHIND_THE_ARN": server.uri}
        done = cli("sweep", "lenet", f"workload={TOY}", "batch_size=16", "devices=1", "lr=0.1", cwd=tmp_path, **arn)
    assert done.returncode == 0 and "that service's own MLflow UI" in done.stdout, done.stderr
    assert list(tmp_path.glob("bucket/**/trial.json")) and not (new_home / "artifacts").exists()
    pages = [path.read_text() for path in new_home.glob("reports/*/report.*")]
    assert len(pages) >= 2 and not any("Open it in" in text or ":5000" in text for text in (done.stdout, *pages))


@pytest.fixture(scope="module")
def old_server(tmp_path_factory):
    if not OLD_PYTHON.exists():
        pytest.skip("needs `make .venv-mlflow2/installed`")
    with contextlib.closing(MlflowServer(folder := tmp_path_factory.mktemp("old"), python=OLD_PYTHON)) as server:
        server.database = folder / "server.db"
        yield server


@pytest.mark.slow
def test_mlflow_2_takes_a_whole_sweep_and_its_model(old_server, new_home, sweep, run_command, monkeypatch, capfd):
    import mlflow

    monkeypatch.setenv("MLFLOW_TRACKING_URI", old_server.uri)
    result = sweep()
    assert sweep(resume=True).trials == result.trials and "MLflow" not in capfd.readouterr().err
    assert not list(new_home.glob("outbox/*/*")) and not (new_home / "undelivered").exists()
    run_id = result.trials[0].run_id
    assert len(history(MlflowClient(), run_id)) == 10
    weights = torch.load(mlflow.artifacts.download_artifacts(f"runs:/{run_id}/weights.pt"))
    torch.testing.assert_close(mlflow.pytorch.load_model(f"runs:/{run_id}/model").state_dict(), weights)
    assert "runs MLflow 2.22" in run_command("doctor", status=None)


@pytest.mark.slow
@pytest.mark.parametrize("place", ["team.db", "home/mlflow.db"])
def test_a_teams_older_database_is_refused_and_left_whole(
    old_server, new_home, sweep, run_command, tmp_path, monkeypatch, place
):
    MlflowClient(old_server.uri).create_run("0", run_name="the team's")
    new_home.mkdir()
    before = shutil.copy(old_server.database, tmp_path / place).read_bytes()
    monkeypatch.setenv("MLFLOW_TRACKING_URI", uri := f"sqlite:///{tmp_path / place}")
    (tmp_path / "nccl.log").write_text(samples.nccl())
    for words in (["report"], ["import", "nccl.log"], ["allreduce"], ["ui"], ["sweep", "lenet", f"workload={TOY}"]):
        assert f"`mlflow db upgrade {uri}`" in run_command(*words, status=2), words
    assert (tmp_path / place).read_bytes() == before
    opening = f"import mlflow; mlflow.MlflowClient({uri!r}).search_runs(['0'])[0]"
    subprocess.run([OLD_PYTHON, "-c", opening], check=True, cwd=tmp_path)


@pytest.mark.slow
def test_a_homes_own_older_database_is_upgraded_and_backed_up(old_server, new_home):
    new_home.mkdir()
    shutil.copy(old_server.database, path := new_home / "mlflow.db")
    ours_alone = f"""if True:
        import mlflow, sqlite3
        with sqlite3.connect({str(path)!r}) as database:
            for table in ("runs", "tags", "params", "metrics", "latest_metrics"):
                database.execute("DELETE FROM " + table)
        client = mlflow.MlflowClient("sqlite:///{path}")
        client.log_metric(client.create_run("0", tags={{"raydp.kind": "sweep"}}).info.run_id, "x", 2)
    """
    subprocess.run([OLD_PYTHON, "-c", ours_alone], check=True, cwd=new_home)
    before = path.read_bytes()
    assert Store(read_only=True).named_sweep(None).data.metrics == {"x": 2} and path.read_bytes() == before
    assert Store().named_sweep(None).data.metrics == {"x": 2}
    assert [backup.read_bytes() for backup in new_home.glob("mlflow.db.*")] == [before] != [path.read_bytes()]
