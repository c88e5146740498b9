"""How the private Ray starts, each time in a process of its own."""

import os
import subprocess
import sys

import pytest

from tests.support.helpers import cli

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
