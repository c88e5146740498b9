"""Finds a workload's code and takes a snapshot of it, without running it or importing torch."""

import ast
import hashlib
import importlib.util
import os
import sys
import tokenize
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path

from raydp.core.errors import InputError, SettingError, did_you_mean
from raydp.core.spec import Source, SourceFile

BUILT_IN = {"lenet": "lenet:lenet", "resnet18": "resnet:resnet18", "resnet50": "resnet:resnet50"}
# These are part of stored trial keys. Change one only when that model or its data changes.
_BUILT_IN_DIGESTS = {"lenet": "c498d36cd5a96bb8", "resnet": "90f82eaabb8f7d35"}
MAX_SHIPPED_BYTES = 32 * 2**20


def find_source(workload: str, folder: Path) -> Source:
    """Returns the code of a workload, or raises `InputError` if it cannot be found.

    `workload` is a built-in name, `file.py:function` relative to `folder`, or `package.module:function`.
    """
    if workload in BUILT_IN:
        module, function = BUILT_IN[workload].split(":")
        return Source(module=f"{__package__}.{module}", function=function, digest=_BUILT_IN_DIGESTS[module])
    location, colon, function = workload.rpartition(":")
    if not colon or not function.isidentifier():
        if workload.endswith(".py"):
            raise InputError(f"name the function too, as in {workload}:build.")
        advice = did_you_mean(workload, BUILT_IN)
        raise InputError(f"{workload!r} is neither built in nor of the form my_model.py:build. {advice}")
    if location.endswith(".py"):
        path = (folder / os.path.expanduser(location)).resolve()
        if not os.path.isfile(path):
            raise InputError(f"{path} does not exist. The path starts from the job file's folder.")
        return _file_source(path, function)
    if not all(part.isidentifier() for part in location.split(".")):
        raise InputError(f"{location!r} is neither a .py file nor the name of a module.")
    for root in (folder, Path.cwd()):
        if files := local_modules(root, [location]):
            return _snapshot(location, function, root, files)
    return installed_source(location, function)


def is_same_module(workload: str, source: Source, folder: Path) -> bool:
    """Returns whether `workload`, as a job in `folder` once wrote it, names the module of `source`.

    If that job ran elsewhere and its path leads nowhere here, the end of the path decides.
    """
    if source.script or source.pickled:
        return workload == source.module
    location = workload.rpartition(":")[0]
    if not location.endswith(".py"):
        return source.module == (location or f"{__package__}.{BUILT_IN.get(workload, '').partition(':')[0]}")
    if source.module not in source.files:
        return False
    then, now = (folder / os.path.expanduser(location)).resolve(), Path(source.files[source.module].path).resolve()
    written = then.parts if os.path.isfile(then) else Path(location).parts
    length = min(source.module.count(".") + 1, len(written))
    return written[-length:] == now.parts[-length:]


def _file_source(path: Path, function: str) -> Source:
    """Returns a snapshot of the file at `path`, and of the modules beside it that it imports."""
    root, module = path.parent, path.stem
    while (root / "__init__.py").is_file() and root.name.isidentifier():  # so that relative imports work
        root, module = root.parent, f"{root.name}.{module}"
    if module in sys.stdlib_module_names or not all(part.isidentifier() for part in module.split(".")):
        module = "raydp_workload"
    main = _read(path)
    imports = list(_imports(main))
    files = local_modules(path.parent, imports) | local_modules(root, [module, *imports]) | {module: main}
    return _snapshot(module, function, path.parent, files)


def _snapshot(module: str, function: str, folder: Path, files: dict[str, SourceFile]) -> Source:
    """Returns the source that consists of `files`, after checking that `module` may have the function."""
    if module not in files:
        raise InputError(f"there is no module {module} in {folder}.")
    digest = digest_of(f"{name}\n{files[name].text}" for name in sorted(files))
    others = (file for name, file in files.items() if name != module)
    is_imported = any(name.partition(".")[0] == module for file in others for name in _imports(file, strict=False))
    shared = is_imported or any("." in name and name.partition(".")[0] == module.partition(".")[0] for name in files)
    source = Source(
        module=module, function=function, digest=digest, shares_digest=shared, folder=str(folder), files=files
    )
    if function not in files[module].text and "import *" not in files[module].text:
        raise InputError(f"{module} has no function {function}. {did_you_mean(function, _definitions(source))}")
    return source


def installed_source(module: str, function: str) -> Source:
    """Returns the source of an installed module. It is hashed but not sent, so every node must have it."""
    spec = importlib.util.find_spec(module.partition(".")[0])
    if spec is None:
        raise InputError(f"the module {module} is neither installed nor beside the job file.")
    paths = [path for root in spec.submodule_search_locations or () for path in sorted(Path(root).rglob("*.py"))]
    paths = paths or [Path(spec.origin or "")]
    digest = digest_of(repr(path.read_bytes()) for path in paths if path.is_file())
    return Source(module=module, function=function, digest=digest, shares_digest=True)


