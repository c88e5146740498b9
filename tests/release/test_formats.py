"""Each stored format, field by field. In the files of `every-field`, no field has its default."""

import contextlib
import dataclasses
import json
import shutil

import numpy as np
import pytest
import torch
from ray.train import Checkpoint

import raydp
from raydp.analysis.findings import Findings
from raydp.cluster.ray_train_worker import read_checkpoint
from raydp.collectives.protocol import SingleProcess
from raydp.core import formats
from raydp.core.comparable import CollectiveResult, CollectiveTiming, ComparableRun
from raydp.core.events import Evaluated, Progress, RankInfo, StepTimings, TrialStarted
from raydp.core.formats import decode, encode
from raydp.core.history import History
from raydp.core.records import Evaluation, Speed, SweepInfo, Trial, TrialRecord
from raydp.core.run_update import Update
from raydp.core.settings import Settings
from raydp.driver import checkpoint_format as checkpoints
from raydp.driver.resolved_job import resolve_job
from raydp.job.job import as_spec
from raydp.report.answer import command
from raydp.tracking.outbox import Outbox
from raydp.training.devices import Device
from raydp.workloads.archives import Archive, load_archive
from raydp.workloads.loading import load_workload
from tests.release.conftest import EXPECTED, RELEASE
from tests.training import contract


def stored(name):
    return (RELEASE / "every-field" / name).read_bytes()


def assert_written_with_every_field(written, original):
    """A later release may write more fields, under a later version."""
    if isinstance(original, dict):
        for key in original.keys() - {"format"}:
            assert_written_with_every_field(written[key], original[key])
    elif isinstance(original, list):
        for each, first in zip(written, original, strict=True):
            assert_written_with_every_field(each, first)
    else:
        assert written == original


RANK = RankInfo(host="node-1", address="10.0.0.1", node_id="abc", device="A100", threads=4, cores=64)
EVALUATION = Evaluation(step=10, metrics={"test_score": 0.5}, seconds=0.25)
SETTINGS = json.loads(stored("trial.json"))["trial"]["settings"]  # their stored names are the job file's keys
RECORD = TrialRecord(
    trial=Trial(key="0123456789abcdef", name="a name", settings=Settings(**SETTINGS), timing=True),
    status="pruned",
    reason="a reason",
    started=TrialStarted(
        train_samples=100,
        test_samples=20,
        steps_per_epoch=10,
        total_steps=55,
        parameters=67,
        gradient_bytes=268,
        batch_norm=True,
        uneven=False,
        higher_is_better=False,
        data_feed="lazy",
        channels_last=True,
        threads=4,
        notes=("A note.",),
        validation_samples=30,
        metrics=tuple(f"{split}_{kind}" for split in ("validation", "test") for kind in ("score", "accuracy", "loss")),
    ),
    ranks=(RANK,),
    steps=12,
    evaluations=(EVALUATION,),
    speed=Speed(
        samples_per_sec=50.0,
        sec_per_epoch=2.0,
        epoch_seconds=(1.5, 2.5),
        repeats=(1.75, 2.25),
        warmup_seconds=0.5,
        step_ms=({"data": 3.0},),
        busiest_rank=0,
        straggler_ms=1.25,
        block_rates=(49.0, 51.0),
        buckets=((268, 1.0),),
    ),
    wall_seconds=8.5,
    peak_memory_bytes=1024,
    compilations=3,
    restarts=2,
    caveats=("uneven",),
    versions={"torch": "2.14.1"},
    sources=("one", "two"),
)
SWEEP = SweepInfo(
    name="a job",
    workload="model.py:build",
    code_digest="digest",
    axes={"lr": [0.1, 1]},
    ranges={"lr": True},
    target=0.9,
    price=2.5,
    objective="cost_to_target",
    command=("job.yaml", "seed=1"),
    job_keys={"epochs": 2},
    keys=("one", "two"),
    ended=True,
)
IMPORTED = ComparableRun(
    name="a log",
    kind="nccl-tests",
    ranks=4,
    losses={1: 2.5},
    epoch_starts={1: 0, 2: 10},
    rates={1: 90.0},
    rate_unit="tokens/s",
    warm=True,
    rows=(
        CollectiveResult(
            bytes=8,
            count=2,
            type="float",
            redop="sum",
            out_of_place=CollectiveTiming(time_us=1.5, algbw=2.5, busbw=3.5, wrong=0),
            in_place=CollectiveTiming(time_us=4.5, algbw=5.5, busbw=6.5, wrong=1),
        ),
    ),
    operation="all_reduce",
    curves={"wer": {1: 0.25}},
    metrics={"latency_us": 1.5},
    facts={"nodes": "2"},
    caveats=("derived",),
    notes=("A note.",),
    failure="wrong",
)
HISTORY = History(
    steps=12,
    progress=(Progress(first_step=10, losses=(0.5, None), learning_rates=(0.1, 0.2)),),
    timing_windows=(
        StepTimings(
            first_step=10,
            seconds=(0.5, 0.25),
            samples=(10, 9),
            steady=(False, True),
            parts=((1.0,),),
            part_names=("data", "forward", "loss", "backward", "allreduce", "optimizer"),
        ),
    ),
    first_attempt_steps=11,
    evaluations=(EVALUATION,),
    ranks=(RANK,),
    simulated=True,
    contended=True,
    wall_seconds=8.5,
    restarts=2,
)
UPDATE = Update(
    run="key",
    name="a name",
    params={"lr": "0.1"},
    tags={"status": "finished"},
    points=[("train_loss", 0.5, 3)],
    metrics={"speedup": 2.0},
    status="FINISHED",
    links={"derived_from": ["one"]},
    withdrawn=["time_to_target"],
    time_ms=1234,
)


