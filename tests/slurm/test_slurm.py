"""`clusters/slurm.sbatch` and `--address slurm`, on a real SLURM with two nodes."""

import contextlib
import json
import re
import shutil
import sys

import pytest

from raydp.tracking.store import Store
from tests.support.helpers import TOY, history, until
from tests.support.libraries import SCRIPTS
from tests.support.nvml import build_nvml
from tests.support.slurm import Slurm

pytestmark = [pytest.mark.cluster, pytest.mark.skipif(not shutil.which("slurmd"), reason="needs SLURM and munge")]

# What a CPU cannot do is NCCL's part, so the script writes NCCL's line itself.
AS_IF_ON_GPUS = """\
import os, pathlib, runpy
assert not {"SLURM_PROCID", "SLURM_NTASKS"} & os.environ.keys()
log = pathlib.Path(os.environ["NCCL_DEBUG_FILE"].replace("%p", str(os.getpid())))
log.write_text("node:1:1 [0] NCCL INFO Using network Socket\\n")
runpy.run_path("plain_ddp.py", run_name="__main__")
"""
# Rank 0 counts its steps in the file `clock`, and takes no more of them than the file `free` says.
MODEL = """\
import pathlib, time, toy
clock, free = pathlib.Path({clock!r}), pathlib.Path({free!r})

def wait_and_count(self, **options):
    while clock.exists() and len(clock.read_text().splitlines()) >= int(free.read_text() or 0):
        time.sleep(0.2)
    if self.layers[0].weight.element_size() == 4:  # the equivalence check is in fp64
        with clock.open("a") as file:
            print(time.time(), file=file)

def build():
    toy.Net.misbehave = wait_and_count
    return toy.build(on_rank=0)
"""
JOB = "workload: model.py:build\nbatch_size: 16\nlr: 0.1\nepochs: 3\ntimeout_seconds: 900\nsweep: {devices: [1, 2]}\n"
WAITS = """\
import sys, time
from raydp.cluster.connection import connect
from raydp.driver.interruption import Interrupted, interruptible
try:
    with interruptible(), connect("slurm"):
        print("ready", flush=True)
        for _ in range(1200):
            time.sleep(0.1)
except Interrupted as interruption:
    sys.exit(interruption.exit_status)
"""
SIZES = """\
import json, os, subprocess, sys, ray
from raydp.cluster.connection import connect
for address in sys.argv[1:]:
    with connect(address):
        sizes = [[node["Resources"].get(name, 0) for name in ("CPU", "GPU", "memory", "object_store_memory")]
                 for node in ray.nodes() if "CPU" in node["Resources"]]
        print(address, "=", json.dumps([[cores, gpus, round((a + b) / 2**20)] for cores, gpus, a, b in sizes]))
        if address == "slurm":
            joining = f"import ray; ray._raylet.GcsClient({ray.get_runtime_context().gcs_address!r})"
            for token in (os.environ["RAY_AUTH_TOKEN"], "another job's"):
                done = subprocess.run([sys.executable, "-c", joining], env=os.environ | {"RAY_AUTH_TOKEN": token},
                                      capture_output=True, text=True)
                print("joined" if done.returncode == 0 else "refused" if "Authentication" in done.stderr else done)
"""


@pytest.fixture(scope="module")
def slurm(tmp_path_factory):
    with contextlib.closing(Slurm(tmp_path_factory.mktemp("slurm"))) as slurm:
        yield slurm


@pytest.fixture
def results(slurm, monkeypatch):
    monkeypatch.setenv("RAYDP_HOME", str(slurm.folder / "user/raydp_results"))
    return lambda: Store(read_only=True)


def last_json(text):
    return json.JSONDecoder().raw_decode(text, text.rindex("\n{\n") + 1)[0]


def assert_nothing_is_left(slurm):
    until(lambda: not slurm.processes(("ray", "gcs_server", "python")), 30)
    assert not list(slurm.folder.glob("node*/tmp/ray-*"))


def test_a_bad_job_ends_with_its_status_before_ray_starts(slurm):
    job = slurm.submit("lenet", "lr=fast")
    assert slurm.status(job) == 2 and slurm.output(job).count("\n") == 1 and "lr: 'fast'" in slurm.output(job)


def test_ray_gets_what_the_job_was_given_and_wants_its_token(slurm):
    (slurm.project / "sizes.py").write_text(SIZES)
    program = f"LD_LIBRARY_PATH={build_nvml(slurm.project).parent} {sys.executable} sizes.py"
    flags = ["--ntasks-per-node=2", "--cpus-per-task=1", "--gpus-per-node=1", "--mem=2000"]
    with_gpus = slurm.sbatch(*flags, "--wrap", f"{program} slurm")
    without = slurm.sbatch("--wrap", f"{program} local")
    assert slurm.status(with_gpus) == 0, slurm.output(with_gpus)
    assert "slurm = [[2.0, 1.0, 2000], [2.0, 1.0, 2000]]\njoined\nrefused\n" in slurm.output(with_gpus)
    assert slurm.status(without) == 0, slurm.output(without)
    assert "local = [[1.0, 0, 3000]]" in slurm.output(without)
    assert "has 2 nodes, but this Ray runs on node0 alone, so the rest are idle" in slurm.output(without)
    assert_nothing_is_left(slurm)


