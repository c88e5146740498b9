import contextlib
import dataclasses
from unittest import mock

import pytest
import torch

from raydp.training import loaded_workload, trainer
from tests.training import contract
from tests.training.groups import LikeAGpu, Processes, on_replicas


@pytest.mark.parametrize("name", contract.CHECKS)
@pytest.mark.parametrize(
    ("collective", "size"),
    [
        *(("gloo", 1), ("gloo", 2), ("shm", 2)),  # a group of one uses no collective
        *(pytest.param(*each, marks=pytest.mark.slow) for each in (("gloo", 3), ("gloo", 4), ("shm", 3), ("shm", 4))),
    ],
)
def test_the_contract(pool, collective, size, name):
    assert not (failures := on_replicas(pool, size, collective, contract.check, name)), failures[0]


def every_check(collective, device):
    for name in contract.CHECKS:
        contract.check(collective, device, name)


@pytest.mark.slow
@pytest.mark.parametrize("size", [5, 8])
def test_shm_on_more_ranks(pool, size):
    assert not (failures := on_replicas(pool, size, "shm", every_check)), failures[0]


@pytest.mark.parametrize("name", contract.CHECKS)
def test_gloo_with_buckets_sent_during_backward(pool, name):
    assert not (failures := on_replicas(pool, 3, "gloo", contract.check, name, device=LikeAGpu(1))), failures[0]


@pytest.mark.slow
def test_plain_processes_as_the_gpu_tests_use_them():
    with contextlib.closing(Processes("cpu", "gloo", [0, 0])) as processes:
        assert processes.call(contract.check, "nested") == []


def without_allreduce(collective, device):
    with mock.patch.object(type(collective), "allreduce", lambda *_: None):
        contract.check_case(collective, device, "batch of 2N")


def without_weighting(collective, device):
    """Averages the replicas' means, as DDP does."""
    with mock.patch.object(loaded_workload, "weighted", lambda pair, samples: (pair[0] / samples, 1)):
        contract.check_case(collective, device, "batch of 9")


@pytest.mark.parametrize("broken", [without_allreduce, without_weighting])
def test_the_contract_fails(pool, broken):
    with_checks_off = lambda collective, device: _unchecked(broken, collective, device)  # noqa: E731
    failures = on_replicas(pool, 2, "gloo", with_checks_off)
    assert len(failures) == 2 and all("step 0, " in failure and "not close" in failure for failure in failures)


def _unchecked(broken, collective, device):
    """Leaves the comparison with plain PyTorch as the only thing that can notice."""
    with (
        mock.patch.object(trainer, "check_same_workload"),
        mock.patch.object(trainer, "gather", lambda _, values: torch.tensor([values])),
        mock.patch.object(contract, "assert_identical_on_ranks"),
    ):
        broken(collective, device)


def buckets_leave_before_backward_ends(collective, device):
    order = []
    start = type(collective).start_allreduce

    def model():
        net = contract.mlp()
        net[0].weight.register_hook(lambda _: order.append("first layer"))
        return net

    def noting(group, tensor):
        order.append("sent")
        return start(group, tensor)

    torch.manual_seed(1)
    settings = dataclasses.replace(contract.NESTEROV, batch_size=8, max_steps=1)
    with mock.patch.object(type(collective), "start_allreduce", noting):
        contract.run(collective, device, contract.workload(model), settings)
    assert order.index("first layer") >= 2


def test_overlap(pool):
    assert on_replicas(pool, 2, "gloo", buckets_leave_before_backward_ends, device=LikeAGpu(1)) == []


def lenet_follows_plain_pytorch(collective, device):
    from raydp.core.settings import Settings
    from raydp.workloads.lenet import lenet

    # Its first gradients are as small as 1e-7, so the tolerance has to be far below the contract's.
    contract.follow_plain(collective, device, lenet(), Settings(batch_size=64, lr=0.2, max_steps=5), 5e-7)


def test_lenet_gradients(pool):
    assert not (failures := on_replicas(pool, 2, "gloo", lenet_follows_plain_pytorch)), failures[0]


def resnet_in_micro_batches(collective, device):
    from raydp.workloads.resnet import resnet18_model

    contract.check_micro_batches_make_batch_norm_and_dropout_exact(
        collective, device, lambda: resnet18_model(1, 3, 0.2), 3
    )


@pytest.mark.slow
@pytest.mark.parametrize("size", [2, 3])
def test_resnet18_with_dropout_and_augmentation(pool, size):
    assert not (failures := on_replicas(pool, size, "gloo", resnet_in_micro_batches)), failures[0]


def different_data(collective, device):
    torch.manual_seed(collective.rank)
    floats = torch.utils.data.TensorDataset(torch.randn(20, 6), torch.rand(20, 3))
    contract.run(collective, device, contract.workload(data=floats), contract.NESTEROV)


def test_replicas_with_different_data_are_refused(pool):
    failures = on_replicas(pool, 2, "gloo", different_data)
    assert len(failures) == 2 and "rank 1 has other train values" in failures[0]
