"""Loads the image data of the built-in workloads as uint8, and augments whole batches of it."""

import random
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import Subset, TensorDataset

from raydp.core.errors import InputError
from raydp.workloads.archives import ARCHIVES, load_archive, recognise
from raydp.workloads.workload import Workload


@dataclass(frozen=True)
class Images:
    """A training set and a test set of `(uint8 image, class index)`. `shape` is channels, height and width."""

    train: Any
    test: Any
    shape: tuple[int, int, int]
    classes: int


def load_images(data: str, size: int = 32) -> Images:
    """Returns the training and test images that `data` names.

    `data` is `fashion-mnist`, `mnist`, `cifar10`, a folder with the files of one of those, or an image folder. An image
    folder has `train/CLASS/*` and `test/CLASS/*` (or `val/`), and its images are resized and cropped to `size`.
    """
    folder = None if data in ARCHIVES else Path(data)
    if folder and not folder.is_dir():
        raise InputError(f"data: {data} is not a folder on this node, nor one of {', '.join(ARCHIVES)}.")
    archive = recognise(folder) if folder else ARCHIVES[data]
    if archive is None:
        return _image_folder(Path(data), size)
    tensors = [torch.from_numpy(array) for array in load_archive(archive, folder)]
    train, test = TensorDataset(*tensors[:2]), TensorDataset(*tensors[2:])
    _, channels, height, width = tensors[0].shape
    return Images(train=train, test=test, shape=(channels, height, width), classes=10)


def synthetic_images(shape: tuple[int, int, int], classes: int, samples: int) -> Images:
    """Returns noise with random labels, for measuring throughput. 512 images repeat to make up `samples`."""
    generator = torch.Generator().manual_seed(0)
    images = torch.randint(256, (768, *shape), dtype=torch.uint8, generator=generator)
    labels = torch.randint(classes, (768,), generator=generator)
    repeats: Any = torch.arange(samples) % 512
    train = Subset(TensorDataset(images[:512], labels[:512]), repeats)
    return Images(train=train, test=TensorDataset(images[512:], labels[512:]), shape=shape, classes=classes)


def _image_folder(folder: Path, size: int) -> Images:
    from torchvision import datasets, transforms

    held_out = next((folder / name for name in ("test", "val") if (folder / name).is_dir()), None)
    if not (folder / "train").is_dir() or held_out is None:
        layout = "train/CLASS/ and test/CLASS/ folders of images"
        raise InputError(f"data: {folder} has neither the files of {', '.join(ARCHIVES)}, nor {layout}.")
    decode = transforms.Compose([transforms.Resize(size), transforms.CenterCrop(size), transforms.PILToTensor()])
    try:
        train, test = (datasets.ImageFolder(path, decode) for path in (folder / "train", held_out))
    except FileNotFoundError as error:
        raise InputError(f"data: {folder}: {error}") from None
    if different := set(train.classes) ^ set(test.classes):
        raise InputError(f"data: {folder}: only one of train/ and {held_out.name}/ has {sorted(different)[0]}/.")
    for dataset in (train, test):  # unshuffled, the first `train_samples` would all be of one class
        random.Random(0).shuffle(dataset.samples)
    return Images(train=train, test=test, shape=(3, size, size), classes=len(train.classes))


def to_unit_range(images: torch.Tensor) -> torch.Tensor:
    """Returns uint8 images as floats from 0 to 1."""
    return images / 255


def crop_and_flip(images: torch.Tensor, padding: int = 4) -> torch.Tensor:
    """Shifts each image of a batch by up to `padding` pixels, filling with zeros, and mirrors half of them."""
    count, _, height, width = images.shape
    device = images.device
    top, left = torch.randint(2 * padding + 1, (2, count, 1), device=device)
    rows = top + torch.arange(height, device=device)
    columns = left + torch.arange(width, device=device)
    columns = torch.where(torch.rand(count, 1, device=device) < 0.5, columns.flip(1), columns)
    padded = F.pad(images, (padding,) * 4).permute(0, 2, 3, 1)
    each = torch.arange(count, device=device)[:, None, None]
    return padded[each, rows[:, :, None], columns[:, None, :]].permute(0, 3, 1, 2).contiguous()


def classifier(model: Callable[[], nn.Module], images: Images, augment: bool) -> Workload:
    """Returns the workload that trains `model` to classify `images`, with cross-entropy as the loss."""
    return Workload(
        model=model,
        train=images.train,
        test=images.test,
        loss=F.cross_entropy,
        augment=crop_and_flip if augment else None,
        transform=to_unit_range,
    )
