"""Implements `raydp.torch_trainer`, which runs one trial as a Ray Train job."""

import atexit
import contextlib
from os import PathLike

import ray
from ray.train import CheckpointConfig, FailureConfig, RunConfig, ScalingConfig
from ray.train.torch import TorchConfig, TorchTrainer

from raydp.cluster.connection import connect
from raydp.cluster.inventory import AutoscalerLimits, Inventory, find_autoscaler_limits
from raydp.cluster.launch import environment
from raydp.cluster.messages import ReplicaConfig
from raydp.cluster.ray_train_worker import TrainWorker
from raydp.core.errors import InputError
from raydp.core.home import home
from raydp.core.resources import ANY_NODE
from raydp.driver.checkpoints import with_short_retries
from raydp.driver.resolved_job import resolve_job
from raydp.driver.resolver import resolve_trial
from raydp.job.job import Job, as_spec


def torch_trainer(job: Job | str | PathLike[str]) -> TorchTrainer:
    """Returns a Ray Train `TorchTrainer` that trains a one-trial job with the loop that `sweep` uses.

    If Ray is not connected yet, this connects as `sweep` would, and stays connected for `fit()`.
    """
    spec = as_spec(job)
    if spec.command:
        raise spec.error("command", "a TorchTrainer runs raydp's own loop, and so needs a workload.")
    if len(spec.grid) != 1:
        raise spec.error("sweep", f"makes {len(spec.grid)} trials, and a TorchTrainer is one. Fix each axis.")
    if spec.auto_micro_batch:
        raise spec.error("micro_batch", "only a sweep can find the size for auto. Give the one that it found.")
    resolved = resolve_job(spec)
    connection = contextlib.ExitStack()
    atexit.register(connection.close)
    inventory = Inventory(AutoscalerLimits() if connection.enter_context(connect(None)) else find_autoscaler_limits())
    trial = resolve_trial(resolved, inventory, spec.grid[0])
    if trial.skip_reason:
        raise InputError(trial.skip_reason)
    settings, request = trial.settings, trial.resources
    if request.accelerator == "xla":
        raise spec.error("accelerator", "xla cannot be used here, as Ray Train does not drive TPUs with torch_xla.")
    if spec.grid[0].collective == "shm":
        raise spec.error("collective", "shm cannot be used here, as Ray Train makes its own group. Use auto.")
    if request.devices_per_node not in (None, 1, request.devices):
        raise spec.error("devices_per_node", "Ray Train can put one worker on each node or all on one, and no other.")
    placement = inventory.place(request)
    node = placement.nodes[0] if placement else ANY_NODE
    here = ray.get_runtime_context().get_node_id()
    if not spec.storage and any(each.id != here and each.resources.get(request.resource) for each in inventory.nodes):
        raise spec.error("storage", "Ray Train's workers write checkpoints themselves. Give a URI or a shared folder.")
    threads = max(1, request.cpus(node))
    # Ray Train chooses the visible GPUs itself, so these are a CPU replica's variables.
    variables = environment(ReplicaConfig(accelerator="cpu", threads=threads, env=request.env))
    storage = spec.storage or str(home() / "ray_train")
    backend = "nccl" if settings.collective == "nccl" else "gloo"
    return TorchTrainer(
        TrainWorker(trial, threads, spec.has_length),
        torch_config=TorchConfig(backend=backend, timeout_s=round(settings.timeout_seconds)),
        scaling_config=ScalingConfig(
            num_workers=request.devices,
            use_gpu=request.resource == "GPU",
            resources_per_worker=request.bundle(node, placement.sharing if placement else 1),
            placement_strategy={None: "PACK", 1: "STRICT_SPREAD"}.get(request.devices_per_node, "STRICT_PACK"),
        ),
        run_config=RunConfig(  # type: ignore[call-arg]  # Ray annotates its first version of Train
            storage_path=with_short_retries(storage) if "://" in storage else str(spec.path(storage)),
            failure_config=FailureConfig(max_failures=settings.max_restarts),
            checkpoint_config=CheckpointConfig(num_to_keep=2),
            worker_runtime_env={"env_vars": variables},
        ),
    )
