"""On real GPUs, with torch, NumPy and pytest alone. RAYDP_TEST_DATA may name a folder with Fashion-MNIST's files."""

import contextlib
import dataclasses
import gc
import importlib
import os
import subprocess
import sys
import warnings
from unittest import mock

import pytest
import torch
from torch import nn
from torch.utils.data import TensorDataset, default_collate

from raydp.analysis.speed import measure_speed
from raydp.collectives.protocol import SingleProcess
from raydp.core.events import Checkpointed, Evaluated, StepTimings
from raydp.core.settings import Settings
from raydp.training.devices import Cuda
from raydp.training.loaded_workload import LoadedWorkload
from raydp.training.trainer import Trainer
from raydp.workloads.archives import ARCHIVES, is_on_node
from tests.support.models import streams
from tests.training import contract, test_streams
from tests.training.groups import Processes

pytestmark = [pytest.mark.gpu, pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")]

DATA = os.environ.get("RAYDP_TEST_DATA", "fashion-mnist")
needs_data = pytest.mark.skipif(
    "RAYDP_TEST_DATA" not in os.environ and not is_on_node(ARCHIVES[DATA]), reason="needs Fashion-MNIST on this machine"
)
GROUPS = {
    "one GPU": ("gloo", [0]),
    "NCCL on one GPU": ("nccl", [0]),
    "3 sharing a GPU": ("gloo", [0, 0, 0]),
    "NCCL on 2 sharing a GPU": ("nccl", [0, 0]),
    "NCCL on 2": ("nccl", [0, 1]),
    "NCCL on 4": ("nccl", [0, 1, 2, 3]),
}


@pytest.fixture(scope="module", autouse=True)
def cublas_as_in_a_deterministic_replica():
    """torch 2.9 needs that, and looks for it only at a process's first matrix product."""
    with mock.patch.dict(os.environ, CUBLAS_WORKSPACE_CONFIG=":4096:8"):
        yield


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


@pytest.mark.parametrize(
    "check",
    [
        (test_streams.follows_plain,),
        (test_streams.sees_each_sample_once_an_epoch, True, 2),
        (test_streams.resumes, streams.WithState(), 1, False),
        (test_streams.resumes, streams.InFiles(streams.UNEVEN_FILES), 2, True),
    ],
    ids=lambda check: check[0].__name__,
)
def test_a_stream(group, check):
    pytest.importorskip("cloudpickle")
    assert not (failures := group.call(*check)), failures[0]


@pytest.mark.parametrize("head", ["sequence", "token", "causal", "seq2seq"])
def test_a_hugging_face_model_and_its_metrics(group, head):
    for library in ("transformers", "datasets", "torchmetrics", "sklearn"):
        pytest.importorskip(library)
    from tests.huggingface.test_heads import matches_a_plain_loop

    assert not (failures := group.call(matches_a_plain_loop, head)), failures[0]


@pytest.mark.parametrize(
    ("module", "name", "arguments"),
    [
        ("training.test_own_loss", "gets_each_sample_once", [23]),
        ("huggingface.test_heads", "merges_torchmetrics", [29]),
        ("huggingface.test_heads", "merges_binary_metrics", []),
    ],
)
def test_a_users_metric(group, module, name, arguments):
    for library in ("transformers", "datasets", "torchmetrics", "sklearn"):
        pytest.importorskip(library)
    check = getattr(importlib.import_module(f"tests.{module}"), name)
    assert not (failures := group.call(check, *arguments)), failures[0]


@needs_data
def test_lenet_learns():
    from raydp.workloads.lenet import lenet

    _, events = contract.run(SingleProcess(), Cuda(2), lenet(DATA), Settings(batch_size=256, lr=0.2, epochs=6))
    assert contract.last(events, Evaluated).metrics["test_accuracy"] > 0.70 and events[0].data_feed == "resident"


@needs_data
@pytest.mark.parametrize("options", [{"precision": "bf16"}, {"precision": "stock", "compile": True}], ids=str)
def test_resnet18_learns_and_its_parts_are_timed(options):
    pytest.importorskip("torchvision")
    from raydp.workloads.resnet import resnet18

    settings = Settings(batch_size=250, lr=0.05, momentum=0.9, schedule="cosine", **options)
    _, events = contract.run(SingleProcess(), Cuda(2), resnet18(DATA), settings)
    assert contract.last(events, Evaluated).metrics["test_accuracy"] > 0.85 and events[0].channels_last
    (parts,) = measure_speed([event for event in events if isinstance(event, StepTimings)], events[0]).step_ms
    assert min(parts["forward"], parts["backward"]) > parts["allreduce"] >= 0


def test_stock_is_the_precision_that_pytorch_starts_with():
    flags = "torch.backends.cudnn.allow_tf32, torch.get_float32_matmul_precision()"
    fresh = subprocess.check_output([sys.executable, "-c", f"import torch; print({flags})"], text=True)
    for precision in ("fp32", "tf32", "stock"):
        Cuda(1).begin_trial(Settings(precision=precision))
        now = f"{torch.backends.cudnn.allow_tf32} {torch.get_float32_matmul_precision()}"
        assert (now == fresh.strip()) == (precision == "stock")


def of_every_length():
    return dataclasses.replace(contract.ragged(), train=[(torch.ones(n, 6), torch.ones(1)) for n in range(1, 48)])


@pytest.mark.parametrize(
    ("build", "tuned_steps"),
    [
        (contract.strided, 6),  # whose last batch is short
        (lambda: contract.workload(collate=lambda samples: default_collate(samples)), 6),
        (of_every_length, 1),
    ],
    ids=["resident", "collated", "padded"],
)
def test_cudnn_tunes_until_the_shapes_vary(build, tuned_steps):
    trainer = Trainer(LoadedWorkload(build(), Cuda(1)), Settings(batch_size=8), SingleProcess())
    with contextlib.closing(trainer):
        tuned = []
        for local, data in trainer.feed.local_batches(range(6)):
            trainer.step(local, data)
            tuned.append(torch.backends.cudnn.benchmark)
    assert tuned == [True] * tuned_steps + [False] * (6 - tuned_steps)


def test_fp16_skips_the_steps_that_plain_pytorch_skips():
    torch.manual_seed(1)
    work = contract.workload(data=contract.classes(46))
    settings = Settings(lr=0.05, momentum=0.9, batch_size=9, epochs=2, precision="fp16")
    trainer, events = contract.run(SingleProcess(), Cuda(1), work, settings)
    torch.manual_seed(settings.seed)
    model, scaler, losses = work.model().cuda(), torch.amp.GradScaler(), []
    optimizer = torch.optim.SGD(model.parameters(), settings.lr, settings.momentum)
    for inputs, labels in contract.plain_batches(work, settings):
        optimizer.zero_grad()
        with torch.autocast("cuda"):
            losses.append(work.loss(model(inputs.cuda()), labels.cuda()))
        scaler.scale(losses[-1]).backward()
        scaler.step(optimizer)
        scaler.update()
    assert trainer.scaler.get_scale() == scaler.get_scale() < 2**16
    contract.assert_close(contract.losses_of(events), torch.stack(losses), 2e-3, "losses")


def test_a_loader_worker_survives_the_replicas_garbage_on_the_gpu(monkeypatch):
    def fork(fork=os.fork):
        cycle = [Cuda(1).mark()]
        cycle.append(cycle)
        del cycle
        return fork()

    monkeypatch.setattr(os, "fork", fork)
    work = contract.workload(collate=lambda samples: (gc.collect(), default_collate(samples))[1])
    events = test_streams.events_of(LoadedWorkload(work, Cuda(1), workers=1), Settings(batch_size=24))
    assert events[0].data_feed == "lazy" and len(contract.losses_of(events)) == 2


def replays_graphs_and_follows_plain_pytorch(collective, device):
    """Its epochs end in a short batch, which has graphs of its own."""
    from torch._dynamo.utils import counters

    torch.manual_seed(1)
    counters.clear()
    settings = dataclasses.replace(contract.NESTEROV, batch_size=12, max_steps=16, compile=True)
    replay = torch.cuda.CUDAGraph.replay
    with mock.patch.object(torch.cuda.CUDAGraph, "replay", autospec=True, side_effect=replay) as watched:
        contract.follow_plain(collective, device, contract.workload(), settings, 1e-4)
    assert watched.call_count >= 16 and not counters["inductor"]["cudagraph_skips"]


def test_compile_uses_cuda_graphs(group):
    assert not (failures := group.call(replays_graphs_and_follows_plain_pytorch)), failures[0]


def test_a_step_may_call_a_compiled_model_twice():
    def step(model, batch):
        with torch.no_grad():
            guessed = model(batch[0].flip(1))
        return nn.functional.mse_loss(model(batch[0]), guessed)

    work = contract.workload(loss=None, step=step)
    trainer, events = contract.run(SingleProcess(), Cuda(1), work, Settings(batch_size=8, epochs=2, compile=True))
    assert trainer.uses_graphs and contract.losses_of(events).isfinite().all()


def test_the_memory_of_graphs_is_in_the_peak_and_is_given_back():
    def deep():
        return nn.Sequential(nn.Linear(6, 512), *(nn.Linear(512, 512) for _ in range(8)), nn.Linear(512, 3))

    device, peaks = Cuda(1), []
    work = dataclasses.replace(contract.workload(deep), train=contract.classes(2**15))
    for compiled in (False, True):
        _, events = contract.run(SingleProcess(), device, work, Settings(batch_size=2**12, epochs=4, compile=compiled))
        peaks.append(events[-1].peak_memory_bytes)
    del _
    device.release_memory()
    assert peaks[1] > 0.7 * peaks[0] and device.graph_memory() < peaks[0] / 4


def test_a_replayed_graph_draws_new_dropout_masks():
    data = TensorDataset(torch.ones(400, 6), torch.zeros(400, dtype=torch.int64))
    work = contract.workload(lambda: nn.Sequential(nn.Linear(6, 256), nn.Dropout(), nn.Linear(256, 3)), data)
    settings = Settings(batch_size=20, lr=1e-30, compile=True)
    first, again = (contract.losses_of(contract.run(SingleProcess(), Cuda(1), work, settings)[1]) for _ in range(2))
    assert len(first.unique()) == 20 and torch.equal(first, again)


def test_deterministic_runs_repeat():
    torch.manual_seed(1)
    work, settings = contract.strided(), Settings(batch_size=8, epochs=3, deterministic=True)
    first, second = (contract.losses_of(contract.run(SingleProcess(), Cuda(1), work, settings)[1]) for _ in range(2))
    assert torch.equal(first, second)


class Recurrent(nn.Module):
    def __init__(self, dropout):
        super().__init__()
        self.lstm, self.head = nn.LSTM(6, 8, 2, batch_first=True, dropout=dropout), nn.Linear(8, 3)

    def forward(self, sequences):
        return self.head(self.lstm(sequences)[0][:, -1])


def recurrent(dropout):
    data = TensorDataset(torch.randn(47, 5, 6), torch.randint(3, (47,)))
    return contract.workload(lambda: Recurrent(dropout), data)


STEPS = {
    "momentum and clipping": (contract.workload, {"momentum": 0.9, "grad_clip": 1.0}),
    "fp16": (contract.workload, {"precision": "fp16"}),
    "fp16 with AdamW and clipping": (contract.workload, {"precision": "fp16", "optimizer": "adamw", "grad_clip": 1.0}),
    "fp16 with momentum": (contract.workload, {"precision": "fp16", "momentum": 0.9}),
    "micro-batches with BatchNorm": (lambda: contract.workload(contract.normalised), {"micro_batch": 2}),
    "an LSTM": (lambda: recurrent(0.0), {}),
    "an LSTM with dropout": (lambda: recurrent(0.5), {}),
}


def steps_without_waiting(collective, device, name):
    torch.manual_seed(1)
    build, options = STEPS[name]
    trainer = Trainer(LoadedWorkload(build(), device), Settings(batch_size=8, **options), collective)
    with contextlib.closing(trainer), warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for local, data in trainer.feed.local_batches(range(5)):
            totals = trainer.step(local, data)
            torch.cuda.set_sync_debug_mode("warn")
        torch.cuda.set_sync_debug_mode("default")
    waits = [f"{each.filename}:{each.lineno}" for each in caught if "called a synchronizing" in str(each.message)]
    assert totals[1] == 8 and not waits, waits


@pytest.mark.parametrize("options", [{}, {"deterministic": True}, {"micro_batch": 4}], ids=str)
def test_an_lstms_dropout_repeats_and_where_promised_resumes(options):
    torch.manual_seed(1)
    work, settings = recurrent(0.5), Settings(batch_size=8, epochs=2, **options)
    first, again = (contract.run(SingleProcess(), Cuda(1), work, settings)[1] for _ in range(2))
    assert torch.equal(contract.losses_of(first), contract.losses_of(again))
    resumed = contract.run(SingleProcess(), Cuda(1), work, settings, contract.last(first, Checkpointed).state)[1]
    assert torch.equal(contract.losses_of(resumed), contract.losses_of(first)[6:]) == bool(options)


@pytest.mark.parametrize("name", STEPS)
def test_a_step_does_not_wait_for_the_gpu(group, name):
    if group.collective == "gloo" and group.size > 1:
        pytest.skip("Gloo takes the gradients through the host")
    assert not (failures := group.call(steps_without_waiting, name)), failures[0]


def a_longer_trial_waits_no_more_often(collective, device):
    def waits(steps):
        torch.manual_seed(1)
        work = contract.workload(data=contract.classes(800))
        with warnings.catch_warnings(record=True) as caught, mock.patch.object(device, "synchronize") as synchronize:
            warnings.simplefilter("always")
            synchronize.side_effect = torch.cuda.synchronize
            torch.cuda.set_sync_debug_mode("warn")
            contract.run(collective, device, work, Settings(batch_size=8, max_steps=steps))
            torch.cuda.set_sync_debug_mode("default")
        return synchronize.call_count + sum("called a synchronizing" in str(each.message) for each in caught)

    assert waits(30) >= waits(90)


def test_the_loop_does_not_wait_for_the_gpu(group):
    if group.collective == "gloo" and group.size > 1:
        pytest.skip("Gloo takes the gradients through the host")
    assert not (failures := group.call(a_longer_trial_waits_no_more_often)), failures[0]
