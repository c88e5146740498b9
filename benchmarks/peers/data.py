"""What the peers share: Fashion-MNIST as a stock PyTorch program reads it, and the precision."""

import torch
from torch.utils.data import DataLoader
from torchvision import datasets, transforms

from raydp.workloads.lenet import lenet


class FashionMnist(datasets.FashionMNIST):
    """torchvision's data set, with its tensors taken from raydp's cache in place of a second download."""

    def __init__(self, train: bool = True, source: str = "fashion-mnist") -> None:
        self._source = source
        super().__init__("", train, transforms.ToTensor())

    def _check_exists(self) -> bool:
        return True

    def _load_data(self) -> tuple[torch.Tensor, torch.Tensor]:
        workload = lenet(self._source)
        images, labels = workload.train[:] if self.train else workload.test[:]
        return images[:, 0].clone(), labels.clone()


def loader(data: FashionMnist, batch: int, on_gpu: bool, **order: object) -> DataLoader:
    """On a CPU, workers would take cores that raydp does not get."""
    return DataLoader(data, batch, num_workers=4 * on_gpu, pin_memory=on_gpu, **order)


def true_fp32() -> None:
    torch.backends.cudnn.allow_tf32 = False
