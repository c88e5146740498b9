import contextlib
import dataclasses
import functools
import gzip
import hashlib
import http.server
import io
import pickle
import re
import tarfile
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from PIL import Image

import raydp
from raydp.core.errors import InputError
from raydp.core.resources import ResourceRequest
from raydp.driver.resolved_job import resolve_job
from raydp.driver.resolver import resolve_trial
from raydp.job.job import as_spec
from raydp.workloads import archives, download
from raydp.workloads.images import crop_and_flip, load_images
from raydp.workloads.lenet import lenet, lenet_model
from raydp.workloads.resnet import resnet18, resnet50


def test_fashion_mnist_is_the_real_one():
    images = load_images("fashion-mnist")
    pixels, labels = images.train.tensors
    assert (pixels.shape, pixels.dtype, len(images.test)) == ((60_000, 1, 28, 28), torch.uint8, 10_000)
    assert labels[:5].tolist() == [9, 0, 0, 3, 0] and labels.bincount().tolist() == [6000] * 10
    assert pixels[:6000].float().mean() / 255 == pytest.approx(0.286, abs=0.003)


def test_the_models():
    model = lenet_model()
    assert sum(parameter.numel() for parameter in model.parameters()) == 129_068
    assert model[7].weight.std().item() == pytest.approx(0.01, rel=0.02) and not model[7].bias.any()
    assert lenet_model((3, 32, 32))(torch.zeros(2, 3, 32, 32)).shape == (2, 10)
    small = resnet18().model()
    assert small.maxpool(small.conv1(torch.zeros(1, 1, 28, 28))).shape == (1, 64, 28, 28)
    large = resnet50()
    assert sum(parameter.numel() for parameter in large.model().parameters()) == 25_557_032
    assert (len(large.train), large.train[10**6][0].shape) == (1_281_167, (3, 224, 224))


@pytest.fixture
def published(tmp_path, monkeypatch):
    """A small data set in MNIST's format, on a local server that counts its requests."""
    monkeypatch.setenv("RAYDP_HOME", str(tmp_path / "home"))
    folder = tmp_path / "site"
    folder.mkdir()
    contents = [bytes(16) + bytes(range(196)) * 12, bytes(8) + b"\1\2\3", bytes(16) + bytes(784), bytes(8) + b"\7"]
    for name, content in zip(archives.MNIST.downloads, contents, strict=True):
        (folder / name).write_bytes(gzip.compress(content))
    requests = []

    class Handler(http.server.SimpleHTTPRequestHandler):
        def log_message(self, *_):
            requests.append(self.path)

    server = http.server.ThreadingHTTPServer(("127.0.0.1", 0), functools.partial(Handler, directory=folder))
    threading.Thread(target=server.serve_forever, args=[0.01]).start()
    checksums = dict(zip(archives.MNIST.checksums, (hashlib.md5(each).hexdigest() for each in contents), strict=True))
    archive = dataclasses.replace(archives.MNIST, checksums=checksums, url=f"http://127.0.0.1:{server.server_port}/")
    monkeypatch.setitem(archives.ARCHIVES, "mnist", archive)
    yield folder, requests
    server.shutdown()


def test_four_replicas_download_once(published):
    with ThreadPoolExecutor(4) as threads:
        loaded = list(threads.map(load_images, ["mnist"] * 4))
    assert len(published[1]) == 4 and all(each.train.tensors[1].tolist() == [1, 2, 3] for each in loaded)


def test_half_a_download_is_not_kept(published):
    path = published[0] / archives.MNIST.downloads[0]
    whole = path.read_bytes()
    path.write_bytes(whole[:-20])
    with pytest.raises(InputError, match=r"damaged or incomplete.*could not be downloaded"):
        load_images("mnist")
    path.write_bytes(whole)
    assert len(load_images("mnist").train) == 3


PIECE = 2**16


@contextlib.contextmanager
def flaky(folder, piece, has_ranges=True, pause=0):
    """Serves MNIST from a server that drops each connection after `piece[0]` bytes. It yields the offsets asked for."""
    offsets = []

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            offsets.append(int(re.search(r"\d+", self.headers["Range"] or "0")[0]))
            padded = (folder / self.path[1:]).read_bytes().ljust(3 * PIECE, b"\0")  # gzip ignores the zeros
            rest = padded[offsets[-1] * has_ranges :]
            self.send_response(206 if has_ranges else 200)
            self.send_header("Content-Length", str(len(rest)))
            self.end_headers()
            time.sleep(pause)
            self.wfile.write(rest[: piece[0]])

        def log_message(self, *_):
            pass

    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        url = f"http://127.0.0.1:{server.server_port}/"
        archives.ARCHIVES["mnist"] = dataclasses.replace(archives.ARCHIVES["mnist"], url=url)
        try:
            yield offsets
        finally:
            server.shutdown()


def test_a_download_goes_on_where_the_connection_or_the_last_try_ended(published, tmp_path, monkeypatch):
    monkeypatch.setattr(download, "TRIES_WITHOUT_PROGRESS", 1)
    whole = (published[0] / archives.MNIST.downloads[0]).read_bytes()
    (left := tmp_path / "home/data/mnist/downloads").mkdir(parents=True)
    (left / f"{archives.MNIST.downloads[0]}.partial").write_bytes(whole[:50])
    with flaky(published[0], piece := [0]) as offsets:
        with pytest.raises(InputError, match="could not be downloaded"):
            load_images("mnist")
        piece[0] = PIECE
        assert len(load_images("mnist").train) == 3
    assert offsets[:4] == [50, 50, 50 + PIECE, 50 + 2 * PIECE] and not list(left.iterdir())


