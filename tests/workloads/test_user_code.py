import re
import subprocess
import sys

import pytest
import torch
from torch.utils.data import DataLoader

import raydp
from raydp.core.errors import InputError
from raydp.workloads.source import find_source
from tests.support.helpers import ROOT, history
from tests.training import contract

MODEL = """\
import torch, raydp
from torch.utils.data import TensorDataset
from parts.layers import Net

def build():
    data = TensorDataset(torch.randn(32, 4), torch.randn(32, 1))
    return raydp.Workload(model=Net, train=data, test=data, loss=torch.nn.MSELoss())
"""
LAYERS = """\
import torch
from sizes import WIDTH

class Net(torch.nn.Sequential):
    def __init__(self):
        super().__init__(torch.nn.Linear(4, WIDTH), torch.nn.Linear(WIDTH, 1))
"""


@pytest.fixture
def project(tmp_path):
    (tmp_path / "parts").mkdir()
    for name, text in {"model.py": MODEL, "parts/layers.py": LAYERS, "sizes.py": "WIDTH = 2", "unused.py": "("}.items():
        (tmp_path / name).write_text(text)
    return tmp_path


def test_only_what_is_imported_is_shipped(project):
    assert find_source("model.py:build", project).files.keys() == {"model", "parts.layers", "sizes"}
    assert find_source("model:build", project).files.keys() == {"model", "parts.layers", "sizes"}


def test_an_edited_sibling_reaches_warm_replicas(project, sweep, client):
    sizes = []
    for width in (2, 5):
        (project / "sizes.py").write_text(f"WIDTH = {width}")
        (trial,) = sweep(workload=f"{project}/model.py:build", devices=2).trials
        sizes.append(client.get_run(trial.run_id).data.tags["parameters"])
    assert sizes == ["13", "31"]


@pytest.mark.slow
def test_the_best_model_opens_without_raydp_or_the_users_files(project, sweep, tmp_path_factory):
    result = sweep(workload=f"{project}/model.py:build")
    script = f"""
import sys
sys.modules["raydp"] = None
import mlflow, torch
mlflow.set_tracking_uri({result.tracking_uri!r})
model = mlflow.pytorch.load_model("runs:/{result.recommendation.run_id}/model")
plain = torch.nn.Sequential(torch.nn.Linear(4, 2), torch.nn.Linear(2, 1))
path = mlflow.artifacts.download_artifacts("runs:/{result.recommendation.run_id}/weights.pt")
plain.load_state_dict(torch.load(path, weights_only=True))
for rows in (1, 7, 300):
    inputs = torch.randn(rows, 4)
    assert torch.equal(model(inputs), plain(inputs))
"""
    subprocess.run([sys.executable, "-c", script], cwd=tmp_path_factory.mktemp("elsewhere"), check=True)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("WIDTH = (", r"sizes.py:1: '\(' was never closed"),
        ("x = 1\nWIDTH = 1 / 0", r'(?s)ZeroDivisionError.*sizes.py", line 2.*WIDTH = 1 / 0'),
        ("import absent_package", "No module named 'absent_package'"),
    ],
)
def test_an_error_in_the_users_file_shows_their_line(project, sweep, client, request, text, message):
    (project / "sizes.py").write_text(text)
    with pytest.raises(InputError, match=message):
        sweep(workload=f"{project}/model.py:build", name="never started")
    assert client.get_experiment_by_name("never started") is None


@pytest.mark.parametrize(
    ("workload", "message"),
    [
        ("model.py", "name the function"),
        ("model.py:biuld", "Did you mean build"),
        ("no.py:f", "does not exist"),
        ("lenett", "Did you mean lenet"),
    ],
)
def test_wrong_references(project, workload, message):
    with pytest.raises(InputError, match=message):
        find_source(workload, project)


def test_a_syntax_error_without_a_line_names_only_the_file(tmp_path):
    (tmp_path / "model.py").write_text("def build(): ...\0")
    with pytest.raises(InputError, match=r"model\.py(:1)?: source code .*null bytes"):
        find_source("model.py:build", tmp_path)


def test_wrong_members():
    with pytest.raises(InputError, match="lambda"):
        contract.workload(torch.nn.Linear(1, 1))
    with pytest.raises(InputError, match="DataLoader"):
        contract.workload(data=DataLoader(contract.classes()))
    with pytest.raises(InputError, match=r"loss=MSELoss\(\)"):
        contract.workload(loss=torch.nn.MSELoss)


def test_more_samples_than_there_are(sweep):
    with pytest.raises(InputError, match="train_samples: 999 is more than the 160"):
        sweep(train_samples=999)


def test_the_example_in_the_docs(tmp_path, warm):
    page = (ROOT / "docs/your-own-model.md").read_text()
    for name, text in re.findall(r"```\w+\n# (\w+\.(?:py|yaml))\n(.*?)```", page, re.S):
        (tmp_path / name).write_text(text)
    trials = raydp.sweep(tmp_path / "job.yaml").trials
    assert len(trials) == 4 and all(trial.metrics["test_accuracy"] > 0.8 for trial in trials)


@pytest.mark.slow
def test_the_shipped_language_model_learns_the_same_on_two_devices(warm, client):
    one, two = raydp.sweep(raydp.Job.load("language-model", "lr=3e-3", "max_steps=30", "test_samples=64")).trials
    losses = list(history(client, one.run_id).values())
    assert losses[-1] < 0.85 * losses[0]
    assert list(history(client, two.run_id).values()) == pytest.approx(losses, abs=1e-3)
