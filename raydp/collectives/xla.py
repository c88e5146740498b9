"""Collectives for XLA tensors: XLA's own on TPUs, and one that goes through host memory."""

import torch

from raydp.collectives.protocol import Collective, Op, Wait


class Staged:
    """For XLA's CPU device, where every native allreduce silently returns the rank's own value."""

    def __init__(self, host: Collective) -> None:
        self.host, self.rank, self.size = host, host.rank, host.size

    def allreduce(self, tensor: torch.Tensor, op: Op = "sum") -> None:
        staged = _on_host(tensor)
        self.host.allreduce(staged, op)
        tensor.copy_(staged)

    def start_allreduce(self, tensor: torch.Tensor) -> Wait:
        return lambda: self.allreduce(tensor)

    def broadcast(self, tensor: torch.Tensor) -> None:
        staged = _on_host(tensor)
        self.host.broadcast(staged)
        tensor.copy_(staged)

    def close(self) -> None:
        self.host.close()


class Native(Staged):
    """The allreduce is a graph of its own. Ranks with uneven shares run different graphs, which one may not span."""

    def allreduce(self, tensor: torch.Tensor, op: Op = "sum") -> None:
        import torch_xla
        import torch_xla.core.xla_model as xm

        torch_xla.sync()
        xm.all_reduce(xm.REDUCE_MUL if op == "prod" else op, [tensor])
        torch_xla.sync()


def _on_host(tensor: torch.Tensor) -> torch.Tensor:
    import torch_xla

    torch_xla.sync()  # or what `tensor` shares with the rest of the step is computed twice
    return tensor.cpu()
