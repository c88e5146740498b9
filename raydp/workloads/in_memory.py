"""Takes a snapshot of a workload that is given as an object, as one from a notebook's cell is.

The replicas get it as a pickle, which holds by value whatever was defined in `__main__` or inside a function.
"""

import dis
import hashlib
import importlib.util
import inspect
import io
import linecache
import marshal
import site
import sys
import sysconfig
from collections.abc import Mapping
from pathlib import Path
from types import CodeType, FunctionType, ModuleType
from typing import Any

import cloudpickle
import torch

from raydp.core.errors import InputError, SettingError
from raydp.core.spec import Source, SourceFile
from raydp.workloads.source import digest_of, installed_source, local_modules
from raydp.workloads.workload import Workload

_CODE_FIELDS = ("co_code", "co_consts", "co_names", "co_varnames", "co_freevars", "co_cellvars", "co_exceptiontable")
_CODE_FIELDS += ("co_argcount", "co_posonlyargcount", "co_kwonlyargcount", "co_flags")  # type: ignore[assignment]


def object_source(workload: Any, label: str) -> Source:
    """Returns the snapshot of a `Workload` or of its function, with all that it refers to as that is now."""
    if not (isinstance(workload, Workload) or callable(workload)) or isinstance(workload, torch.nn.Module):
        raise InputError(f"is a {type(workload).__name__}. Give a raydp.Workload, or a function that returns one.")
    try:
        # Unlike a plain pickle, this stores the tensors that share memory only once.
        torch.save(workload, pickled := io.BytesIO(), pickle_module=sys.modules[__name__])
    except Exception as error:
        raise InputError(
            f"cannot be sent to the replicas: {error}. Give a function that opens such things itself, and does not "
            "take them from the code around it."
        ) from None
    (contents := _Contents()).dump(workload)
    files: dict[str, SourceFile] = {}
    for name in sorted(contents.packages):
        if folder := _folder_of_own_module(name):
            files |= local_modules(folder, [name])
    texts = [contents.hash.hexdigest(), *(f"{name}\n{files[name].text}" for name in sorted(files))]
    home = str(getattr(getattr(workload, "func", workload), "__module__", "")).partition(".")[0]
    if home in contents.packages and home not in files:
        texts.append(installed_source(home, label).digest)
    cells = (SourceFile(path=path, text="".join(linecache.getlines(path))) for path in contents.paths)
    return Source(
        module=label, function="", digest=digest_of(texts), files=files, pickled=pickled.getvalue(), cells=tuple(cells)
    )


def call_error(workload: Any, arguments: Mapping[str, object]) -> SettingError | None:
    """Returns what is wrong with `arguments` for a workload that is given as an object."""
    if isinstance(workload, Workload):
        return SettingError("args", "a Workload takes no args or data. Give a function.") if arguments else None
    try:
        inspect.signature(workload).bind(**arguments)
    except TypeError as error:
        return SettingError("args", f"do not suit the workload's function: {error}.")
    return None


class Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    """Pickles a workload for the replicas. `torch.save` finds this class by its name."""

    def reducer_override(self, value: Any) -> Any:
        """Keeps the path of a function's cell, which tracebacks need, and leaves out the random id of a class.

        By that id, the trained model's pickle would overwrite the methods of the class in the user's own process.
        """
        if isinstance(value, CodeType):
            return marshal.loads, (marshal.dumps(value),)
        reduced = super().reducer_override(value)
        if _is_class_by_value(value, reduced):
            return reduced[0], (*reduced[1][:-2], None, None), *reduced[2:]
        return reduced


def _is_class_by_value(value: Any, reduced: Any) -> bool:
    return isinstance(value, type) and reduced is not NotImplemented and len(reduced) > 2


class _Contents(Pickler):
    """Hashes the code and the values in an object, and notes the packages and the files that they come from.

    A pickle itself would differ each time that a cell is run, as it has addresses and the cell's path.
    """

    def __init__(self) -> None:
        self.hash, self.packages, self.paths = hashlib.sha256(), set[str](), set[str]()
        self._storages: dict[tuple[int, int], tuple[bytes, object]] = {}
        super().__init__(self)

    def write(self, content: Any) -> None:
        self.hash.update(content)

    def persistent_id(self, value: Any) -> Any:
        """Returns what stands for a value whose pickle would hold more than its content."""
        if type(value) is str:
            return value.encode(errors="surrogatepass") + b"."  # or equal texts would differ in being one object
        if type(value) in (set, frozenset) and all(type(each) is str for each in value):
            return [type(value).__name__, *sorted(value)]
        if isinstance(value, CodeType):
            self.paths.add(value.co_filename)
            imports = (each.argval for each in dis.get_instructions(value) if each.opname == "IMPORT_NAME")
            for name in imports:
                self._uses(name)
            return [getattr(value, name) for name in _CODE_FIELDS]
        if isinstance(value, torch.TypedStorage | torch.UntypedStorage):
            storage = getattr(value, "_untyped_storage", value)
            if (key := (storage.data_ptr(), storage.nbytes())) not in self._storages:
                content = torch.empty(0, dtype=torch.uint8).set_(storage.cpu()).numpy()
                self._storages[key] = hashlib.sha256(content.data).digest(), storage  # which keeps its address taken
            return [str(getattr(value, "dtype", "")), self._storages[key][0]]
        return None

    def reducer_override(self, value: Any) -> Any:
        """Leaves out what says only where a class or a function was defined."""
        reduced = super().reducer_override(value)
        if isinstance(value, ModuleType):
            self._uses(value.__name__)
        elif reduced is NotImplemented:
            self._uses(getattr(value if isinstance(value, type | FunctionType) else type(value), "__module__", None))
        elif _is_class_by_value(value, reduced):
            attributes = {name: each for name, each in reduced[2][0].items() if name not in _PLACES}
            return *reduced[:2], attributes, *reduced[3:]
        elif isinstance(value, FunctionType):  # whose second argument is the name and the path of its module
            return reduced[0], (reduced[1][0],), *reduced[2:]
        return reduced

    def _uses(self, module: str | None) -> None:
        if module and (name := module.partition(".")[0]) not in ("__main__", "raydp", *sys.stdlib_module_names):
            self.packages.add(name)


_PLACES = ("__firstlineno__", "__slotnames__")  # the second is a cache, which copying an instance fills


def _folder_of_own_module(name: str) -> Path | None:
    """Returns the folder that has a top-level module of the user's own, or None if it is installed or is missing."""
    try:
        spec = importlib.util.find_spec(name)
    except ValueError:  # it was made in memory
        return None
    if not (place := spec and next(iter(spec.submodule_search_locations or ()), spec.origin)):
        return None
    folder = Path(place).absolute().parent
    installed = (sysconfig.get_path("stdlib"), site.getusersitepackages(), *site.getsitepackages())
    # An environment may borrow another's packages, as it does after `module load` or `clusters/install.sh`.
    is_borrowed = folder.name in ("site-packages", "dist-packages")
    return None if is_borrowed or any(map(folder.is_relative_to, installed)) else folder
