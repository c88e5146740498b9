"""How gradients are cut into buckets."""

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.utils.checkpoint import checkpoint

from raydp.collectives.protocol import SingleProcess
from raydp.core.settings import Settings
from raydp.training.compiling import uses_graphs
from raydp.training.devices import Cuda, Device
from raydp.training.gradient_sync import BucketedSync, group_into_buckets
from raydp.training.loaded_workload import LoadedWorkload
from raydp.training.trainer import Trainer
from raydp.workloads.resnet import resnet18_model
from tests.training import contract
from tests.training.groups import LikeAGpu


class OutOfOrder(nn.Module):
    """Its layers are defined in another order than they run, and one of them runs twice."""

    def __init__(self):
        super().__init__()
        self.head, self.unused, self.twice = nn.Linear(6, 3), nn.Linear(2, 2), nn.Linear(6, 6)
        self.middle = nn.Linear(6, 6)

    def forward(self, inputs):
        return self.head(self.twice(self.middle(self.twice(inputs))))


def test_buckets_follow_the_order_in_which_backward_finishes_the_gradients():
    trainer = Trainer(LoadedWorkload(contract.workload(OutOfOrder), Device(1)), Settings(), SingleProcess())
    layers = {parameter: name.partition(".")[0] for name, parameter in trainer.model.named_parameters()}
    finished = []
    for parameter in layers:
        parameter.register_post_accumulate_grad_hook(lambda each: finished.append(layers[each]))
    trainer.step(*next(trainer.feed.local_batches(range(1))))
    assert [layers[each] for each in trainer.parameters] == [*finished, "unused", "unused"]


class Checkpointing(nn.Sequential):
    def forward(self, inputs):
        return self[2](checkpoint(self[1], self[0](inputs), use_reentrant=True))


def test_layers_that_the_graph_hides_are_taken_to_run_as_they_were_defined():
    work = contract.workload(lambda: Checkpointing(nn.Linear(6, 6), nn.Linear(6, 6), nn.Linear(6, 3)))
    trainer = Trainer(LoadedWorkload(work, Device(1)), Settings(), SingleProcess())
    assert list(map(id, trainer.parameters)) == list(map(id, trainer.model.parameters()))[::-1]


class Caching(nn.Linear):
    """Makes a tensor on first use, and keeps it."""

    def __init__(self, wrap=torch.clone):
        super().__init__(6, 3)
        self.wrap, self.table = wrap, None

    def forward(self, inputs):
        if self.table is None:
            self.table = self.wrap(inputs.new_ones(3))
        return super().forward(inputs) * self.table


def test_a_model_may_make_a_frozen_parameter_on_first_use():
    work = contract.workload(lambda: Caching(lambda table: nn.Parameter(table, requires_grad=False)))
    assert len(Trainer(LoadedWorkload(work, Device(1)), Settings(), SingleProcess()).parameters) == 2


def test_resnet18_gets_the_buckets_that_ddp_gives_it():
    with torch.device("meta"):
        parameters = list(resnet18_model().parameters())[::-1]
    theirs, _ = dist._compute_bucket_assignment_by_size(parameters, [dist._DEFAULT_FIRST_BUCKET_BYTES, 25 * 2**20])
    assert [len(group) for _, group in group_into_buckets(parameters, Cuda)] == list(map(len, theirs))


def test_every_bucket_and_gradient_is_aligned():
    class Pair(SingleProcess):
        size = 2

        def allreduce(self, tensor, op="sum"):
            addresses.append(tensor.data_ptr())

    addresses, parameters = [], [nn.Parameter(torch.ones(size)) for size in (3, 7, 21, 1, 5, 30, 2)]
    sync = BucketedSync(parameters, Pair(), LikeAGpu(1))
    sync.backward(torch.cat(parameters).sum(), torch.tensor(1.0), last=True)
    sync.wait(torch.ones(3))
    assert len(addresses) == 3
    assert {address % 16 for address in (*addresses, *(each.grad.data_ptr() for each in parameters))} == {0}


@pytest.mark.parametrize(
    ("build", "settings", "expected"),
    [
        (contract.workload, {}, True),
        (contract.workload, {"micro_batch": 2}, False),
        (contract.ragged, {}, False),
        (lambda: contract.workload(Caching), {}, False),
        (lambda: contract.workload(contract.normalised), {}, True),
    ],
)
def test_cuda_graphs_are_used_only_where_every_replay_is_alike(build, settings, expected):
    (device := LikeAGpu(1)).has_graphs = True
    assert uses_graphs(LoadedWorkload(build(), device).examined(Settings(compile=True, **settings))) == expected
