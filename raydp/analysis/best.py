"""Which trial trained the best model."""

import math
from collections.abc import Sequence

from raydp.records import TrialRecord


def deciding_metric(record: TrialRecord) -> str | None:
    """Validation before test, and the workload's score or accuracy before its loss."""
    names = (f"{split}_{kind}" for split in ("validation", "test") for kind in ("score", "accuracy", "loss"))
    return next((name for name in names if name in record.scores), None)


def quality(record: TrialRecord) -> float | None:
    """The deciding metric, signed so that more is better."""
    name = deciding_metric(record)
    if name is None or record.started is None or not math.isfinite(record.scores[name]):
        return None
    rising = record.started.higher_is_better and not name.endswith("_loss")
    return record.scores[name] if rising else -record.scores[name]


def best_trial(records: Sequence[TrialRecord]) -> TrialRecord | None:
    """Among equals, the one on the fewest devices. Synthetic data has no best model."""
    candidates = [
        record
        for record in records
        if record.status == "finished" and quality(record) is not None and record.trial.settings.data != "synthetic"
    ]
    metrics = [deciding_metric(record) for record in candidates]  # args can change what a workload measures
    usual = max(dict.fromkeys(metrics), key=metrics.count, default=None)
    candidates = [record for record in candidates if deciding_metric(record) == usual]
    return max(candidates, key=lambda record: (quality(record), -record.trial.settings.devices), default=None)
