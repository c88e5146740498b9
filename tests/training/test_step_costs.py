"""What a steady step would cost on a GPU, counted on a simulated one beside a bare loop and PyTorch's own DDP."""

import contextlib
import dataclasses
import functools
from collections import Counter

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from raydp.core.settings import Settings
from raydp.workloads.lenet import lenet
from tests.training import contract
from tests.training.groups import Processes

pytestmark = pytest.mark.skipif(torch.__version__ < "2.10", reason="this torch cannot define a device in Python")


@pytest.fixture(scope="module")
def pair():
    with contextlib.closing(Processes("simulated", "gloo", [0, 0])) as processes:
        yield processes


def per_step(run):
    """Returns the launches and the waits of a steady step. In the difference of two runs, the rest cancels out."""
    from tests.training.simulated import counting

    run(2)  # what is found out once for a workload
    with counting() as short:
        run(30)
    with counting() as long:
        run(50)
    return [Counter({name: n / 20 for name, n in (b - a).items()}) for a, b in zip(short, long, strict=True)]


def in_raydp(collective, device, work, **settings):
    from raydp.training.loaded_workload import LoadedWorkload
    from raydp.training.loop import train
    from raydp.training.trainer import Trainer

    loaded = LoadedWorkload(work, device, workers=0)

    def run(steps):
        trial = Settings(batch_per_device=4, devices=collective.size, max_steps=steps, **settings)
        with contextlib.closing(Trainer(loaded, trial, collective)) as trainer:
            list(train(trainer))

    return per_step(run)


def in_a_plain_loop(device, work, wrap=lambda model: model):
    images, labels = (each.to(device.target) for each in work.train.dataset.tensors)

    def run(steps):
        model = wrap(work.model().to(device.target))
        optimizer = torch.optim.SGD(model.parameters(), 0.01, fused=True)
        for rows in torch.arange(4 * steps).to(device.target).split(4):
            optimizer.zero_grad()
            F.cross_entropy(model(images[rows] / 255), labels[rows]).backward()
            optimizer.step()

    return per_step(run)


def small_lenet():
    work = lenet("synthetic")
    return dataclasses.replace(work, test=torch.utils.data.Subset(work.test, range(2)))


def on_one_rank(collective, device):
    work = small_lenet()
    bare, _ = in_a_plain_loop(device, work)
    launches, waits = in_raydp(contract.SingleProcess(), device, work)
    print(f"One rank launches {launches.total():g} kernels a step, and a bare loop {bare.total():g}.")
    assert launches.total() <= min(34, bare.total() + 1) and not waits, (launches - bare, waits)
    before = device.events
    with_momentum, _ = in_raydp(contract.SingleProcess(), device, work, momentum=0.9, weight_decay=0.1)
    assert with_momentum == launches
    assert (device.events - before) // (2 + 30 + 50) == 8  # the events that time a step's parts


class CountingGroup(dist.ProcessGroup):
    """Lets DDP believe in a second rank that has the same gradients."""

    def allreduce(self, tensors, options=None):
        from tests.training.simulated import launches

        launches["allreduce"] += 1
        return self._done(tensors)

    def broadcast(self, tensors, options=None):
        return self._done(tensors)

    def getBackendName(self):
        return "counting"

    def _done(self, tensors):
        (future := torch.futures.Future()).set_result(tensors)
        return torch._C._distributed_c10d._create_work_from_future(future)


def on_two_ranks(collective, device):
    work, group = small_lenet(), CountingGroup(0, 2)
    options = {"process_group": group, "init_sync": False, "gradient_as_bucket_view": True}
    ddp, _ = in_a_plain_loop(device, work, functools.partial(DistributedDataParallel, **options))
    launches, waits = in_raydp(collective, device, work)
    print(f"Each of two ranks launches {launches.total():g} kernels a step, and under DDP {ddp.total():g}.")
    assert launches["allreduce"] == ddp["allreduce"] == 1
    assert launches.total() <= ddp.total() and not waits, (launches - ddp, waits)


def with_other_settings(collective, device):
    def normalised():
        return contract.workload(contract.normalised, contract.classes(400))

    def weighted():
        return contract.workload(data=contract.classes(400), loss=nn.CrossEntropyLoss(torch.rand(3)))

    for build, settings in (
        (normalised, {"micro_batch": 2, "grad_clip": 1.0}),
        (weighted, {"optimizer": "adamw", "schedule": "cosine"}),
    ):
        torch.manual_seed(1)
        assert not (waits := in_raydp(collective, device, build(), **settings)[1]), (settings, waits)


def with_a_model_that_reads_a_value(collective, device):
    torch.manual_seed(1)
    work = contract.workload(data=contract.classes(400), augment=lambda inputs: inputs / inputs.max().item())
    assert in_raydp(collective, device, work)[1] == {"_local_scalar_dense": 1}


@pytest.mark.parametrize("check", [on_one_rank, on_two_ranks, with_other_settings, with_a_model_that_reads_a_value])
def test_a_step_costs_nothing_extra(pair, check):
    assert not (failures := pair.call(check)), failures[0]


NEED_MORE_THAN_IT_HAS = ("half precision", "overflow", "sparse", "augmentation")


@pytest.mark.slow
@pytest.mark.parametrize("name", [name for name in contract.CHECKS if not any(map(name.count, NEED_MORE_THAN_IT_HAS))])
def test_the_contract(pair, name):
    assert not (failures := pair.call(contract.check, name)), failures[0]
