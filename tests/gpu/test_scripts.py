"""The probe on a GPU, where it times with events and must never make the host wait."""

import json
import shlex

import pytest
import torch

from raydp.core.metric import stored_name
from tests.support.helpers import cli
from tests.support.libraries import CASES, own_clock, printed_value, under_torchrun

pytest.importorskip("ray")
pytestmark = [pytest.mark.gpu, pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")]

NEVER_WAITS = """\
import torch
model = torch.nn.Linear(4096, 4096).cuda()
optimizer, scaler = torch.optim.AdamW(model.parameters(), fused=True), torch.amp.GradScaler()
inputs = torch.randn(512, 4096, device="cuda")
for step in range(70):
    torch.cuda.set_sync_debug_mode("error" if step else "default")
    optimizer.zero_grad()
    scaler.scale(model(inputs).square().mean()).backward()
    scaler.step(optimizer)
    scaler.update()
torch.cuda.set_sync_debug_mode("default")
"""


BREAKS = """\
import sys, torch, torch.distributed as dist
dist.init_process_group("nccl")
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(8, 3).cuda())
optimizer = torch.optim.SGD(model.parameters())
for step in range(100):
    fault = sys.argv[1] if step == 20 else None
    labels = torch.full([4], 3 if fault == "label" else 0).pin_memory().cuda(non_blocking=True)
    inputs = torch.randn(2**40 if fault == "memory" else 4, 8, device="cuda")
    torch.nn.functional.cross_entropy(model(inputs), labels).backward()
    optimizer.step()
"""

COMPILED = """\
import torch
model = torch.nn.Sequential(torch.nn.Linear(64, 64), torch.nn.ReLU(), torch.nn.Linear(64, 3)).cuda()
optimizer, compiled = torch.optim.AdamW(model.parameters()), torch.compile(model, mode="reduce-overhead")
for step in range(70):
    optimizer.zero_grad()
    compiled(torch.randn(32, 64, device="cuda")).square().mean().backward()
    optimizer.step()
assert not torch._dynamo.utils.counters["inductor"]["cudagraph_skips"]
"""


def only_trial(folder, *words, status=0):
    done = cli("sweep", "--json", "accelerator=cuda", *words, cwd=folder, RAYDP_HOME=folder / "home")
    assert done.returncode == status, done.stderr
    return json.loads(done.stdout)["trials"][0]


def test_the_probe_does_not_wait_for_the_gpu(tmp_path):
    (tmp_path / "train.py").write_text(NEVER_WAITS)
    metrics = only_trial(tmp_path, "--", "train.py")["metrics"]
    assert (metrics["steps"], metrics["measured_batch_size"]) == (70, 512)
    assert min(metrics[f"step_ms/{part}"] for part in ("forward", "backward", "optimizer")) > 0


def test_a_script_may_replay_its_model_from_cuda_graphs(tmp_path):
    (tmp_path / "train.py").write_text(COMPILED)
    metrics = only_trial(tmp_path, "--", "train.py")["metrics"]
    assert (metrics["steps"], metrics["measured_batch_size"]) == (70, 32)


@pytest.mark.parametrize(("fault", "words"), [("label", "device-side assert"), ("memory", "CUDA out of memory")])
def test_the_first_line_of_a_failure_names_the_gpus_error(tmp_path, fault, words):
    (tmp_path / "train.py").write_text(BREAKS)
    reason = only_trial(tmp_path, "--", "train.py", fault, status=1)["reason"]
    assert words in reason.splitlines()[0], reason


@pytest.mark.parametrize("name", CASES)
def test_a_script_gives_its_metric_under_torchrun(tmp_path, name):
    if name in ("Lightning", "Trainer", "Accelerate"):
        pytest.importorskip({"Trainer": "transformers"}.get(name, name.lower()))
    case, devices = CASES[name], min(2, torch.cuda.device_count())
    keys = case.keys() | {"devices": devices}
    words = shlex.split(command := keys.pop("command"))
    trial = only_trial(tmp_path, *(f"{key}={value}" for key, value in keys.items()), "--", *words)
    theirs = under_torchrun(
        command.format(batch_size=16, batch_per_device=16 // devices, lr=case.lr), devices, tmp_path
    )
    assert trial["metrics"][stored_name(case.metric)] == pytest.approx(printed_value(case, theirs), rel=0.02)
    assert trial["metrics"]["steps"] == own_clock(theirs)[0]
    assert trial["metrics"]["measured_batch_size"] == 16 * case.micro_batches
