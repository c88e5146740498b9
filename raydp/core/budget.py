"""The limits of `plan: auto`: what finding out may take, and what the recommended training has to fit."""

import math
from dataclasses import dataclass


@dataclass(frozen=True, kw_only=True)
class Amount:
    """An amount of wall time and of device time, such as what a sweep has spent or what a trial needs."""

    seconds: float = 0.0
    device_seconds: float = 0.0

    @classmethod
    def on(cls, devices: int, seconds: float) -> "Amount":
        """Returns what it takes to hold that many devices for that long."""
        return cls(seconds=seconds, device_seconds=seconds * devices)

    def __add__(self, other: "Amount") -> "Amount":
        return Amount(seconds=self.seconds + other.seconds, device_seconds=self.device_seconds + other.device_seconds)

    def times(self, factor: float) -> "Amount":
        """Returns that multiple of this amount."""
        return Amount(seconds=factor * self.seconds, device_seconds=factor * self.device_seconds)

    def seconds_left(self, spent: "Amount", devices: int) -> float:
        """Returns for how long that many devices may still be held, if this is a limit of which `spent` is gone."""
        by_devices = (self.device_seconds - spent.device_seconds) / devices if devices else math.inf
        return min(self.seconds - spent.seconds, by_devices)

    def fraction_of(self, limit: "Amount") -> float:
        """Returns the share of `limit` that this takes, in whichever of the two measures is the tighter."""
        return max(self.seconds / limit.seconds, self.device_seconds / limit.device_seconds)


UNLIMITED = Amount(seconds=math.inf, device_seconds=math.inf)


@dataclass(frozen=True, kw_only=True)
class Limits:
    """A job's `budget` or its `within`, in the units that the job gave. Every limit that is set applies."""

    device_hours: float | None = None
    minutes: float | None = None
    dollars: float | None = None

    def __bool__(self) -> bool:
        return any(vars(self).values())

    def amount(self, price: float | None) -> Amount:
        """Returns the limits in seconds, at that price for a device-hour. One that is not set is infinite."""
        hours = min(self.device_hours or math.inf, self.dollars / price if self.dollars and price else math.inf)
        return Amount(seconds=60 * (self.minutes or math.inf), device_seconds=3600 * hours)


@dataclass(frozen=True, kw_only=True)
class Shortfall:
    """The next thing that the planner would have done, had the budget allowed it."""

    purpose: str  # completes "More would ...", such as "try another learning rate"
    run: str  # the settings of the trial or the timing run
    needs: Amount | None  # None if nothing tells how long it takes


@dataclass(frozen=True, kw_only=True)
class AutoInfo:
    """What is stored about a sweep with `plan: auto`, beside its trials."""

    budget: Limits = Limits()
    within: Limits = Limits()
    open_axes: tuple[str, ...] = ()  # that the job left to the planner, so that they have no edge
    spent: Amount | None = None  # this and the next are known once the sweep has ended
    shortfall: Shortfall | None = None
