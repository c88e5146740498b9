"""The built-in `lenet` workload. On Fashion-MNIST, its model has 129,068 parameters."""

from torch import nn

from raydp.workloads.images import classifier, load_images, synthetic_images
from raydp.workloads.workload import Workload


def lenet_model(shape: tuple[int, int, int] = (1, 28, 28), classes: int = 10, kaiming: bool = False) -> nn.Module:
    """Returns a LeNet for images of `shape`, which is channels, height and width.

    With the small weights of the reference, it learns nothing in its first epoch. With `kaiming`, it learns at once.
    """
    channels, height, width = shape
    pooled = [((side - 2) // 2 - 4) // 2 for side in (height, width)]
    model = nn.Sequential(
        nn.Conv2d(channels, 20, 3),
        nn.ReLU(inplace=True),
        nn.AvgPool2d(2),
        nn.Conv2d(20, 50, 5),
        nn.ReLU(inplace=True),
        nn.AvgPool2d(2),
        nn.Flatten(),
        nn.Linear(50 * pooled[0] * pooled[1], 128),
        nn.ReLU(inplace=True),
        nn.Linear(128, classes),
    )
    for name, parameter in model.named_parameters():
        if name.endswith("bias"):
            nn.init.zeros_(parameter)
        elif kaiming:
            nn.init.kaiming_normal_(parameter, nonlinearity="relu")
        else:
            nn.init.normal_(parameter, std=0.01)
    return model


def lenet(data: str = "fashion-mnist", augment: bool = False, kaiming: bool = False) -> Workload:
    """Returns the workload that trains a LeNet on `data`."""
    images = synthetic_images((1, 28, 28), 10, 60_000) if data == "synthetic" else load_images(data, 28)
    return classifier(lambda: lenet_model(images.shape, images.classes, kaiming), images, augment)
