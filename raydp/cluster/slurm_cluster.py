"""Starts a Ray cluster of its own on all the nodes of the SLURM job that this process is in.

The head is in this process and offers no resources, as under `salloc` it may be on a login node. One task of `srun`
on each node runs `slurm_node.py`. Every port is a free one, and only the job knows the token.
"""

import contextlib
import ipaddress
import os
import re
import secrets
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Iterator
from typing import Any

import ray

from raydp.cluster.inventory import live_nodes
from raydp.cluster.ray_private import on_network, with_token
from raydp.cluster.slurm_node import own_temporary_folder
from raydp.core.errors import InputError
from raydp.core.messages import counted, logger
from raydp.core.slurm import SlurmJob, slurm_job

JOIN_SECONDS = 600.0  # a shared file system can make imports that slow
LEAVE_SECONDS = 20.0
WATCH_SECONDS = 1.0
HEAD_OBJECT_STORE_BYTES = 256 * 2**20
# With these, the one task on each node would get only one task's share of what the job has there.
_FOR_EACH_TASK = re.compile(r"(SLURM|SRUN)_(NTASKS|NPROCS|CPU_BIND|\w+_PER_TASK|CPUS_PER_GPU|(GPU|TRES|MEM)_BIND).*")


@contextlib.contextmanager
def slurm_cluster(running_head: Callable[..., contextlib.AbstractContextManager[None]]) -> Iterator[None]:
    """Starts the cluster, and stops it when the block ends. `running_head` takes the options of `ray.init`."""
    if not (job := slurm_job()):
        raise InputError("address: slurm works only inside a SLURM job. Use sbatch with clusters/slurm.sbatch.")
    if int(os.environ.get("SLURM_STEP_NUM_TASKS", 1)) > 1:
        raise InputError("address: slurm calls srun by itself. Run raydp once, and not under srun.")
    address = _own_address(job)
    with with_token(secrets.token_hex(32)), own_temporary_folder() as folder, on_network(address):
        empty: dict[str, Any] = {"num_cpus": 0, "num_gpus": 0, "object_store_memory": HEAD_OBJECT_STORE_BYTES}
        # The head goes first, or it would report the end of each node as a fault.
        with contextlib.ExitStack() as nodes, running_head(_node_ip_address=address, _temp_dir=folder, **empty):
            head = ray.get_runtime_context().gcs_address
            step = _srun(job, [sys.executable, "-P", "-m", "raydp.cluster.slurm_node", head], stdin=subprocess.PIPE)
            nodes.callback(_stop, step)
            _await_nodes(job, step)
            with _interrupted_if_ended(step):
                yield


def _srun(job: SlurmJob, command: list[str], **pipes: Any) -> "subprocess.Popen[bytes]":
    """Starts `command` once on each node, with all that the job has there."""
    layout = [f"--nodes={job.nodes}", f"--ntasks={job.nodes}", "--ntasks-per-node=1", "--whole", "--overlap"]
    # A site may have other defaults. A node that cannot start ends the step, or the driver would wait for it.
    manners = ["--export=ALL", "--mpi=none", "--wait=0", "--kill-on-bad-exit=1", "--job-name=ray"]
    variables = {name: value for name, value in os.environ.items() if not _FOR_EACH_TASK.match(name)}
    try:  # in a group of its own, so that Ctrl-C stops the driver first
        return subprocess.Popen(["srun", *layout, *manners, *command], env=variables, process_group=0, **pipes)
    except OSError as error:
        raise InputError(f"address: slurm needs srun, which could not be run: {error.strerror}.") from None


def _own_address(job: SlurmJob) -> str:
    """Returns the address at which the job's nodes reach this process. A host's name may well lead to 127.0.1.1."""
    marked = ["sh", "-c", "echo; echo launched from $SLURM_LAUNCH_NODE_IPADDR"]  # a site's prolog may print too
    step = _srun(job, marked, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE)
    addresses = re.findall(r"(?m)\blaunched from (\S+)$", step.communicate()[0].decode(errors="replace"))
    if step.returncode:
        raise InputError(f"srun could not start a task on each node of job {job.id}. It has printed why.")
    return next((each for each in addresses if not ipaddress.ip_address(each).is_loopback), "127.0.0.1")


def _await_nodes(job: SlurmJob, step: "subprocess.Popen[bytes]") -> None:
    deadline = time.monotonic() + JOIN_SECONDS
    while len(nodes := live_nodes()[:-1]) < job.nodes:
        if step.poll() is not None or time.monotonic() > deadline:
            raise InputError(
                f"Ray has started on only {len(nodes)} of the {counted(job.nodes, 'node')} of job {job.id}. "
                f"Each node needs {sys.executable}, and every TCP port open to the others."
            )
        time.sleep(0.2)
    cores, gpus = (int(sum(node.devices[name] for node in nodes)) for name in ("CPU", "GPU"))
    size = f"{counted(job.nodes, 'node')}, {counted(cores, 'core')} and {counted(gpus, 'GPU')}"
    logger.info(f"SLURM job {job.id} has {size}." + ("" if gpus else " To get GPUs, give sbatch --gpus-per-node."))


@contextlib.contextmanager
def _interrupted_if_ended(step: "subprocess.Popen[bytes]") -> Iterator[None]:
    """Stops the command as SIGTERM does if the nodes end first. A preemption's warning reaches them alone."""
    is_over, can_interrupt = threading.Event(), threading.current_thread() is threading.main_thread()

    def watch() -> None:
        while not is_over.wait(WATCH_SECONDS):
            if step.poll() is not None:
                logger.warning("SLURM has ended this job's Ray nodes.")
                if can_interrupt:
                    os.kill(os.getpid(), signal.SIGTERM)
                return

    threading.Thread(target=watch, name="slurm-watch", daemon=True).start()
    try:
        yield
    finally:
        is_over.set()


def _stop(step: "subprocess.Popen[bytes]") -> None:
    """Closes the tasks' input, at the end of which each stops its own node."""
    try:
        step.communicate(timeout=LEAVE_SECONDS)
    except subprocess.TimeoutExpired:
        step.terminate()  # srun then kills its tasks
