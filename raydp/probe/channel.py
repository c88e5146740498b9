"""The files through which the probe and the actor that started its script talk. Each rank has a folder of them."""

import ctypes
import faulthandler
import json
import mmap
import os
import signal
from typing import Any, TypedDict

FOLDER_VARIABLE = "RAYDP_PROBE_FOLDER"
OUTPUT_FILE, MESSAGES_FILE, STACKS_FILE = "output.log", "messages.jsonl", "stacks.txt"
PARTS = ("data", "forward", "loss", "backward", "allreduce", "optimizer", "other", "evaluating", "saving")
NO_LIMIT, HOLD = 0, -1


class Control(ctypes.Structure):
    """Numbers that both processes map into memory, so that neither has to wait for the other to read them."""

    _fields_ = [
        ("limit", ctypes.c_int64),  # the last step to take, or NO_LIMIT, or HOLD while the ranks agree on one
        ("begun", ctypes.c_int64),  # the last step whose backward pass the script has asked to run
        ("done", ctypes.c_int64),  # the optimizer steps so far
        ("activity", ctypes.c_int64),  # grows with each batch and each forward pass
        ("waiting", ctypes.c_int64),  # whether the script is waiting for other ranks
    ]


class Step(TypedDict):
    """One optimizer step on one rank, with all that the script did since the step before it."""

    seconds: list[float]  # in each of PARTS
    samples: int
    batches: int  # that those samples came in
    synced: int  # the micro-batches that exchanged their gradients through DistributedDataParallel
    forwards: int  # all calls of a model
    inferences: int  # those that no backward pass could follow, and batches from loaders that do not train
    saves: int  # calls of `state_dict` and `torch.save`
    compiled: int
    rates: list[float]  # the distinct learning rates, beginning with that of the first group
    ended_at: float  # on the host, in seconds since 1970
    loss: float | None
    checksums: dict[str, float]  # of the `inputs` and of the `weights`, in a few of the steps


def open_control(folder: str) -> Control:
    """Maps the folder's `Control`, which starts as zeros."""
    descriptor = os.open(f"{folder}/control", os.O_RDWR | os.O_CREAT)
    try:
        os.ftruncate(descriptor, ctypes.sizeof(Control))
        return Control.from_buffer(mmap.mmap(descriptor, 0))
    finally:
        os.close(descriptor)


class Channel:
    """The probe's end. It only writes to files, so it never waits for a reader and never wakes one."""

    def __init__(self, folder: str) -> None:
        self.control = open_control(folder)
        self._messages, self._stacks, self._output = (
            os.open(f"{folder}/{name}", os.O_WRONLY | os.O_APPEND | os.O_CREAT)
            for name in (MESSAGES_FILE, STACKS_FILE, OUTPUT_FILE)
        )
        self._printed = 0

    def send(self, kind: str, **content: Any) -> None:
        """Writes one message, as a line of JSON."""
        os.write(self._messages, f"{json.dumps([kind, content])}\n".encode())

    def tie_output(self) -> None:
        """Says that all the output so far was printed before the next optimizer step, if there is any new output."""
        if (size := os.lseek(self._output, 0, os.SEEK_END)) != self._printed:
            self._printed = size
            self.send("output", size=size, step=self.control.done)

    def offer_stacks(self) -> None:
        """Makes SIGUSR2 write the stack of the main thread, even while that is stuck."""
        faulthandler.register(signal.SIGUSR2, self._stacks, all_threads=False)
