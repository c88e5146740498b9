"""Where raydp keeps its files, and how it writes them."""

import os
import tempfile
from pathlib import Path


def home() -> Path:
    """Returns `RAYDP_HOME`, the folder for raydp's files.

    The default is not the working directory, because `ray job submit` runs in one that it later deletes.
    """
    return Path(os.environ.get("RAYDP_HOME") or "~/raydp_results").expanduser().absolute()


def write_atomically(path: Path, content: bytes, *, durable: bool = False) -> None:
    """Writes a file so that readers see all of it or none of it. With `durable`, that holds after a power cut too."""
    path.parent.mkdir(parents=True, exist_ok=True)
    descriptor, partial = tempfile.mkstemp(dir=path.parent, prefix=".partial-")
    try:
        with os.fdopen(descriptor, "wb") as file:
            file.write(content)
            if durable:
                file.flush()
                os.fsync(descriptor)
        Path(partial).chmod(0o644)
        Path(partial).replace(path)
    finally:
        Path(partial).unlink(missing_ok=True)
