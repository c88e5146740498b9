"""LeNet with a clock of its own, which shows the time between trials in the same way under any tool."""

import dataclasses
import itertools
import time
import uuid
from pathlib import Path
from typing import Any

# A model that trains for fewer steps belongs to one of raydp's checks, which count as time between trials.
FEWEST_STEPS = 20


def watched(module: Any, folder: str) -> Any:
    notes = Path(folder, uuid.uuid4().hex)

    def note(called: Any, _: Any) -> None:
        if called is module:  # and not a copy made to try a memory layout
            with notes.open("a") as file:
                print(time.time(), int(module.training), file=file)

    module.register_forward_pre_hook(note)
    return module


def build(data: str, folder: str) -> Any:
    from raydp.workloads.lenet import lenet

    workload = lenet(data)
    return dataclasses.replace(workload, model=lambda: watched(workload.model(), folder))


def gaps(folder: str) -> list[float]:
    """From each trial's last forward pass of evaluation to the next one's first of training."""
    models = [[tuple(map(float, line.split())) for line in path.open()] for path in Path(folder).iterdir()]
    passes = sorted(
        each for model in models if sum(training for _, training in model) >= FEWEST_STEPS for each in model
    )
    pairs = itertools.pairwise(itertools.dropwhile(lambda each: not each[1], passes))
    return [after - before for (before, was_training), (after, training) in pairs if training and not was_training]
