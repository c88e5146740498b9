"""A change to an MLflow run, as it waits in the outbox."""

import time
from dataclasses import dataclass, field

SWEEP = ""  # stands for the parent run, in place of a trial's key

MetricPoint = tuple[str, float, int]  # name, value and step


@dataclass(frozen=True, kw_only=True)
class Update:
    """A change to one run. Applying it twice is the same as applying it once."""

    run: str  # a trial's key, or SWEEP
    name: str = ""
    params: dict[str, str] = field(default_factory=dict)
    tags: dict[str, str] = field(default_factory=dict)  # a tag with an empty value is removed
    points: list[MetricPoint] = field(default_factory=list)  # each is dropped if its metric has that step already
    metrics: dict[str, float] = field(default_factory=dict)  # each is logged unless it is that metric's last value
    status: str = ""
    links: dict[str, list[str]] = field(default_factory=dict)  # tags that list trials, by key until their ids exist
    withdrawn: list[str] = field(default_factory=list)  # metrics that have ceased to hold, and so become NaN
    time_ms: int = field(default_factory=lambda: int(time.time() * 1000))
