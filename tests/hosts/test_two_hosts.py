"""The path in docs/clusters.md, with the real `ray up` and `ray job submit`."""

import contextlib
import json
import shutil
import subprocess

import psutil
import pytest

from tests.support.helpers import ROOT, history, until
from tests.support.lab import ADDRESSES
from tests.support.laptop import Laptop
from tests.support.libraries import CASES, SCRIPTS, printed_value, under_torchrun
from tests.support.servers import kill_tree

pytestmark = pytest.mark.cluster

MODEL = """\
import torch, raydp
from torch.utils.data import TensorDataset
from network import network

def build():
    inputs = torch.randn(128 * 40, 64)
    data = TensorDataset(inputs, inputs[:, :4].argmax(1))
    return raydp.Workload(model=network, train=data, test=data, loss=torch.nn.functional.cross_entropy)
"""
NETWORK = """\
from torch import nn

def network():
    return nn.Sequential(nn.Linear(64, 512), nn.Tanh(), nn.Linear(512, 512), nn.Tanh(), nn.Linear(512, 4))
"""
JOB = "workload: model.py:build\nlr: 0.1\ndevices_per_node: 1\nsweep: {devices: [1, 2]}\n"
GRADIENT_BITS = 32 * (65 * 512 + 513 * 512 + 513 * 4)


@pytest.fixture(scope="module")
def laptop(tmp_path_factory):
    laptop = Laptop(tmp_path_factory.mktemp("lab"))
    for name, content in {"model.py": MODEL, "network.py": NETWORK, "job.yaml": JOB}.items():
        (laptop.project / name).write_text(content)
    with contextlib.closing(laptop.lab):
        laptop.ray("up", "-y", laptop.file)
        tunnel = psutil.Popen(
            ["ray", "dashboard", laptop.file], cwd=laptop.checkout, env=laptop.environment, stdin=subprocess.PIPE
        )
        until(lambda: any(each.laddr.port == 8265 and each.status == "LISTEN" for each in psutil.net_connections()))
        yield laptop
        kill_tree(tunnel)


@pytest.fixture(scope="module")
def unshaped(laptop):
    return laptop.json("sweep", "job.yaml")


def test_replicas_on_two_hosts_follow_one_and_the_results_outlive_the_job(laptop, unshaped, monkeypatch):
    from raydp.tracking.store import Store

    saved = laptop.lab.folder / "saved"
    laptop.ray("rsync-down", laptop.file, "~/raydp_results/", saved)
    monkeypatch.setenv("RAYDP_HOME", str(saved))
    store = Store()
    one, two = (trial["run_id"] for trial in unshaped["trials"])
    assert sorted(store.client.get_run(two).data.tags["hosts"].split(",")) == ["host0", "host1"]
    losses = history(store.client, one)
    assert len(losses) == 40 and losses[39] < losses[0] / 2
    assert history(store.client, two) == pytest.approx(losses, abs=1e-5)
    assert store.artifact(store.find_run(two), "weights.pt")
    assert efficiency(unshaped) > 0
    assert not (laptop.lab.folder / "host1/home/raydp_results/mlflow.db").exists()


def test_a_script_runs_across_the_hosts_through_ray_job_submit(laptop):
    for name in ("common.py", "plain_ddp.py"):
        shutil.copy(SCRIPTS / name, laptop.project)
    keys = ["devices=2", "devices_per_node=1", "batch_size=32", "metric=val acc", "--json"]
    printed = laptop.submit("sweep", *keys, "--", "plain_ddp.py", "--accumulate=1", "--batch={batch_per_device}").stdout
    result = json.JSONDecoder().raw_decode(printed, printed.index("{\n"))[0]
    (trial,) = result["trials"]
    assert (trial["status"], trial["metrics"]["steps"], trial["metrics"]["measured_batch_size"]) == ("finished", 64, 32)
    theirs = under_torchrun("plain_ddp.py --accumulate=1 --batch=16", 2, laptop.project)
    assert trial["metrics"]["val_acc"] == pytest.approx(printed_value(CASES["DDP"], theirs), abs=1e-12)
    assert "torchrun --nproc-per-node 1 --nnodes 2 " in result["recommendation"]["command"]


