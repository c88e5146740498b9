"""What the probe has found out about a script in one trial. It is stored: see `formats.py`."""

from dataclasses import dataclass
from typing import Literal

Fault = Literal[
    "not_distributed",  # the ranks never joined a process group
    "same_samples",  # every rank trained on the same batches
    "weights_differ",  # between the ranks
    "syncs_every_pass",  # gradients are exchanged for each micro-batch, and not once in a step
    "lr_unused",  # the optimizer never had the trial's learning rate
    "same_order",  # a DistributedSampler shuffles every epoch alike
    "left_in_eval_mode",  # the model trains on in eval mode after an evaluation
    "keeps_gradients",  # they are not cleared between steps
    "detects_anomalies",  # autograd's slow debugging mode is on
    "metric_differs",  # the ranks print different values of the metric
]
NOT_DATA_PARALLEL: frozenset[Fault] = frozenset({"not_distributed", "same_samples", "weights_differ"})


@dataclass(frozen=True, kw_only=True)
class ScriptFacts:
    """What a script really did. A value that could not be measured is None."""

    batch_size: int | None = None  # of most steps, over all ranks and micro-batches
    micro_batches: int | None = None  # in most steps, on one rank
    lr: float | None = None  # the highest that an optimizer used
    faults: tuple[Fault, ...] = ()
    names_seen: tuple[str, ...] = ()  # of the figures that it printed, if the metric was not among them
    metric_line: str | None = None  # of its output, with the metric's last value
    stopped: bool = False  # by raydp, before its own end
    # The time that is off the clock, apart from warm-up. Start-up includes exiting.
    startup_seconds: float | None = None
    evaluation_seconds: float | None = None
    saving_seconds: float | None = None
