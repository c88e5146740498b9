"""Which trial trained the best model."""

from collections.abc import Sequence

from raydp.core.records import TrialRecord


def scored(records: Sequence[TrialRecord]) -> list[TrialRecord]:
    """The finished trials whose quality can be compared. On synthetic data it means nothing."""
    candidates = [
        record
        for record in records
        if record.status == "finished" and record.quality is not None and record.trial.settings.data != "synthetic"
    ]
    metrics = [record.deciding_metric for record in candidates]  # args can change what a workload measures
    usual = max(dict.fromkeys(metrics), key=metrics.count, default=None)
    return [record for record in candidates if record.deciding_metric == usual]


def best_trial(records: Sequence[TrialRecord]) -> TrialRecord | None:
    """Among equals, the one on the fewest devices. A derived trial has no model."""
    trained = [record for record in scored(records) if not record.sources]
    return max(trained, key=lambda record: (record.quality, -record.trial.settings.devices), default=None)
