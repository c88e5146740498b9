"""LeNet with a clock of its own, which shows the time between trials in the same way under any tool."""

import dataclasses
import itertools
import os
import time
from pathlib import Path
from typing import Any


def watched(module: Any, folder: str) -> Any:
    def note(called: Any, _: Any) -> None:
        if called is module:  # and not a copy made to try a memory layout
            with Path(folder, str(os.getpid())).open("a") as file:
                print(time.time(), int(module.training), file=file)

    module.register_forward_pre_hook(note)
    return module


def build(data: str, folder: str) -> Any:
    from raydp.workloads.lenet import lenet

    workload = lenet(data)
    return dataclasses.replace(workload, model=lambda: watched(workload.model(), folder))


def gaps(folder: str) -> list[float]:
    """From each trial's last forward pass of evaluation to the next one's first of training."""
    passes = sorted(tuple(map(float, line.split())) for path in Path(folder).iterdir() for line in path.open())
    pairs = itertools.pairwise(itertools.dropwhile(lambda each: not each[1], passes))
    return [after - before for (before, was_training), (after, training) in pairs if training and not was_training]
