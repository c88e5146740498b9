"""What a number in a training log can stand for."""

from typing import Literal, NamedTuple

Role = Literal["step", "epoch", "rank", "loss", "speed", "held_out", "detail", "epoch_time", "total", "setting"]


class Speed(NamedTuple):
    """How a log states its speed."""

    counts: Literal["samples", "tokens", "steps"]
    devices: Literal["all", "one", "unknown"] = "all"  # whose work it counts
    seconds: float = 0.0  # if the number is a time and not a rate, the length of its unit
    covers: Literal["step", "epoch so far", "run so far", "run"] = "step"  # a time for the run so far is a clock
    includes_evaluation: bool = False  # a step at which the model is evaluated takes that much longer
    leaves_out_data: bool = False  # the wait for the next batch is not on its clock
    note: str = ""  # what the user should know of it


class Figure(NamedTuple):
    """The meaning of a number. Where a log has several steps, losses or speeds, the lowest `choice` is taken."""

    role: Role
    name: str = ""
    choice: int = 0
    speed: Speed | None = None

    @property
    def is_of_a_step(self) -> bool:
        """Whether this is a loss or a speed that a log reports again and again as it trains."""
        return self.role == "loss" or bool(self.speed and self.speed.covers != "run")


def speed(choice: int, how: Speed) -> Figure:
    """Returns the figure for a speed."""
    return Figure("speed", "", choice, how)


# The choices among losses. A part is the training loss only if the log has no other loss at all. The word before a
# prefixed one may be a logger's, as in `INFO loss`, or name a part, as in `policy loss`.
PLAIN, DOUBTFUL, PREFIXED, PART = 0, 1, 2, 3

STEP, EPOCH, RANK, LOSS = Figure("step"), Figure("epoch"), Figure("rank"), Figure("loss", "loss")
RATE = speed(4, Speed("samples", "unknown"))
STEP_SECONDS = speed(1, Speed("steps", seconds=1))

# Details of a step, which help to interpret its loss or its speed.
EPOCH_LENGTH = Figure("detail", "epoch_length")  # in steps
STEP_BATCH = Figure("detail", "batch_size")  # over all devices
DATA_SECONDS = Figure("detail", "data_seconds")  # the part of `STEP_SECONDS` that is the wait for data
STEPS_DONE = Figure("detail", "steps_done")  # in the current epoch
LOSS_EPOCH = Figure("detail", "loss_epoch")  # the epoch, with its fraction, of a loss that has no step
EPOCH_SECONDS = Figure("epoch_time", "epoch_seconds")

# Figures for a whole run. The last that is printed counts.
MEAN_LOSS = Figure("total", "mean_train_loss")
TRAIN_SECONDS = Figure("total", "train_seconds")
MEAN_RATE = Figure("total", "mean_samples_per_sec")  # of all devices
MEAN_STEP_RATE = Figure("total", "mean_steps_per_sec")
LAST_STEP, LAST_EPOCH = Figure("total", "last_step"), Figure("total", "last_epoch")  # those of its whole-run speed

# What a log states before a run's first step.
RANKS, STEP_TOKENS = Figure("setting", "ranks"), Figure("setting", "tokens_per_step")
