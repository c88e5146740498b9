"""Starts a replica's process on a node, and checks that it runs the driver's software."""

import re
import threading
import time

import ray
from ray.util.placement_group import placement_group
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from raydp.cluster.actor import RemoteReplica, versions
from raydp.cluster.messages import ReplicaConfig
from raydp.cluster.replica_group import POLL_SECONDS, START_SECONDS, Cancelled, GroupError, ReplicaGroup, ReplicaHandle
from raydp.core.errors import InputError
from raydp.core.offline import NO_CALLS_HOME
from raydp.core.resources import Node

RESERVE_SECONDS = 15.0


def start(node: Node, config: ReplicaConfig) -> ReplicaHandle:
    """Starts a replica's actor in a placement group of its own on `node`, and returns without waiting for it."""
    bundle = dict(config.bundle)
    reservation = placement_group([bundle], bundle_label_selector=[{"ray.io/node-id": node.id}])
    actor = RemoteReplica.options(
        num_cpus=bundle.pop("CPU", 0),
        num_gpus=bundle.pop("GPU", 0),
        resources=bundle,
        scheduling_strategy=PlacementGroupSchedulingStrategy(reservation),
        runtime_env={"env_vars": environment(config)},
    ).remote(config)
    return ReplicaHandle(actor=actor, reservation=reservation, node=node, config=config)


def environment(config: ReplicaConfig) -> dict[str, str]:
    """Returns the environment variables of a replica's process. The job's own `env` overrides the others."""
    if config.runs_script:  # the script inherits them, and gets its own from `torchrun.py`
        return NO_CALLS_HOME | dict(config.env)
    variables = {
        **NO_CALLS_HOME,
        **dict.fromkeys(("OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS"), str(config.threads)),
        "MALLOC_ARENA_MAX": "1",  # only the main arena can be told to keep its memory
        "TORCH_CPP_LOG_LEVEL": "ERROR",  # or every group warns that DNS has no name for its peers
        "TOKENIZERS_PARALLELISM": "false",  # or Hugging Face's tokenizers take every core, and warn after a fork
        "PYTHONHASHSEED": "0",  # a vocabulary made from a set comes out the same on every replica
    }
    if config.accelerator == "cuda":
        variables["RAY_EXPERIMENTAL_NOSET_CUDA_VISIBLE_DEVICES"] = "1"
        variables["TORCH_NCCL_RETHROW_CUDA_ERRORS"] = "0"  # or a failed kernel ends the process before it can say so
        # Or one NCCL error leaves a mark in the store, which ends the replicas of later groups after eight minutes.
        variables["TORCH_NCCL_DUMP_ON_TIMEOUT"] = "0"
    elif config.mesh:
        variables |= {"PJRT_DEVICE": "TPU", "RAY_EXPERIMENTAL_NOSET_TPU_VISIBLE_CHIPS": "1"}
        variables["ENABLE_RUNTIME_UPTIME_TELEMETRY"] = "0"
    elif config.accelerator == "xla":
        variables |= {"PJRT_DEVICE": "CPU", "NPROC": str(config.threads), "TPU_SKIP_MDS_QUERY": "1"}
    return variables | dict(config.env)


def await_start(group: ReplicaGroup, cancelled: threading.Event) -> None:
    """Waits until the group's new replicas have started, and raises if their versions differ from the driver's."""
    asked = {each.actor.versions.remote(): rank for rank, each in enumerate(group.replicas) if not each.versions}
    began = time.monotonic()
    while asked:
        if cancelled.is_set():
            raise Cancelled
        ready, _ = ray.wait(list(asked), timeout=POLL_SECONDS)
        waited = time.monotonic() - began
        for answer in ready or list(asked)[:1]:
            replica, name = group.replicas[asked[answer]], group.describe_rank(asked[answer])
            replica.usable = False  # stays so if this step raises
            if ready:
                del asked[answer]
                replica.versions = _checked_versions(answer, name)
            elif waited > START_SECONDS or (waited > RESERVE_SECONDS and not replica.reservation.wait(1)):
                raise GroupError("lost", f"{name} did not start: its node is gone, or another job took it.")
            replica.usable = True


def _checked_versions(answer: "ray.ObjectRef[dict[str, str]]", name: str) -> dict[str, str]:
    """Returns the versions that a new replica reports. It raises if the replica died or they are not ours."""
    try:
        theirs = ray.get(answer)
    except ray.exceptions.RayError as error:
        text = str(error).strip()
        if isinstance(error, ray.exceptions.RuntimeEnvSetupError) or re.search(r"NotFoundError|ImportError", text):
            remedy = "Install raydp on every node, or use a runtime env."
            raise InputError(f"{name} cannot start ({text.splitlines()[-1]}). {remedy}") from None
        raise GroupError("lost", f"{name} died as it started.") from None
    for package, ours in versions().items():
        parts = 2 if package == "python" else 3
        if ours.partition("+")[0].split(".")[:parts] != theirs[package].partition("+")[0].split(".")[:parts]:
            raise InputError(f"{name} has {package} {theirs[package]}, but the driver has {ours}. Make them the same.")
    return theirs
