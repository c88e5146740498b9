"""Checks that the replicas have the same data at the start of a trial, and the same model at each evaluation."""

import torch
from torch import nn

from raydp.collectives.protocol import Collective, copy_from_first, gather
from raydp.core.equivalence import Cause
from raydp.core.errors import InputError
from raydp.training.loaded_workload import LoadedWorkload
from raydp.training.normalisation import running_statistics

ROUNDING = 1e-4  # two kinds of node may compute the same values differently


def check_same_workload(workload: LoadedWorkload, modules: nn.Module, collective: Collective) -> None:
    """Raises `InputError` if the ranks have loaded different data or models."""
    loaders = workload.loaders.items()
    own = {f"{name} {kind}": value for name, loader in loaders for kind, value in loader.fingerprint.items()}
    own["model"] = sum(parameter.numel() for parameter in modules.parameters())
    for name, column in zip(own, gather(collective, list(own.values())).T, strict=True):
        rounding = ROUNDING if name.endswith("values") else 0
        if (different := (~column.isclose(column[0], rounding, 0)).nonzero()).numel():
            raise InputError(
                f"Workload: rank {int(different[0])} has other {name} than rank 0. "
                "Give every node the same files, and seed any generator or shuffle that the workload makes."
            )


@torch.no_grad()
def reconcile(modules: nn.Module, collective: Collective) -> tuple[Cause, ...]:
    """Gives every rank the model of rank 0, which is the one that gets saved. Returns why that was needed, if it was.

    A buffer whose size differs between the ranks is a cache for the inputs that each has seen, and is left alone.
    """
    if collective.size == 1:
        return ()
    statistics = set(map(id, running_statistics(modules)))
    tensors: list[tuple[torch.Tensor, Cause]] = [(parameter, "parameters") for parameter in modules.parameters()]
    tensors += [(buffer, "batch_norm" if id(buffer) in statistics else "state") for buffer in modules.buffers()]
    own = torch.stack([_summary(tensor) for tensor, _ in tensors]).flatten().tolist()
    summaries = gather(collective, own).view(collective.size, len(tensors), 2)
    sizes = gather(collective, [tensor.numel() for tensor, _ in tensors])
    gaps = (summaries - summaries[0]).abs().amax((0, 2)).where((sizes == sizes[0]).all(0), 0.0)
    copy_from_first(collective, [tensor for (tensor, _), gap in zip(tensors, gaps.tolist(), strict=True) if gap])
    differs = (gaps > ROUNDING * summaries[0, :, 0]).tolist()
    return tuple(dict.fromkeys(cause for (_, cause), found in zip(tensors, differs, strict=True) if found))


def _summary(tensor: torch.Tensor) -> torch.Tensor:
    """Returns the norm and the sum of a tensor's finite values, which stay on its device."""
    values = (tensor.abs() if tensor.is_complex() else tensor).float().nan_to_num(0.0, 0.0, 0.0)
    return torch.stack([torch.linalg.vector_norm(values), values.sum()])
