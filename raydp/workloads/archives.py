"""Finds, downloads and checks the published data sets, and keeps one decoded copy of each on every node."""

import contextlib
import gzip
import hashlib
import io
import json
import pickle
import sys
import tarfile
import time
import zlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from filelock import FileLock
from numpy.typing import NDArray

from raydp.core.errors import InputError
from raydp.core.home import home, write_atomically
from raydp.workloads.download import TIMEOUT_SECONDS, download

CACHE_FORMAT = 1
_DOWNLOADS = "downloads"
PREFIXES = ("/usr", sys.prefix)  # `make` unpacks Debian's package into the environment, which needs no root
Arrays = tuple[NDArray[Any], ...]  # training images and labels, then test images and labels
_ARRAY_FILES = ("train-images.npy", "train-labels.npy", "test-images.npy", "test-labels.npy")
_IDX_KINDS = ("images-idx3", "labels-idx1")
_IDX_DOWNLOADS = tuple(f"{split}-{kind}-ubyte.gz" for split in ("train", "t10k") for kind in _IDX_KINDS)


@dataclass(frozen=True)
class Archive:
    """A published data set: where to download it, how to check it, and how to decode it."""

    name: str
    checksums: dict[str, str]  # the MD5 of each unpacked file, as the packed bytes depend on who packed them
    decode: Callable[[list[bytes]], Arrays]
    url: str
    downloads: tuple[str, ...]  # the names of the files at `url`


def _decode_idx(files: list[bytes]) -> Arrays:
    images = [np.frombuffer(file, np.uint8, offset=16).reshape(-1, 1, 28, 28) for file in files[0::2]]
    labels = [np.frombuffer(file, np.uint8, offset=8).astype(np.int64) for file in files[1::2]]
    return images[0], labels[0], images[1], labels[1]


def _decode_cifar(files: list[bytes]) -> Arrays:
    batches = [pickle.loads(file, encoding="latin1") for file in files]  # safe, as their checksums matched
    images = [batch["data"].reshape(-1, 3, 32, 32) for batch in batches]
    labels = [np.array(batch["labels"], np.int64) for batch in batches]
    return np.concatenate(images[:-1]), np.concatenate(labels[:-1]), images[-1], labels[-1]


FASHION_MNIST = Archive(
    name="fashion-mnist",
    checksums={
        "train-images-idx3-ubyte": "f4a8712d7a061bf5bd6d2ca38dc4d50a",
        "train-labels-idx1-ubyte": "9018921c3c673c538a1fc5bad174d6f9",
        "t10k-images-idx3-ubyte": "8181f5470baa50b63fa0f6fddb340f0a",
        "t10k-labels-idx1-ubyte": "15d484375f8d13e6eb1aabb0c3f46965",
    },
    decode=_decode_idx,
    url="http://fashion-mnist.s3-website.eu-central-1.amazonaws.com/",
    downloads=_IDX_DOWNLOADS,
)
MNIST = Archive(
    name="mnist",
    checksums={
        "train-images-idx3-ubyte": "6bbc9ace898e44ae57da46a324031adb",
        "train-labels-idx1-ubyte": "a25bea736e30d166cdddb491f175f624",
        "t10k-images-idx3-ubyte": "2646ac647ad5339dbf082846283269ea",
        "t10k-labels-idx1-ubyte": "27ae3e4e09519cfbb04c329615203637",
    },
    decode=_decode_idx,
    url="https://ossci-datasets.s3.amazonaws.com/mnist/",
    downloads=_IDX_DOWNLOADS,
)
CIFAR10 = Archive(
    name="cifar10",
    checksums={
        "data_batch_1": "c99cafc152244af753f735de768cd75f",
        "data_batch_2": "d4bba439e000b95fd0a9bffe97cbabec",
        "data_batch_3": "54ebc095f3ab1f0389bbae665268c751",
        "data_batch_4": "634d18415352ddfa80567beed471001a",
        "data_batch_5": "482c414d41f54cd18b22e5b47cb7c3cb",
        "test_batch": "40351d587109b95175f43aff81a1287e",
    },
    decode=_decode_cifar,
    url="https://www.cs.toronto.edu/~kriz/",
    downloads=("cifar-10-python.tar.gz",),
)
ARCHIVES = {archive.name: archive for archive in (FASHION_MNIST, MNIST, CIFAR10)}


def load_archive(archive: Archive, folder: Path | None = None) -> Arrays:
    """Returns the data set in `folder`, or else that in the cache, in Debian's package, or at its publisher.

    The arrays are memory-mapped from the cache, so all replicas on a node use one copy in memory.
    """
    files = _read_checked(archive, folder) if folder else None
    cache = home() / "data" / archive.name
    cache.mkdir(parents=True, exist_ok=True)
    with FileLock(cache / "lock"):
        if not _is_intact(cache):
            _write_cache(cache, archive.decode(files or _fetch(archive)))
    return tuple(np.load(cache / name, mmap_mode="c") for name in _ARRAY_FILES)


