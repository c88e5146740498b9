"""Logs that the installed Trainer, Lightning and timm write."""

import json
import statistics
import subprocess
import sys

import pandas
import pytest

from raydp.logs.reading import read_log
from tests.support.libraries import SCRIPTS

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("trainers")
    with (folder / "console.log").open("w") as console:
        command = [sys.executable, SCRIPTS / "three_trainers.py"]
        subprocess.run(command, cwd=folder, stdout=console, stderr=subprocess.STDOUT, check=True)
    return folder


@pytest.fixture
def written(folder):
    return lambda name: read_log(folder / name)[0], json.loads((folder / "truth.json").read_text())


@pytest.mark.parametrize("name", ["trainer_state.json", "console.log"])
def test_the_trainer(written, name):
    (run,), truth = written[0](name), written[1]
    means = {step: statistics.fmean(truth["trainer"][step - 5 : step]) for step in range(5, 37, 5)}
    assert run.losses == pytest.approx(means, rel=1e-3) and list(run.curves["eval_score"].values()) == [0.25] * 3
    assert run.metrics["samples_per_sec"] == pytest.approx(truth["trainer_speed"], rel=1e-3)
    assert run.metrics["mean_train_loss"] == pytest.approx(statistics.fmean(truth["trainer"]), rel=1e-3)


def test_lightning(written, folder):
    (run,), truth = written[0]("metrics.csv"), written[1]
    assert run.losses == pytest.approx({step: truth["lightning"][step] for step in range(2, 24, 3)})
    assert run.curves.keys() == {"train_loss_epoch", "val_acc_epoch"}
    assert run.curves["val_acc_epoch"] == {11: 0.25, 23: 0.25}
    column = pandas.read_csv(folder / "metrics.csv", index_col="step")["train/device/samples_per_sec"]
    assert run.rates == pytest.approx(column.dropna().to_dict()) and run.rate_unit == "samples/s per device"


def test_timm(written):
    (run,), truth = written[0]("summary.csv"), written[1]
    assert (run.losses, run.curves["eval_top1"]) == (
        dict(enumerate(truth["timm"])),
        dict(enumerate(truth["timm_top1"])),
    )
