"""Waits until the script imports torch. Importing it sooner would ignore the variables that the script sets first."""

import importlib.util
import os
import sys
from collections.abc import Callable
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

from .channel import FOLDER_VARIABLE, Channel


class _AfterImport:
    """An import hook that calls `action` once the module `name` has been executed."""

    def __init__(self, name: str, action: Callable[[], None]) -> None:
        self._name, self._action, self._searching = name, action, False

    def find_spec(self, name: str, *_: object) -> ModuleSpec | None:
        if name != self._name or self._searching:
            return None
        self._searching = True
        try:
            spec = importlib.util.find_spec(name)
        finally:
            self._searching = False
        if spec and spec.loader:
            loader: Any = spec.loader
            execute = loader.exec_module

            def execute_and_act(module: ModuleType) -> None:
                execute(module)
                if module.__name__ == self._name and self in sys.meta_path:
                    sys.meta_path.remove(self)
                    self._action()

            loader.exec_module = execute_and_act
        return spec


def after_import(name: str, action: Callable[[], None]) -> None:
    """Calls `action` when the module `name` has been imported, which may be now."""
    if name in sys.modules:
        action()
    else:
        sys.meta_path.insert(0, _AfterImport(name, action))


def wait_for_torch() -> None:
    """Opens the channel to raydp, and arranges for the hooks to be installed when torch is there."""
    channel, process = Channel(os.environ.pop(FOLDER_VARIABLE)), os.getpid()
    channel.offer_stacks()

    def install() -> None:
        try:
            if os.getpid() == process:
                importlib.import_module(".hooks", __package__).install(channel)
        except Exception as error:
            channel.send("facts", broken=f"{type(error).__name__}: {error}")

    after_import("torch", install)
