"""Writes the figures of a sweep as text. The answer and the tables both use this, so that they cannot disagree."""

from collections.abc import Callable

from raydp.analysis.rows import Row
from raydp.report.table import duration, money, significant


def score_text(value: float) -> str:
    """Returns a score with four decimals, or with four digits if it is very small or very large."""
    return f"{value:.4f}" if value == 0 or 0.01 <= abs(value) < 1e6 else f"{value:#.4g}"


def time_text(seconds: float) -> str:
    """Returns a time with its unit, and with enough digits to tell close rows apart."""
    return f"{significant(seconds)} s" if seconds < 120 else duration(seconds)


def energy_text(watt_hours: float) -> str:
    """Returns an energy with its unit."""
    return f"{significant(watt_hours)} Wh" if watt_hours < 1000 else f"{significant(watt_hours / 1000)} kWh"


_FORMATS: dict[str, Callable[[float], str]] = {
    **dict.fromkeys(("pooled_trials", "counted_trials", "diverged_trials", "reached_trials"), str),
    **dict.fromkeys(("pooled_timings", "baseline_devices", "measured_batch_size"), str),
    **dict.fromkeys(("pooled_time_to_target", "pooled_device_seconds_to_target"), time_text),
    **dict.fromkeys(("pooled_sec_per_epoch", "pooled_samples_per_sec", "pooled_tokens_per_sec"), significant),
    **dict.fromkeys(
        ("speedup", "scaling_efficiency", "scaling_efficiency_low", "scaling_efficiency_high"), "{:.2f}".format
    ),
    "pooled_time_to_target_sd": lambda seconds: f"{significant(seconds, 2)} s" if seconds < 120 else duration(seconds),
    "pooled_sec_per_epoch_sd": lambda seconds: significant(seconds, 2),
    "pooled_cost_to_target": money,
    "pooled_energy_wh_to_target": energy_text,
    "pooled_gpu_watts": significant,
    **dict.fromkeys(("main_limit_fraction", "pooled_gpu_utilization"), "{:.0%}".format),
}


def figure(row: Row, name: str) -> str:
    """Returns one of the row's figures as text, or an empty text if it has none by that name."""
    return _FORMATS.get(name, score_text)(row.figures[name]) if name in row.figures else ""


def with_spread(row: Row, name: str) -> str:
    """Returns a figure with its standard deviation, if that is known and shows in its digits."""
    spread = row.figures.get(f"{name}_sd", 0)
    if name not in row.figures or spread <= 1e-4 * abs(row.figures[name]):
        return figure(row, name)
    text = figure(row, f"{name}_sd") if name in _FORMATS or row.figures[name] < 0.01 else f"{spread:.4f}"
    return f"{figure(row, name)} ± {text}" if text != "0.0000" else figure(row, name)


def share(row: Row, name: str) -> str:
    """Returns a number of trials out of all that count for the row, such as `2 of 3`."""
    return f"{figure(row, name)} of {figure(row, 'counted_trials')}"
