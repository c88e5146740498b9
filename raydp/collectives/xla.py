"""Provides collectives for XLA tensors: XLA's own on TPUs, and one that goes through host memory."""

import torch

from raydp.collectives.protocol import Collective, Op, Wait


class Staged:
    """Copies XLA tensors to host memory, and exchanges them there through `host`.

    XLA's CPU device needs this, as its native allreduce silently returns the rank's own value.
    """

    def __init__(self, host: Collective) -> None:
        self.host, self.rank, self.size = host, host.rank, host.size

    def allreduce(self, tensor: torch.Tensor, op: Op = "sum") -> None:
        """Reduces `tensor` over the ranks with `op`."""
        staged = _on_host(tensor)
        self.host.allreduce(staged, op)
        tensor.copy_(staged)

    def start_allreduce(self, tensor: torch.Tensor) -> Wait:
        """Returns a function that does the allreduce. Nothing runs in the background."""
        return lambda: self.allreduce(tensor)

    def broadcast(self, tensor: torch.Tensor) -> None:
        """Copies rank 0's `tensor` to the other ranks."""
        staged = _on_host(tensor)
        self.host.broadcast(staged)
        tensor.copy_(staged)

    def close(self) -> None:
        """Closes the host's group."""
        self.host.close()


class Native(Staged):
    """Uses XLA's own allreduce, for TPUs. A broadcast still goes through host memory."""

    def allreduce(self, tensor: torch.Tensor, op: Op = "sum") -> None:
        """Reduces `tensor` over the ranks, in an XLA graph of its own.

        Ranks with batches of different sizes run different graphs, and an allreduce cannot span different graphs.
        """
        import torch_xla
        import torch_xla.core.xla_model as xm

        torch_xla.sync()
        xm.all_reduce(xm.REDUCE_MUL if op == "prod" else op, [tensor])
        torch_xla.sync()


def _on_host(tensor: torch.Tensor) -> torch.Tensor:
    """Returns a copy of `tensor` in host memory."""
    import torch_xla

    torch_xla.sync()  # or the work that `tensor` has in common with the rest of the step is done twice
    return tensor.cpu()
