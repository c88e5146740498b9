"""Runs a workload's code on a replica, from the snapshot that the driver took."""

import dataclasses
import importlib.abc
import io
import itertools
import linecache
import random
import sys
import traceback
from collections.abc import Sequence
from importlib.machinery import ModuleSpec
from pathlib import Path
from types import FrameType, ModuleType
from typing import Any

import numpy as np
import torch
from torch.utils.data import IterableDataset, Subset

from raydp.core.errors import InputError
from raydp.core.metric import HELD_OUT
from raydp.core.settings import Settings
from raydp.core.spec import Source, SourceFile
from raydp.workloads.workload import Workload

MAX_HELD_OUT_STREAM = 100_000


class _SnapshotImporter(importlib.abc.MetaPathFinder, importlib.abc.Loader):
    """Imports the user's modules from memory, so that editing them cannot change a sweep that is running."""

    def __init__(self, source: Source) -> None:
        self.source = source
        self.packages = {name.rsplit(".", up)[0] for name in source.files for up in range(1, name.count(".") + 1)}

    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        """Returns the spec of a module or a package in the snapshot, or None for any other name."""
        file = self.source.files.get(name)
        if file is None and name not in self.packages:
            return None
        spec = ModuleSpec(name, self, origin=file.path if file else None)
        spec.has_location = file is not None
        if file is None or file.path.endswith("__init__.py"):
            spec.submodule_search_locations = [str(Path(file.path).parent)] if file else []
        return spec

    def exec_module(self, module: ModuleType) -> None:
        """Runs a module's text from the snapshot."""
        if file := self.source.files.get(module.__name__):
            _show_in_tracebacks(file)
            exec(compile(file.text, file.path, "exec", dont_inherit=True), module.__dict__)


def _show_in_tracebacks(file: SourceFile) -> None:
    """Makes tracebacks show this text. An entry with no modification time hides the file on the node's disk."""
    linecache.cache[file.path] = (len(file.text), None, file.text.splitlines(keepends=True), file.path)


def _use_snapshot(source: Source) -> None:
    """Makes imports find the user's modules in the snapshot. If that has changed, they are imported afresh."""
    current = next((finder for finder in sys.meta_path if isinstance(finder, _SnapshotImporter)), None)
    if current is None or current.source != source:
        if current:
            sys.meta_path.remove(current)
        snapshot = _SnapshotImporter(source)
        for name in (*source.files, *snapshot.packages, *(current.source.files if current else ())):
            sys.modules.pop(name, None)
        sys.meta_path.insert(0, snapshot)
        if source.folder and source.folder not in sys.path:
            sys.path.append(source.folder)  # for imports that reading the code does not reveal


def _function_or_workload(source: Source) -> Any:
    _use_snapshot(source)
    file = source.files.get(source.module)
    sys.argv = [file.path if file else source.module]  # or an argument parser in the user's code would read Ray's
    if source.pickled:
        for cell in source.cells:
            _show_in_tracebacks(cell)
        return torch.load(io.BytesIO(source.pickled), map_location="cpu", weights_only=False)
    if not callable(build := getattr(importlib.import_module(source.module), source.function, None)):
        raise InputError(f"workload: {source.module} has no function {source.function}.")
    return build


def _seed_everything() -> None:
    torch.manual_seed(0)
    np.random.seed(0)
    random.seed(0)


def load_workload(source: Source, settings: Settings, data: str | None) -> Workload:
    """Returns the workload. Its function runs under a fixed seed, so that every replica makes the same data."""
    _seed_everything()
    workload = _function_or_workload(source)
    _seed_everything()
    if callable(workload):
        workload = workload(**settings.args, **({"data": data} if data else {}))
    if not isinstance(workload, Workload):
        name = source.function or "the function"
        raise InputError(f"workload: {name}() returned {type(workload).__name__}, not a raydp.Workload.")
    limits = {"validation" if workload.test is None else "test": settings.test_samples}
    sets = {name: _held_out(name, getattr(workload, name), limits.get(name)) for name in HELD_OUT}
    if not isinstance(workload.train, IterableDataset):
        sets["train"] = _first(workload.train, settings.train_samples, "train_samples")
    return dataclasses.replace(workload, **sets)


def _held_out(name: str, dataset: Any, count: int | None) -> Any:
    """Returns the first `count` samples of a held-out set. A stream is read into a list, which replicas can divide."""
    if isinstance(dataset, IterableDataset):
        dataset = list(itertools.islice(dataset, count or MAX_HELD_OUT_STREAM + 1))
        if not count and len(dataset) > MAX_HELD_OUT_STREAM:
            raise InputError(
                f"Workload: {name} is a stream of over {MAX_HELD_OUT_STREAM:,} samples, and it has to fit in memory. "
                "Give only its start, as with .take(1000), or a map-style data set."
            )
    return _first(dataset, count, "test_samples")


def _first(dataset: Any, count: int | None, setting: str) -> Any:
    """Returns the first `count` samples of a data set, or all of it if `count` is None."""
    if count is None or count == len(dataset):
        return dataset
    if count > len(dataset):
        raise InputError(f"{setting}: {count:,} is more than the {len(dataset):,} samples that there are.")
    return Subset(dataset, range(count))


def explain(error: BaseException) -> str:
    """Returns an error as the workload's author needs it, with the traceback from their own code onwards."""
    frames = traceback.extract_tb(error.__traceback__)
    users = [n for n, (frame, _) in enumerate(traceback.walk_tb(error.__traceback__)) if _is_user_code(frame)]
    if isinstance(error, InputError):
        return f"{frames[users[-1]].filename}:{frames[users[-1]].lineno}: {error}" if users else str(error)
    summary = "".join(traceback.format_exception_only(error)).strip()
    own = [n for n in users if "site-packages" not in frames[n].filename]
    if own:  # below the user's last line, only the line that raised matters
        shown = [*frames[own[0] : own[-1] + 1], *frames[own[-1] + 1 :][-1:]]
    else:  # an installed package may be the user's
        shown = frames[min(users, default=max(0, len(frames) - 3)) :]
    shown = [each for each in shown if not each.filename.endswith("nn/modules/module.py")]
    return f"{summary}\n{''.join(traceback.format_list(shown))}".rstrip()


def _is_user_code(frame: FrameType) -> bool:
    """Returns whether a frame is outside raydp, torch and the import system.

    The module's name is checked too, because a function that the driver sent has the path of the driver's raydp.
    """
    folders = (Path(__file__).parents[1], Path(torch.__file__).parent, Path(importlib.__file__).parent, "<frozen")
    in_library = frame.f_code.co_filename.startswith(tuple(map(str, folders)))
    return not in_library and not frame.f_globals.get("__name__", "").startswith("raydp.")
