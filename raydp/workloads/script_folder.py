"""Takes a snapshot of a script's folder for the nodes, without running the script or importing torch."""

import contextlib
import hashlib
import importlib.util
import os
import shlex
from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Literal

from pathspec import GitIgnoreSpec

from raydp.core.errors import InputError
from raydp.core.home import home
from raydp.core.spec import ScriptFolder

MAX_BYTES = 100 * 2**20
MAX_FILES = 10_000
MAX_LINKS = 1000  # for each folder that is not sent
MAX_NAMED_BYTES = 2**20  # of a file outside the folder that the command names; a larger one is data, and no config
_LEFT_OUT = GitIgnoreSpec.from_lines(  # a copy has no trace of these, so a trial never writes to the originals
    ["__pycache__", "mlruns", "*.log", "nohup.out", "slurm-*.out", ".ipynb_checkpoints", ".*.sw?", "*~"]
)

_Kind = Literal["file", "folder", "ignored"]
_Rules = Sequence[tuple[Path, GitIgnoreSpec]]  # of each .gitignore that applies, with its folder; the nearest is last


def snapshot(command: str, start: Path) -> ScriptFolder:
    """Returns the files that the command needs when it starts in the folder `start`.

    That is all of `start` if the script is inside it. Otherwise it is the script's own folder, and the files that the
    command names.
    """
    words, start = shlex.split(command), start.resolve()
    script = _find_script(words, start)
    sent = start if script is None or script.is_relative_to(start) else script.parent
    root = Path(os.path.commonpath([start, sent])).parent  # one folder higher, for the scripts that read `../data`
    found: dict[_Kind, set[Path]] = {"file": {script} if script else set(), "folder": set(), "ignored": set()}
    files, sizes = found["file"], Counter[str]()
    for path, kind in _walk(sent, _inherited_rules(sent)):
        found[kind].add(path)
        sizes[path.relative_to(sent).parts[0]] += path.stat().st_size if kind == "file" else 0
        if sizes.total() > MAX_BYTES or len(files) > MAX_FILES:
            raise _too_large(sent, sizes, Counter(each.relative_to(sent).parts[0] for each in files))
    named = (Path(os.path.normpath(start / word.rpartition("=")[2])) for word in words[1:])
    near = (path for path in named if path.is_relative_to(start.parent) and not path.is_relative_to(sent))
    files |= {path for path in near if os.path.isfile(path) and path.stat().st_size <= MAX_NAMED_BYTES}
    real_folders = {start, *start.parents, *(parent for path in files for parent in path.parents)}
    around = (each for each in real_folders if each.is_relative_to(root) and not each.is_relative_to(sent))
    beside = {path for folder in around for path in _entries(folder)[:MAX_LINKS]}

    def names(paths: set[Path]) -> tuple[str, ...]:
        return tuple(sorted(str(path.relative_to(root)) for path in paths - files - real_folders))

    try:
        contents = {
            str(path.relative_to(root)): (path.read_bytes(), os.access(path, os.X_OK)) for path in sorted(files)
        }
    except OSError as error:
        raise InputError(f"{error.filename} cannot be read: {error.strerror}. List it in .gitignore.") from None
    return ScriptFolder(
        root=str(root),
        start=str(start.relative_to(root)),
        script=os.path.relpath(script, start) if script else None,
        files=contents,
        folders=names(found["folder"]),
        ignored=names(found["ignored"]),
        beside=names(beside),
    )


def digest_of(folder: ScriptFolder, job_file: Path | None) -> str:
    """Returns a hash that changes with the files, but not with where they are, nor with the job's own file."""
    start, hashed = Path(folder.root, folder.start), hashlib.sha256()
    for name, (content, _) in folder.files.items():
        path = Path(folder.root, name)
        if not (job_file and path == job_file.parent.resolve() / job_file.name):
            hashed.update(os.fsencode(os.path.relpath(path, start)) + hashlib.sha256(content).digest())
    return hashed.hexdigest()[:16]


def _find_script(words: list[str], start: Path) -> Path | None:
    """Returns the script's file, or None for a module. It raises `InputError` if there is no such thing."""
    if words[0] == "-m":
        top = words[1].partition(".")[0]
        if not ((start / top).is_dir() or (start / f"{top}.py").is_file() or importlib.util.find_spec(top)):
            raise InputError(f"the module {top} is neither installed nor in {start}.")
        return None
    path = start / os.path.expanduser(words[0])
    if not os.path.isfile(path):
        raise InputError(f"{path} does not exist. The path starts from the job file's folder, or else from this one.")
    return path.parent.resolve() / path.name


def _entries(folder: Path) -> list[Path]:
    try:
        return sorted(path for path in folder.iterdir() if not _LEFT_OUT.match_file(path.name))
    except OSError:
        return []


def _walk(folder: Path, rules: _Rules) -> Iterator[tuple[Path, _Kind]]:
    """Yields each entry below `folder` with what becomes of it. It follows no link to a folder."""
    rules = [*rules, *_rules_of(folder)]
    for path in (path for path in _entries(folder) if not _is_own_output(path)):
        is_folder = os.path.isdir(path)
        is_apart = is_folder and (path.is_symlink() or os.path.exists(path / "pyvenv.cfg") or path == home().resolve())
        if path.name == ".git" or is_apart or _is_ignored(path, is_folder, rules):
            yield path, "ignored"
        elif is_folder:
            yield path, "folder"
            yield from _walk(path, rules)
        elif os.path.isfile(path):
            yield path, "file"


def _rules_of(folder: Path) -> _Rules:
    if not os.path.isfile(path := folder / ".gitignore"):
        return []
    try:
        return [(folder, GitIgnoreSpec.from_lines(path.read_text("utf-8-sig", "surrogateescape").splitlines()))]
    except (OSError, ValueError) as error:
        raise InputError(f"{path} cannot be read: {error}.") from None


def _inherited_rules(folder: Path) -> _Rules:
    """Returns the rules of the folders above, up to the top of the repository, unless they ignore this one whole."""
    top = next((each for each in (folder, *folder.parents) if os.path.exists(each / ".git")), folder)
    rules = [rule for each in reversed(folder.parents) if each.is_relative_to(top) for rule in _rules_of(each)]
    return [] if _is_ignored(folder, True, rules) else rules


def _is_ignored(path: Path, is_folder: bool, rules: _Rules) -> bool:
    suffix = "/" if is_folder else ""
    verdicts = (spec.check_file(f"{path.relative_to(base)}{suffix}").include for base, spec in reversed(rules))
    return next((verdict for verdict in verdicts if verdict is not None), False)


def _is_own_output(path: Path) -> bool:
    """Returns whether this command's own output is redirected to `path`."""
    with contextlib.suppress(OSError):
        return any(os.path.samestat(path.stat(), os.fstat(descriptor)) for descriptor in (1, 2))
    return False


def _too_large(folder: Path, sizes: Counter[str], counts: Counter[str]) -> InputError:
    largest, _ = (sizes if sizes.total() > MAX_BYTES else counts).most_common(1)[0]
    return InputError(
        f"{folder} goes to the nodes, and has more than {MAX_BYTES >> 20} MiB or {MAX_FILES:,} files, much of it in "
        f"{largest}. List data and checkpoints in .gitignore. The script still finds them on the nodes that have them."
    )
