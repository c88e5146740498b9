"""Where raydp keeps its files, and how it writes them."""

import os
import tempfile
from pathlib import Path


def home() -> Path:
    """Never the working directory, which under `ray job submit` is a disposable cache."""
    return Path(os.environ.get("RAYDP_HOME") or "~/raydp_results").expanduser().absolute()


def write_atomically(path: Path, content: bytes, *, durable: bool = False) -> None:
    """Readers see the whole file or none. `durable` extends that to a power cut."""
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
