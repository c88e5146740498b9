"""Collects the errors of a workload's parts, each with the line of the user's code that it is about."""

import ast
import bdb
import re
from collections.abc import Callable
from typing import TypeVar

from raydp.core.secrets import without_passwords
from raydp.core.spec import Source
from raydp.training.loader_workers import LoaderError
from raydp.workloads.loading import explain

T = TypeVar("T")

_ABOUT_A_MEMBER = re.compile(r"Workload: ((\w+).*)")


class Problems:
    """Runs attempts, and keeps the text of each error once."""

    def __init__(self, source: Source) -> None:
        self._paths = [file.path for file in source.files.values()]
        self._found: dict[str, str] = {}  # by the error's own text
        calls = [
            (file.path, node)
            for file in source.files.values()
            if "Workload(" in file.text
            for node in ast.walk(ast.parse(file.text))
            if isinstance(node, ast.Call) and ast.unparse(node.func).rpartition(".")[2] == "Workload"
        ]
        self._places: dict[str | None, str] = {}  # of the call, and of each member in it
        for path, call in calls if len(calls) == 1 else ():  # of several, it is not known which one ran
            self._places = {each.arg: f"{path}:{each.lineno}" for each in call.keywords} | {
                None: f"{path}:{call.lineno}"
            }

    @property
    def texts(self) -> list[str]:
        """The problems so far."""
        return list(self._found.values())

    def attempt(self, member: str, work: Callable[[], T]) -> T | None:
        """Returns what `work` does, or None if it raises. `member` is the part of the workload that it tries."""
        try:
            return work()
        except bdb.BdbQuit:  # the user has left the debugger
            raise KeyboardInterrupt from None
        except (Exception, SystemExit) as error:
            self._add(member, without_passwords(str(error) if isinstance(error, LoaderError) else explain(error)))
            return None

    def passes(self, member: str, work: Callable[[], object]) -> bool:
        """Makes an attempt, and returns whether it raised nothing."""
        return bool(self.attempt(member, lambda: [work()]))

    def _add(self, member: str, text: str) -> None:
        about_members = [_ABOUT_A_MEMBER.search(line) for line in text.splitlines()]
        if self._places and all(about_members):
            for found in filter(None, about_members):
                self._found.setdefault(found[1], f"{self._place(found[2], member)}: {found[1]}")
        elif self._places and member and not any(path in text for path in self._paths):
            self._found.setdefault(text, f"{self._place(member)}: {text}")
        else:
            self._found.setdefault(text, text)

    def _place(self, *members: str) -> str:
        """Returns the line of the first of `members` that the workload is given, or else that of the call."""
        return next(self._places[name] for name in (*members, None) if name in self._places)
