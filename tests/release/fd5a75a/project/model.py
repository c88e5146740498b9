"""The workload of the stored sweeps. Their trial keys hash this text, so it is never edited."""

import time
from pathlib import Path

import torch
from torch import nn
from torch.utils.data import TensorDataset

import raydp

HERE = Path(__file__).parent


class Net(nn.Sequential):
    """Adds a line to steps.log at each training step, and hangs at the line that the file `hang` names."""

    def forward(self, inputs):
        if self.training:
            with (HERE / "steps.log").open("a") as log:
                print("step", file=log)
            steps = len((HERE / "steps.log").read_text().splitlines())
            if (HERE / "hang").exists() and steps == int((HERE / "hang").read_text()):
                time.sleep(3600)
        return super().forward(inputs)


def build(width=8):
    inputs = torch.randn(220, 4)
    labels = inputs[:, :3].argmax(1)
    return raydp.Workload(
        model=lambda: Net(nn.Linear(4, width), nn.Tanh(), nn.Linear(width, 3)),
        train=TensorDataset(inputs[:160], labels[:160]),
        test=TensorDataset(inputs[160:], labels[160:]),
        loss=nn.functional.cross_entropy,
    )