def recognise(folder: Path) -> Archive | None:
    """Returns the published data set that is in `folder`, if any. One file with the right checksum is enough."""
    candidates = [archive for archive in ARCHIVES.values() if any(_paths(archive, folder))]
    for archive in candidates:
        if any(archive.checksums.get(name) == _md5(content) for name, content in _unpack(archive, folder, folder)):
            return archive
    if candidates:
        names = " or ".join(archive.name for archive in candidates)
        raise InputError(f"data: the files in {folder} are named like {names}, but none has its checksum.")
    return None


def is_on_node(archive: Archive) -> bool:
    """Returns whether this node can load the data set without downloading it."""
    return _package_folder(archive) is not None or _is_intact(home() / "data" / archive.name)


def is_downloading() -> bool:
    """Returns whether a process of this node has lately got more of a data set that it downloads, or the last of it."""
    with contextlib.suppress(OSError):  # one has just been completed
        folders = list((home() / "data").glob(f"*/{_DOWNLOADS}"))
        files = [*folders, *(path for folder in folders for path in folder.iterdir())]
        return any(time.time() - path.stat().st_mtime < 2 * TIMEOUT_SECONDS for path in files)
    return True


def _package_folder(archive: Archive) -> Path | None:
    folders = (Path(prefix, "share/datasets", archive.name) for prefix in PREFIXES)
    return next((folder for folder in folders if any(_paths(archive, folder))), None)


def _fetch(archive: Archive) -> list[bytes]:
    """Returns the data set's files from Debian's package, or else downloads them."""
    if package := _package_folder(archive):
        return _read_checked(archive, package)
    folder = home() / "data" / archive.name / _DOWNLOADS
    try:
        folder.mkdir(exist_ok=True)
        for name in archive.downloads:
            download(archive.url + name, folder / name)
        try:
            return _read_checked(archive, folder, origin=archive.url)
        finally:  # the cache takes their place, and damaged ones are no use to the next try
            for name in archive.downloads:
                (folder / name).unlink()
    except (InputError, OSError) as error:
        problem = error if isinstance(error, InputError) else f"data: {archive.url}: {error}."
        install = " install Debian's dataset-fashion-mnist, or" if archive is FASHION_MNIST else ""
        advice = f"{install} put {', '.join(archive.downloads)} in a folder and set data to it."
        raise InputError(f"{problem} {archive.name} is not on this node and could not be downloaded:{advice}") from None


def _paths(archive: Archive, folder: Path) -> Iterator[Path]:
    """Yields the data set's files, packed or not, that are in `folder` or in the subfolders that torchvision makes."""
    for place in (folder, folder / "raw", folder / "cifar-10-batches-py"):
        yield from (place / name for name in (*archive.checksums, *archive.downloads) if (place / name).is_file())


def _unpack(archive: Archive, folder: Path, origin: Path | str) -> Iterator[tuple[str, bytes]]:
    """Yields the name and the content of each file, unpacked in memory because the folder may be read-only."""
    for path in _paths(archive, folder):
        try:
            if path.name.endswith(".tar.gz"):
                with tarfile.open(path) as tar:
                    for member in tar:
                        if member.isfile() and (file := tar.extractfile(member)):
                            yield Path(member.name).name, file.read()
            else:
                yield path.stem, gzip.decompress(path.read_bytes()) if path.suffix == ".gz" else path.read_bytes()
        except (OSError, EOFError, zlib.error, tarfile.TarError) as error:
            raise InputError(f"data: {origin}: {path.name} is unreadable, damaged or incomplete ({error}).") from None


def _read_checked(archive: Archive, folder: Path, origin: str | None = None) -> list[bytes]:
    """Returns the files in the order of `archive.checksums`. Errors name `origin`, if the files came from there."""
    found: dict[str, bytes] = {}
    for name, content in _unpack(archive, folder, origin or folder):
        if name in archive.checksums and name not in found:
            if _md5(content) != archive.checksums[name]:
                raise InputError(f"data: {name} from {origin or folder} does not have {archive.name}'s checksum.")
            found[name] = content
    if missing := [name for name in archive.checksums if name not in found]:
        raise InputError(f"data: {origin or folder} lacks {', '.join(missing)}.")
    return [found[name] for name in archive.checksums]


def _md5(content: bytes) -> str:
    return hashlib.md5(content, usedforsecurity=False).hexdigest()


def _manifest(cache: Path) -> dict[str, Any]:
    return {"format": CACHE_FORMAT, "md5": [_md5((cache / name).read_bytes()) for name in _ARRAY_FILES]}


def _is_intact(cache: Path) -> bool:
    try:
        return bool(json.loads((cache / "manifest.json").read_bytes()) == _manifest(cache))
    except (OSError, ValueError):
        return False


def _write_cache(cache: Path, arrays: Arrays) -> None:
    for name, array in zip(_ARRAY_FILES, arrays, strict=True):
        content = io.BytesIO()
        np.save(content, array)
        write_atomically(cache / name, content.getvalue())
    write_atomically(cache / "manifest.json", json.dumps(_manifest(cache)).encode())
