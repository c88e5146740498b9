"""Streams of numbered samples for a small classifier. A sample's first feature is its number, over 1,000."""

import itertools
import random

import torch
import torch.nn.functional as F
from torch.utils.data import IterableDataset, get_worker_info

import raydp
from tests.support.models.toy import Net


def sample(number):
    inputs = torch.randn(8, generator=torch.Generator().manual_seed(number))
    inputs[0] = number / 1000
    return inputs, inputs[1:4].argmax()


def numbers_of(inputs):
    return (inputs[:, 0] * 1000).round().long().tolist()


class Counting(IterableDataset):
    """The samples in order, without end if `length` is None."""

    def __init__(self, length=None):
        self.length = length

    def __iter__(self):
        return map(sample, itertools.islice(itertools.count(), self.length))


class SplitsAmongWorkers(Counting):
    """Divides itself among a loader's workers, as PyTorch's manual says to."""

    def __iter__(self):
        worker = get_worker_info()
        return itertools.islice(
            super().__iter__(), worker.id if worker else 0, None, worker.num_workers if worker else 1
        )


class Noisy(Counting):
    """Draws from the global generators."""

    def __iter__(self):
        return ((inputs + torch.rand(8) * random.random(), label) for inputs, label in super().__iter__())


class WithState(IterableDataset):
    """Keeps its position in itself, and writes each sample's number to `log` as it reads it."""

    def __init__(self, log=None):
        self.position, self.log = {"next": 0}, log

    def __iter__(self):
        while True:
            self.position["next"] += 1
            if self.log:
                with open(self.log, "a") as file:  # noqa: PTH123
                    print(self.position["next"] - 1, file=file)
            yield sample(self.position["next"] - 1)

    def state_dict(self):
        return dict(self.position)

    def load_state_dict(self, state):
        self.position = dict(state)


class LosesItsBuffer(WithState):
    """Shuffles through a buffer that its state dict leaves out."""

    def __iter__(self):
        source, draws = super().__iter__(), random.Random(0)
        buffer = list(itertools.islice(source, 20))
        for following in source:
            index = draws.randrange(20)
            yield buffer[index]
            buffer[index] = following


class InFiles(IterableDataset):
    """Has a shard for each of `files`, which are ranges of numbers."""

    def __init__(self, files):
        self.files, self.num_shards = files, len(files)

    def __iter__(self):
        return map(sample, itertools.chain(*self.files))

    def shard(self, num_shards, index):
        return InFiles(self.files[index::num_shards])


UNEVEN_FILES = (range(40), range(40, 43), range(43, 43), range(43, 60), range(60, 61), range(61, 83), range(83, 95))


def workload(train, collate=None, **options):
    test = [sample(number) for number in range(5000, 5040)]
    return raydp.Workload(model=lambda: Net(16, options), train=train, test=test, loss=F.cross_entropy, collate=collate)


def build(kind="endless", **options):
    return workload({"endless": Counting(), "state": WithState(), "files": InFiles(UNEVEN_FILES)}[kind], **options)
