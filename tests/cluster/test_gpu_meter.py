"""Energy and utilisation, through NVIDIA's real Python bindings over a stand-in for the driver's library."""

import contextlib
import ctypes
import dataclasses
import json

import pynvml
import pytest
import torch

from raydp.cluster.gpu_meter import GpuMeter
from raydp.core.events import Checkpointed, Evaluated, GpuUsage, Progress
from raydp.executors.metering import TrainingSpans
from raydp.report.answer import answer
from raydp.report.summary import summary
from tests.support import records
from tests.support.helpers import cli, until
from tests.support.nodes import Nodes
from tests.support.nvml import build_nvml

SCRIPT = """\
import time, torch
optimizer = torch.optim.SGD((model := torch.nn.Linear(2, 1)).parameters(), 0.01)
for step in range(70):
    model(torch.ones(4, 2)).square().mean().backward()
    optimizer.step(), optimizer.zero_grad(), time.sleep(0.08)
"""


@pytest.fixture(scope="module")
def library(tmp_path_factory):
    return build_nvml(tmp_path_factory.mktemp("nvml"))


@pytest.fixture
def measured(library, monkeypatch):
    monkeypatch.setattr(pynvml, "nvmlLib", ctypes.CDLL(str(library)))

    def measure(gpu, lacking=""):
        monkeypatch.setenv("FAKE_NVML", lacking)
        meter = GpuMeter(gpu)
        until(lambda: len(meter._times) > 2 or not meter._thread.is_alive())
        return meter.usage([(0.35, 0.0)])

    return measure


@pytest.mark.parametrize(("gpu", "number"), [("0", 1), ("1", 2), ("GPU-2", 2)])
def test_the_meter_reads_the_gpu_that_ray_names(measured, gpu, number):
    usage = measured(gpu)
    assert (usage.uuid, usage.utilization) == (f"GPU-{number}", pytest.approx(0.4 * number))
    assert usage.watts == pytest.approx(100 * number, rel=0.3) and usage.joules > 0


def test_what_cannot_be_known_is_absent(measured):
    assert measured("0", lacking="energy") == GpuUsage(uuid="GPU-1", utilization=pytest.approx(0.4))
    assert measured("0", lacking="one model") is None


def test_without_nvml_there_is_no_usage(monkeypatch):
    monkeypatch.setattr(pynvml, "nvmlLib", ctypes.CDLL(None))
    monkeypatch.setattr(pynvml, "_nvmlGetFunctionPointer_cache", {})
    assert GpuMeter("0").usage([]) is None


def test_warm_up_pauses_and_short_spans_are_left_out_of_the_means():
    def steps(count):
        return Progress(first_step=0, losses=(1.0,) * count)

    spans, scored = TrainingSpans(), Evaluated(step=0, metrics={})
    timeline = {0: steps(4), 30: steps(8), 31: steps(9), 33: steps(9), 34: steps(0), 40: scored}
    timeline |= {42: Checkpointed(step=0, state=b""), 47: steps(9), 50: scored, 50.5: steps(2), 55: scored}
    timeline |= {55.5: steps(2), 55.6: dataclasses.replace(scored, ends_pause=False), 56: steps(2)}  # as a script's
    for now, event in timeline.items():
        spans.add(event, now)
    assert spans.before(100) == [(70, 67), (58, 53), (45, 44)]


def test_energy_stands_beside_cost():
    def trial(devices, seconds, **changes):
        gpu = GpuUsage(uuid="", joules=36_000, watts=300, utilization=0.9)
        plain = records.trial([0.5, 0.9], seconds, devices=devices, accelerator="cuda", precision="stock")
        return dataclasses.replace(plain, gpus=(gpu,) * devices, **changes)

    found = records.findings(trial(1, 60), trial(2, 36), target=0.8, price=3.0)
    assert found.metrics(found.trials[1])["energy_wh_to_target"] == 12
    text = "\n".join(summary(found))
    assert "for $0.12 and 12.0 Wh" in text and "for $0.10 and 10.0 Wh" in text and "GPUs used 30.0 Wh" in text
    assert "cost to 0.8  energy to 0.8" in text and "90%" in text and "precision: stock" not in text
    partly = records.findings(trial(1, 60), trial(2, 36, restarts=1))
    assert "at least 10.0 Wh" in answer(partly)[-1] and partly.energy_wh is None


@pytest.mark.slow
def test_a_trial_on_a_gpu_node_records_what_its_gpu_used(library, tmp_path):
    """The script computes on the CPU, so this needs only a Ray that believes in a GPU."""
    (tmp_path / "train.py").write_text(SCRIPT)
    with contextlib.closing(Nodes(1, gpus=1)) as nodes:
        words = [f"env.LD_LIBRARY_PATH={library.parent}", "--address", nodes.address, "--json", "--", "train.py"]
        done = cli("sweep", *words, cwd=tmp_path)
    result = json.loads(done.stdout)
    metrics = result["trials"][0]["metrics"]
    assert metrics["gpu_utilization"] == metrics["gpu/0/utilization"] == pytest.approx(0.4, rel=0.05)
    assert metrics["gpu_watts"] == pytest.approx(100, rel=0.1)
    assert 0 < result["energy_wh"] == metrics["energy_wh"] <= 100 * metrics["wall_seconds"] / 3600


@pytest.mark.slow
@pytest.mark.skipif(torch.version.cuda is None or torch.cuda.is_available(), reason="needs CUDA's torch, and no GPU")
def test_doctor_names_the_driver_that_torch_needs(library, monkeypatch):
    monkeypatch.setenv("LD_LIBRARY_PATH", str(library.parent))
    with contextlib.closing(Nodes(1, gpus=1)) as nodes:
        findings = json.loads(cli("doctor", "--json", RAY_ADDRESS=nodes.address).stdout)["findings"]
    (driver,) = (each for each in findings if each["check"] == "NVIDIA driver")
    assert driver["found"] == f"550.90.07, and torch is built for CUDA {torch.version.cuda}"
    assert ("needs driver 580 or later" in str(driver["fix"])) == torch.version.cuda.startswith("13")
