"""The errors that raydp explains instead of showing a traceback."""

import difflib
from collections.abc import Iterable


class InputError(ValueError):
    """The job, the command or the workload is wrong, and the message says how to fix it."""


class StorageError(OSError):
    """Results cannot be written. What was written before is intact."""


class SettingError(Exception):
    """A setting breaks a rule. The job turns this into an `InputError` that also says where the setting was written."""

    def __init__(self, setting: str, problem: str) -> None:
        self.setting, self.problem = setting, problem


def did_you_mean(word: str, choices: Iterable[str]) -> str:
    """Returns a sentence that suggests the choice nearest to `word`, or lists them all if none is near."""
    options = sorted(choices)
    spelling = word.lower().replace("-", "_")
    longer = [option for option in options if option.startswith(spelling)]
    if nearest := difflib.get_close_matches(spelling, longer or options, n=1, cutoff=0 if longer else 0.6):
        return f"Did you mean {nearest[0]}?"
    return f"Choose from: {', '.join(options)}." if options else "There are none."
