"""Computes the samples, time and cost that a trial needs to reach the target."""

from raydp.core.records import TrialRecord


def steps_at_target(record: TrialRecord, target: float | None) -> list[int]:
    """Returns the step of each evaluation that reaches the target. A diverged trial has none."""
    started = record.started
    if started is None or record.status not in ("finished", "pruned"):
        return []
    return [each.step for each in record.evaluations if started.reaches(each.metrics, target)]


def samples_to_target(record: TrialRecord, target: float | None) -> int | None:
    """Returns the samples trained on by the first evaluation that reaches the target."""
    steps = steps_at_target(record, target)
    return record.samples_by(steps[0]) if steps else None


def lost_target(record: TrialRecord, target: float | None) -> bool:
    """Returns whether the trial reached the target, but ended short of it."""
    steps = steps_at_target(record, target)
    return bool(steps) and steps[-1] != record.evaluations[-1].step


def dollars(device_seconds: float, price: float) -> float:
    """Returns the cost of that much device time, at `price` dollars per device-hour."""
    return device_seconds / 3600 * price


def target_metrics(record: TrialRecord, target: float | None, price: float | None) -> dict[str, float]:
    """Returns the trial's time, device time and cost to the target, or nothing if it did not get there."""
    samples = samples_to_target(record, target)
    if samples is None or record.speed is None:
        return {}
    return time_and_cost(samples / record.speed.samples_per_sec, record.trial.settings.devices, price, record.gpu_watts)


def time_and_cost(seconds: float, devices: int, price: float | None, watts: float | None = None) -> dict[str, float]:
    """Returns a time to the target with its device time, its cost and its energy, under their names in MLflow."""
    device_seconds = seconds * devices
    cost = {"cost_to_target": dollars(device_seconds, price)} if price else {}
    energy = {"energy_wh_to_target": watts * seconds / 3600} if watts else {}
    return {"time_to_target": seconds, "device_seconds_to_target": device_seconds, **cost, **energy}
