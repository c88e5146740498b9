"""A Ray that raydp starts uses only the cores and the memory that its process was given."""

import os
import subprocess
import sys

import pytest

from raydp.cluster.node_size import node_size
from raydp.core import memory

GIB = 2**30
CORES = """\
import ray
from raydp.cluster.connection import connect
with connect(None):
    print(ray.cluster_resources()["CPU"])
"""


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux" or os.cpu_count() < 2, reason="needs taskset, and a core to leave out")
def test_under_taskset():
    core = str(min(os.sched_getaffinity(0)))
    done = subprocess.run(["taskset", "-c", core, sys.executable, "-c", CORES], capture_output=True, text=True)
    assert done.stdout.split()[-1:] == ["1.0"], done.stderr


V1 = ("4:memory:/slurm/job/step", "memory", "memory.limit_in_bytes", "memory.usage_in_bytes", "total_", str(2**63))
V2 = ("0::/slurm/job/step", "", "memory.max", "memory.current", "", "max")


@pytest.mark.parametrize(("line", "root", "limit", "usage", "prefix", "unlimited"), [V1, V2])
def test_the_limit_of_a_cgroup_above_the_process(tmp_path, monkeypatch, line, root, limit, usage, prefix, unlimited):
    (tmp_path / "own").write_text(f"2:cpu,cpuacct:/\n{line}\n")
    monkeypatch.setattr(memory, "OWN_CGROUPS", tmp_path / "own")
    monkeypatch.setattr(memory, "CGROUPS", tmp_path)
    for group, most in {"slurm/job": GIB, "slurm/job/step": unlimited}.items():
        (folder := tmp_path / root / group).mkdir(parents=True)
        (folder / limit).write_text(f"{most}\n")
        (folder / usage).write_text(f"{GIB}\n")
        (folder / "memory.stat").write_text(f"anon 1\n{prefix}inactive_file {GIB // 4}\n")
    assert (memory.memory_limit(), memory.available_memory()) == (GIB, GIB // 4)
    assert node_size()["object_store_memory"] + node_size()["_memory"] == GIB


def test_what_slurm_grants_without_enforcing_it(monkeypatch):
    monkeypatch.setattr(os, "cpu_count", lambda: 64)
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    for name, value in {"JOB_ID": "7", "CPUS_ON_NODE": "1", "MEM_PER_CPU": "512"}.items():
        monkeypatch.setenv(f"SLURM_{name}", value)
    assert (node_size()["num_cpus"], node_size()["num_gpus"], memory.memory_limit()) == (1, 0, GIB // 2)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "2,3")
    assert node_size()["num_gpus"] == 2
