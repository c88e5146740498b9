"""Keeps a process that a replica forks, such as a loader worker, from freeing the replica's garbage.

CUDA does not work after a fork, so freeing a tensor or an event there would abort the new process.
"""

import functools
import gc
import os

_was_collecting: list[bool] = []  # for each fork that is under way


@functools.cache
def protect_forks() -> None:
    """Makes every later fork of this process set aside all that it inherits, before it can first collect."""
    os.register_at_fork(before=_pause_collector, after_in_parent=_resume_collector, after_in_child=_set_aside)


def _pause_collector() -> None:
    _was_collecting.append(gc.isenabled())
    gc.disable()


def _resume_collector() -> None:
    if _was_collecting.pop():
        gc.enable()


def _set_aside() -> None:
    gc.freeze()
    _resume_collector()