@pytest.mark.parametrize(
    ("name", "value"), [("trial.json", RECORD), ("sweep.json", SWEEP), ("observed.json", IMPORTED)]
)
def test_the_files_of_runs(name, value):
    assert decode(stored(name), type(value)) == value
    assert_written_with_every_field(json.loads(encode(value)), json.loads(stored(name)))
    with pytest.raises(raydp.InputError, match="newer raydp"):
        decode(stored(name).replace(b'"format": 1', b'"format": 99'), type(value))


def test_a_real_trial_of_lenet():
    files = {
        kind: (RELEASE / "lenet" / name).read_bytes()
        for kind, name in ((SweepInfo, "sweep.json"), (TrialRecord, "trial.json"))
    }
    info, record = (decode(content, kind) for kind, content in files.items())
    for value in (info, record):
        assert_written_with_every_field(json.loads(encode(value)), json.loads(files[type(value)]))
    assert record.metrics()["test_accuracy"] == 0.7147 and round(record.metrics()["sec_per_epoch"], 1) == 19.3
    assert command(Findings(info, [record])) == "raydp sweep jobs/lenet.yaml devices=2 batch_size=256 lr=0.2"


def test_a_checkpoint():
    checkpoint = checkpoints.decode(stored("step.ckpt"))
    assert checkpoint == checkpoints.Checkpoint(step=12, history=HISTORY, state=b"the state")
    assert checkpoints.decode(checkpoints.encode(checkpoint)) == checkpoint


def test_the_outbox(old_home):
    folder = old_home / "outbox/a-sweep"
    folder.mkdir()
    (folder / "000000001.json").write_bytes(stored("outbox.json"))
    outbox = Outbox("a-sweep")
    outbox.put(UPDATE)
    old, new = outbox.entries(9)
    outbox.close()
    assert old.update == UPDATE
    assert_written_with_every_field(json.loads(new.path.read_bytes()), json.loads(stored("outbox.json")))


def test_a_ray_train_checkpoint_trains_on_to_the_weights_that_the_release_reached(project):
    job = resolve_job(as_spec("one.yaml"))
    workload = load_workload(job.source, job.spec.grid[0], None)
    state, last = (read_checkpoint(Checkpoint(str(RELEASE / f"ray-train/step-{step}"))) for step in (20, 30))
    assert last == b""
    trainer, events = contract.run(SingleProcess(), Device(1), workload, job.spec.grid[0], state)
    assert len(contract.losses_of(events)) == 10
    assert contract.last(events, Evaluated).metrics["test_loss"] == pytest.approx(
        EXPECTED["ray_train"]["test_loss"], abs=1e-5
    )
    weights = torch.load(RELEASE / "ray-train/step-30/weights.pt")
    torch.testing.assert_close(trainer.model.state_dict(), weights, atol=1e-5, rtol=0)


def test_the_data_cache_is_used_as_it_is(old_home):
    archive = Archive("tiny", {}, decode=lambda _: pytest.fail("The cache was rebuilt."), url="", downloads=())
    arrays = load_archive(archive)
    assert [each.tolist() for each in arrays] == [[n, n + 1, n + 2, n + 3] for n in range(4)]
    assert [each.dtype for each in arrays] == [np.uint8, np.int64] * 2
    shutil.rmtree(old_home / "data")
    with pytest.raises(pytest.fail.Exception):
        load_archive(archive)


@pytest.mark.parametrize("kind", formats.SCHEMAS, ids=lambda kind: kind.__name__)
def test_a_field_that_is_renamed_without_its_schema_is_refused(kind, monkeypatch):
    first, *others = (field.name for field in dataclasses.fields(kind))
    for names in ([first, *others], [f"new_{first}", *others]):
        changed = dataclasses.make_dataclass(kind.__name__, names)
        monkeypatch.setitem(formats.SCHEMAS, changed, formats.SCHEMAS[kind])
        with contextlib.nullcontext() if first in names else pytest.raises(TypeError, match=f"new_{first}"):
            assert formats.to_json(changed(*[None] * len(names)))
