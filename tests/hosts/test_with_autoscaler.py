"""Ray's real autoscaler, starting its nodes as processes. It ends with `ray stop`, hence the namespaces."""

import os
import subprocess
import sys
from pathlib import Path

import psutil
import pytest

from tests.helpers import TOY, until
from tests.servers import Running

pytestmark = pytest.mark.cluster

CLUSTER = """
import sys
from ray.cluster_utils import AutoscalingCluster
resources = {"CPU": 1, "object_store_memory": 10**8}
types = {"worker": {"resources": resources, "node_config": {}, "min_workers": 0, "max_workers": 2}}
cluster = AutoscalingCluster({"CPU": 0}, types, autoscaler_v2=True, idle_timeout_minutes=0.05)
cluster.start(override_env={"AUTOSCALER_UPDATE_INTERVAL_S": "1"})
print("started", flush=True)
sys.stdin.read()
cluster.shutdown()
"""


def workers():
    return sum(each.name() == "raylet" and each.status() != "zombie" for each in psutil.process_iter()) - 1


def test_nodes_are_asked_for_and_released_when_no_coming_trial_needs_them(tmp_path, monkeypatch):
    assert os.getppid() == 1 and "-m cluster" in " ".join(psutil.Process(1).cmdline()), (
        "run this through `make test-cluster`"
    )
    subprocess.run(["ip", "link", "set", "lo", "up"], check=True)
    (tmp_path / "ray_bootstrap_config.yaml").write_text("provider: {type: local}\n")  # or the head asks the cloud
    path = f"{Path(sys.executable).parent}:{os.environ['PATH']}"
    for name, value in {"HOME": str(tmp_path), "PATH": path, "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}.items():
        monkeypatch.setenv(name, value)
    with subprocess.Popen(
        [sys.executable, "-c", CLUSTER], stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True
    ) as cluster:
        assert "started\n" in cluster.stdout
        words = [f"workload={TOY}", "batch_size=16", "lr=0.1", "devices=2,1,3", "args.slow_forward=0.7"]
        running = Running("sweep", "lenet", *words, RAY_ADDRESS="127.0.0.1:6379")
        running.until(lambda: workers() == 2)
        running.until(lambda: workers() == 1)
        assert "devices=1 batch=16 lr=0.1: finished" not in running.messages
        assert [trial["status"] for trial in running.result()["trials"]] == ["finished", "finished", "skipped"]
        until(lambda: workers() == 0)
