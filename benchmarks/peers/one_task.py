"""The least that any tool on Ray and PyTorch does: it starts Ray, and makes an optimizer in one task."""

import ray

from raydp.cluster.ray_private import loopback_only
from raydp.core.offline import stop_calls_home


def make_an_optimizer() -> None:
    import torch

    torch.optim.SGD([torch.zeros(1)])


if __name__ == "__main__":
    stop_calls_home()
    with loopback_only():
        ray.init("local", include_dashboard=False)
        ray.get(ray.remote(make_an_optimizer).remote())
