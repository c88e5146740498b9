"""Nothing after the training loop may assume epochs, or know the names of a workload's metrics."""

import csv
import dataclasses
import io
from xml.etree import ElementTree

import pytest

from raydp.analysis.speed import measure_speed
from raydp.core.events import StepTimings, TrialStarted
from raydp.core.records import Evaluation
from raydp.report.answer import answer
from raydp.report.summary import summary
from raydp.report.table import table
from tests.support.records import findings, record, report


def streamed(bleu, step_seconds, **settings):
    """Returns a trial of 20 steps on a stream. `bleu` judges it, and it also reports `chrf`."""
    started = TrialStarted(total_steps=20, metrics=("bleu",))
    window = StepTimings(first_step=0, seconds=(step_seconds,) * 20, samples=(100,) * 20, steady=(True,) * 20)
    evaluations = (Evaluation(step=10 * n, metrics={"chrf": 50.0, "bleu": bleu * n / 2}) for n in (1, 2))
    return dataclasses.replace(
        record(batch_size=100, **settings),
        started=started,
        speed=measure_speed([window], started),
        evaluations=tuple(evaluations),
    )


@pytest.mark.parametrize(("target", "cost_axis"), [(None, "a million samples"), (25, "to the target")])
def test_a_stream_with_its_own_metrics_has_a_table_an_answer_and_a_report(target, cost_axis):
    records = [
        streamed(bleu, seconds, lr=lr, devices=devices)
        for lr, bleu in ((0.01, 20), (0.1, 30))
        for devices, seconds in ((1, 1.0), (2, 0.625))
    ]
    found = findings(*records, target=target)
    assert found.recommended is records[3] and found.metrics(records[3])["scaling_efficiency"] == pytest.approx(0.8)

    header, *_, last = (line.split() for line in summary(found)[1:6])
    assert header[:5] == ["devices", "batch", "lr", "bleu", "chrf"] and header[-1] == "samples/s"
    assert last[:5] == ["2", "100", "0.1", "30.0000", "50.0000"] and last[-1] == "160"
    expected = (
        "Fastest to bleu 25: devices=2 batch=100 lr=0.1, in 12.5 s" if target else "Best: devices=2 batch=100 lr=0.1"
    )
    assert answer(found)[0].startswith(expected)

    files = report(found)
    plots = {name: "".join(ElementTree.fromstring(files[name]).itertext()) for name in files if name.endswith(".svg")}
    assert plots.keys() == {"speedup.svg", "efficiency.svg", "accuracy.svg", "learning.svg", "cost.svg"}
    assert "bleu" in plots["learning.svg"] and "samples" in plots["learning.svg"] and cost_axis in plots["cost.svg"]
    assert ">bleu</th>" in files["report.html"] and ">chrf</th>" in files["report.html"]
    assert [row["bleu"] for row in csv.DictReader(io.StringIO(files["trials.csv"]))] == ["20.0"] * 2 + ["30.0"] * 2
    for text in ("\n".join(summary(found)), files["report.html"], files["report.md"]):
        assert "epoch" not in text and "Accura" not in text


def test_an_accuracy_hides_the_loss_on_the_same_set_but_no_other_metric():
    scores = {"test_loss": 0.3, "test_f1": 0.7, "test_accuracy": 0.9}
    assert summary(findings(record(scores=scores)))[1].split()[3:6] == ["accuracy", "f1", "sec/epoch"]


def test_a_table_takes_text_literally_and_is_never_wrapped():
    long = "[bold]:smile: " + "word " * 100 + "end"
    rows = [{"[b]n": "1", "empty": "", "notes": long}, {"notes": "short"}, {"[b]n": "漢字漢"}]
    assert table(rows, left=["notes"]) == ["  [b]n  notes", f"     1  {long}", "     -  short", "漢字漢"]