def local_modules(root: Path, imports: Iterable[str]) -> dict[str, SourceFile]:
    """Returns the modules under `root` that `imports` lead to, directly or not. A package is taken whole."""
    files: dict[str, SourceFile] = {}
    pending, seen, size = list(imports), set(sys.stdlib_module_names) | {"raydp"}, 0
    while pending:
        top = pending.pop().partition(".")[0]
        if top in seen:
            continue
        seen.add(top)
        for path in _module_paths(root, top):
            parts = path.relative_to(root).with_suffix("").parts
            file = files[".".join(parts[:-1] if parts[-1] == "__init__" else parts)] = _read(path)
            pending += _imports(file, strict=path.parent == root)
            if (size := size + len(file.text)) > MAX_SHIPPED_BYTES:
                raise InputError(f"imports over {MAX_SHIPPED_BYTES >> 20} MiB of code. Install {top} on the nodes.")
    return files


def _module_paths(root: Path, name: str) -> list[Path]:
    """Returns the files of the module or package `name` under `root`."""
    is_package = (root / name / "__init__.py").is_file()
    if not is_package and (root / f"{name}.py").is_file():
        return [root / f"{name}.py"]
    if not is_package and (root / name).is_dir():
        installed = importlib.util.find_spec(name) if name not in sys.modules else None
        if installed and installed.origin:  # Python prefers it to a folder that has no __init__.py
            return []
    paths = sorted((root / name).rglob("*.py"))
    return [path for path in paths if all(part.isidentifier() for part in path.relative_to(root).parts[:-1])]


def _read(path: Path) -> SourceFile:
    try:
        with tokenize.open(path) as file:
            return SourceFile(path=str(path), text=file.read())
    except (OSError, SyntaxError, UnicodeDecodeError) as error:
        raise InputError(f"{path} cannot be read: {error}.") from None


def _imports(file: SourceFile, strict: bool = True) -> Iterator[str]:
    """Yields the absolute imports in a file. A syntax error is reported only if `strict`."""
    try:
        tree = ast.parse(file.text, file.path)
    except (SyntaxError, ValueError) as raised:  # before Python 3.11.4, a null byte gives the latter
        if strict:
            error = raised if isinstance(raised, SyntaxError) else SyntaxError(str(raised))
            place = f"{file.path}:{error.lineno}" if error.lineno else file.path
            raise InputError(f"{place}: {error.msg}\n    {(error.text or '').strip()}".rstrip()) from None
        return
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom) and node.module and not node.level:
            yield node.module


def argument_error(source: Source, arguments: Mapping[str, object]) -> SettingError | None:
    """Returns what is wrong with `arguments` for the workload's function, as far as its `def` shows."""
    definition = _definitions(source).get(source.function)
    if definition is None or definition.decorator_list:
        return None
    signature, function = definition.args, source.function
    defaults = dict(zip(reversed([each.arg for each in signature.args]), reversed(signature.defaults), strict=False))
    defaults |= {each.arg: node for each, node in zip(signature.kwonlyargs, signature.kw_defaults, strict=True) if node}
    accepted = {each.arg for each in (*signature.args, *signature.kwonlyargs)}
    for name in sorted(defaults.keys() & arguments.keys()):
        is_flag = isinstance(getattr(defaults[name], "value", None), bool)
        if is_flag and isinstance(arguments[name], str):  # any text would count as true
            return SettingError(f"args.{name}", f"{arguments[name]!r} should be true or false.")
    if not signature.kwarg and (unknown := arguments.keys() - accepted):
        if (name := min(unknown)) == "data":
            return SettingError("data", f"{function}() has no `data` argument to receive it.")
        advice = did_you_mean(name, accepted - {"data"})
        return SettingError(f"args.{name}", f"{function}() has no such argument. {advice}")
    if name := min(accepted - defaults.keys() - arguments.keys(), default=""):
        return SettingError("args", f"{function}() needs {name}. Set {'data' if name == 'data' else f'args.{name}'}.")
    return None


def _definitions(source: Source) -> dict[str, ast.FunctionDef]:
    """Returns the functions that the workload's module defines. An installed package's are not read."""
    file = source.files.get(source.module)
    if source.module.startswith(f"{__package__}.") and source.digest in _BUILT_IN_DIGESTS.values():
        file = _read(Path(__file__).with_name(f"{source.module.rpartition('.')[2]}.py"))
    return {node.name: node for node in ast.parse(file.text if file else "").body if isinstance(node, ast.FunctionDef)}


def digest_of(texts: Iterable[str]) -> str:
    """Returns a short hash of the texts."""
    return hashlib.sha256("".join(texts).encode()).hexdigest()[:16]
