"""What is stored with a sweep so that it can be understood, and run again, later."""

import json
import subprocess
from importlib import metadata

from raydp.cluster.actor import versions
from raydp.cluster.inventory import Inventory
from raydp.core.formats import encode
from raydp.core.slurm import slurm_job
from raydp.driver.resolved_job import ResolvedJob
from raydp.tracking.store import INFO_FILE


def provenance_tags(job: ResolvedJob) -> dict[str, str]:
    """Returns the tags that say which code ran, for the sweep and for each trial."""
    tags = {"workload": job.spec.workload, "code_digest": job.source.digest}
    if commit := _git(job, "rev-parse", "HEAD"):
        changed = bool(_git(job, "status", "--porcelain", "--untracked-files=no"))
        tags |= {"mlflow.source.git.commit": commit, "mlflow.source.git.dirty": str(changed).lower()}
    return tags


def sweep_tags(job: ResolvedJob) -> dict[str, str]:
    """Returns the tags of the sweep's own run, which add the driver's package versions."""
    packages = versions() | {"mlflow": metadata.version("mlflow")}
    scheduled = {"slurm_job_id": allocation.id} if (allocation := slurm_job()) else {}
    return provenance_tags(job) | scheduled | {f"version.{name}": version for name, version in packages.items()}


def sweep_files(job: ResolvedJob, inventory: Inventory) -> dict[str, str]:
    """Returns the files that describe the job and the cluster, by their names in the sweep's run."""
    nodes = []
    for node in inventory.live:
        resources = {name: amount for name, amount in node.resources.items() if not name.startswith("node:")}
        nodes.append({"host": node.host, "resources": resources})
    return {
        "job.yaml": job.spec.resolved_yaml(),
        INFO_FILE: encode(job.info()).decode(),
        "hardware.json": json.dumps({"nodes": nodes}, indent=1),
    }


def _git(job: ResolvedJob, *arguments: str) -> str:
    folder = job.source.folder or job.spec.folder
    try:
        done = subprocess.run(["git", "-C", str(folder), *arguments], capture_output=True, text=True, timeout=10)
    except (OSError, subprocess.TimeoutExpired):
        return ""
    return done.stdout.strip() if done.returncode == 0 else ""
