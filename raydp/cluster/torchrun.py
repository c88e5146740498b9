"""Gives each rank of a script the environment variables that torchrun would."""

import os
from collections.abc import Sequence

from raydp.core.events import RankInfo
from raydp.core.settings import Settings


def rank_variables(
    settings: Settings, ranks: Sequence[RankInfo], gpus: Sequence[str | None], port: int, run_id: str
) -> list[dict[str, str | None]]:
    """Returns the variables of each rank, with None for those to remove. The job's own `env` overrides the others.

    `gpus` has the id of each rank's GPU. A rank sees those of its node's ranks, so that `cuda:LOCAL_RANK` is its own.
    """
    nodes = list(dict.fromkeys(info.node_id for info in ranks))
    variables = []
    for rank, info in enumerate(ranks):
        neighbours = [number for number, other in enumerate(ranks) if other.node_id == info.node_id]
        own = {
            **dict.fromkeys(("RANK", "ROLE_RANK"), rank),
            **dict.fromkeys(("WORLD_SIZE", "ROLE_WORLD_SIZE"), len(ranks)),
            "LOCAL_RANK": neighbours.index(rank),
            "LOCAL_WORLD_SIZE": len(neighbours),
            "GROUP_RANK": nodes.index(info.node_id),
            "GROUP_WORLD_SIZE": len(nodes),
            "ROLE_NAME": "default",
            "MASTER_ADDR": ranks[0].address if len(nodes) > 1 else "127.0.0.1",
            "MASTER_PORT": port,
            "TORCHELASTIC_RUN_ID": run_id,
            "TORCHELASTIC_RESTART_COUNT": 0,
            "TORCHELASTIC_MAX_RESTARTS": 0,
            "TORCHELASTIC_USE_AGENT_STORE": False,  # rank 0 hosts the store
            "TORCH_NCCL_ASYNC_ERROR_HANDLING": os.environ.get("TORCH_NCCL_ASYNC_ERROR_HANDLING", 1),
            "CUDA_VISIBLE_DEVICES": ",".join(filter(None, (gpus[number] for number in neighbours))),
        }
        removed = dict.fromkeys(("MLFLOW_RUN_ID", "MLFLOW_EXPERIMENT_ID"))  # they are not in the script's own store
        threads = {"OMP_NUM_THREADS": _threads(settings, len(neighbours))}
        variables.append({**{name: str(value) for name, value in own.items()}, **removed, **threads, **settings.env})
    return variables


def _threads(settings: Settings, ranks_on_node: int) -> str | None:
    """Returns torchrun's `OMP_NUM_THREADS`, unless the job says how many cores a device has, as on CPUs it does."""
    if cores := settings.script_threads:
        return str(cores)
    return os.environ.get("OMP_NUM_THREADS") or ("1" if ranks_on_node > 1 else None)
