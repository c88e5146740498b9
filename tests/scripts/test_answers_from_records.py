"""What the answer makes of scripts' records whose figures are known."""

import pytest

from raydp.analysis.findings import Findings
from raydp.core.events import RankInfo, TrialStarted
from raydp.core.records import Evaluation, Speed, SweepInfo, Trial, TrialRecord
from raydp.core.script_facts import ScriptFacts
from raydp.core.settings import Settings

RANK = RankInfo(host="h", address="a", node_id="n", device="d", threads=1, cores=2)


def record(devices, metric, score, batch):
    return TrialRecord(
        trial=Trial(key=str(devices), name=str(devices), settings=Settings(command="train.py", devices=devices)),
        status="finished",
        started=TrialStarted(total_steps=9, metrics=(metric,), higher_is_better=metric == "acc", metric_is_named=True),
        ranks=(RANK,) * devices,
        evaluations=(Evaluation(step=9, metrics={metric: score}),),
        speed=Speed(samples_per_sec=100 / devices),
        script=ScriptFacts(batch_size=batch),
    )


@pytest.mark.parametrize(
    ("metric", "scores", "batch_on_two", "devices"),
    [
        ("loss", (0.0226, 0.0224), 8, 1),
        ("loss", (0.0226, 0.0200), 8, 2),
        ("loss", (0.0226, 0.0224), 16, 2),
        ("acc", (0.500, 0.510), 8, 1),
        ("acc", (0.950, 0.960), 8, 2),
    ],
)
def test_a_small_gap_at_the_same_batch_does_not_choose_slower_devices(metric, scores, batch_on_two, devices):
    records = [record(1, metric, scores[0], 8), record(2, metric, scores[1], batch_on_two)]
    assert (
        Findings(SweepInfo(name="n", axes={"devices": [1, 2]}), records).recommended.trial.settings.devices == devices
    )
