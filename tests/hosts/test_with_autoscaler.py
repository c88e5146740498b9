"""Ray's real autoscaler, starting its nodes as processes. It ends with `ray stop`, hence the namespaces."""

import contextlib
import json
import os
import subprocess
import sys
from pathlib import Path

import psutil
import pytest
from ray.autoscaler._private.fake_multi_node.node_provider import FAKE_HEAD_NODE_ID

from tests.support.helpers import TOY, until
from tests.support.servers import Running

pytestmark = pytest.mark.cluster

NODE = {"node_config": {}, "resources": {"CPU": 1, "object_store_memory": 10**8}, "min_workers": 0, "max_workers": 2}
CONFIG = {
    "cluster_name": "processes",
    "max_workers": 2,
    "idle_timeout_minutes": 0.05,
    "provider": {
        "type": "external",  # by its own name, Ray looks for a file of defaults that its wheel lacks
        "module": "ray.autoscaler._private.fake_multi_node.node_provider.FakeMultiNodeProvider",
        "use_node_id_as_ip": True,
        "disable_node_updaters": True,
        "disable_launch_config_check": True,
    },
    "head_node_type": "ray.head.default",
    "available_node_types": {
        "ray.head.default": {"node_config": {}, "resources": {"CPU": 0}, "max_workers": 0},
        "worker": NODE,
    },
    "auth": {},
    **{
        key: [] for key in ("initialization_commands", "setup_commands", "head_setup_commands", "worker_setup_commands")
    },
    **{
        key: []
        for key in (
            "head_start_ray_commands",
            "worker_start_ray_commands",
            "cluster_synced_files",
            "rsync_exclude",
            "rsync_filter",
        )
    },
    "file_mounts": {},
}
FAKE = {"RAY_FAKE_CLUSTER": "1", "AUTOSCALER_UPDATE_INTERVAL_S": "1", "RAY_enable_autoscaler_v2": "1"}


def workers():
    processes = (each.info for each in psutil.process_iter(["name", "status"]))
    return sum(each["name"] == "raylet" and each["status"] != "zombie" for each in processes) - 1


def test_nodes_are_asked_for_and_released_when_no_coming_trial_needs_them(tmp_path, monkeypatch):
    assert os.getppid() == 1 and "-m cluster" in " ".join(psutil.Process(1).cmdline()), (
        "run this through `make test-cluster`"
    )
    subprocess.run(["ip", "link", "set", "lo", "up"], check=True)
    (tmp_path / "ray_bootstrap_config.yaml").write_text("provider: {type: local}\n")  # or the head asks the cloud
    path = f"{Path(sys.executable).parent}:{os.environ['PATH']}"
    for name, value in {"HOME": str(tmp_path), "PATH": path, "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}.items():
        monkeypatch.setenv(name, value)
    (tmp_path / "cluster.yaml").write_text(json.dumps(CONFIG))
    head = {"RAY_CLOUD_INSTANCE_ID": FAKE_HEAD_NODE_ID, "RAY_OVERRIDE_NODE_ID_FOR_TESTING": FAKE_HEAD_NODE_ID}
    flags = ["--head", "--num-cpus=0", "--disable-usage-stats", f"--autoscaling-config={tmp_path}/cluster.yaml"]
    subprocess.run(["ray", "get-auth-token", "--generate"], check=True, capture_output=True)
    subprocess.run(["ray", "start", *flags], env=os.environ | FAKE | head, check=True)
    with contextlib.ExitStack() as stack:
        stack.callback(subprocess.run, ["ray", "stop", "--force"], capture_output=True)
        words = [f"workload={TOY}", "batch_size=16", "lr=0.1", "devices=2,1,3", "args.slow_forward=0.7"]
        running = Running("sweep", "lenet", *words, RAY_ADDRESS="127.0.0.1:6379")
        running.until(lambda: workers() == 2)
        running.until(lambda: workers() == 1)
        assert "devices=1 batch=16 lr=0.1: finished" not in running.messages
        assert [trial["status"] for trial in running.result()["trials"]] == ["finished", "finished", "skipped"]
        until(lambda: workers() == 0)
        findings = Running("doctor", RAY_ADDRESS="127.0.0.1:6379").result(1)["findings"]  # all nodes are on loopback
        assert any("2 ranks on 2 nodes" in each["found"] for each in findings)
