"""Workloads that do not train the same on several devices, each for one reason."""

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import TensorDataset

import raydp

UNSEEDED = np.random.default_rng()


class Net(nn.Module):
    def __init__(self, flaw):
        super().__init__()
        self.flaw, self.first, self.last = flaw, nn.Linear(4, 8), nn.Linear(8, 3)
        self.register_buffer("seen", torch.zeros(8))

    def forward(self, inputs):
        hidden = self.first(inputs.float() if self.flaw == "fp32_only" else inputs).tanh()
        if self.flaw == "fp32_inside":
            hidden = (hidden.float() * self.first.bias.float()).type_as(hidden)
        if self.flaw == "mixed_samples":
            hidden = hidden - hidden.mean(0)
        if self.flaw == "unseeded" and self.training:
            hidden = hidden * UNSEEDED.uniform(0.5, 1.5)
        if self.flaw == "state" and self.training:
            self.seen += hidden.detach().mean(0)
        return self.last(hidden)


def build(flaw):
    data = TensorDataset(torch.randn(41, 4), torch.randint(3, (41,)))
    reduction = "sum" if flaw == "loss" else "mean"
    return raydp.Workload(
        model=lambda: Net(flaw), train=data, test=data, loss=lambda out, y: F.cross_entropy(out, y, reduction=reduction)
    )
