"""One Ray cluster, one pool of warm replicas and one store serve the whole run."""

import contextlib
import gc
import json
import math
import os
import re
from pathlib import Path

import pytest

from raydp.core.offline import stop_calls_home

ROOT = Path(__file__).parents[1]

stop_calls_home()
for name in ("RAY_ADDRESS", "MLFLOW_TRACKING_URI"):
    os.environ.pop(name, None)
os.environ["PYTHONPATH"] = os.pathsep.join(
    filter(None, [str(ROOT), os.environ.get("PYTHONPATH"), str(ROOT / "tests/support/startup")])
)
if "RAYDP_TEST_TPUS" not in os.environ:
    # XLA's CPU device then compiles four times as fast. The tests' models are too small for its code to matter.
    os.environ.setdefault("XLA_FLAGS", "--xla_backend_optimization_level=0 --xla_cpu_use_fusion_emitters=false")
gc.set_threshold(100_000)  # for the reason that `support/startup/sitecustomize.py` gives
pytest.register_assert_rewrite("tests.training.contract")


def pytest_ignore_collect(collection_path, config):
    """A GPU machine may lack what the other tests import."""
    return (
        config.option.markexpr == "gpu" and collection_path.parent.name == "tests" and collection_path.name != "gpu"
    ) or None


@pytest.fixture(scope="session", autouse=True)
def home(tmp_path_factory):
    path = tmp_path_factory.mktemp("home")
    os.environ["RAYDP_HOME"] = str(path)
    return path


@pytest.fixture(scope="session")
def cluster(home):
    """The address of a Ray that claims 12 cores, so that 4 replicas fit whatever the machine."""
    import ray

    from raydp.cluster.connection import PRIVATE_RAY_CONFIG
    from raydp.cluster.ray_private import lean_nodes, loopback_only

    with loopback_only(), lean_nodes():
        resources = {"TPU": int(os.environ.get("RAYDP_TEST_TPUS", 0))}
        context = ray.init(
            "local",
            num_cpus=12,
            num_gpus=0,
            resources=resources,
            runtime_env={"worker_process_setup_hook": "tests.support.crowded.spin_briefly"},
            _system_config=dict(PRIVATE_RAY_CONFIG),
        )
        yield context.address_info["gcs_address"]
        ray.shutdown()


@pytest.fixture(scope="session")
def pool(cluster):
    from raydp.cluster.inventory import AutoscalerLimits, Inventory
    from tests.support.warm_pool import WarmPool

    return WarmPool(Inventory(AutoscalerLimits()))


@pytest.fixture
def warm(pool, monkeypatch):
    """Gives commands the shared replicas. Their Ray claims more cores than it has, so waiting for one is excused."""
    from tests.support.warm_pool import commands_on

    monkeypatch.setattr("raydp.analysis.speed.MAX_LOST_SECONDS", math.inf)
    with commands_on(pool):
        yield


@pytest.fixture
def sweep(warm, request):
    """Sweeps `tests/support/models/toy.py`, or another workload, under the test's name."""
    import raydp
    from raydp.driver.resolved_job import resolve_job
    from raydp.driver.sweep import run_sweep
    from raydp.job.job import as_spec

    def run(resume=False, executor=None, **keys):
        defaults = {
            "name": request.node.name,
            "accelerator": "cpu",
            "workload": f"{ROOT}/tests/support/models/toy.py:build",
            "lr": 0.1,
        }
        batch = {} if {"batch_per_device", "batch_size"} & {*keys, *keys.get("sweep", ())} else {"batch_size": 16}
        job = raydp.Job(**defaults | batch | keys)
        if executor:
            return run_sweep(resolve_job(as_spec(job)), resume=resume, executor=executor)[0]
        return raydp.sweep(job, resume=resume)

    return run


@pytest.fixture(scope="session")
def client(home):
    from raydp.tracking.store import Store

    return Store().client


@pytest.fixture
def run_command(capfd, tmp_path):
    """Runs a `raydp` command in this process, where it has the shared replicas and nothing to import.

    It returns the message for status 2, and otherwise the output. With `status=None`, 0 and 1 both pass,
    and with a tuple, any status in it.
    """
    from raydp.cli import app

    def run(*words, status=0):
        capfd.readouterr()
        with contextlib.chdir(tmp_path):
            found = app(list(map(str, words)), standalone_mode=False) or 0
        out, err = capfd.readouterr()
        # The shared Ray goes on relaying after the command, and torch 2.9 prints this whenever a group forms.
        out = re.sub(r"(?m)^.*\(ReplicaActor pid=.* \[Gloo\] Rank .*\n", "", out)
        assert found in ((0, 1) if status is None else status if isinstance(status, tuple) else (status,)), err
        return err if status == 2 else json.loads(out) if "--json" in words else out

    return run
