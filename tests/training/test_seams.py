"""A toy of a few lines stands in for each extension point of the training loop: gradient sync, workload and metric."""

import dataclasses

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import StackDataset, TensorDataset

from raydp.collectives.protocol import gather
from raydp.core.events import Evaluated
from raydp.training.loaded_workload import LoadedWorkload
from raydp.training.loop import train
from raydp.training.trainer import Trainer
from tests.training import contract
from tests.training.groups import on_replicas


class OneByOne:
    """A `GradientSync` that sums each gradient by itself, after backward."""

    def __init__(self, parameters, collective, device):
        self.parameters, self.collective = parameters, collective

    def backward(self, loss, scale, *, last):
        loss.backward(scale)

    def wait(self, totals):
        for parameter in self.parameters:
            parameter.grad = torch.zeros_like(parameter) if parameter.grad is None else parameter.grad
            self.collective.allreduce(parameter.grad)
        return gather(self.collective, totals).sum(0).tolist()

    def close(self):
        pass


def with_another_sync(collective, device, name):
    contract.check_case(collective, device, name, sync=OneByOne)


@pytest.mark.parametrize("name", ["batch of N-1", "token mean in micro-batches", "class weights", "clipping"])
def test_another_gradient_sync_takes_the_same_steps(pool, name):
    assert not (failures := on_replicas(pool, 3, "gloo", with_another_sync, name)), failures[0]


class LargestError:
    """A `Metric` that is no mean."""

    value = 0.0

    def update(self, batch, result):
        self.value = max(self.value, float((result.outputs - batch.targets).abs().max()))

    def compute(self, collective):
        return float(gather(collective, [self.value]).max())


class ByKeyword(LoadedWorkload):
    def forward(self, model, batch):
        return model(**batch.inputs)

    def metrics(self):
        return super().metrics() | {"largest_error": LargestError()}


def with_another_workload(collective, device):
    torch.manual_seed(1)
    left, right, targets = torch.randn(47, 3), torch.randn(47, 2), torch.randn(47, 1)
    data = StackDataset(StackDataset(input1=left, input2=right), targets)
    work = contract.workload(lambda: nn.Bilinear(3, 2, 1), data, F.mse_loss)
    settings = dataclasses.replace(contract.NESTEROV, batch_size=9)
    trainer = Trainer(ByKeyword(work, device), settings, collective)
    events = list(train(trainer))

    class OfAPair(nn.Bilinear):
        def forward(self, pair):
            return super().forward(*pair)

    pairs = StackDataset(TensorDataset(left, right), targets)
    plain = contract.plain_steps(contract.workload(lambda: OfAPair(3, 2, 1), pairs, F.mse_loss), settings)
    losses, models = zip(*(next(plain) for _ in range(contract.STEPS)), strict=True)
    contract.assert_close(contract.losses_of(events), torch.stack(losses), 1e-5, "losses")
    expected = float((models[-1]((left, right)) - targets).detach().abs().max())
    assert contract.last(events, Evaluated).metrics["test_largest_error"] == pytest.approx(expected, abs=1e-5)


def test_another_workload_changes_how_the_model_is_called_and_judged(pool):
    assert not (failures := on_replicas(pool, 2, "gloo", with_another_workload)), failures[0]
