"""Computes the samples, time and cost that a trial needs to reach the target."""

from raydp.core.records import TrialRecord


def samples_to_target(record: TrialRecord, target: float | None) -> int | None:
    """Returns the samples trained on by the first evaluation that reaches the target. A diverged trial has none."""
    started = record.started
    if started is None or record.status not in ("finished", "pruned"):
        return None
    step = next((each.step for each in record.evaluations if started.reaches(each.metrics, target)), None)
    return None if step is None else record.samples_by(step)


def dollars(device_seconds: float, price: float) -> float:
    """Returns the cost of that much device time, at `price` dollars per device-hour."""
    return device_seconds / 3600 * price


def target_metrics(record: TrialRecord, target: float | None, price: float | None) -> dict[str, float]:
    """Returns the trial's time, device time and cost to the target, or nothing if it did not get there."""
    samples = samples_to_target(record, target)
    if samples is None or record.speed is None:
        return {}
    seconds = samples / record.speed.samples_per_sec
    device_seconds = seconds * record.trial.settings.devices
    cost = {"cost_to_target": dollars(device_seconds, price)} if price else {}
    return {"time_to_target": seconds, "device_seconds_to_target": device_seconds, **cost}
