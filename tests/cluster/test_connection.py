"""How the private Ray starts, each time in a process of its own."""

import os
import subprocess
import sys

import psutil
import pytest

from tests.support.helpers import TOY, cli, until
from tests.support.servers import answers, free_port, kill_tree

SLOW_AGENTS = """\
import sys, time
if any(word.endswith(("dashboard/agent.py", "agent/main.py")) for word in sys.orig_argv):
    time.sleep(16)
"""
ONE_TASK = """\
import ray
from raydp.cluster.connection import connect
with connect("local"):
    print(ray.get(ray.remote(lambda: 6 * 7).options(runtime_env={"env_vars": {"A": "b"}}).remote()))
"""


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="other systems keep Ray's own deadline")
def test_agents_may_take_longer_to_start_than_ray_allows(tmp_path):
    (tmp_path / "sitecustomize.py").write_text(SLOW_AGENTS)
    environment = os.environ | {"PYTHONPATH": f"{tmp_path}{os.pathsep}{os.environ['PYTHONPATH']}"}
    done = subprocess.run([sys.executable, "-c", ONE_TASK], env=environment, capture_output=True, text=True)
    assert (done.returncode, done.stdout.split()[-1:]) == (0, ["42"]), done.stderr


def test_a_ray_that_cannot_start_is_explained(tmp_path):
    done = cli("allreduce", RAY_TMPDIR=tmp_path / ("too-long-for-a-socket" * 6))
    assert done.returncode == 2 and "Traceback" not in done.stderr
    assert "Ray could not start on this machine: " in done.stderr and "path length" in done.stderr
    assert "set RAY_TMPDIR" in done.stderr


@pytest.mark.slow
def test_the_address_slurm_needs_a_job(monkeypatch):
    monkeypatch.delenv("SLURM_JOB_ID", raising=False)
    done = cli("allreduce", "--address", "slurm")
    assert done.returncode == 2 and "only inside a SLURM job" in done.stderr
    done = cli("allreduce", "--address", "slurm", SLURM_JOB_ID=1, SLURM_STEP_NUM_TASKS=2)
    assert done.returncode == 2 and "not under srun" in done.stderr


@pytest.mark.slow
def test_a_program_that_uses_ray_client_is_refused(cluster):
    port = free_port()
    words = ["--address", cluster, "--host", "127.0.0.1", "--port", str(port), "--mode", "legacy"]
    server = psutil.Popen([sys.executable, "-m", "ray.util.client.server", *words])
    try:
        until(lambda: answers(port) or server.poll() is not None)
        program = f"import ray, raydp; ray.init('ray://127.0.0.1:{port}'); raydp.sweep(raydp.Job(workload={TOY!r}))"
        done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    finally:
        kill_tree(server)
    assert "InputError: address: this program uses Ray Client" in done.stderr and "ray job submit" in done.stderr
