"""Decides what `micro_batch: auto` means, by trying a few steps on the real devices."""

import bisect
import dataclasses
import math
from collections.abc import Iterable, Sequence

from raydp.cluster.pool import ReplicaPool
from raydp.core.events import TrialFailed
from raydp.core.identity import LAYOUT, speed_key
from raydp.core.messages import logger
from raydp.core.records import TrialRecord
from raydp.core.secrets import without_passwords
from raydp.core.settings import Settings
from raydp.core.spec import TrialSpec
from raydp.driver.resolved_job import ResolvedJob
from raydp.driver.resolver import resolve_trial
from raydp.executors.loop import LoopExecutor

STEPS = 3  # the optimizer's state takes its memory only from the second on


class _OtherFailure(Exception):
    """The steps have failed in a way that does not tell whether they fit."""


class MicroBatchSizes:
    """Finds one size for all the trials that differ only in their layout, or in settings such as `lr`."""

    def __init__(self, job: ResolvedJob, pool: ReplicaPool, earlier: Iterable[TrialRecord] = ()) -> None:
        self._job, self._pool = job, pool
        self._earlier = [record.trial.settings for record in earlier]  # which gave a result
        self._sizes: dict[str, int | None] = {}

    def applied(self, settings: Settings) -> Settings:
        """Returns the settings with their size. It stays unset if the whole per-device batch fits on every count."""
        if not self._job.spec.auto_micro_batch:
            return settings
        if (key := _key(self._trial(settings).trial.settings)) not in self._sizes:
            earlier = [each for each in self._earlier if _key(each) == key]
            try:
                self._sizes[key] = self._find(dataclasses.replace(settings, micro_batch=None), earlier)
            except _OtherFailure as failure:
                logger.warning(f"micro_batch: auto leaves the batch whole, as its steps failed: {failure}")
                self._sizes[key] = None
        return dataclasses.replace(settings, micro_batch=self._sizes[key])

    def _find(self, settings: Settings, earlier: Sequence[Settings]) -> int | None:
        """Returns the size. A resumed sweep keeps one that suits its device counts, as it is in its trials' keys."""
        counts = sorted(self._job.spec.axes.get("devices", [settings.devices]))
        on_each_count = (dataclasses.replace(settings, devices=count) for count in counts)
        if not (layouts := [each for each in on_each_count if not self._trial(each).skip_reason]):
            return None
        widest, sizes = layouts[-1], candidates(layouts)
        if kept := [size for size in sizes if any(each.micro_batch == size for each in earlier)]:
            return kept[0]
        ran_whole = {each.devices for each in earlier if each.micro_batch is None}
        if untried := [each for each in layouts if each.devices not in ran_whole]:
            logger.info(f"Trying whether {self._trial(untried[0]).trial.name} fits in memory.")
        if all(map(self._fits, untried)):
            return None
        logger.info("It does not, so smaller micro-batches are being tried.")
        fitting = bisect.bisect(sizes, False, key=lambda size: not self._fits(_in_micro_batches(widest, size)))
        if not fitting:
            logger.warning("Even one sample runs out of memory. Use a smaller model, or a device with more memory.")
            return sizes[0]
        logger.info(f"micro_batch: {sizes[fitting - 1]} is used for that batch, on every device count.")
        return sizes[fitting - 1]

    def _trial(self, settings: Settings) -> TrialSpec:
        short = dataclasses.replace(settings, max_steps=min(STEPS, settings.max_steps or STEPS))
        return resolve_trial(self._job, self._pool.inventory, short, timing=True)

    def _fits(self, settings: Settings) -> bool:
        """Returns whether a few steps run without running out of memory."""
        *_, outcome = LoopExecutor(self._pool).run(self._trial(settings), None)
        if isinstance(outcome, TrialFailed) and not outcome.out_of_memory:
            raise _OtherFailure(without_passwords(outcome.reason).partition("\n")[0])
        return not isinstance(outcome, TrialFailed)


def _key(settings: Settings) -> str:
    return speed_key(settings, ignoring=(*LAYOUT, "micro_batch"))


def candidates(layouts: Sequence[Settings]) -> list[int]:
    """Returns the sizes to choose from, the smallest first. `layouts` has one batch on rising device counts.

    Each size gives all replicas about the same number of micro-batches, as idle ones would look like poor scaling.
    """
    counts, widest = [each.devices for each in layouts], layouts[-1]
    parts = math.lcm(*counts) if math.lcm(*counts) <= 4 * widest.devices else widest.devices  # or all would be tiny
    share = widest.batch_per_device or math.ceil(widest.global_batch / parts)
    sizes = {math.ceil(share / times) for times in range(1, share + 1)}
    return sorted(size for size in sizes if size == 1 or math.ceil(widest.global_batch / size) >= widest.devices)


def _in_micro_batches(settings: Settings, size: int) -> Settings:
    """Returns settings with at most two micro-batches for each replica, as more take no more memory."""
    batch = min(settings.global_batch, 2 * size * settings.devices)
    return dataclasses.replace(settings, micro_batch=size, batch_size=batch, batch_per_device=None)
