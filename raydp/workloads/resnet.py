"""The built-in `resnet18` and `resnet50` workloads, for small images and for images of ImageNet's size."""

import torchvision
from torch import nn

from raydp.workloads.images import classifier, load_images, synthetic_images
from raydp.workloads.workload import Workload


def resnet18_model(channels: int = 1, classes: int = 10, dropout: float = 0.0) -> nn.Module:
    """Returns a ResNet-18 with a 3×3 stride-1 stem and no max-pool, as the usual stem shrinks a small image to 7×7."""
    model: nn.Module = torchvision.models.resnet18(num_classes=classes)
    model.conv1 = _stem(channels, size=3, stride=1)
    model.maxpool = nn.Identity()
    if dropout:
        model.avgpool = nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Dropout(dropout))
    return model


def resnet50_model(channels: int = 3, classes: int = 1000) -> nn.Module:
    """Returns torchvision's ResNet-50, with a new stem if the images do not have three channels."""
    model: nn.Module = torchvision.models.resnet50(num_classes=classes)
    if channels != 3:
        model.conv1 = _stem(channels, size=7, stride=2)
    return model


def _stem(channels: int, size: int, stride: int) -> nn.Module:
    stem = nn.Conv2d(channels, 64, size, stride, padding=size // 2, bias=False)
    nn.init.kaiming_normal_(stem.weight, mode="fan_out", nonlinearity="relu")
    return stem


def resnet18(data: str = "fashion-mnist", augment: bool = False, dropout: float = 0.0) -> Workload:
    """Returns the workload that trains a ResNet-18 on `data`."""
    images = synthetic_images((1, 28, 28), 10, 60_000) if data == "synthetic" else load_images(data, 32)
    return classifier(lambda: resnet18_model(images.shape[0], images.classes, dropout), images, augment)


def resnet50(data: str = "synthetic", augment: bool = False) -> Workload:
    """Returns the workload that trains a ResNet-50 on `data`. Its synthetic data has ImageNet's size."""
    images = synthetic_images((3, 224, 224), 1000, 1_281_167) if data == "synthetic" else load_images(data, 224)
    return classifier(lambda: resnet50_model(images.shape[0], images.classes), images, augment)
