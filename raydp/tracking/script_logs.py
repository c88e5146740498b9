"""Puts what a script has logged to MLflow into its trial's run, without touching what raydp logs there."""

import re
from collections import Counter
from collections.abc import Collection

from raydp.core.events import Logged
from raydp.core.records import Trial
from raydp.core.run_update import Update
from raydp.core.settings import Settings
from raydp.tracking.names import texts

PREFIX = "script."  # for a name that raydp uses itself
_OUR_METRICS = re.compile(
    r"train_loss|learning_rate|effective_lr|steps|restarts|speedup|scaling_efficiency|sec_per_epoch|samples_per_sec"
    r"|measured_batch_size|peak_memory_bytes|straggler_ms|(wall|warmup|startup|evaluation|saving)_seconds"
    r"|step_ms/.*|pooled_.*|.*_to_target"
)
_OUR_TAGS = re.compile(
    r"status|reason|timing|caveats|workload|code_digest|hardware|hosts|recommended|(raydp|version)\..*"
)


def beside_our_own(logged: Logged, trial: Trial, judged_by: Collection[str]) -> Update:
    """Returns the update that stores a script's params, tags and metrics. `judged_by` has the trial's own metric."""

    def named(name: str, is_ours: object) -> str:
        return PREFIX + name if is_ours else name

    settings = {*vars(Settings()), *trial.settings.params()}
    points, last = [], Counter[str]()
    for (
        name,
        value,
        step,
    ) in logged.points:  # a script that gives no step logs all at step 0, and raydp keeps one a step
        last[name] = max(step, last[name] + 1) if name in last else step
        points.append((named(name, name in judged_by or _OUR_METRICS.fullmatch(name)), value, last[name]))
    return Update(
        run=trial.key,
        name=trial.name,
        params=texts({named(name, name in settings): value for name, value in logged.params.items()}),
        tags=texts({named(name, _OUR_TAGS.fullmatch(name)): value for name, value in logged.tags.items()}),
        points=points,
    )
