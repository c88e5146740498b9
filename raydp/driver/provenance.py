"""What is stored with a sweep so that it can be understood, and run again, later."""

import json
import subprocess
from importlib import metadata

from raydp.cluster.actor import versions
from raydp.cluster.inventory import Inventory
from raydp.driver.resolved_job import ResolvedJob
from raydp.tracking.store import INFO_FILE, encode


def provenance_tags(plan: ResolvedJob) -> dict[str, str]:
    tags = {"workload": plan.job.workload, "code_digest": plan.source.digest}
    if commit := _git(plan, "rev-parse", "HEAD"):
        changed = bool(_git(plan, "status", "--porcelain", "--untracked-files=no"))
        tags |= {"mlflow.source.git.commit": commit, "mlflow.source.git.dirty": str(changed).lower()}
    return tags


def sweep_tags(plan: ResolvedJob) -> dict[str, str]:
    packages = versions() | {"mlflow": metadata.version("mlflow")}
    return provenance_tags(plan) | {f"version.{name}": version for name, version in packages.items()}


def sweep_files(plan: ResolvedJob, inventory: Inventory) -> dict[str, str]:
    nodes = [
        {
            "host": node.host,
            "resources": {name: amount for name, amount in node.resources.items() if not name.startswith("node:")},
        }
        for node in inventory.live
    ]
    return {
        "job.yaml": plan.job.resolved_yaml(),
        INFO_FILE: encode(plan.info()).decode(),
        "hardware.json": json.dumps({"nodes": nodes}, indent=1),
    }


def _git(plan: ResolvedJob, *arguments: str) -> str:
    folder = plan.source.folder or plan.job.folder
    try:
        done = subprocess.run(["git", "-C", str(folder), *arguments], capture_output=True, text=True, timeout=10)
    except (OSError, subprocess.TimeoutExpired):
        return ""
    return done.stdout.strip() if done.returncode == 0 else ""
