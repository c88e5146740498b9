"""Finds the trial that trained the best model."""

from collections import Counter
from collections.abc import Sequence

from raydp.core.identity import data_key
from raydp.core.records import TrialRecord


def scored(records: Sequence[TrialRecord]) -> list[TrialRecord]:
    """Returns the finished trials whose scores can be compared.

    A score on synthetic data means nothing. `args` can change what a workload measures, so only the trials that are
    judged by the most common metric count.
    """
    finished = [record for record in records if record.status == "finished" and record.quality is not None]
    candidates = [record for record in finished if record.trial.settings.data != "synthetic"]
    counts = Counter(str(record.deciding_metric) for record in candidates)
    usual = max(sorted(counts), key=counts.__getitem__, default=None)
    return [record for record in candidates if record.deciding_metric == usual]


def best_trial(records: Sequence[TrialRecord]) -> TrialRecord | None:
    """Returns the trial with the best score, and then the fewest devices. Derived trials have no model to offer."""
    trained = comparable([record for record in scored(records) if not record.sources])
    return max(trained, key=lambda each: (each.quality, -each.trial.settings.devices, each.trial.key), default=None)


def comparable(records: Sequence[TrialRecord]) -> list[TrialRecord]:
    """Returns the scored `records` without those whose loss is on another scale, or whose ranks worked apart.

    If the loss depends on the device count, it keeps only the trials on the fewest devices. If it depends on the
    batch, it keeps only the trials whose model sees the most samples at once.
    """
    records = [record for record in records if not record.ranks_work_apart] or records
    fewest = min((record.trial.settings.devices for record in records), default=1)
    kept = [each for each in records if each.trial.settings.devices == fewest or not each.score_depends_on_devices]
    workloads = {data_key(each.trial.settings) for each in records if each.score_depends_on_batch}
    settings = {each.trial.key: each.trial.settings for each in kept if workloads}
    batches = {key: s.forward_batch for key, s in settings.items() if data_key(s) in workloads}
    largest = max(batches.values(), default=0)
    return [each for each in kept if batches.get(each.trial.key, largest) == largest]
