"""A workload whose best learning rate is known."""

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import TensorDataset

import raydp

BEST_LR = 0.05


def build():
    """The loss is 10(w − 1)², so a step at 1/20 lands on the minimum, and one above 1/10 moves away from it."""

    def model():
        line = nn.Linear(1, 1, bias=False)
        nn.init.zeros_(line.weight)
        return line

    data = TensorDataset(*[torch.full((32, 1), 10**0.5)] * 2)
    return raydp.Workload(model=model, train=data, test=data, loss=F.mse_loss, score=F.l1_loss, higher_is_better=False)
