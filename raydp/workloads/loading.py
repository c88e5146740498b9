"""Runs a workload's code on a replica, from the snapshot that the driver took."""

import dataclasses
import importlib
import importlib.abc
import importlib.machinery
import linecache
import random
import sys
import traceback
from collections.abc import Sequence
from pathlib import Path
from types import ModuleType
from typing import Any

import numpy as np
import torch
from torch.utils.data import Subset

from raydp.core.errors import InputError
from raydp.core.settings import Settings
from raydp.core.spec import Source
from raydp.workloads.workload import Workload


class _Snapshot(importlib.abc.MetaPathFinder, importlib.abc.Loader):
    """Imports the user's modules from memory, so that editing them cannot change a sweep that is running."""

    def __init__(self, source: Source) -> None:
        self.source = source
        self.packages = {name.rsplit(".", up)[0] for name in source.files for up in range(1, name.count(".") + 1)}

    def find_spec(
        self, name: str, path: Sequence[str] | None = None, target: ModuleType | None = None
    ) -> importlib.machinery.ModuleSpec | None:
        file = self.source.files.get(name)
        if file is None and name not in self.packages:
            return None
        spec = importlib.machinery.ModuleSpec(name, self, origin=file.path if file else None)
        spec.has_location = file is not None
        if file is None or file.path.endswith("__init__.py"):
            spec.submodule_search_locations = [str(Path(file.path).parent)] if file else []
        return spec

    def exec_module(self, module: ModuleType) -> None:
        if file := self.source.files.get(module.__name__):
            # With no modification time, tracebacks keep to this text, whatever the node's disk holds.
            linecache.cache[file.path] = (len(file.text), None, file.text.splitlines(keepends=True), file.path)
            exec(compile(file.text, file.path, "exec", dont_inherit=True), module.__dict__)


def _import(source: Source) -> ModuleType:
    current = next((finder for finder in sys.meta_path if isinstance(finder, _Snapshot)), None)
    if current is None or current.source != source:
        if current:
            sys.meta_path.remove(current)
        snapshot = _Snapshot(source)
        for name in (*source.files, *snapshot.packages, *(current.source.files if current else ())):
            sys.modules.pop(name, None)
        sys.meta_path.insert(0, snapshot)
        if source.folder and source.folder not in sys.path:
            sys.path.append(source.folder)  # for imports that reading the code does not reveal
    return importlib.import_module(source.module)


def _seed_everything() -> None:
    torch.manual_seed(0)
    np.random.seed(0)
    random.seed(0)


def load_workload(source: Source, settings: Settings, data: str | None) -> Workload:
    """Calls the workload's function under a fixed seed, so that every replica makes the same data."""
    _seed_everything()
    module = _import(source)
    if not callable(build := getattr(module, source.function, None)):
        raise InputError(f"workload: {source.module} has no function {source.function}.")
    _seed_everything()
    workload = build(**settings.args, **({"data": data} if data else {}))
    if not isinstance(workload, Workload):
        raise InputError(f"workload: {source.function}() returned {type(workload).__name__}, not a raydp.Workload.")
    return dataclasses.replace(
        workload,
        train=_first(workload.train, settings.train_samples, "train_samples"),
        test=_first(workload.test, settings.test_samples, "test_samples"),
    )


def _first(dataset: Any, count: int | None, setting: str) -> Any:
    if count is None or count == len(dataset):
        return dataset
    if count > len(dataset):
        raise InputError(f"{setting}: {count:,} is more than the {len(dataset):,} samples that there are.")
    return Subset(dataset, range(count))


def explain(error: BaseException) -> str:
    """An error as its author needs it: the traceback from their first line on."""
    package = str(Path(__file__).parents[1])
    frames = traceback.extract_tb(error.__traceback__)
    library = (package, str(Path(torch.__file__).parent), str(Path(importlib.__file__).parent), "<frozen")
    # A function that the driver sent has the driver's path, so raydp's own frames are also told by their module.
    modules = [frame.f_globals.get("__name__", "") for frame, _ in traceback.walk_tb(error.__traceback__)]
    theirs = [
        n
        for n, frame in enumerate(frames)
        if not (frame.filename.startswith(library) or modules[n].startswith("raydp."))
    ]
    if isinstance(error, InputError):
        return f"{frames[theirs[-1]].filename}:{frames[theirs[-1]].lineno}: {error}" if theirs else str(error)
    summary = "".join(traceback.format_exception_only(error)).strip()
    shown = [
        frame
        for frame in frames[theirs[0] if theirs else 0 :]
        if not frame.filename.endswith("torch/nn/modules/module.py")
    ]
    return f"{summary}\n{''.join(traceback.format_list(shown))}".rstrip()
