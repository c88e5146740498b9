"""On real GPUs, with torch, NumPy and pytest alone. RAYDP_TEST_DATA may name a folder with Fashion-MNIST's files."""

import contextlib
import os

import pytest
import torch

from raydp.analysis.speed import measure_speed
from raydp.collectives.protocol import SingleProcess
from raydp.core.events import Evaluated, StepTimings
from raydp.core.settings import Settings
from raydp.training.devices import Cuda
from tests.training import contract
from tests.training.groups import Processes

pytestmark = [pytest.mark.gpu, pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")]

DATA = os.environ.get("RAYDP_TEST_DATA", "fashion-mnist")
GROUPS = {
    "one GPU": ("gloo", [0]),
    "NCCL on one GPU": ("nccl", [0]),
    "3 sharing a GPU": ("gloo", [0, 0, 0]),
    "NCCL on 2": ("nccl", [0, 1]),
    "NCCL on 4": ("nccl", [0, 1, 2, 3]),
}


@pytest.fixture(scope="module", params=GROUPS)
def group(request):
    collective, gpus = GROUPS[request.param]
    if max(gpus) >= torch.cuda.device_count():
        pytest.skip("needs more GPUs")
    with contextlib.closing(Processes("cuda", collective, gpus)) as processes:
        yield processes


def in_small_buckets(collective, device, name):
    device.bucket_bytes = 100
    contract.check(collective, device, name)


@pytest.mark.parametrize("name", contract.CHECKS)
def test_the_contract(group, name):
    assert not (failures := group.call(in_small_buckets, name)), failures[0]


def test_lenet_learns():
    from raydp.workloads.lenet import lenet

    _, events = contract.run(SingleProcess(), Cuda(2), lenet(DATA), Settings(batch_size=256, lr=0.2, epochs=6))
    assert contract.last(events, Evaluated).metrics["test_accuracy"] > 0.70 and events[0].data_feed == "resident"


@pytest.mark.parametrize("options", [{"precision": "bf16"}, {"precision": "tf32", "compile": True}], ids=str)
def test_resnet18_learns_and_its_parts_are_timed(options):
    pytest.importorskip("torchvision")
    from raydp.workloads.resnet import resnet18

    settings = Settings(batch_size=250, lr=0.05, momentum=0.9, schedule="cosine", **options)
    _, events = contract.run(SingleProcess(), Cuda(2), resnet18(DATA), settings)
    assert contract.last(events, Evaluated).metrics["test_accuracy"] > 0.85 and events[0].channels_last
    (parts,) = measure_speed([event for event in events if isinstance(event, StepTimings)], events[0]).step_ms
    assert min(parts["forward"], parts["backward"]) > parts["allreduce"] >= 0


def test_deterministic_runs_repeat():
    torch.manual_seed(1)
    work, settings = contract.strided(), Settings(batch_size=8, epochs=3, deterministic=True)
    first, second = (contract.losses_of(contract.run(SingleProcess(), Cuda(1), work, settings)[1]) for _ in range(2))
    assert torch.equal(first, second)


def test_a_step_does_not_wait_for_the_gpu():
    from raydp.training.loaded_workload import LoadedWorkload
    from raydp.training.trainer import Trainer

    trainer = Trainer(
        LoadedWorkload(contract.workload(), Cuda(1)),
        Settings(batch_size=4, momentum=0.9, grad_clip=1.0),
        SingleProcess(),
    )
    try:
        for local, data in trainer.local_batches(range(5)):
            totals, _ = trainer.step(local, data)
            torch.cuda.set_sync_debug_mode("error")
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert totals[1] == 4


def test_a_sweep_through_ray(tmp_path):
    pytest.importorskip("ray")
    import json

    from tests.support.helpers import TOY, cli

    words = [f"workload={TOY}", "batch_size=16", "lr=0.1", f"share_devices={torch.cuda.device_count() < 2}", "--json"]
    one, two = json.loads(cli("sweep", "lenet", *words, RAYDP_HOME=tmp_path).stdout)["trials"]
    assert two["params"]["accelerator"] == "cuda" and "scaling_efficiency" in two["metrics"]
    assert two["metrics"]["test_loss"] == pytest.approx(one["metrics"]["test_loss"], abs=1e-4)
