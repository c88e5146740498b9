"""What a checkpoint adds to a trial's wall time, and what part of training that is at the default interval."""

import statistics

from benchmarks.measuring import sweep
from raydp.core.settings import Settings

STEPS = 21


def main() -> None:
    default = Settings.checkpoint_seconds
    # Small batches, so that the steps' noise does not drown the checkpoints, whose size is the same.
    small = ["devices=2", "batch_size=2", "lr=1e-4", "momentum=0.9", f"max_steps={STEPS}", "test_samples=2"]
    for job in ("lenet", "resnet18-quick"):
        trials = sweep(job, *small, "seed=0,1,2,3", f"checkpoint_seconds=1e-9,{default}")["trials"][2:]
        walls = [
            statistics.median(
                each["metrics"]["wall_seconds"] for each in trials if each["params"]["checkpoint_seconds"] == interval
            )
            for interval in (1e-9, default)
        ]
        cost = (walls[0] - walls[1]) / (STEPS - 1)
        print(f"{job}: {cost * 1000:.0f} ms each: {cost / default:.3%} of {default:g} s, 2% of {cost * 50:.1f} s")


if __name__ == "__main__":
    main()
