"""A job's `search:`, and the axes that it may give as ranges."""

from dataclasses import dataclass, fields
from typing import Any, Literal

from raydp.core.errors import SettingError, did_you_mean
from raydp.job.schema import checked

DEFAULT_TRIALS = 20


@dataclass(frozen=True)
class Search:
    sampler: Literal["tpe", "random"] = "tpe"
    trials: int | None = None
    minutes: float | None = None
    objective: Literal["accuracy", "time_to_target", "cost_to_target"] = "accuracy"
    prune: bool = False


def checked_member(name: str, value: Any) -> Any:
    if name not in (known := [field.name for field in fields(Search)]):
        raise SettingError(name, f"unknown key. {did_you_mean(name.removeprefix('n_'), known)}")
    return checked(f"search.{name}", value)


def is_range(value: Any) -> bool:
    return isinstance(value, dict) and bool(value.keys() & {"low", "high"})


def checked_range(setting: str, value: dict[str, Any]) -> tuple[list[Any], bool]:
    """Its two ends, and whether it is on a log scale."""
    if unknown := value.keys() - {"low", "high", "log"}:
        raise SettingError(setting, f"a range has low, high and log, and no {min(unknown)}.")
    ends: list[Any] = [value.get("low"), value.get("high")]
    if None not in ends:
        ends = [checked(setting, end) for end in ends]
    if not all(type(end) in (int, float) and abs(end) < 1e300 for end in ends):
        raise SettingError(
            setting, "a range needs two numbers, as in {low: 1e-3, high: 1}. List other values as [a, b]."
        )
    low, high = ends
    log = value.get("log", setting == "lr")
    if not isinstance(log, bool):
        raise SettingError(setting, f"log is true or false, not {log!r}.")
    if low >= high:
        raise SettingError(setting, f"low ({low:g}) has to be below high ({high:g}).")
    if log and low <= 0:
        raise SettingError(setting, f"a log scale cannot start at {low:g}. Raise low, or set log: false.")
    return ends, log
