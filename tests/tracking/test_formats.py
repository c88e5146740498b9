"""Files as the first format has them. They are never edited: every later release has to read them."""

from pathlib import Path

from raydp.analysis.findings import Findings
from raydp.records import Brief, TrialRecord
from raydp.report.answer import command
from raydp.tracking.store import decode

FOLDER = Path(__file__).with_name("format-1")


def test_a_sweep_of_format_1():
    brief = decode((FOLDER / "sweep.json").read_bytes(), Brief)
    record = decode((FOLDER / "trial.json").read_bytes(), TrialRecord)
    assert record.metrics()["test_accuracy"] == 0.7147 and round(record.metrics()["sec_per_epoch"], 1) == 19.3
    assert command(Findings(brief, [record])) == "raydp sweep jobs/lenet.yaml devices=2 batch_size=256 lr=0.2"
