"""The time from one trial's last piece of work to the next one's first step, as the model itself sees it."""

import itertools
import statistics
import tempfile
import time
from pathlib import Path

from benchmarks.measuring import HERE, sweep


def build(data: str, folder: str):
    """LeNet, noting when its forward pass runs."""
    import dataclasses
    import os

    from raydp.workloads.lenet import lenet

    workload = lenet(data)

    def model():
        module = workload.model()

        def note(called, _) -> None:
            if called is module:  # and not a copy made to try a memory layout
                with Path(folder, str(os.getpid())).open("a") as file:
                    print(time.time(), int(module.training), file=file)

        module.register_forward_pre_hook(note)
        return module

    return dataclasses.replace(workload, model=model)


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        settings = ["data=fashion-mnist", f"args.folder={folder}", "max_steps=20", "test_samples=512"]
        result = sweep("lenet", f"workload={HERE / 'gap.py'}:build", *settings)
        passes = sorted(tuple(map(float, line.split())) for path in Path(folder).iterdir() for line in path.open())
    first_step = next(index for index, (_, training) in enumerate(passes) if training)
    pairs = itertools.pairwise(passes[first_step:])
    gaps = [after - before for (before, was_training), (after, training) in pairs if training and not was_training]
    assert len(gaps) == len(result["trials"]) - 1
    print(f"between trials: median {statistics.median(gaps):.2f} s, longest {max(gaps):.2f} s, of {len(gaps)}")


if __name__ == "__main__":
    main()
