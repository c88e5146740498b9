"""The copy of a script's folder in which one trial runs on one node."""

import contextlib
import itertools
import os
import shutil
from pathlib import Path

from raydp.core.spec import ScriptFolder

MAX_COPIED_BYTES = 100 * 2**20  # of the ignored files; those beyond it are linked to, as folders are
MAX_WATCHED = 200  # entries below each link
_UNPACKED_AT = 946_684_800  # the year 2000, which shows that a file has not been written to, and fits in a zip file


class WorkingCopy:
    """Makes the copy at `path`. What the snapshot has left out is taken from this node, if it has the same folder."""

    def __init__(self, folder: ScriptFolder, path: Path) -> None:
        self._path, self._root = path, Path(folder.root)
        self._files, self._links = list[Path](), list[Path]()
        for name in (folder.start, *folder.folders):
            (path / name).mkdir(parents=True, exist_ok=True)
        for name, (content, executable) in folder.files.items():
            self._new(name).write_bytes(content)
            self._seal(path / name, 0o700 if executable else 0o600)
        room = MAX_COPIED_BYTES
        for name in (name for name in folder.ignored if os.path.exists(self._root / name)):
            original = self._root / name
            if original.is_file() and os.access(original, os.R_OK) and (size := original.stat().st_size) <= room:
                room -= size  # through a link, a trial would overwrite the user's own `best.pt`
                self._seal(Path(shutil.copy(original, self._new(name))), original.stat().st_mode & 0o700)
            else:
                self._link(name)
        self._shared = {str(link.relative_to(path)): self._state(link) for link in self._links}
        for name in (name for name in folder.beside if os.path.exists(self._root / name)):
            self._link(name)

    def changed_originals(self) -> list[str]:
        """Returns the ignored files and folders that have been written to through their links."""
        return [
            str(self._root / name) for name, state in self._shared.items() if self._state(self._root / name) != state
        ]

    def keep_only_what_was_written(self) -> None:
        """Removes all that this class has made and the script has not changed, and any folder that is then empty."""
        for link in filter(Path.is_symlink, self._links):
            link.unlink()
        for cache in list(self._path.rglob("__pycache__")):
            shutil.rmtree(cache, ignore_errors=True)
        for file in self._files:
            with contextlib.suppress(OSError):
                if not file.is_symlink() and file.stat().st_mtime == _UNPACKED_AT:
                    file.unlink()
        for parent, _, _ in os.walk(self._path, topdown=False):
            with contextlib.suppress(OSError):
                Path(parent).rmdir()

    def _new(self, name: str) -> Path:
        (self._path / name).parent.mkdir(parents=True, exist_ok=True)
        return self._path / name

    def _seal(self, file: Path, mode: int) -> None:
        file.chmod(mode)
        os.utime(file, (_UNPACKED_AT, _UNPACKED_AT))
        self._files.append(file)

    def _link(self, name: str) -> None:
        self._new(name).symlink_to(self._root / name)
        self._links.append(self._path / name)

    @staticmethod
    def _state(path: Path) -> list[int]:
        """Returns the times at which a file, or a folder and its first entries, were last changed."""
        with contextlib.suppress(OSError):
            entries = itertools.islice(path.iterdir(), MAX_WATCHED) if path.is_dir() else ()
            return [each.stat().st_mtime_ns for each in (path, *entries)]
        return []
