"""Reads what SLURM says about the job that this process is part of."""

import os
from dataclasses import dataclass

ADDRESS = "slurm"  # the `--address` that starts Ray on all the nodes of the job


@dataclass(frozen=True, kw_only=True)
class SlurmJob:
    """A running SLURM job."""

    id: str
    cluster: str
    restarts: int  # how often it has been requeued
    nodes: int

    @property
    def start(self) -> str:
        """A name for this start of the job."""
        return f"{self.cluster}/{self.id}/{self.restarts}"

    def began_before(self, start: str) -> bool:
        """Returns whether `start` names an earlier start of this job, which SLURM has ended."""
        return start != self.start and start.startswith(f"{self.cluster}/{self.id}/")


def slurm_job() -> SlurmJob | None:
    """Returns the job, or None outside one."""
    if "SLURM_JOB_ID" not in os.environ:
        return None
    return SlurmJob(
        id=os.environ["SLURM_JOB_ID"],
        cluster=os.environ.get("SLURM_CLUSTER_NAME", ""),
        restarts=int(os.environ.get("SLURM_RESTART_COUNT", 0)),
        nodes=int(os.environ.get("SLURM_JOB_NUM_NODES", 1)),
    )


def granted_cores() -> int | None:
    """Returns how many of this node's cores the job was given, or None outside a job."""
    return int(os.environ.get("SLURM_CPUS_ON_NODE", 0)) or None


def granted_gpus() -> int:
    """Returns how many of this node's GPUs a job was given. Without a cgroup, it could reach the others too."""
    names = os.environ.get("CUDA_VISIBLE_DEVICES", "").split(",")
    return sum(name not in ("", "-1", "NoDevFiles") for name in names)


def granted_memory() -> int | None:
    """Returns how many bytes of this node's memory the job was given, or None if it has no such limit."""
    shares = {"NODE": 1, "CPU": granted_cores() or 0, "GPU": int(os.environ.get("SLURM_GPUS_ON_NODE", 0))}
    mebibytes = (int(os.environ.get(f"SLURM_MEM_PER_{unit}", 0)) * count for unit, count in shares.items())
    return next((amount * 2**20 for amount in mebibytes if amount), None)
