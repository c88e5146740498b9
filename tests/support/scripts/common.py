"""What the scripts share: their flags, their data, and the account of their own training that they print."""

import argparse
import gc
import json
import os
import time

import torch
from torch import nn
from torch.utils.data import TensorDataset

RANK, WORLD = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
SAMPLES, EPOCHS, WARMUP = 1000, 2, 10
DEVICE = torch.device(f"cuda:{os.environ['LOCAL_RANK']}" if torch.cuda.is_available() else "cpu")
if DEVICE.type == "cuda":
    torch.cuda.set_device(DEVICE)
gc.freeze()  # or the script's exit spends a second on the libraries' objects


def flags(**more):
    parser = argparse.ArgumentParser()
    for name, default in {"batch": 8, "lr": 0.05, "epochs": EPOCHS, "width": 64, **more}.items():
        parser.add_argument(f"--{name}", type=type(default), default=default)
    torch.manual_seed(0)
    return parser.parse_args()


def points(samples=SAMPLES, seed=1):
    inputs = torch.randn(samples, 8, generator=torch.Generator().manual_seed(seed))
    return TensorDataset(inputs, (inputs[:, :3] + inputs[:, 3:6].sin()).argmax(1))


def network(width):
    return nn.Sequential(nn.Linear(8, width), nn.Dropout(0.1), nn.Tanh(), nn.Linear(width, width), nn.Linear(width, 3))


class OwnClock:
    """Counts and times the steps as the script's author would, without warm-up and evaluation."""

    def __init__(self):
        self.steps, self._samples, self._seconds, self._last = 0, 0, 0.0, None

    def step(self, samples):
        now, self.steps = time.perf_counter(), self.steps + 1
        if self._last and self.steps > WARMUP:
            self._samples, self._seconds = self._samples + samples * WORLD, self._seconds + now - self._last
        self._last = now

    def pause(self):
        self._last = None

    def report(self):
        if RANK == 0:
            print("\nown clock", json.dumps([self.steps, self._samples / (self._seconds or 1)]))
