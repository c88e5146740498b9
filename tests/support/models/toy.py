"""A classifier that trains in milliseconds, and misbehaves on request."""

import contextlib
import ctypes
import os
import signal
import threading
import time
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import TensorDataset, default_collate

import raydp


def rank():
    from ray.util.collective import collective

    if torch.distributed.is_initialized():  # under Ray Train
        return torch.distributed.get_rank()
    return next((group.rank for group in collective._group_mgr._name_group_map.values()), 0)


def fill_the_gpu():
    """Runs out of memory as a large model does: with all of it taken."""
    taken = []
    for size in (2**30, 2**25):
        with contextlib.suppress(torch.OutOfMemoryError):
            while True:
                taken.append(torch.empty(size, dtype=torch.uint8, device="cuda"))
    torch.empty(2**30, dtype=torch.uint8, device="cuda")


def abort_as_torch_does(message="CUDA error: device-side assert triggered"):
    """Throws a C++ exception that nothing catches, as freeing a tensor can after a kernel has failed."""
    throw = ctypes.CDLL("libstdc++.so.6")._ZSt21__throw_runtime_errorPKc
    threading.Thread(target=throw, args=[message.encode()]).start()
    time.sleep(3600)


class Net(nn.Module):
    def __init__(self, width, options):
        super().__init__()
        norm = nn.BatchNorm1d(width) if options.get("batch_norm") else nn.Identity()
        self.layers = nn.Sequential(
            nn.Linear(8, width), norm, nn.ReLU(), nn.Dropout(options.get("dropout", 0)), nn.Linear(width, 3)
        )
        self.options, self.steps = options, 0

    def forward(self, inputs):
        if self.training:
            self.needs_memory(len(inputs), self.options.get("fits"))
            if self.options.get("on_rank") is None or self.options["on_rank"] == rank():
                self.misbehave(**self.options)
            self.steps += 1
        return self.layers(inputs)

    def needs_memory(self, samples, fits):
        """`fits` is a number of samples, or a file that holds one."""
        if fits is not None and samples > int(Path(fits).read_text() if isinstance(fits, str) else fits):
            fill_the_gpu() if self.layers[0].weight.is_cuda else torch.empty(2**60, dtype=torch.uint8)

    def misbehave(self, slow_forward=0, slow_start=0, fault=None, at_step=3, once=None, clock=None, **_):
        if clock:
            with Path(clock).open("a") as file:
                print(time.time(), os.getpid(), file=file)
        time.sleep(slow_forward + (slow_start if self.steps == 0 else 0))
        if fault is None or self.steps != at_step or (once and Path(once).exists()):
            return
        if once:
            Path(once).touch()
        if fault == "raise":
            raise ValueError("the toy broke")
        if fault == "memory":
            torch.empty(2**60, dtype=torch.uint8)
        if fault == "full_gpu":
            fill_the_gpu()
        if fault == "abort":
            abort_as_torch_does()
        if fault == "exit":
            os._exit(3)
        if fault == "hang":
            time.sleep(3600)
        # With os.kill, the main thread would get the signal, and this one could take another step before it stops.
        signal.raise_signal({"kill": signal.SIGKILL, "stop": signal.SIGSTOP}[fault])


def build(width=16, samples=160, slow_loss=0, validation=False, bad_label=None, lazy=False, **options):
    inputs = torch.randn(samples + 120, 8)
    labels = (inputs @ torch.randn(8, 3)).argmax(1)
    if bad_label is not None:
        labels[bad_label] = 3

    def loss(outputs, targets):
        time.sleep(slow_loss)
        return F.cross_entropy(outputs, targets)

    return raydp.Workload(
        model=lambda: Net(width, options),
        train=TensorDataset(inputs[:samples], labels[:samples]),
        test=TensorDataset(inputs[-60:], labels[-60:]),
        # With wrong labels, so that what is best on the test set is worst here.
        validation=TensorDataset(inputs[-120:-60], (labels[-120:-60] + 1) % 3) if validation else None,
        loss=loss,
        collate=(lambda samples: default_collate(samples)) if lazy else None,
    )
