"""The published data sets: finding their files, checking them, and keeping one decoded copy per node."""

import gzip
import hashlib
import http.client
import io
import json
import pickle
import sys
import tarfile
import urllib.request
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

CACHE_FORMAT = 1
PREFIXES = ("/usr", sys.prefix)  # `make` unpacks Debian's package into the environment, which needs no root
Arrays = tuple[NDArray[Any], ...]  # training images and labels, then test images and labels
_ARRAY_FILES = ("train-images.npy", "train-labels.npy", "test-images.npy", "test-labels.npy")
_UNREADABLE = (OSError, EOFError, zlib.error, tarfile.TarError, http.client.HTTPException)


@dataclass(frozen=True)
class Archive:
    name: str
    checksums: dict[str, str]  # MD5 of each file once unpacked, as different packers give different bytes
    decode: Callable[[list[bytes]], Arrays]
    url: str
    downloads: tuple[str, ...]
    packaged: bool = False  # by Debian


def _decode_idx(files: list[bytes]) -> Arrays:
    images = [np.frombuffer(file, np.uint8, offset=16).reshape(-1, 1, 28, 28) for file in files[0::2]]
    labels = [np.frombuffer(file, np.uint8, offset=8).astype(np.int64) for file in files[1::2]]
    return images[0], labels[0], images[1], labels[1]


def _decode_cifar(files: list[bytes]) -> Arrays:
    batches = [pickle.loads(file, encoding="latin1") for file in files]  # only files whose checksum matched
    images = [batch["data"].reshape(-1, 3, 32, 32) for batch in batches]
    labels = [np.array(batch["labels"], np.int64) for batch in batches]
    return np.concatenate(images[:-1]), np.concatenate(labels[:-1]), images[-1], labels[-1]


def _idx_archive(name: str, url: str, checksums: tuple[str, ...], packaged: bool = False) -> Archive:
    files = [f"{split}-{kind}-ubyte" for split in ("train", "t10k") for kind in ("images-idx3", "labels-idx1")]
    downloads = tuple(f"{file}.gz" for file in files)
    return Archive(
        name=name,
        checksums=dict(zip(files, checksums, strict=True)),
        decode=_decode_idx,
        url=url,
        downloads=downloads,
        packaged=packaged,
    )


FASHION_MNIST = _idx_archive(
    "fashion-mnist",
    "http://fashion-mnist.s3-website.eu-central-1.amazonaws.com/",
    (
        "f4a8712d7a061bf5bd6d2ca38dc4d50a",
        "9018921c3c673c538a1fc5bad174d6f9",
        "8181f5470baa50b63fa0f6fddb340f0a",
        "15d484375f8d13e6eb1aabb0c3f46965",
    ),
    packaged=True,
)
MNIST = _idx_archive(
    "mnist",
    "https://ossci-datasets.s3.amazonaws.com/mnist/",
    (
        "6bbc9ace898e44ae57da46a324031adb",
        "a25bea736e30d166cdddb491f175f624",
        "2646ac647ad5339dbf082846283269ea",
        "27ae3e4e09519cfbb04c329615203637",
    ),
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
    """The data set, from `folder` if one is named; else from the cache, the system's package or its publisher.

    The arrays map the cache's files, so all replicas on a node share one copy in memory.
    """
    named = _checked(archive, _folder_files(archive, folder), str(folder)) if folder else None
    cache = home() / "data" / archive.name
    cache.mkdir(parents=True, exist_ok=True)
    with FileLock(cache / "lock"):
        if not _is_whole(cache):
            _write_cache(cache, archive.decode(named or _fetch(archive)))
    return tuple(np.load(cache / name, mmap_mode="c") for name in _ARRAY_FILES)


def recognise(folder: Path) -> Archive | None:
    """Which published data set `folder` holds, judged by any one file that is whole."""
    present = [archive for archive in ARCHIVES.values() if any(_paths(archive, folder))]
    for archive in present:
        try:
            if any(archive.checksums.get(name) == _md5(content) for name, content in _folder_files(archive, folder)):
                return archive
        except _UNREADABLE as error:
            raise InputError(f"data: {folder}: {error}.") from None
    if present:
        names = " or ".join(archive.name for archive in present)
        raise InputError(f"data: the files in {folder} are named like {names}, but none has its checksum.")
    return None


def is_on_node(archive: Archive) -> bool:
    return _package_folder(archive) is not None or _is_whole(home() / "data" / archive.name)


def _package_folder(archive: Archive) -> Path | None:
    folders = (Path(prefix, "share/datasets", archive.name) for prefix in PREFIXES)
    return next((folder for folder in folders if any(_paths(archive, folder))), None)


def _fetch(archive: Archive) -> list[bytes]:
    if folder := _package_folder(archive):
        return _checked(archive, _folder_files(archive, folder), str(folder))
    try:
        return _checked(archive, _downloaded_files(archive), archive.url)
    except InputError as error:
        package = " install Debian's dataset-fashion-mnist, or" if archive.packaged else ""
        raise InputError(
            f"{error} {archive.name} is not on this node and could not be downloaded:{package} "
            f"put {', '.join(archive.downloads)} in a folder and set data to it."
        ) from None


def _paths(archive: Archive, folder: Path) -> Iterator[Path]:
    for place in (folder, folder / "raw", folder / "cifar-10-batches-py"):  # the last two as torchvision has them
        yield from (place / name for name in (*archive.checksums, *archive.downloads) if (place / name).is_file())


def _folder_files(archive: Archive, folder: Path) -> Iterator[tuple[str, bytes]]:
    for path in _paths(archive, folder):
        yield from _unpacked(path.name, path.read_bytes())


def _downloaded_files(archive: Archive) -> Iterator[tuple[str, bytes]]:
    for name in archive.downloads:
        with urllib.request.urlopen(archive.url + name, timeout=60) as response:
            yield from _unpacked(name, response.read())


def _unpacked(name: str, content: bytes) -> Iterator[tuple[str, bytes]]:
    try:
        if name.endswith(".tar.gz"):
            with tarfile.open(fileobj=io.BytesIO(content)) as tar:
                for member in tar:
                    if member.isfile() and (file := tar.extractfile(member)):
                        yield Path(member.name).name, file.read()
        else:
            yield name.removesuffix(".gz"), gzip.decompress(content) if name.endswith(".gz") else content
    except _UNREADABLE as error:
        raise OSError(f"{name} is damaged or incomplete ({error})") from None


def _checked(archive: Archive, files: Iterator[tuple[str, bytes]], place: str) -> list[bytes]:
    found: dict[str, bytes] = {}
    try:
        for name, content in files:
            if name in archive.checksums and name not in found:
                if _md5(content) != archive.checksums[name]:
                    raise InputError(f"data: {name} from {place} does not have {archive.name}'s checksum.")
                found[name] = content
    except _UNREADABLE as error:
        raise InputError(f"data: {place}: {error}.") from None
    if missing := [name for name in archive.checksums if name not in found]:
        raise InputError(f"data: {place} lacks {', '.join(missing)}.")
    return [found[name] for name in archive.checksums]


def _md5(content: bytes) -> str:
    return hashlib.md5(content, usedforsecurity=False).hexdigest()


def _manifest(cache: Path) -> dict[str, Any]:
    return {"format": CACHE_FORMAT, "md5": [_md5((cache / name).read_bytes()) for name in _ARRAY_FILES]}


def _is_whole(cache: Path) -> bool:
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
