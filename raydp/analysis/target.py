"""Time and cost to the target accuracy."""

from raydp.core.records import TrialRecord


def epochs_to_target(record: TrialRecord, target: float | None) -> float | None:
    """At the first evaluation that reaches it. What a trial reached before it diverged does not count."""
    started = record.started
    if started is None or record.status not in ("finished", "pruned"):
        return None
    step = next((each.step for each in record.evaluations if started.reaches(each.metrics, target)), None)
    return None if step is None else epochs_by(record, step)


def epochs_by(record: TrialRecord, step: int) -> float:
    assert record.started
    return record.trial.settings.samples_by(step, record.started.train_samples) / record.started.train_samples


def dollars(device_seconds: float, price: float) -> float:
    return device_seconds / 3600 * price


def target_metrics(record: TrialRecord, target: float | None, price: float | None) -> dict[str, float]:
    epochs = epochs_to_target(record, target)
    if epochs is None or record.speed is None:
        return {}
    seconds = epochs * record.speed.sec_per_epoch
    held = seconds * record.trial.settings.devices
    cost = {"cost_to_target": dollars(held, price)} if price else {}
    return {"time_to_target": seconds, "device_seconds_to_target": held, **cost}