def test_a_server_without_ranges_starts_the_file_again(published, tmp_path):
    (left := tmp_path / "home/data/mnist/downloads").mkdir(parents=True)
    (left / f"{archives.MNIST.downloads[0]}.partial").write_bytes(b"the start")
    with flaky(published[0], [10**6], has_ranges=False):
        assert len(load_images("mnist").train) == 3


@pytest.mark.slow
def test_a_download_that_moves_is_no_hang(pool, published, tmp_path):
    with flaky(published[0], [PIECE], pause=0.7) as offsets, pool.group(ResourceRequest(devices=2), 60) as group:
        slow = dataclasses.replace(archives.ARCHIVES["mnist"], name="slow")
        (tmp_path / "model.py").write_text(
            "import dataclasses, torch, raydp\nfrom raydp.workloads import archives\n"
            "def build():\n"
            f"    own = dict(name={slow.name!r}, url={slow.url!r}, checksums={slow.checksums})\n"
            "    archives.load_archive(dataclasses.replace(archives.MNIST, **own))\n"
            "    from tests.support.models import toy\n"
            "    return toy.build()\n"
        )
        job = resolve_job(as_spec(raydp.Job(workload=f"{tmp_path}/model.py:build")))
        group._start_seconds = 6  # in place of ten minutes
        group.load(resolve_trial(job, pool.inventory, job.spec.grid[0]))
    assert len(offsets) == 12


def test_a_damaged_cache_is_made_again(published, tmp_path):
    load_images("mnist")
    path = tmp_path / "home/data/mnist/test-labels.npy"
    path.write_bytes(path.read_bytes()[:-8] + bytes(8))
    assert load_images("mnist").test.tensors[1].tolist() == [7]


def test_a_named_folder_is_checked_even_when_the_cache_is_whole(published):
    folder, requests = published
    assert len(load_images(str(folder)).train) == 3 and not requests
    (folder / "t10k-labels-idx1-ubyte.gz").write_bytes(gzip.compress(bytes(9)))
    with pytest.raises(InputError, match=r"t10k-labels-idx1-ubyte .* checksum"):
        load_images(str(folder))
    (folder / "t10k-labels-idx1-ubyte.gz").unlink()
    with pytest.raises(InputError, match="lacks t10k-labels"):
        load_images(str(folder))


def test_an_empty_folder_is_an_error_and_not_made_up_data(tmp_path):
    with pytest.raises(InputError, match="has neither"):
        lenet(str(tmp_path))


def test_cifar_format(published, monkeypatch):
    rows = np.arange(6 * 3072).reshape(6, 1, 3072).astype(np.uint8)
    files = {name: pickle.dumps({"data": rows[n], "labels": [n]}) for n, name in enumerate(archives.CIFAR10.checksums)}
    with tarfile.open(published[0] / "cifar-10-python.tar.gz", "w:gz") as tar:
        for name, content in files.items():
            member = tarfile.TarInfo(f"cifar-10-batches-py/{name}")
            member.size = len(content)
            tar.addfile(member, io.BytesIO(content))
    checksums = {name: hashlib.md5(content).hexdigest() for name, content in files.items()}
    local = dataclasses.replace(archives.CIFAR10, checksums=checksums, url=archives.ARCHIVES["mnist"].url)
    monkeypatch.setitem(archives.ARCHIVES, "cifar10", local)
    images = load_images("cifar10")
    assert (images.shape, images.train.tensors[1].tolist(), images.test[0][1]) == ((3, 32, 32), [0, 1, 2, 3, 4], 5)
    assert images.train[0][0][0, 1, 2] == 34


def test_checksums_and_addresses_are_torchvisions():
    from torchvision.datasets import CIFAR10, MNIST, FashionMNIST

    assert archives.CIFAR10.checksums == dict(CIFAR10.train_list + CIFAR10.test_list)
    assert archives.CIFAR10.url + archives.CIFAR10.downloads[0] == CIFAR10.url
    for ours, theirs in ((archives.MNIST, MNIST), (archives.FASHION_MNIST, FashionMNIST)):
        assert ours.url in theirs.mirrors and list(ours.downloads) == [name for name, _ in theirs.resources]


def test_an_image_folder_trains(tmp_path, sweep):
    for split in ("train", "val"):
        for colour in ("red", "blue"):
            (tmp_path / split / colour).mkdir(parents=True)
            for index in range(8):
                Image.new("RGB", (40 + index, 33), colour).save(tmp_path / split / colour / f"{index}.png")
    images = load_images(str(tmp_path), 28)
    assert (images.classes, images.train[0][0].shape) == (2, (3, 28, 28))
    assert {images.train[index][1] for index in range(8)} == {0, 1}
    keys = {"optimizer": "adam", "lr": 0.003, "epochs": 10, "args": {"augment": True}}
    (trial,) = sweep(workload="lenet", data=str(tmp_path), devices=2, batch_size=8, **keys).trials
    assert trial.metrics["test_accuracy"] == 1


def test_crop_and_flip_gives_each_image_a_window_of_its_own():
    torch.manual_seed(0)
    image = torch.arange(1, 49, dtype=torch.uint8).view(2, 4, 6)
    padded = F.pad(image, (1,) * 4)
    windows = [padded[:, top : top + 4, left : left + 6] for top in range(3) for left in range(3)]
    expected = {each.numpy().tobytes() for window in windows for each in (window, window.flip(2))}
    assert {each.numpy().tobytes() for each in crop_and_flip(image.expand(400, 2, 4, 6), 1)} == expected