def test_the_driver_stops_when_only_its_nodes_are_signalled(slurm):
    (slurm.project / "waits.py").write_text(WAITS)
    job = slurm.sbatch("--wrap", f"exec {sys.executable} waits.py")
    until(lambda: "ready" in slurm.output(job) or slurm.field(job, "JobState") == "FAILED", pause=0.5)
    slurm.run("scancel", "--signal=TERM", job)  # as SLURM does when a preempted job's grace time begins
    assert slurm.status(job) == 143 and "SLURM has ended this job's Ray nodes" in slurm.output(job), slurm.output(job)
    assert_nothing_is_left(slurm)


def test_a_sweep_outlives_a_neighbour_is_cut_off_twice_and_resumes(slurm, results):
    clock, free = slurm.project / "clock", slurm.project / "free"
    shutil.copy(TOY.partition(":")[0], slurm.project / "toy.py")
    (slurm.project / "model.py").write_text(MODEL.format(clock=str(clock), free=str(free)))
    (slurm.project / "job.yaml").write_text(JOB)

    def let_train(job, steps):
        free.write_text(str(steps))
        until(lambda: steps_taken() >= steps or slurm.field(job, "JobState") not in ("PENDING", "RUNNING"), pause=0.5)
        assert steps_taken() >= steps, slurm.output(job)

    def steps_taken():
        return len(clock.read_text().splitlines()) if clock.exists() else 0

    def requeue(job):
        slurm.run("scontrol", "requeue", job)
        until(lambda: slurm.field(job, "JobState") == "PENDING", pause=0.5)

    def statuses():
        store = results()
        runs = store.client.search_runs([store.named_sweep("job").info.experiment_id], order_by=["start_time"])
        return [run.info.status for run in runs]

    job = slurm.submit("job.yaml", "--json", flags=["--time=60"])
    let_train(job, 45)  # the first trial, and half of the second
    a_script_runs_on_the_same_nodes(slurm, results)
    assert slurm.field(job, "JobState") == "RUNNING" and "Restarting" not in slurm.output(job)

    requeue(job)  # as a preemption does, this signals all of the job's processes at once
    assert statuses() == ["KILLED", "FINISHED", "KILLED"], slurm.output(job)
    assert_nothing_is_left(slurm)
    let_train(job, 60)
    assert "going on from step 10" in slurm.output(job)

    slurm.run("scontrol", "update", f"JobId={job}", "TimeLimit=2")  # which is near enough for SLURM's warning signal
    assert slurm.status(job) == 143, slurm.output(job)
    stopped = last_json(slurm.output(job))
    assert [trial["status"] for trial in stopped["trials"]] == ["finished", "interrupted"]
    assert statuses() == ["KILLED", "FINISHED", "KILLED"] and f"--resume {stopped['sweep_id']}" in slurm.output(job)
    assert_nothing_is_left(slurm)

    free.write_text("1000")
    requeue(job)
    slurm.run("scontrol", "update", f"JobId={job}", "TimeLimit=60")
    assert slurm.status(job) == 0, slurm.output(job)
    print(slurm.output(job))
    result = last_json(slurm.output(job))
    assert result["sweep_id"] == stopped["sweep_id"] and statuses() == ["FINISHED"] * 3 and steps_taken() <= 70
    client, (one, two) = results().client, (trial["run_id"] for trial in result["trials"])
    assert len(history(client, one)) == 30 and history(client, two) == pytest.approx(history(client, one), abs=1e-5)
    assert sorted(client.get_run(two).data.tags["hosts"].split(",")) == ["node0", "node1"]
    assert client.get_run(result["sweep_id"]).data.tags["slurm_job_id"] == job
    assert "Traceback" not in slurm.output(job)
    assert_nothing_is_left(slurm)


def a_script_runs_on_the_same_nodes(slurm, results):
    (folder := slurm.project / "script").mkdir()
    for name in ("common.py", "plain_ddp.py"):
        shutil.copy(SCRIPTS / name, folder)
    (folder / "train.py").write_text(AS_IF_ON_GPUS)
    keys = ["devices=2", "batch_size=32", "metric=val acc", "--json"]
    script = ["train.py", "--accumulate=1", "--batch={batch_per_device}"]
    job = slurm.submit(*keys, "--", *script, flags=[f"--chdir={folder}", f"--output={slurm.project}/slurm-%j.out"])
    assert slurm.status(job) == 0, slurm.output(job)
    print(slurm.output(job))
    result = last_json(slurm.output(job))
    (trial,) = result["trials"]
    assert (trial["status"], trial["metrics"]["steps"], trial["metrics"]["measured_batch_size"]) == ("finished", 64, 32)
    assert not re.search("Raylet is terminated|Failed to determine|error", slurm.output(job))
    assert "--nnodes 2 " in result["recommendation"]["command"]
    assert "socket_fallback" in trial["caveats"] and "NCCL fell back to TCP sockets" in slurm.output(job)
    assert results().find_run(trial["run_id"]).data.tags["nccl_network"] == "Socket"