def efficiency(result):
    """Returns the efficiency on two hosts. None is recorded if a busy machine has made the baseline contended."""
    one, two = result["trials"]
    measured = two["metrics"]["samples_per_sec"] / one["metrics"]["samples_per_sec"] / 2
    if "contended" not in one["caveats"]:
        assert two["metrics"]["scaling_efficiency"] == pytest.approx(measured)
    return measured


def test_a_slow_link_shows_in_efficiency_and_in_the_allreduce(laptop):
    """The bounds follow from the link's rate. A second sweep would be no measure, as the machine's load changes."""
    laptop.lab.shape("100mbit")
    try:
        slow = laptop.json("sweep", "job.yaml")
    finally:
        laptop.lab.shape(None)
    one, two = slow["trials"]
    seconds_alone = one["params"]["batch_size"] / one["metrics"]["samples_per_sec"]
    seconds_on_the_link = 0.8 * GRADIENT_BITS / 100e6
    assert efficiency(slow) < seconds_alone / seconds_on_the_link / 2
    assert two["metrics"]["step_ms/allreduce"] > seconds_on_the_link * 1000


def test_allreduce_finds_the_links_bandwidth(laptop):
    laptop.lab.shape("100mbit")
    try:
        result = laptop.json("allreduce", "-e", "4M", "-f", "8", "-n", "3", "-w", "1", "--devices-per-node", "1")
    finally:
        laptop.lab.shape(None)
    print("Mbit/s:", {name: result["metrics"][name] * 8000 for name in ("peak_busbw", "fitted_busbw")})
    assert result["metrics"]["fitted_busbw"] * 8000 == pytest.approx(100, rel=0.15)


def test_doctor(laptop):
    result = laptop.json("doctor", "job.yaml")
    found = {(each["where"], each["check"]): each["found"] for each in result["findings"]}
    assert result["fit"] and found["host1", "interface"] == f"{ADDRESSES[1]} on eth0"
    assert "2 ranks on 2 nodes" in found["cluster", "allreduce (gloo)"]


def test_the_checkout_is_a_small_upload_and_the_status_follows_the_exit_code(laptop):
    done = laptop.submit("sweep", "jobs/lenet.yaml", "lr=fast", cwd=ROOT, check=False)
    assert done.returncode != 0 and "failed" in done.stdout and "lr: 'fast'" in done.stdout
    uploads = list((laptop.lab.folder / "host0/tmp").glob("ray/session_2*/runtime_resources/working_dir_files/*"))
    assert uploads and sum(file.stat().st_size for each in uploads for file in each.rglob("*")) < 5 * 2**20
    assert not {".venv", ".git"} & {path.name for path in (laptop.lab.folder / "host0/home/raydp-src").iterdir()}


def test_ray_job_stop_closes_the_runs(laptop, monkeypatch):
    from mlflow import MlflowClient

    address = ["--address", "http://127.0.0.1:8265"]
    words = ["--submission-id", "long", "--no-wait", "--working-dir", ".", "--", "raydp", "sweep", "job.yaml"]
    laptop.ray("job", "submit", *address, *words, "name=long", "devices=2", "epochs=10000", cwd=laptop.project)
    results = laptop.lab.folder / "host0/home/raydp_results"
    until(lambda: list(results.rglob("*.ckpt")))
    laptop.ray("job", "stop", *address, "long")
    client = MlflowClient(f"sqlite:///{results}/mlflow.db")
    runs = client.search_runs([client.get_experiment_by_name("long").experiment_id])
    assert [run.info.status for run in runs] == ["KILLED"] * 2
    assert "--resume" in laptop.ray("job", "logs", *address, "long").stdout


def test_only_rays_authenticated_ports_are_open(laptop):
    import socket

    for port in (8265, 5000):
        with socket.socket() as probe:
            assert probe.connect_ex((ADDRESSES[0], port)) != 0
    assert (laptop.lab.folder / "host1/home/.ray/auth_token").read_text()
