"""The answer names the mistakes that are planted in a script. Those that do not hide each other share a run."""

import pytest

from raydp.analysis.findings import Findings
from raydp.analysis.speed import measure_speed
from raydp.core.events import RankInfo, StepTimings, TrialStarted
from raydp.core.records import SweepInfo, Trial, TrialRecord
from raydp.core.script_facts import ScriptFacts
from raydp.core.settings import Settings
from raydp.probe.channel import PARTS
from raydp.report.answer import answer
from tests.support.libraries import SCRIPTS, named_faults

DELAYS = {  # the metric in which each shows, and the least that it can be
    "slow_loader": ("step_ms/data", 60),
    "slow_rank": ("step_ms/loss", 60),
    "slow_logging": ("step_ms/other", 50),
    "slow_evaluation": ("evaluation_seconds", 2),
}


def planted(sweep, faults, /, flag="{batch_per_device}", **keys):
    command = f"{SCRIPTS}/plain_ddp.py --batch {flag} --lr {{lr}} --samples 192 --faults={faults}"
    return sweep(command=command, metric="val acc", batch_size=8, lr=0.05, **keys)


@pytest.mark.slow
def test_a_flag_for_one_device_and_four_more(sweep):
    faults = "always_sync,fixed_lr,no_set_epoch,no_train_mode"
    result = planted(sweep, faults, "{batch_size}", devices=2)
    assert named_faults(result.answer) >= set(faults.split(",")) and result.trials[0].caveats == ["batch_mismatch"]
    advice = (
        "had 32 samples. Its flag is for one device, so give it {batch_per_device} in place of {batch_size}. It acc"
    )
    assert advice in " ".join(result.answer)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("faults", "devices"),
    [
        ("slow_loader,no_sampler,no_zero_grad", [2]),
        ("slow_rank,anomaly,own_metric,no_wrapper,slow_logging", [2]),
        ("own_shuffle,slow_evaluation", [1, 2]),
    ],
)
def test_each_fault_is_named_or_measured(sweep, faults, devices):
    """Whether a delay is a large part of a step depends on the machine's load, so only the delay is checked here."""
    result, faults = planted(sweep, faults, sweep={"devices": devices}, max_steps=30), set(faults.split(","))
    assert named_faults(result.answer) - DELAYS.keys() == faults - DELAYS.keys()
    trial = result.trials[-1]
    assert all(trial.metrics[metric] >= least for metric, least in map(DELAYS.get, faults & DELAYS.keys()))
    assert ("not_equivalent" in trial.caveats) == bool(faults & {"no_sampler", "no_wrapper"})


@pytest.mark.parametrize(
    ("fault", "times"),
    [
        (None, {}),
        ("slow_loader", {"data": (30, 30)}),
        ("slow_rank", {"loss": (0, 30), "allreduce": (30, 0)}),
        ("slow_logging", {"other": (50, 50)}),
        ("slow_evaluation", {}),
    ],
)
def test_a_delay_is_named_when_it_is_a_large_part_of_the_time(fault, times):
    names, milliseconds = PARTS[:7], dict.fromkeys(PARTS[:7], (3, 3)) | times
    parts = tuple(tuple(milliseconds[name][rank] / 100 for name in names) for rank in (0, 1))
    window = StepTimings(
        first_step=0,
        seconds=(sum(parts[0]) / 10,) * 10,
        samples=(8,) * 10,
        steady=(True,) * 10,
        parts=parts,
        part_names=names,
    )
    started, rank = (
        TrialStarted(total_steps=10),
        RankInfo(host="h", address="a", node_id="n", device="d", threads=1, cores=2),
    )
    record = TrialRecord(
        trial=Trial(key="k", name="n", settings=Settings(command="train.py", devices=2)),
        status="finished",
        started=started,
        ranks=(rank, rank),
        steps=10,
        speed=measure_speed([window], started),
        script=ScriptFacts(batch_size=8, evaluation_seconds=3 if fault == "slow_evaluation" else 1),
    )
    assert named_faults(answer(Findings(SweepInfo(name="n"), [record]))) == {fault} - {None}


@pytest.mark.slow
def test_ranks_that_never_meet_are_neither_recommended_nor_a_speedup(sweep):
    text = """import os, torch
model = torch.nn.Linear(2, 1)
optimizer = torch.optim.SGD(model.parameters(), 0.1)
for _ in range(20):
    optimizer.zero_grad(), model(torch.randn(4, 2)).mean().backward(), optimizer.step()
print(f"acc: {os.environ['WORLD_SIZE']}0%")"""
    result = sweep(text, metric="acc", target=90, sweep={"devices": [1, 2]})
    (one, two), said = result.trials, " ".join(result.answer)
    assert (
        result.recommendation.run_id == one.run_id and "speedup" not in two.metrics and not named_faults(result.answer)
    )
    assert all(words in said for words in ("never joins a process group", "this line: acc: 10%", "target as 0.9."))
